"""Puts saved rows onto this host's shards, a chunk at a time."""

import functools
import math
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from recjax.checkpoints.table_files import Chunk, position_of, stack_arrays
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.sharding.plan import Piece


class RowWriter:
    """Writes to static tables in place. They must not be used inside the `with` block.

    Unlike `write_rows` it involves no other host, so each reads only the chunks that it `wants`.
    """

    def __init__(self, embed: EmbeddingCollection, row_optimizer: RowOptimizer) -> None:
        self._embed = embed
        self._pieces = functools.cache(lambda table: list(embed.pieces(table)))
        self._arrays = {
            (index, name): (storage, variable)
            for index in range(len(embed.stacks))
            if index not in embed.dynamic_stacks
            for name, storage, variable in stack_arrays(embed, row_optimizer, index)
        }
        # For each array and position, the buffers of its replicas on this host.
        self._buffers: dict[tuple[int, str | None], dict[int, list[jax.Array]]] = {}
        for key, (storage, variable) in self._arrays.items():
            by_position = self._buffers[key] = {}
            for shard in variable.get_value().addressable_shards:
                by_position.setdefault(position_of(shard, storage), []).append(shard.data)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for key, (storage, variable) in self._arrays.items():
            form = storage.abstract()
            buffers = [each for replicas in self._buffers[key].values() for each in replicas]
            variable.set_value(
                jax.make_array_from_single_device_arrays(form.shape, form.sharding, buffers)
            )

    def wants(self, chunk: Chunk) -> bool:
        """Whether a chunk can have values for this host. An offloaded table's are for all."""
        pieces = self._pieces(chunk.table)
        return not pieces or any(
            (rank - chunk.first_id) % math.gcd(chunk.stride, len(piece.positions)) == 0
            for index, piece in pieces
            if piece.start < chunk.column + chunk.width and chunk.column < piece.stop
            for rank, _ in self._replicas(index, chunk.state, piece)
        )

    def write(
        self, table: str, name: str | None, ids: np.ndarray, column: int, values: np.ndarray
    ) -> None:
        """Sets the columns from `column` on of distinct `ids`: of the rows, or of a named state."""
        if not self._pieces(table):
            self._write_offloaded(table, name, ids, column, values)
        for index, piece in self._pieces(table):
            layout = self._arrays[index, name][0].layout
            start = max(column, piece.start)
            stop = min(column + values.shape[1], piece.start + layout.dim)
            if start >= stop:
                continue
            rows, ranks = np.divmod(ids.astype(np.int32), len(piece.positions))
            columns = values[:, start - column : stop - column]
            for rank, replicas in self._replicas(index, name, piece):
                if not (is_own := ranks == rank).any():
                    continue
                own = slice(None) if is_own.all() else is_own
                padded = _padded(rows[own] + piece.offsets[rank], columns[own])
                replicas[:] = [
                    _set(each, *padded, start - piece.start, layout) for each in replicas
                ]
                jax.block_until_ready(replicas)  # Or chunks would pile up in memory.

    def _replicas(
        self, index: int, name: str | None, piece: Piece
    ) -> list[tuple[int, list[jax.Array]]]:
        own = self._buffers[index, name].items()
        return [(piece.positions.index(at), each) for at, each in own if at in piece.positions]

    def _write_offloaded(
        self, table: str, name: str | None, ids: np.ndarray, column: int, values: np.ndarray
    ) -> None:
        dynamic = self._embed.dynamic
        assert dynamic is not None
        whole = dynamic.read(table, name, ids)
        whole[:, column : column + values.shape[1]] = values
        dynamic.write(table, name, ids, whole)


def _padded(rows: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Pads to a power of four, at least 1024, with rows that are dropped, so few sizes compile."""
    extra = max(1024, 4 ** math.ceil((len(rows) - 1).bit_length() / 2)) - len(rows)
    return np.pad(rows, (0, extra), constant_values=-1), np.pad(values, ((0, extra), (0, 0)))


@functools.partial(jax.jit, static_argnums=4, donate_argnums=0)
def _set(
    shard: jax.Array, rows: jax.Array, values: jax.Array, column: jax.Array, layout: RowLayout
) -> jax.Array:
    if values.shape[1] < layout.dim:
        old = layout.read(shard, rows)
        values = jax.lax.dynamic_update_slice_in_dim(old, values, jnp.int32(column), axis=1)
    return layout.write(shard, rows, values)
