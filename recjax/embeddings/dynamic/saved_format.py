"""The files of saved hash and offloaded tables: `part-N.bin` and `part-N.json` for each owner.

The first is a run of chunks, each an array of little-endian records. The second, written last, is
a `Part`. Keys identify rows; row numbers and slots only let the same mesh resume bit for bit.
"""

import contextlib
import dataclasses
import functools
import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import pydantic

from recjax.embeddings.dynamic.narrow_values import narrowed, num_narrow, widened
from recjax.embeddings.dynamic.vocabulary import RECORD
from recjax.embeddings.initial_values import initial_rows
from recjax.errors import InputError
from recjax.storage import Format, Path

CHUNK_BYTES = 2**23
_INDEX = Format("complete", [lambda content: content["part"]])


def row_record(width: int, num_narrow: int = 0) -> np.dtype:
    """Returns the record of a key that has a row. That of any other key is `vocabulary.RECORD`."""
    values = ("<u2", (2 * width - num_narrow,)) if num_narrow else ("<f4", (width,))
    return np.dtype([*RECORD.descr, ("slot", "<i4"), ("last_used", "<i4"), ("values", *values)])


@dataclasses.dataclass(frozen=True)
class Chunk:
    offset: int
    count: int
    crc32: int


@dataclasses.dataclass(frozen=True)
class SavedTable:
    """One owner's keys of a table. A static table's other ids still have their initial values.

    Attributes:
        states: The width of each optimizer state, in the order in which they follow the row.
        rows: The keys that have a row.
        waiting: The keys that are not yet admitted.
        dtype: Of the row among a record's values.
    """

    kind: str
    vocabulary_size: int
    embedding_dim: int
    states: dict[str, int]
    seed: int
    init_scale: float
    step: int
    rows: list[Chunk] = dataclasses.field(default_factory=list)
    waiting: list[Chunk] = dataclasses.field(default_factory=list)
    dtype: str = "float32"

    @property
    def width(self) -> int:
        return self.embedding_dim + sum(self.states.values())

    @property
    def num_narrow(self) -> int:
        return num_narrow(self.dtype, self.embedding_dim)

    @property
    def record(self) -> np.dtype:
        return row_record(self.width, self.num_narrow)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """Returns `float32[n, width]` values as records hold them."""
        return narrowed(values, self.num_narrow) if self.num_narrow else values

    def values(self, records: np.ndarray) -> np.ndarray:
        """Undoes `stored`."""
        return widened(records["values"], self.num_narrow) if self.num_narrow else records["values"]

    def initial_chunks(self, name: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields all ids of a static table, and the rows that they started with."""
        size = max(1, CHUNK_BYTES // self.record.itemsize)
        for start in range(0, self.vocabulary_size, size):
            ids = np.arange(start, min(start + size, self.vocabulary_size))
            dim, scale = self.embedding_dim, self.init_scale
            rows = initial_rows(self.seed, name, ids, dim=dim, scale=scale)
            yield ids, rows.astype(jnp.dtype(self.dtype)).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class SavedPool:
    members: list[str]
    cache_fraction: float
    capacity: int
    row_limit: int
    clock: int


@dataclasses.dataclass(frozen=True)
class Part:
    owner: int
    num_owners: int
    counts: dict[str, int]
    pools: list[SavedPool]
    tables: dict[str, SavedTable]

    def data_path(self, folder: Path) -> Path:
        return folder / f"part-{self.owner}.bin"

    def write_index(self, folder: Path) -> None:
        _INDEX.write(folder / f"part-{self.owner}.json", dataclasses.asdict(self))

    def read(self, folder: Path, chunks: Sequence[Chunk], record: np.dtype) -> Iterator[np.ndarray]:
        """Yields the records of each chunk, once its checksum is right."""
        path = self.data_path(folder)
        with path.open() as file:
            for chunk in chunks:
                file.seek(chunk.offset)
                data = file.read(chunk.count * record.itemsize)
                if zlib.crc32(data) != chunk.crc32:
                    raise InputError(f"{path} is damaged: its bytes from {chunk.offset} on.")
                yield np.frombuffer(data, record)


def read_parts(folder: Path) -> list[Part]:
    """Returns the part of every owner."""
    first = _read_part(folder / "part-0.json")
    return [first, *(_read_part(folder / f"part-{i}.json") for i in range(1, first.num_owners))]


def _read_part(path: Path) -> Part:
    try:
        content = _INDEX.read(path).content
    except InputError:
        if not (upgraded := _version_1(path)):
            raise
        content = upgraded
    return pydantic.TypeAdapter(Part).validate_python(content)


def _version_1(path: Path) -> dict[str, Any] | None:
    """Returns the upgraded content of a sound index of version 1, which had its own header."""
    with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
        stored = json.loads(path.read_bytes())
        if stored["crc32"] == zlib.crc32(json.dumps(stored["part"]).encode()):
            return functools.reduce(lambda each, upgrade: upgrade(each), _INDEX.upgrades, stored)
    return None
