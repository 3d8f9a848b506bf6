"""The state dicts of DLRM's `DLRM_Net` and of TorchRec's `DLRM` and `DLRM_DCN`, in and out."""

import dataclasses
import itertools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.specs import TableSpec
from recjax.errors import InputError
from recjax.models.dcn import DLRMDCNv2
from recjax.models.dlrm import DLRM

Peer = Literal["dlrm", "torchrec"]

_WRAPPERS = re.compile(r"^((module|model|_orig_mod)\.)+")
_TABLE_PREFIXES: dict[Peer, str] = {
    "dlrm": "emb_l.",
    "torchrec": "sparse_arch.embedding_bag_collection.embedding_bags.",
}
_CROSS = "inter_arch.crossnet."


@dataclasses.dataclass(frozen=True)
class StateDict:
    """A peer's weights.

    Attributes:
        arrays: By name, without the prefixes that wrappers such as `DLRMTrain` add.
        tables: The tables' names, which for DLRM are numbers.
        ordered: Whether `tables` is known to be in the order that the model takes them in. If not,
            tables that differ only in a last number are taken to count up.
    """

    peer: Peer
    arrays: Mapping[str, np.ndarray]
    tables: tuple[str, ...]
    ordered: bool

    @staticmethod
    def of(arrays: Mapping[str, ArrayLike], *, ordered: bool = True) -> "StateDict":
        """Recognises the peer. `ordered` says whether `arrays` are as the model listed them."""
        named = {_WRAPPERS.sub("", name): array for name, array in _as_numpy(arrays).items()}
        # No model lists its arrays alphabetically, so something on the way has sorted these.
        ordered = ordered and list(named) != sorted(named)
        for name, array in named.items():
            if re.fullmatch(r"emb_l\.\d+\.(weight_[qr]|(embs|proj)\.weight)|v_W_l\.\d+", name):
                raise InputError(
                    f"{name} comes from --qr-flag, --md-flag or --weighted-pooling, which are not "
                    "implemented."
                )
            if not jax.numpy.issubdtype(array.dtype, np.floating):
                raise InputError(f"{name} holds {array.dtype}; give unquantized weights only.")
        for peer, prefix in _TABLE_PREFIXES.items():
            found = (re.fullmatch(re.escape(prefix) + r"([^.]+)\.weight", name) for name in named)
            if tables := [match[1] for match in found if match]:
                if peer == "dlrm" or not ordered:
                    tables.sort(key=lambda table: (len(table), table))
                return StateDict(peer, named, tuple(tables), ordered or peer == "dlrm")
        raise InputError(
            "These are not the weights of DLRM or of TorchRec's DLRM: no name starts with "
            f"{' or '.join(_TABLE_PREFIXES.values())}. The first are {list(named)[:3]}."
        )

    def matrix(self, name: str) -> np.ndarray:
        if name not in self.arrays or self.arrays[name].ndim != 2:
            raise InputError(f"The state dict lacks the matrix {name}. Save the whole model.")
        return self.arrays[name]

    def table(self, name: str) -> np.ndarray:
        return self.matrix(f"{_TABLE_PREFIXES[self.peer]}{name}.weight")

    def layers(self, part: Literal["bottom", "top"]) -> list[np.ndarray]:
        """Returns the `[out, in]` weights of an MLP's layers."""
        prefix = _layer_names(self.peer, part, 1)[0].partition(".")[0]
        count = sum(bool(re.fullmatch(rf"{prefix}\..*weight", name)) for name in self.arrays)
        return [self.matrix(f"{name}.weight") for name in _layer_names(self.peer, part, count or 1)]

    def crosses(self) -> list[np.ndarray]:
        """Returns the `[rank, width]` matrix of each cross layer."""
        names = (f"{_CROSS}V_kernels.{index}" for index in itertools.count())
        return [self.matrix(name) for name in itertools.takewhile(self.arrays.__contains__, names)]

    def tables_for(self, names: Sequence[str]) -> list[str]:
        """Returns the peer's table for each of ours: that of its name, `t_` aside, or its place."""
        if len(names) != len(self.tables):
            raise InputError(
                f"The state dict has {len(self.tables)} tables, and the model {len(names)}."
            )
        by_name = {table.removeprefix("t_"): table for table in self.tables}
        found = [by_name.get(name.removeprefix("t_"), "") for name in names]
        if set(found) != set(self.tables):
            self.require_order()
            return list(self.tables)
        if self.ordered and tuple(found) != self.tables:
            raise InputError(
                f"The weights were trained with the tables in the order {list(by_name)}, which "
                f"the top layers depend on. List the features so, not as {list(names)}."
            )
        return found

    def feature_names(self) -> list[str]:
        if self.peer == "dlrm":
            return [f"C{index + 1}" for index in range(len(self.tables))]
        return [table.removeprefix("t_") for table in self.tables]

    def require_order(self) -> None:
        if not self.ordered and len({re.sub(r"\d+$", "0", table) for table in self.tables}) > 1:
            raise InputError(
                "These arrays were sorted by name, as safetensors does, and the model depends on "
                "the order of its tables. Give a config whose data.categorical lists "
                f"{self.feature_names()} in the order of the EmbeddingBagCollection, or save "
                "model.state_dict() as .npz or .pt."
            )


