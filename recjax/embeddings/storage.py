"""A stack's arrays on the mesh: creating them, and reading and writing rows by table and id."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from recjax.embeddings.initial_values import hashed_values, table_words
from recjax.embeddings.kernels import cpu
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.specs import TableSpec
from recjax.sharding.mesh import MODEL
from recjax.sharding.plan import Piece, Stack

_ELEMENTS_PER_CHUNK = 2**22


def addresses(piece: Piece, ids: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns the shard that holds each id of a piece, and its row there."""
    rows, ranks = np.divmod(ids, len(piece.positions))
    return np.take(piece.positions, ranks), np.take(piece.offsets, ranks) + rows


@dataclasses.dataclass(frozen=True)
class Storage:
    """The form of one array of a stack: its rows, or one kind of their optimizer state.

    The array is the shards one after another, each stored as `layout` says.

    Attributes:
        huge_pages: Whether the `cpu` kernel creates it.
    """

    stack: Stack
    layout: RowLayout
    mesh: Mesh
    huge_pages: bool = False

    @property
    def is_sharded(self) -> bool:
        return self.stack.exchange != "replicated"

    @property
    def spec(self) -> PartitionSpec:
        return PartitionSpec(MODEL) if self.is_sharded else PartitionSpec()

    @property
    def num_shards(self) -> int:
        return self.mesh.shape[MODEL] if self.is_sharded else 1

    @property
    def shard_shape(self) -> tuple[int, int]:
        return self.layout.stored_shape(self.stack.rows_per_shard)

    def abstract(self) -> jax.ShapeDtypeStruct:
        shape = self.num_shards * self.shard_shape[0], self.shard_shape[1]
        return jax.ShapeDtypeStruct(
            shape, self.layout.dtype, sharding=NamedSharding(self.mesh, self.spec)
        )

    def on_devices(self, function: Callable, in_specs: Any, out_specs: Any) -> Callable:
        """Returns `function` of one device's arrays as a function of global ones."""
        return jax.shard_map(
            function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False
        )

    def full(self, value: float) -> jax.Array:
        """Creates the array on its shards, filled with `value`."""
        fill = self.on_devices(functools.partial(self._full_shard, value), (), self.spec)
        return jax.jit(fill, out_shardings=self.abstract().sharding)()

    def _full_shard(self, value: float) -> jax.Array:
        if self.huge_pages:
            return cpu.full(self.shard_shape, value, self.layout.dtype)
        return jnp.full(self.shard_shape, value, self.layout.dtype)

    def stretches(self) -> np.ndarray:
        """Returns `int32[shards, 3, pieces]`: the first row, its id, and the step between ids.

        A piece that is not on a shard starts where the next one does, and so covers no row.
        """
        pieces = self.stack.pieces
        stretches = np.zeros((self.num_shards, 3, len(pieces)), np.int32)
        filled = np.zeros(self.num_shards, np.int32)
        for index, piece in enumerate(pieces):
            positions = list(piece.positions)
            stretches[:, 0, index] = filled
            stretches[positions, 1, index] = np.arange(len(positions))
            stretches[positions, 2, index] = len(positions)
            filled[positions] += piece.rows_per_shard
        return stretches

    def initial(self, tables: dict[str, TableSpec], seed: int) -> jax.Array:
        """Creates the array on its shards, with every row's initial value."""
        pieces = self.stack.pieces
        words = np.array([[*table_words(seed, p.table.name), p.start] for p in pieces], np.uint32)
        steps = np.array([tables[p.table.name].scale / 2**23 for p in pieces], np.float32)
        return self._fill(self.stretches(), words, steps)

    @functools.partial(jax.jit, static_argnums=0)
    def _fill(self, stretches: jax.Array, words: jax.Array, steps: jax.Array) -> jax.Array:
        num_lines, lanes = self.shard_shape
        chunk_lines = min(num_lines, 8 * max(1, _ELEMENTS_PER_CHUNK // (8 * lanes)))
        per_line = self.layout.rows_per_line

        def fill_shard(stretches: jax.Array, words: jax.Array, steps: jax.Array) -> jax.Array:
            first_rows, first_ids, strides = stretches[0]

            def fill_chunk(index: jax.Array, shard: jax.Array) -> jax.Array:
                line = jnp.minimum(index * chunk_lines, num_lines - chunk_lines)
                rows = line * per_line + jnp.arange(chunk_lines * per_line, dtype=jnp.int32)
                piece = jnp.searchsorted(first_rows, rows, side="right") - 1
                ids = first_ids[piece] + (rows - first_rows[piece]) * strides[piece]
                a, b, start = words[piece].T[:, :, None]
                columns = start + jnp.arange(self.layout.dim, dtype=jnp.uint32)[None]
                low = ids.astype(jnp.uint32)[:, None]
                values = hashed_values(a, b, low, jnp.zeros_like(low), columns, steps[piece, None])
                chunk = self.layout.pack(jnp.asarray(values))
                return jax.lax.dynamic_update_slice_in_dim(shard, chunk, line, axis=0)

            num_chunks = -(-num_lines // chunk_lines)
            return jax.lax.fori_loop(0, num_chunks, fill_chunk, self._full_shard(0))

        in_specs = self.spec, PartitionSpec(), PartitionSpec()
        return self.on_devices(fill_shard, in_specs, self.spec)(stretches, words, steps)

    def read(self, array: jax.Array, shards: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns `float32[n, dim]` rows on the host. Every host must make the same call."""
        return np.asarray(self._read(array, *_padded(shards, rows)))[: len(rows)]

    def write(
        self, array: jax.Array, shards: np.ndarray, rows: np.ndarray, values: np.ndarray
    ) -> jax.Array:
        """Sets distinct rows in place, consuming `array`. Every host must make the same call."""
        return self._write(array, *_padded(shards, rows, values))

    @functools.partial(jax.jit, static_argnums=0)
    def _read(self, array: jax.Array, shards: jax.Array, rows: jax.Array) -> jax.Array:
        def read_shard(shard: jax.Array, shards: jax.Array, rows: jax.Array) -> jax.Array:
            values = self.layout.read(shard, self._own_rows(shards, rows))
            return jax.lax.psum(values, MODEL) if self.is_sharded else values

        everywhere = PartitionSpec()
        in_specs = self.spec, everywhere, everywhere
        return self.on_devices(read_shard, in_specs, everywhere)(array, shards, rows)

    @functools.partial(jax.jit, static_argnums=0, donate_argnums=1)
    def _write(self, array: jax.Array, *arguments: jax.Array) -> jax.Array:
        def write_shard(shard: jax.Array, arguments: tuple[jax.Array, ...]) -> jax.Array:
            shards, rows, values = arguments
            return self.layout.write(shard, self._own_rows(shards, rows), values)

        in_specs = self.spec, PartitionSpec()
        return self.on_devices(write_shard, in_specs, self.spec)(array, arguments)

    def _own_rows(self, shards: jax.Array, rows: jax.Array) -> jax.Array:
        return jnp.where(shards == (jax.lax.axis_index(MODEL) if self.is_sharded else 0), rows, -1)


def _padded(shards: np.ndarray, rows: np.ndarray, *values: np.ndarray) -> list[np.ndarray]:
    """Pads to a power of two, at least 256, with rows of no shard, so that few sizes compile."""
    extra = max(256, 1 << (len(rows) - 1).bit_length()) - len(rows)
    return [
        *(np.pad(each.astype(np.int32), (0, extra), constant_values=-1) for each in (shards, rows)),
        *(np.pad(each, ((0, extra), (0, 0))) for each in values),
    ]
