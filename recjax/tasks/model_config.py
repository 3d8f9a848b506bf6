"""The `[model]` table, and the dense model that it describes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from flax import nnx
from pydantic import PositiveInt

from recjax.errors import InputError
from recjax.models.dcn import DLRMDCNv2
from recjax.models.dlrm import DLRM
from recjax.models.wide_deep import WideDeep

Model = DLRM | DLRMDCNv2 | WideDeep

_OWN_KEYS = {
    "dlrm": ("bottom", "interaction", "self_interaction"),
    "dcn_v2": ("bottom", "cross_layers", "cross_rank"),
    "wide_deep": ("wide", "deep"),
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class ModelConfig:
    """The keys are the arguments of `DLRM`, `DLRMDCNv2` and `WideDeep`.

    Attributes:
        wide: The features that get a wide weight, or `"all"`; by default the crosses.
        deep: The features that get an embedding, or `"all"`; by default all but the crosses.
    """

    kind: Literal["dlrm", "dcn_v2", "wide_deep"] = "dlrm"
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

    def __post_init__(self) -> None:
        for key in sorted(set().union(*_OWN_KEYS.values()) - set(_OWN_KEYS[self.kind])):
            if getattr(self, key) != getattr(ModelConfig, key):
                raise InputError(
                    f"A {self.kind} model has no {key}. Remove it, as with --set model.{key}=none, "
                    "or change the kind."
                )


def build_model(
    config: ModelConfig,
    num_dense: int,
    feature_dims: Mapping[str, int],
    wide: Sequence[str],
    rngs: nnx.Rngs,
) -> Model:
    common: dict[str, Any] = {"top": config.top, "dropout": config.dropout, "dtype": config.dtype}
    if config.kind == "wide_deep":
        return WideDeep(num_dense, feature_dims, wide=wide, **common, rngs=rngs)
    if num_dense == 0:
        raise InputError(f"A {config.kind} model needs dense columns; without any, use wide_deep.")
    own = {key: getattr(config, key) for key in _OWN_KEYS[config.kind]}
    model = DLRM if config.kind == "dlrm" else DLRMDCNv2
    return model(num_dense, feature_dims, **own, **common, rngs=rngs)
