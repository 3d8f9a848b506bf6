"""NumPy files: DLRM's processed .npz, and TorchRec's days with or without MLPerf's bags.

They name no columns, so theirs are taken as the config's dense and categorical ones, in order.
"""

import contextlib
import functools
import math
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from typing import IO

import numpy as np
import pyarrow as pa

from recjax.data.sources.chunk import Chunk, Piece, Request, by_row
from recjax.errors import InputError
from recjax.storage import Path

DENSE = "_dense.npy"
_LABELS, _SPARSE, _MULTI_HOT = "_labels.npy", "_sparse.npy", "_sparse_multi_hot.npz"
COMPANIONS = (_LABELS, _SPARSE, _MULTI_HOT)


def dlrm_piece(path: Path) -> Piece:
    return functools.partial(_read, [(str(path), name) for name in ("y", "X_int", "X_cat")], False)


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

    def __init__(self, path: str, member: str | None, stack: contextlib.ExitStack):
        file: IO[bytes] = stack.enter_context(Path(path).open())
        if member is not None:
            file = stack.enter_context(zipfile.ZipFile(file).open(member + ".npy"))  # noqa: SIM115
        old = np.lib.format.read_magic(file) == (1, 0)
        header = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, self._by_column, self._dtype = header(file)
        if self._dtype.kind not in "biuf" or not shape:
            raise ValueError(f"{member or path} is not an array of numbers")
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
    try:
        with contextlib.ExitStack() as stack:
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
            request.match(list(dict.fromkeys(names)), where)
            step = max(request.chunk_bytes // (8 * sum(array.width for array in arrays)), 1)
            for start in range(0, labels.num_rows, step):
                parts = [array.read(start, min(step, labels.num_rows - start)) for array in arrays]
                columns = [pa.array(c) for part in parts[: 2 if bags else 3] for c in part.T]
                columns += [_bags(part) for part in parts[2:] if bags]
                yield Chunk(dict(zip(names, columns, strict=True)), by_row(where, start), 0, logged)
    except InputError:
        raise
    except (ValueError, KeyError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(
            f"Cannot read {where} as DLRM's processed .npz or a TorchRec day: {error}."
        ) from error


def _bags(ids: np.ndarray) -> pa.Array:
    return pa.LargeListArray.from_arrays(np.arange(len(ids) + 1) * ids.shape[1], ids.ravel())
