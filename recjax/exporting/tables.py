"""Writes an export's tables, whole or as what has changed, and reads those of a chain."""

import contextlib
import dataclasses
import functools
import shutil
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np

from recjax.serving import folder, records
from recjax.serving.folder import Export, Table
from recjax.serving.records import DType
from recjax.storage import Path

Chunks = Iterable[tuple[np.ndarray, np.ndarray]]
"""Ascending keys and their records."""

_BYTES_PER_CHUNK = 2**24


class StoredTable:
    """One table as an export and those that it stands on hold it."""

    def __init__(self, export: Export, index: int) -> None:
        self.table = export.contents.tables[index]
        self._kind = records.record_type(export.contents.dtype, self.table.dim)
        self._layers = [
            {
                name: each.array(f"{self.table.folder}/{name}.npy")
                for name in ("keys", *(self._kind.names or ()), *["removed"] * bool(each.parent))
            }
            for each in export.chain
        ]

    @functools.cached_property
    def keys(self) -> np.ndarray:
        """All that have a row, ascending."""
        keys = self._layers[0]["keys"]
        for layer in self._layers[1:]:
            keys = np.delete(keys, keys.searchsorted(layer["removed"]))
            places, is_known = _find(keys, layer["keys"])
            keys = np.insert(keys, places[~is_known], layer["keys"][~is_known])
        return keys

    def read(self, keys: np.ndarray) -> np.ndarray:
        """Returns the latest records of keys that have a row."""
        found = np.zeros(len(keys), self._kind)
        for layer in self._layers:
            places, is_held = _find(layer["keys"], keys)
            held = places[is_held]
            for name in self._kind.names or ():
                field = found[name]
                field[is_held] = layer[name][held]
        return found

    def chunks(self) -> Chunks:
        step = max(_BYTES_PER_CHUNK // self._kind.itemsize, 1)
        for start in range(0, len(self.keys), step):
            keys = self.keys[start : start + step]
            yield keys, self.read(keys)


def write_whole(path: Path, table: Table, dtype: DType, chunks: Chunks) -> Table:
    """Writes all `table.num_rows` rows into the table's folder in `path`."""
    count, fields = 0, _fields(dtype, table.dim)
    (path / table.folder).mkdir()
    with contextlib.ExitStack() as stack:
        files = [
            stack.enter_context(_start(path / table.folder, name, kind, table.num_rows))
            for name, kind in fields.items()
        ]
        for keys, rows in chunks:
            for file, data in zip(files, _columns(keys, rows), strict=True):
                file.write(data)
            count += len(keys)
        assert count == table.num_rows
    return table


def write_changes(
    path: Path, table: Table, dtype: DType, chunks: Chunks, before: StoredTable
) -> Table:
    """Writes the rows that `before` lacks or holds otherwise, and the keys that only it has."""
    count, fields, stays = 0, _fields(dtype, table.dim), np.zeros(len(before.keys), bool)
    (path / table.folder).mkdir()
    with contextlib.ExitStack() as stack:
        # A `.npy` file begins with its length, which is known only at the end.
        spools = [stack.enter_context(tempfile.TemporaryFile()) for _ in fields]
        for keys, rows in chunks:
            places, is_known = _find(before.keys, keys)
            stays[places[is_known]] = True
            as_bytes = f"V{rows.itemsize}"
            differs = ~is_known | (before.read(keys).view(as_bytes) != rows.view(as_bytes))
            for spool, data in zip(spools, _columns(keys[differs], rows[differs]), strict=True):
                spool.write(data)
            count += int(differs.sum())
        for spool, (name, kind) in zip(spools, fields.items(), strict=True):
            spool.seek(0)
            with _start(path / table.folder, name, kind, count) as file:
                shutil.copyfileobj(spool, file)
    removed = before.keys[~stays]
    with _start(path / table.folder, "removed", fields["keys"], len(removed)) as file:
        file.write(removed.tobytes())
    return dataclasses.replace(
        table, num_rows=count, num_removed=len(removed), rows_in_chain=table.num_rows
    )


def _find(ascending: np.ndarray, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Returns where each key belongs in `ascending`, and whether it is there."""
    places = ascending.searchsorted(keys)
    if not len(ascending):
        return places, np.zeros(len(keys), bool)
    return places, ascending.take(places, mode="clip") == keys


def _fields(dtype: DType, dim: int) -> dict[str, np.dtype]:
    kind = records.record_type(dtype, dim)
    return {"keys": np.dtype("<i8")} | {name: kind[name] for name in kind.names or ()}


def _columns(keys: np.ndarray, rows: np.ndarray) -> Iterator[bytes]:
    yield keys.astype("<i8").tobytes()
    yield from (rows[name].tobytes() for name in rows.dtype.names or ())


def _start(path: Path, name: str, kind: np.dtype, count: int) -> contextlib.AbstractContextManager:
    return folder.start_array(path / f"{name}.npy", kind.base, (count, *kind.shape))
