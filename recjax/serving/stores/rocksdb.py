"""A RocksDB folder as a store, through the rocksdict package."""

import contextlib
import os
import threading
import weakref
from collections.abc import Iterable, Iterator
from typing import cast

import numpy as np
import rocksdict

from recjax.errors import InputError
from recjax.serving.errors import StoreUnavailableError
from recjax.serving.folder import Export
from recjax.serving.stores.interface import joined, model_name, row_keys, wrong_model

_MARK = b"complete:"
_READERS: "weakref.WeakSet[RocksDBReader]" = weakref.WeakSet()
_OPENING = threading.Lock()


def _prefix(export: Export) -> bytes:
    return f"{model_name(export)}:".encode()


def _mark(export: Export) -> bytes:
    return _MARK + model_name(export).encode()


@contextlib.contextmanager
def _typed_errors(name: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if type(error) is not Exception:  # The one class that rocksdict raises for RocksDB.
            raise
        raise StoreUnavailableError(f"{name} cannot be used: {error}") from error


class RocksDBStore:
    """See `interface.Store`. One process at a time may write, while any number read."""

    def __init__(self, path: str) -> None:
        if not path:
            raise InputError("The store rocksdb: needs a folder, as in rocksdb:/data/rows.")
        self._path = os.path.abspath(os.path.expanduser(path))
        self._name = f"rocksdb:{self._path}"
        is_other = os.path.isfile(self._path) or (
            os.path.isdir(self._path) and os.listdir(self._path) and not self._exists()
        )
        if is_other:
            raise InputError(f"{self._path} is not a RocksDB. Name one, or a new folder to fill.")

    def open(self, export: Export) -> "RocksDBReader":
        self._require()
        with _OPENING, _typed_errors(self._name):
            database = self._connect(rocksdict.AccessType.read_only())
            if database.get(_mark(export)) is None:
                keys, count = database.keys(from_key=_MARK), 0
                while cast(bytes, next(keys, b"")).startswith(_MARK):
                    count += 1
                raise wrong_model(export, self._name, count)
            # Each connection holds every file open, so a chain of deltas shares the latest.
            for each in _READERS:
                each.move_to(database, self._name)
            _READERS.add(reader := RocksDBReader(database, export, self._name))
        return reader

    def fill(self, export: Export, chunks: Iterable[tuple[list[bytes], list[bytes]]]) -> None:
        prefix = _prefix(export)
        with self._writer() as database:
            for keys, records in chunks:
                batch = rocksdict.WriteBatch(raw_mode=True)
                for key, record in zip(keys, records, strict=True):
                    batch.put(prefix + key, record)
                database.write(batch)
            database.put(_mark(export), b"")

    def remove(self, export: Export) -> None:
        self._require()
        rows = _prefix(export), _prefix(export) + b"\xff"
        with self._writer() as database:
            database.delete(_mark(export))
            database.delete_range(*rows)
            database.compact_range(*rows)

    def _exists(self) -> bool:
        return os.path.exists(os.path.join(self._path, "CURRENT"))

    def _require(self) -> None:
        if not self._exists():
            raise StoreUnavailableError(
                f"{self._name} does not exist. Fill it with "
                "`recjax export --model=DIR --store=URL`."
            )

    def _connect(self, access: rocksdict.AccessType) -> rocksdict.Rdict:
        options = rocksdict.Options(raw_mode=True)
        options.create_if_missing(True)
        # A reader keeps every file open, so those that a later writer deletes stay readable.
        options.set_max_open_files(-1)
        options.set_compression_type(rocksdict.DBCompressionType.none())  # Vectors hardly shrink.
        return rocksdict.Rdict(self._path, options, access_type=access)

    @contextlib.contextmanager
    def _writer(self) -> Iterator[rocksdict.Rdict]:
        with _typed_errors(self._name):
            database = self._connect(rocksdict.AccessType.read_write())
            try:
                yield database
                database.flush()
            finally:
                database.close()


class RocksDBReader:
    """See `interface.Reader`. It sees the database as it was when this process last opened it."""

    def __init__(self, database: rocksdict.Rdict, export: Export, name: str) -> None:
        self._database, self._name = database, name
        self._prefix, self._mark = _prefix(export), _mark(export)

    def read(self, rows: np.ndarray) -> bytes:
        with _typed_errors(self._name):
            found = self._database.get([self._prefix + key for key in row_keys(rows)])
        return joined(cast(list, found), self._name)

    def move_to(self, database: rocksdict.Rdict, name: str) -> None:
        """Takes a later connection to its own store, unless its model has been removed there."""
        if name == self._name and database.get(self._mark) is not None:
            self._database = database

    def close(self) -> None:
        self._name = ""
        vars(self).pop("_database", None)  # The connection closes with its last reader.