def _as_numpy(saved: Any) -> dict[str, np.ndarray]:
    """Takes arrays or PyTorch tensors by name, on their own or as DLRM's checkpoints hold them."""
    arrays = saved.get("state_dict", saved) if isinstance(saved, Mapping) else saved
    if not isinstance(arrays, Mapping):
        raise InputError(
            f"The weights must be a model's state_dict(), not a {type(arrays).__name__}."
        )
    result = {}
    for name, array in arrays.items():
        if isinstance(array, Mapping):
            raise InputError(
                f"The weights must be a model's state_dict(), but {name!r} holds another dict. "
                "Give the model's on its own, or under the key 'state_dict'."
            )
        if hasattr(array, "is_floating_point"):  # A tensor, which may be bfloat16 or on a GPU.
            array = (array.float() if array.is_floating_point() else array).numpy(force=True)
        result[str(name)] = np.asarray(array)
    return result


def load_state_dict(
    embed: EmbeddingCollection, model: nnx.Module, weights: StateDict | Mapping[str, ArrayLike]
) -> None:
    """Sets the tables, and a `DLRM` or `DLRMDCNv2`, from the state dict of DLRM or TorchRec.

    It holds arrays or PyTorch tensors. Tables go by name, with or without `t_`, or else by place.
    Optimizer state stays as it is.

    Raises:
        InputError: Before anything is set, if an array is missing, left over, of another shape or
            not finite.
    """
    weights = weights if isinstance(weights, StateDict) else StateDict.of(weights)
    model = _checked_model(model, weights.peer)
    links, specs = list(_links(model, weights.peer)), _tables(embed, model)
    prefix = _TABLE_PREFIXES[weights.peer]
    names = [f"{prefix}{name}.weight" for name in weights.tables_for([s.name for s in specs])]
    tables = dict(zip(names, specs, strict=True))
    shapes = {name: (spec.vocabulary_size, spec.embedding_dim) for name, spec in tables.items()}
    _check(weights.arrays, shapes | {link.name: link.variable.shape[::-1] for link in links})
    for name, spec in tables.items():
        embed.write_rows(spec.name, weights.arrays[name])
    for name, variable, order in links:
        value, old = weights.arrays[name].astype(np.float32).T[order], variable.get_value()
        variable.set_value(jax.device_put(value, old.sharding if old.committed else None))


def to_state_dict(
    embed: EmbeddingCollection, model: nnx.Module, peer: Peer
) -> dict[str, np.ndarray]:
    """Returns the weights as `float32` arrays, in the names and layouts of a peer.

    TorchRec's tables are called `t_<name>`, as in its own DLRM example.
    """
    model, arrays = _checked_model(model, peer), {}
    for index, spec in enumerate(_tables(embed, model)):
        table = index if peer == "dlrm" else f"t_{spec.name.removeprefix('t_')}"
        arrays[f"{_TABLE_PREFIXES[peer]}{table}.weight"] = embed.read_rows(spec.name)
    for name, variable, order in _links(model, peer):
        arrays[name] = np.asarray(variable.get_value())[order.argsort()].T.copy()
    return arrays


