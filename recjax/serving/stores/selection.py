"""Finds the store that a URL names, and fills it."""

import os
from collections.abc import Iterator

import numpy as np

from recjax.errors import InputError
from recjax.serving.errors import StoreError
from recjax.serving.folder import Export
from recjax.serving.records import record_type
from recjax.serving.stores.interface import Reader, Store, row_keys
from recjax.serving.stores.memory import MemoryReader

MEMORY = "memory"

_WRITE_TIMEOUT_S = 30
_BYTES_PER_WRITE, _ROWS_PER_WRITE = 2**22, 2**14


def find_store(url: str, timeout_s: float = _WRITE_TIMEOUT_S) -> Store | None:
    """Returns the store at `url`, not yet connected to, or `None` for `memory`."""
    scheme, _, path = url.partition(":")
    try:
        if url == MEMORY:
            return None
        if scheme == "rocksdb" and "@" not in path.partition("//")[2].partition("/")[0]:
            from recjax.serving.stores.rocksdb import RocksDBStore

            return RocksDBStore(path.removeprefix("//"))
        if scheme in ("redis", "rediss", "unix"):
            from recjax.serving.stores.redis import RedisStore

            return RedisStore(url, timeout_s)
    except ImportError as error:
        extra = "rocksdb" if scheme == "rocksdb" else "redis"
        raise InputError(
            f"This store needs the package {error.name}. Install it, or recjax[{extra}]."
        ) from error
    # The URL is not shown: it may hold a password anywhere.
    raise InputError("A store is memory, rocksdb:PATH or redis://HOST:PORT; this one is none.")


def open_reader(export: Export, url: str, timeout_s: float) -> Reader:
    store = find_store(url, timeout_s)
    return MemoryReader(export) if store is None else store.open(export)


def fill_store(model: str | os.PathLike[str], store: str) -> None:
    """Copies an export's rows into a store, beside any other models', a chunk at a time.

    Predictors can open the model there once all rows are written. Filling again is safe, also
    while the model is served, and restores lost rows. `memory` needs no filling. Of the
    exports that a delta stands on, only those that the store lacks are copied.
    """
    *earlier, export = Export.open(model).chain
    if found := find_store(store):
        for each in [*(each for each in earlier if not _holds(found, each)), export]:
            found.fill(each, _chunks(each, MemoryReader(each)))


def _holds(store: Store, export: Export) -> bool:
    try:
        store.open(export).close()
    except StoreError:  # If the store is down, filling it says so.
        return False
    return True


def remove_from_store(model: str | os.PathLike[str], store: str) -> None:
    """Deletes an export's rows from a store. Only the export's manifest is needed.

    The deltas that stand on it need its rows, so remove those first.
    """
    if (found := find_store(store)) is None:
        raise InputError("The memory store is the export itself. Delete its folder instead.")
    found.remove(Export.open(model))


def _chunks(export: Export, reader: Reader) -> Iterator[tuple[list[bytes], list[bytes]]]:
    for table, first in zip(export.contents.tables, export.first_rows, strict=False):
        size = record_type(export.contents.dtype, table.dim).itemsize
        step = min(max(_BYTES_PER_WRITE // size, 1), _ROWS_PER_WRITE)
        for start in range(0, table.num_rows, step):
            rows = first + np.arange(start, min(start + step, table.num_rows))
            yield row_keys(rows), np.frombuffer(reader.read(rows), f"V{size}").tolist()
