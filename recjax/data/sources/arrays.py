"""NumPy files: an .npz of one array a column, DLRM's processed .npz, and TorchRec's days.

The last two name no columns, and give the config's dense and categorical ones in order.
"""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from recjax.data.sources import columns, streams
from recjax.data.sources.chunk import Chunk, File, Piece, Request, by_row
from recjax.errors import InputError
from recjax.storage import Path

DENSE, NPZ = "_dense.npy", ".npz"
_LABELS, _SPARSE, _MULTI_HOT = "_labels.npy", "_sparse.npy", "_sparse_multi_hot.npz"
COMPANIONS = (_LABELS, _SPARSE, _MULTI_HOT)


def read_npz(file: File, request: Request) -> Iterator[Chunk]:
    where = str(file.path)
    with _reading(where, "as NumPy arrays"), contextlib.ExitStack() as stack:
        members = zipfile.ZipFile(stack.enter_context(file.path.open())).namelist()
        names = [name.removesuffix(".npy") for name in members]
        if {"X_int", "X_cat"} & set(names):
            yield from _read([(where, name) for name in ("y", "X_int", "X_cat")], False, request)
            return
        found = request.match(names, where, file.constants)
        arrays = {name: _Array(where, names[i], stack, "biufUSMm") for name, i in found.items()}
        if len(sizes := {array.num_rows for array in arrays.values()}) != 1:
            raise ValueError(f"its arrays have {sorted(sizes)} rows")
        size, step = sizes.pop(), request.chunk_rows
        batches = (
            pa.record_batch({k: _column(v.read(i, min(step, size - i))) for k, v in arrays.items()})
            for i in range(0, size, step)
        )
        yield from columns.of_batches(batches, {name: (name,) for name in found}, file, request)


def day_files(path: Path, request: Request) -> list[Path]:
    """Returns the labels, dense values and ids of the day whose dense values `path` holds."""
    stem = str(path).removesuffix(DENSE)
    bags = any(column.bag_size > 1 for column in request.schema.sparse)
    choices = [Path(stem + end) for end in (_SPARSE, _MULTI_HOT)[:: -1 if bags else 1]]
    ids = next((choice for choice in choices if choice.exists()), choices[0])
    files = [Path(stem + _LABELS), path, ids]
    for file in files:
        if not file.exists():
            raise InputError(f"{path} is one part of a TorchRec day, and {file} is missing.")
    return files


def day_piece(files: list[Path], request: Request) -> Piece:
    members: list[tuple[str, str | None]] = [(str(file), None) for file in files]
    if files[2].suffix == ".npz":
        count = sum(not column.crossed for column in request.schema.sparse)
        members[2:] = [(str(files[2]), str(i)) for i in range(count)]
    return functools.partial(_read, members, True)


class _Array:
    """A stored array, read some rows at a time."""

    def __init__(
        self, path: str, member: str | None, stack: contextlib.ExitStack, kinds: str = "biuf"
    ):
        file: IO[bytes] = stack.enter_context(Path(path).open())
        if member is not None:
            file = stack.enter_context(zipfile.ZipFile(file).open(member + ".npy"))  # noqa: SIM115
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, self._by_column, self._dtype = header(file)
        if self._dtype.kind not in kinds or not shape:
            raise ValueError(f"{member or path} is not an array of numbers or texts")
        self.num_rows, self.width = shape[0], math.prod(shape[1:])
        if self._by_column and member is not None:  # Seeking in an archive starts it over.
            packed, file = file, stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
            shutil.copyfileobj(packed, file)
            file.seek(0)
        self._file, self._start = file, file.tell()

    def read(self, start: int, count: int) -> np.ndarray:
        """Returns `[count, width]`. Calls must follow on from each other."""
        size = self._dtype.itemsize
        if not self._by_column:
            data = self._file.read(count * self.width * size)
            return np.frombuffer(data, self._dtype).reshape(count, self.width)
        rows = np.empty((self.width, count), self._dtype)
        for column in range(self.width):
            self._file.seek(self._start + (column * self.num_rows + start) * size)
            rows[column] = np.frombuffer(self._file.read(count * size), self._dtype, count)
        return rows.T


def _read(members: list, logged: bool, request: Request) -> Iterator[Chunk]:
    schema, where = request.schema, members[1][0]
    dense_names = [column.name for column in schema.dense]
    id_names = [column.column for column in schema.sparse if not column.crossed]
    with _reading(where, "as DLRM's .npz or a TorchRec day"), contextlib.ExitStack() as stack:
        arrays = [_Array(path, member, stack) for path, member in members]
        labels, dense, *ids = arrays
        bags = members[2][1] == "0"
        found = (labels.width, dense.width, len(ids) if bags else ids[0].width)
        if found != (1, len(dense_names), len(id_names)):
            raise ValueError(
                f"it has {found} label, dense and categorical columns, and the config "
                f"{(1, len(dense_names), len(id_names))}"
            )
        if len({array.num_rows for array in arrays}) > 1:
            raise ValueError(f"its arrays have {[array.num_rows for array in arrays]} rows")
        names = [schema.label, *dense_names, *id_names]
        distinct = list(dict.fromkeys(names))
        wanted = {name: distinct[i] for name, i in request.match(distinct, where).items()}
        step = max(request.chunk_bytes // (8 * sum(array.width for array in arrays)), 1)
        for start in range(0, labels.num_rows, step):
            parts = [array.read(start, min(step, labels.num_rows - start)) for array in arrays]
            values = [pa.array(c) for part in parts[: 2 if bags else 3] for c in part.T]
            values += [_bags(part) for part in parts[2:] if bags]
            named = dict(zip(names, values, strict=True))
            yield Chunk({k: named[v] for k, v in wanted.items()}, by_row(where, start), 0, logged)


def _reading(where: str, form: str) -> contextlib.AbstractContextManager[None]:
    return streams.reading(f"Cannot read {where} {form}", "Save it again.", ValueError, KeyError)


def _column(rows: np.ndarray) -> pa.Array:
    return pa.array(rows[:, 0]) if rows.shape[1] == 1 else _bags(rows)


def _bags(ids: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel())
