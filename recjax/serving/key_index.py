"""Finds the row of a hash table's key, in files that are searched as they lie on disk.

It is the transform's vocabulary search, which gives a key's rank by hash, and then `rows.npy`,
which gives the row of each rank. So it needs no native code and no time to load. And since every
key is known here, a store that lacks a row has lost it.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import IO

import numpy as np

from recjax.data.conversion import hashing
from recjax.data.fitted import vocabulary
from recjax.serving.folder import Export, Table, load_array, start_array
from recjax.storage import Path

UNKNOWN = -1
"""The row of a key that a table does not have."""

_FOLDER = "index"
_KEYS_PER_SORT = 2**25
_KEYS_PER_READ = 2**20


def write(folder: Path, tables: Sequence[Table]) -> None:
    """Indexes the hash tables in `folder`, whose keys are written."""
    (folder / _FOLDER).mkdir()
    size = sum(table.num_rows + 1 for table in tables)
    with start_array(folder / _FOLDER / "rows.npy", np.dtype("<i8"), (size,)) as rows:
        vocabulary.write(
            folder / _FOLDER,
            ((t.num_rows + 1, _rising_hashes(folder / t.folder, rows)) for t in tables),
        )


def _rising_hashes(table: Path, rows_file: IO[bytes]) -> Iterator[np.ndarray]:
    """Yields a table's hashes in order and writes their rows, sorting one range at a time."""
    keys = load_array(table / "keys.npy")
    rows_file.write(np.array(UNKNOWN, "<i8").tobytes())
    num_ranges = -(-len(keys) // _KEYS_PER_SORT)
    for number in range(num_ranges):
        parts = []
        for start in range(0, len(keys), _KEYS_PER_READ):
            leading = hashing.mix(keys[start : start + _KEYS_PER_READ]) >> 32
            parts.append(start + np.flatnonzero((leading * num_ranges) >> 32 == number))
        rows = np.concatenate(parts)
        hashes = hashing.mix(keys[rows])
        order = hashes.argsort()
        rows_file.write(rows[order].astype("<i8").tobytes())
        yield hashes[order]


class KeyIndex:
    """The index of an export's hash tables, which are numbered in the manifest's order."""

    def __init__(self, export: Export) -> None:
        sizes = [table.num_rows + 1 for table in export.contents.tables if table.hashed]
        self._rows = export.array(f"{_FOLDER}/rows.npy")
        for name in export.contents.files:
            if name.startswith(f"{_FOLDER}/") and name.endswith(".bin"):
                export.file(name)
        self._ranks = vocabulary.Vocabularies(export.path / _FOLDER, sizes)
        self._firsts = np.array(list(itertools.accumulate(sizes, initial=0)))

    def find(self, tables: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the rows, or `UNKNOWN`, of `int64[lines, n]` keys in `tables[line]`."""
        places = self._ranks.lookup(tables, keys) + self._firsts[tables, None]
        return self._rows.take(places)
