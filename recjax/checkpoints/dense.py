"""Reads and sets the arrays of a dense model and its optimizer, by name."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding

from recjax.checkpoints.table_files import copy_to_host
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.errors import InputError
from recjax.sharding.mesh import replicated_sharding


class Leaf(NamedTuple):
    """An array, which may be abstract, and the type of the variable that holds it."""

    value: Any
    kind: type

    @property
    def shape_dtype(self) -> jax.ShapeDtypeStruct:
        """Its shape and dtype when saved. A PRNG key is saved as its bits."""
        if _is_key(self.value):
            return jax.eval_shape(jax.random.key_data, self.value)
        array = self.value if hasattr(self.value, "dtype") else np.asarray(self.value)
        return jax.ShapeDtypeStruct(array.shape, array.dtype)

    @property
    def is_rng(self) -> bool:
        return issubclass(self.kind, nnx.RngState) or _is_key(self.value)

    @property
    def must_be_finite(self) -> bool:
        """Whether NaN or infinity in it means that training has diverged.

        A mask may hold infinity, and so may an optimizer's scalar, such as the best loss so far.
        """
        if issubclass(self.kind, nnx.OptState):
            return np.ndim(self.value) > 0
        return issubclass(self.kind, nnx.Param | nnx.BatchStat)


class DenseState:
    """The arrays in NNX objects, apart from those of the tables.

    Args:
        objects: An NNX object, or a tuple, list or dict of them.
        embed: Left out wherever a model holds it, and so is `row_optimizer`.

    Attributes:
        leaves: By names such as `model.top.layers.0.kernel`. Empty arrays are left out, and a
            variable that several attributes of one object share is there once.
    """

    def __init__(
        self, objects: Any, embed: EmbeddingCollection, row_optimizer: RowOptimizer
    ) -> None:
        self._mesh = embed.mesh
        self._holders = list(_holders(objects, embed, row_optimizer))
        self.leaves: dict[str, Leaf] = {}
        for prefix, kind, tree, _ in self._holders:
            for path, value in jax.tree.leaves_with_path(tree):
                if (name := _name(prefix, path)) in self.leaves:
                    raise InputError(f"Two arrays in dense are called {name!r}. Rename one.")
                if not hasattr(value, "dtype") and not isinstance(value, int | float | complex):
                    raise InputError(
                        f"The variable {name!r} in dense holds a {type(value).__name__}. Only "
                        "arrays and numbers can be saved."
                    )
                if np.size(value):
                    self.leaves[name] = Leaf(value, kind)

    def snapshot(self) -> dict[str, np.ndarray]:
        """Copies the arrays to host memory. Call it on every host."""
        values = {
            name: jax.random.key_data(value) if _is_key(value) else value
            for name, (value, _) in self.leaves.items()
        }
        for value in values.values():
            if isinstance(value, jax.Array) and value.is_fully_replicated:
                value.addressable_data(0).copy_to_host_async()
        return {name: _to_host(value) for name, value in values.items()}

    def assign(self, arrays: Mapping[str, np.ndarray]) -> None:
        """Sets the arrays that are named, each on the devices where it is now."""

        def updated(prefix: str, path: Any, old: Any) -> Any:
            name = _name(prefix, path)
            if name in arrays:
                return place(arrays[name], old, self._mesh)
            return old if name in self.leaves else concrete(old, self._mesh)

        for prefix, _, tree, put in self._holders:
            put(jax.tree.map_with_path(functools.partial(updated, prefix), tree))


def place(array: np.ndarray, like: Any, mesh: Mesh) -> Any:
    """Returns `array` with the type and sharding of `like`; if that has none, replicated."""
    if not isinstance(like, jax.Array | jax.ShapeDtypeStruct):
        return np.array(array) if hasattr(like, "dtype") else array.item()
    if isinstance(like, jax.Array) and not like.committed:
        value = jnp.array(array)
    else:
        sharding = like.sharding
        if sharding is None or (isinstance(sharding, NamedSharding) and not _has_devices(sharding)):
            sharding = replicated_sharding(mesh)
        value = jax.make_array_from_callback(array.shape, sharding, lambda index: array[index])
    return jax.random.wrap_key_data(value, dtype=like.dtype) if _is_key(like) else value


def concrete(value: Any, mesh: Mesh) -> Any:
    """Returns zeros for an abstract array, and any other as it is."""
    if isinstance(value, jax.ShapeDtypeStruct):
        return place(np.zeros(value.shape, value.dtype), value, mesh)
    return value


def _holders(
    objects: Any, embed: EmbeddingCollection, row_optimizer: RowOptimizer
) -> Iterator[tuple[str, type, Any, Callable[[Any], None]]]:
    """Yields the name, type, value and setter of each variable, and of each plain array."""
    for keys, root in jax.tree.leaves_with_path(objects, is_leaf=_is_nnx):
        name = _name("", keys)
        if isinstance(root, nnx.Variable):
            yield name or "value", type(root), root.get_value(), root.set_value
            continue
        if not _is_nnx(root):
            raise InputError(
                f"{_name('dense', keys)} is of type {type(root).__name__}, which cannot be "
                "restored in place. Give NNX objects, or wrap it in an nnx.Variable."
            )
        left_out = []
        for path, node in nnx.iter_graph(root):
            if node is embed or node is row_optimizer:
                left_out.append(path)
            elif isinstance(node, EmbeddingCollection | RowOptimizer):
                raise InputError(
                    f"dense holds another {type(node).__name__}. Give each collection a "
                    "checkpoint of its own, and leave the others out of dense."
                )
        for path, node in nnx.to_flat_state(nnx.state(root)):
            if any(path[: len(each)] == each for each in left_out):
                continue
            inner = ".".join(map(str, (name, *path) if name else path))
            if isinstance(node, nnx.Variable):
                yield inner, type(node), node.get_value(), node.set_value
            else:
                yield inner, type(node), node, functools.partial(_set_plain_array, root, path)


def _set_plain_array(root: nnx.Pytree, path: tuple[Any, ...], value: Any) -> None:
    nnx.update(root, nnx.from_flat_state([(path, value)]))


def _to_host(value: Any) -> np.ndarray:
    if not isinstance(value, jax.Array):
        return np.array(value)
    if value.is_fully_replicated:
        return copy_to_host(value.addressable_data(0))
    if value.is_fully_addressable:
        return np.array(value)
    return multihost_utils.process_allgather(value, tiled=True)


def _name(prefix: str, path: Any) -> str:
    return ".".join(filter(None, (prefix, jax.tree_util.keystr(path, simple=True, separator="."))))


def _has_devices(sharding: NamedSharding) -> bool:
    return isinstance(sharding.mesh, Mesh)


def _is_nnx(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


def _is_key(value: Any) -> bool:
    return hasattr(value, "dtype") and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
