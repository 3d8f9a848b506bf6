"""The `[model]` table, and the dense model that it describes."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any, Literal, Self

from flax import nnx
from pydantic import PositiveInt

from recjax.errors import InputError
from recjax.models import MODELS
from recjax.storage import manifest
from recjax.tasks import classes

# The settings of these models are keys of `[model]` itself.
_OWN_KEYS = {
    "dlrm": ("top", "dropout", "dtype", "bottom", "interaction", "self_interaction"),
    "dcn_v2": ("top", "dropout", "dtype", "bottom", "cross_layers", "cross_rank"),
    "wide_deep": ("top", "dropout", "dtype"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The network on top of the tables.

    The keys from `top` to `cross_rank` are for `dlrm`, `dcn_v2` and `wide_deep`. Other models take
    their arguments in `settings`.

    Attributes:
        kind: A built-in model's name, or `module:Class`.
        top: The widths of the last MLP, ending in 1.
        dropout: The share of that MLP's hidden units that training drops.
        dtype: The type to compute in. Weights stay `float32`.
        bottom: In `dlrm` and `dcn_v2`, the widths of the MLP on the dense columns.
        interaction: How `dlrm` joins its vectors. For `dot`, `bottom` must end in the embeddings'
            width.
        self_interaction: Whether `dot` includes each vector's product with itself.
        cross_layers: The number of cross layers in `dcn_v2`.
        cross_rank: The rank of each cross layer.
        wide: The features that get a wide weight, or `"all"`, if the model takes any. In
            `wide_deep` they are by default the crosses.
        deep: The features that get an embedding, or `"all"`, in such a model. In `wide_deep` they
            are by default all but the crosses.
        settings: The arguments of the class.
    """

    kind: str = "dlrm"
    top: tuple[PositiveInt, ...] = (256, 1)
    dropout: float = 0.0
    dtype: Literal["float32", "bfloat16"] = "float32"
    bottom: tuple[PositiveInt, ...] = (64, 16)
    interaction: Literal["dot", "cat"] = "dot"
    self_interaction: bool = False
    cross_layers: PositiveInt = 3
    cross_rank: PositiveInt = 512
    wide: tuple[str, ...] | Literal["all"] | None = None
    deep: tuple[str, ...] | Literal["all"] | None = None
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    LAST_FIELD_OF_VERSION_1 = "deep"

    def __post_init__(self) -> None:
        classes.check_kind("model.kind", self.kind, MODELS)
        own = _OWN_KEYS.get(self.kind, ())
        others = set().union(*_OWN_KEYS.values()) - set(own)
        if self.kind in ("dlrm", "dcn_v2"):
            others |= {"wide", "deep"}
        for key in sorted(others):
            if getattr(self, key) != getattr(ModelConfig, key):
                cure = "change the kind" if own else "move it to model.settings"
                raise InputError(
                    f"A {self.kind} model has no {key}. Remove it, as with --set model.{key}=none, "
                    f"or {cure}."
                )
        for key in self.settings.keys() & set(own):
            raise InputError(f"For a {self.kind} model, set model.{key}, not model.settings.{key}.")

    def with_model(self, model: type[nnx.Module] | nnx.Module) -> Self:
        """Returns these settings for a class or an instance that may be in no module."""
        if isinstance(model, nnx.Module):
            # Two instances of one class differ in settings that only their structure shows.
            structure = re.sub(r"0x[0-9a-f]+", "", str(nnx.graphdef(model)))
            kind = classes.remember(nnx.clone(model), f"@{manifest.digest(structure)[:8]}")
        elif isinstance(model, type) and issubclass(model, nnx.Module):
            kind = classes.remember(model)
        else:
            raise InputError(f"model must be an nnx.Module or a subclass of it; got {model!r}.")
        # The settings of a built-in model are not those of its replacement.
        keeps_settings = self.kind not in MODELS or self.kind in _OWN_KEYS
        settings = self.settings if keeps_settings else {}
        return type(self)(kind=kind, wide=self.wide, deep=self.deep, settings=settings)

    def find(self) -> Any:
        """Returns the class, or the instance that was passed in its place."""
        return classes.find("model.kind", MODELS.get(self.kind, self.kind), nnx.Module)

    def takes(self, argument: str) -> bool:
        """Returns whether the class has this argument."""
        found = self.find()
        kind: Any = found if isinstance(found, type) else type(found)
        return argument in classes.parameters(kind.__init__)

    def build(
        self, num_dense: int, feature_dims: Mapping[str, int], rngs: nnx.Rngs, **offered: Any
    ) -> nnx.Module:
        """Returns a new model.

        Args:
            offered: What the task knows, such as `num_labels`. The class gets those that it takes.
        """
        found = self.find()
        if isinstance(found, nnx.Module):
            if self.settings:
                raise InputError("model.settings is for a class, and the model is an instance.")
            return nnx.clone(found)
        arguments = {key: getattr(self, key) for key in _OWN_KEYS.get(self.kind, ())}
        arguments |= {name: value for name, value in offered.items() if self.takes(name)}
        filled = [*list(classes.parameters(found.__init__))[:2], "rngs", *arguments]
        arguments |= classes.checked_settings("model.settings", found, self.settings, filled)
        return found(num_dense, feature_dims, rngs=rngs, **arguments)
