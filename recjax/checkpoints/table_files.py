"""The files of resident static tables: chunks of rows that are known by table, id and column.

Each host writes the shards that it holds, without their stacking, packing and padding. These are
not Orbax arrays, whose chunks must divide a shard evenly and have no checksum: another mesh could
not read part of a shard of a prime number of rows, and a changed byte would go unnoticed.
"""

import collections
import dataclasses
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.storage import Storage
from recjax.errors import InputError
from recjax.storage import Path, commit_file, manifest

_INDEX = manifest.Format("complete")
_VALUES_PER_CHUNK = 2**21
_NUM_THREADS = 4


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Little-endian `dtype[count, width]`: the ids `first_id + stride * i`, from `column` on.

    Attributes:
        state: The name of an optimizer state, or `None` for the rows themselves.
    """

    table: str
    state: str | None
    first_id: int
    stride: int
    count: int
    column: int
    width: int
    file: str
    offset: int
    crc32: int
    dtype: str = "float32"

    def ids(self) -> np.ndarray:
        return self.first_id + self.stride * np.arange(self.count)


def stack_arrays(
    embed: EmbeddingCollection, row_optimizer: RowOptimizer, index: int
) -> Iterator[tuple[str | None, Storage, nnx.Variable]]:
    """Yields a stack's rows, under `None`, and then each of their optimizer states."""
    stacked = embed.stacks[index]
    yield None, stacked.storage, embed.tables[index]
    names = [spec.name for spec in stacked.rule.state_specs]
    # A pool's tags, which have no name, follow from its keys.
    yield from zip(names, stacked.state_storages, row_optimizer.states[index], strict=False)


def position_of(shard: jax.Shard, storage: Storage) -> int:
    """Returns a shard's position along the `model` axis; 0 in a replicated stack."""
    return (shard.index[0].start or 0) // storage.shard_shape[0]


class Snapshot:
    """A copy, in host memory, of the shards that this host saves. Of replicas, one is saved.

    Args:
        is_final: No step follows until it is written, so a CPU's shards need no copy.
    """

    def __init__(
        self, embed: EmbeddingCollection, row_optimizer: RowOptimizer, *, is_final: bool = False
    ) -> None:
        def fetch(array: jax.Array) -> np.ndarray:
            return np.asarray(array) if is_final else copy_to_host(array)

        found = [
            (f"{index}-{which}-{position_of(shard, storage)}.bin", name, storage, shard)
            for index in range(len(embed.stacks))
            if index not in embed.dynamic_stacks
            for which, (name, storage, variable) in enumerate(
                stack_arrays(embed, row_optimizer, index)
            )
            for shard in variable.get_value().addressable_shards
            if shard.replica_id == 0
        ]
        for *_, shard in found:
            shard.data.copy_to_host_async()
        self._shards = {
            file: (name, storage, position_of(shard, storage), fetch(shard.data))
            for file, name, storage, shard in found
        }

    def write(self, folder: Path) -> None:
        """Writes the files and this host's index, once, from any thread.

        Raises:
            FloatingPointError: With a table's name, if it holds NaN or infinity.
        """
        with ThreadPoolExecutor(_NUM_THREADS) as pool:
            written = pool.map(self._write_shard, [folder / file for file in self._shards])
            chunks = [vars(chunk) for some in written for chunk in some]
        _INDEX.write(_index(folder, jax.process_index()), {"chunks": chunks})

    def _write_shard(self, path: Path) -> list[Chunk]:
        name, storage, position, stored = self._shards.pop(path.name)
        width, chunks, offset = int(storage.layout.dim), [], 0
        rows = stored.reshape(-1, storage.layout.padded_dim)[:, :width]
        # A power of four, which restoring pads to.
        size = 4 ** (max(_VALUES_PER_CHUNK // width, 1).bit_length() - 1 >> 1)
        with commit_file(path) as file:
            for piece in (each for each in storage.stack.pieces if position in each.positions):
                table, rank = piece.table.name, piece.positions.index(position)
                ids = range(rank, piece.table.num_rows, len(piece.positions))
                own = rows[piece.offsets[rank] :][: len(ids)]
                for start in range(0, len(ids), size):
                    values = np.ascontiguousarray(own[start : start + size])
                    if not np.isfinite(values).all():
                        raise FloatingPointError(table)
                    file.write(data := values.view(np.uint8).data.cast("B"))  # type: ignore[arg-type]
                    place = ids[start], ids.step, len(values), piece.start, width
                    stamp = offset, zlib.crc32(data), storage.layout.dtype
                    chunks.append(Chunk(table, name, *place, path.name, *stamp))
                    offset += len(data)
        return chunks


def copy_to_host(array: jax.Array) -> np.ndarray:
    """Returns the values of an array on one device, in memory that later steps leave alone."""
    # On a CPU, `asarray` is a view of the buffer that the next step updates in place.
    (device,) = array.devices()
    return np.array(array) if device.platform == "cpu" else np.asarray(array)


def read_index(folder: Path, num_hosts: int) -> list[Chunk]:
    """Returns the chunks that all hosts wrote."""

    def read(host: int) -> list[Chunk]:
        content = _INDEX.read(_index(folder, host)).content
        return [Chunk(**each) for each in content["chunks"]]

    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        return [chunk for some in pool.map(read, range(num_hosts)) for chunk in some]


def read_chunks(folder: Path, chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, np.ndarray]]:
    """Yields each chunk with its checked values, reading a few ahead."""
    ahead: collections.deque[Future[tuple[Chunk, np.ndarray]]] = collections.deque()
    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        for chunk in chunks:
            ahead.append(pool.submit(_read_chunk, folder / chunk.file, chunk))
            if len(ahead) > _NUM_THREADS:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)


def _read_chunk(path: Path, chunk: Chunk) -> tuple[Chunk, np.ndarray]:
    dtype = jnp.dtype(chunk.dtype)
    with path.open() as file:
        file.seek(chunk.offset)
        data = file.read(size := dtype.itemsize * chunk.count * chunk.width)
    if len(data) != size or zlib.crc32(data) != chunk.crc32:
        raise InputError(f"{path} is damaged: rows of table {chunk.table!r} have changed.")
    values = np.frombuffer(data, dtype).astype(np.float32, copy=False)
    return chunk, values.reshape(chunk.count, chunk.width)


def _index(folder: Path, host: int) -> Path:
    return folder / f"host-{host}.json"
