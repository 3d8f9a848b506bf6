"""The slots of a pool on this host's devices. Nothing here involves another host."""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from recjax.embeddings.layout import RowLayout
from recjax.embeddings.storage import Storage
from recjax.sharding.mesh import MODEL

_BY_SHARD = PartitionSpec(MODEL)
Layouts = tuple[RowLayout, ...]


class DeviceRows:
    """Moves `float32[n, width]` values, a row followed by its state and any tag, by slot.

    Slot `s` is row `s // n` of the `s % n`-th of this host's `n` shards. Reads and writes queue up
    behind the steps that were started before them, so neither can be stale.

    Attributes:
        variables: The table and, once there is a row optimizer, its states.
    """

    def __init__(self, storages: Sequence[Storage], table: nnx.Variable, local_mesh: Mesh) -> None:
        self.variables = [table]
        self._storage, self._mesh = storages[0], local_mesh
        self._all_layouts = tuple(storage.layout for storage in storages)
        self._num_shards = local_mesh.shape[MODEL]

    def read(self, slots: np.ndarray) -> Callable[[], np.ndarray]:
        """Starts to read `slots`, and returns a function that waits for their values."""
        rows, places = self._by_shard(slots)
        values = _read(self._mesh, self._layouts, self._local_arrays(), rows)
        values.copy_to_host_async()
        return lambda: np.asarray(values)[places]

    def write(self, slots: np.ndarray, values: np.ndarray) -> None:
        """Starts to set distinct slots."""
        if not len(slots):
            return
        rows, places = self._by_shard(slots)
        padded = np.empty((len(rows), values.shape[1]), np.float32)
        padded[places] = values
        self._set(_write(self._mesh, self._layouts, self._local_arrays(), rows, padded))

    def wait(self) -> None:
        """Returns when all writes are done."""
        jax.block_until_ready([variable.get_raw_value() for variable in self.variables])

    def resize(self, rows_per_shard: int) -> None:
        """Lengthens every shard, or creates it if it is abstract. Slots keep their values."""
        for variable, layout in zip(self.variables, self._layouts, strict=True):
            old, (lines, lanes) = variable.get_raw_value(), layout.stored_shape(rows_per_shard)
            if isinstance(old, jax.ShapeDtypeStruct):
                sharding = NamedSharding(self._mesh, _BY_SHARD)
                new = jnp.zeros((self._num_shards * lines, lanes), layout.dtype, device=sharding)
            elif len(old) < self._storage.num_shards * lines:
                new = _lengthen(self._mesh, lines, self._local(old))
            else:
                continue
            # Waiting frees each old array before the next new one is made.
            variable.set_raw_value(self._global(new.block_until_ready()))

    def copy(self, num_slots: int) -> Callable[[np.ndarray], np.ndarray]:
        """Copies the first slots to the host, and returns a function that reads them by slot."""
        num_rows = -(-num_slots // self._num_shards)
        copies = []
        for variable, layout in zip(self.variables, self._layouts, strict=True):
            shards = {s.device: s.data for s in variable.get_raw_value().addressable_shards}
            copy = np.empty((self._num_shards, num_rows, layout.dim), np.float32)
            for target, device in zip(copy, self._mesh.devices[0], strict=True):
                rows = np.asarray(shards[device]).reshape(-1, layout.padded_dim)
                target[:] = rows[:num_rows, : layout.dim]
            copies.append(copy)

        def read(slots: np.ndarray) -> np.ndarray:
            rows, shards = np.divmod(slots, self._num_shards)
            return np.concatenate([copy[shards, rows] for copy in copies], axis=1)

        return read

    @property
    def holds_state(self) -> bool:
        return len(self.variables) == len(self._all_layouts)

    @property
    def _layouts(self) -> Layouts:
        return self._all_layouts[: len(self.variables)]

    def _by_shard(self, slots: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns each shard's rows in turn, padded with -1, and the place of each slot there."""
        rows, shards = np.divmod(slots, self._num_shards)
        members = [np.flatnonzero(shards == shard) for shard in range(self._num_shards)]
        # Powers of two, so that few sizes compile.
        size = max(256, 1 << (max(map(len, members)) - 1).bit_length())
        places = np.empty(len(slots), np.intp)
        for shard, positions in enumerate(members):
            places[positions] = shard * size + np.arange(len(positions))
        padded = np.full(self._num_shards * size, -1, np.int32)
        padded[places] = rows
        return padded, places

    def _local_arrays(self) -> list[jax.Array]:
        return [self._local(variable.get_raw_value()) for variable in self.variables]

    def _set(self, arrays: Sequence[jax.Array]) -> None:
        for variable, array in zip(self.variables, arrays, strict=True):
            variable.set_raw_value(self._global(array))

    def _local(self, array: jax.Array) -> jax.Array:
        return _relabel(array, NamedSharding(self._mesh, _BY_SHARD), self._num_shards)

    def _global(self, array: jax.Array) -> jax.Array:
        storage = self._storage
        return _relabel(array, NamedSharding(storage.mesh, storage.spec), storage.num_shards)


def _relabel(array: jax.Array, sharding: NamedSharding, num_shards: int) -> jax.Array:
    """Returns the same buffers as an array of `num_shards` shards."""
    buffers = [shard.data for shard in array.addressable_shards]
    lines, lanes = buffers[0].shape
    return jax.make_array_from_single_device_arrays((num_shards * lines, lanes), sharding, buffers)


def _on_shards(function: Callable, mesh: Mesh) -> Callable:
    return jax.shard_map(function, mesh=mesh, in_specs=_BY_SHARD, out_specs=_BY_SHARD)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _read(mesh: Mesh, layouts: Layouts, arrays: list[jax.Array], rows: jax.Array) -> jax.Array:
    def read(arrays: list[jax.Array], rows: jax.Array) -> jax.Array:
        parts = [layout.read(array, rows) for layout, array in zip(layouts, arrays, strict=True)]
        return jnp.concatenate(parts, axis=1)

    return _on_shards(read, mesh)(arrays, rows)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def _write(
    mesh: Mesh, layouts: Layouts, arrays: list[jax.Array], rows: jax.Array, values: jax.Array
) -> list[jax.Array]:
    def write(arrays: list[jax.Array], rows: jax.Array, values: jax.Array) -> list[jax.Array]:
        parts = jnp.split(values, list(itertools.accumulate(each.dim for each in layouts)), axis=1)
        return [each.write(a, rows, p) for each, a, p in zip(layouts, arrays, parts, strict=False)]

    return _on_shards(write, mesh)(arrays, rows, values)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _lengthen(mesh: Mesh, lines: int, array: jax.Array) -> jax.Array:
    return _on_shards(lambda shard: jnp.pad(shard, ((0, lines - len(shard)), (0, 0))), mesh)(array)