def _tables(embed: EmbeddingCollection, model: DLRM | DLRMDCNv2) -> list[TableSpec]:
    """Returns the tables in the order that the model first reads them."""
    by_feature = {feature.name: feature.table for feature in embed.features}
    if missing := [name for name in model.feature_names if name not in by_feature]:
        raise InputError(f"The model reads {missing[0]!r}, which is no feature of the collection.")
    specs = {by_feature[name].name: by_feature[name] for name in model.feature_names}
    if any(spec.kind != "static" for spec in specs.values()):
        raise InputError('A state dict has rows but no keys, so its tables must be "static".')
    return list(specs.values())


class _Link(NamedTuple):
    """Our variable is the transpose of the peer's array, with its rows taken in `order`."""

    name: str
    variable: Any
    order: np.ndarray


def _links(model: DLRM | DLRMDCNv2, peer: Peer) -> Iterator[_Link]:
    def link(name: str, variable: Any) -> _Link:
        return _Link(name, variable, np.arange(variable.shape[0]))

    for part, mlp in (("bottom", model.bottom), ("top", model.top)):
        layer: nnx.Linear
        for name, layer in zip(_layer_names(peer, part, len(mlp.layers)), mlp.layers, strict=True):
            kernel = link(f"{name}.weight", layer.kernel)
            if peer == "torchrec" and isinstance(model, DLRM) and layer is model.top.layers[0]:
                places = _places_in_upper_triangle(len(model.feature_names) + 1)
                kernel.order[-len(places) :] = len(kernel.order) - len(places) + places
            yield from (kernel, link(f"{name}.bias", layer.bias))
    for index, cross in enumerate(getattr(model, "crosses", ())):
        yield link(f"{_CROSS}V_kernels.{index}", cross.down.kernel)
        yield link(f"{_CROSS}W_kernels.{index}", cross.up.kernel)
        yield link(f"{_CROSS}bias.{index}", cross.up.bias)


def _checked_model(model: nnx.Module, peer: Peer) -> DLRM | DLRMDCNv2:
    if isinstance(model, DLRMDCNv2) and peer == "torchrec":
        return model
    if isinstance(model, DLRM) and (
        peer == "dlrm" or (model.interaction == "dot" and not model.self_interaction)
    ):
        return model
    raise InputError(
        f"{peer} has no model like this {type(model).__name__}. DLRM's is model.kind = 'dlrm'; "
        "TorchRec's are 'dcn_v2', and 'dlrm' with the dot interaction and no self_interaction."
    )


def _layer_names(peer: Peer, part: str, count: int) -> list[str]:
    if peer == "dlrm":  # The activations have the odd numbers.
        return [f"{part[:3]}_l.{2 * index}" for index in range(count)]
    if part == "bottom":
        return [f"dense_arch.model._mlp.{index}._linear" for index in range(count)]
    hidden = [f"over_arch.model.0._mlp.{index}._linear" for index in range(count - 1)]
    return [*hidden, "over_arch.model.1"]


def _places_in_upper_triangle(num_vectors: int) -> np.ndarray:
    """For our pairs (1, 0), (2, 0), (2, 1)..., their places among (0, 1), (0, 2), (0, 3)..."""
    places = np.zeros((num_vectors, num_vectors), int)
    upper = np.triu_indices(num_vectors, 1)
    places[upper] = np.arange(len(upper[0]))
    return places.T[np.tril_indices(num_vectors, -1)]


def _check(arrays: Mapping[str, np.ndarray], shapes: Mapping[str, tuple[int, ...]]) -> None:
    cure = "Use the settings that it was trained with; recjax import --print_config shows them."
    for name, shape in shapes.items():
        if name not in arrays:
            raise InputError(f"The model needs {name}, which the state dict lacks. {cure}")
        if arrays[name].shape != shape:
            raise InputError(f"{name} is {arrays[name].shape}, but the model needs {shape}. {cure}")
        if not np.isfinite(arrays[name]).all():
            raise InputError(f"{name} holds NaN or infinity. Take an earlier checkpoint.")
    if extra := [name for name in arrays if name not in shapes]:
        raise InputError(f"The state dict has {extra[0]}, for which the model has no place. {cure}")
