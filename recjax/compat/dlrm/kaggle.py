"""Criteo Kaggle as DLRM preprocesses it, in DLRM's own files.

A missing value is 0, a negative count is 0, and each column's ids are numbered from 0 in order of
first appearance over all rows. The rows are cut into seven days: six to train on, and a last one
whose first half is the test set.
"""

import contextlib
import dataclasses
import filecmp
import io
import pathlib
import tempfile
import zipfile
from collections.abc import Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from recjax.data import Batch, Categorical, DataConfig, read_keys
from recjax.errors import InputError
from recjax.storage import Path

PROCESSED_NAME = "kaggleAdDisplayChallenge_processed.npz"
NUM_DENSE, NUM_TABLES, _NUM_DAYS = 13, 26, 7
_DENSE = tuple(f"I{i + 1}" for i in range(NUM_DENSE))
_SPARSE = tuple(f"C{i + 1}" for i in range(NUM_TABLES))
_ROWS_PER_WRITE = 2**16

# The counts are read as keys, because float32 would round those above 2**24.
_RAW = DataConfig(
    columns=("label", *_DENSE, *_SPARSE),
    categorical=(
        Categorical(_DENSE, type="integer", fill=0),
        Categorical(_SPARSE, type="hex", fill=0),
    ),
)


@dataclasses.dataclass(frozen=True)
class Kaggle:
    """A processed file, with the distinct ids of each column and the rows of each day."""

    path: pathlib.Path
    counts: tuple[int, ...]
    days: tuple[int, ...]

    @property
    def train_rows(self) -> int:
        return sum(self.days[:-1])

    @property
    def test_rows(self) -> int:
        return (self.days[-1] + 1) // 2


def processed_path(raw_file: str, processed_file: str) -> pathlib.Path:
    """Returns the file that was named, or else one beside the raw file and for it alone."""
    if not processed_file:
        stem = _stem(raw_file)
        name = PROCESSED_NAME if stem == "train" else f"{stem}_processed.npz"
        return pathlib.Path(raw_file).parent / name
    if not processed_file.endswith(".npz"):
        raise InputError(f"--processed-data-file={processed_file} must end in .npz.")
    return pathlib.Path(processed_file)


def open_processed(path: pathlib.Path, raw_file: str = "") -> Kaggle:
    """Reads the sizes of a processed file, whether DLRM or `preprocess` wrote it."""
    with _reading(path), zipfile.ZipFile(path) as archive, archive.open("y.npy") as labels:
        np.lib.format.read_magic(labels)
        num_rows = np.lib.format.read_array_header_1_0(labels)[0][0]
        counts = np.lib.format.read_array(archive.open("counts.npy")).tolist()
    days = _even_days(num_rows)
    # Only this file knows the days of rows that DLRM has subsampled.
    if (day_file := _side_file(path, raw_file, "day_count")).exists():
        with _reading(day_file), np.load(day_file) as arrays:
            days = arrays["total_per_file"].tolist()
        if sum(days) != num_rows:
            raise InputError(
                f"{day_file} counts {sum(days):,} rows, but {path} has {num_rows:,}. Remove the "
                "one that is out of date."
            )
    if len(counts) != NUM_TABLES or min(days) < 1:
        raise InputError(f"{path} needs {NUM_TABLES} tables and a row for each of seven days.")
    return Kaggle(path, tuple(counts), tuple(days))


def preprocess(raw_file: str, path: pathlib.Path, *, max_ind_range: int = -1) -> None:
    """Writes the processed file at `path`, and beside it DLRM's counts and dictionaries.

    It holds one column in memory at a time, and the others in a scratch folder beside `path`.

    Args:
        max_ind_range: If positive, raw ids are taken modulo this before they are numbered.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{path.name}.", path.parent) as name:
        scratch = pathlib.Path(name)
        num_rows = _spill_columns(raw_file, scratch)
        if num_rows < _NUM_DAYS:
            raise InputError(f"{raw_file} has {num_rows} row(s), too few to cut into seven days.")
        uniques = [_number(scratch / column, max_ind_range) for column in _SPARSE]
        counts = np.array([len(unique) for unique in uniques], np.int32)
        with zipfile.ZipFile(scratch / "all", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as npz:
            for member, columns, dtype in (("X_cat", _SPARSE, "<f8"), ("X_int", _DENSE, "<i4")):
                arrays = [np.memmap(scratch / column, np.int32, "r") for column in columns]
                _add(npz, member, arrays, dtype, (num_rows, len(arrays)))
            _add(npz, "y", [np.memmap(scratch / "label", np.int32, "r")], "<i4", (num_rows,))
            _add(npz, "counts", [counts], "<i4", counts.shape)
        for index, unique in enumerate(uniques):
            _save(_side_file(path, raw_file, f"fea_dict_{index}"), unique=unique)
        _save(_side_file(path, raw_file, "fea_count"), counts=counts)
        _save(_side_file(path, raw_file, "day_count"), total_per_file=_even_days(num_rows))
        # A file that is the same keeps its time, so that a work folder reuses its shuffled copy.
        if not (path.exists() and filecmp.cmp(scratch / "all", path, shallow=False)):
            Path(scratch / "all").rename(Path(path))


def _save(path: pathlib.Path, **arrays: Any) -> None:
    np.savez(packed := io.BytesIO(), **arrays)
    Path(path).write_bytes(packed.getvalue())


def _spill_columns(raw_file: str, scratch: pathlib.Path) -> int:
    num_rows = 0
    with contextlib.ExitStack() as stack:
        files = {name: stack.enter_context((scratch / name).open("wb")) for name in _RAW.columns}
        for batch in _raw_batches(raw_file):
            files["label"].write(batch.labels.astype(np.int32).tobytes())
            for name in _SPARSE:
                files[name].write(np.asarray(batch.ids[name], np.int64).tobytes())
            for name in _DENSE:
                values = np.asarray(batch.ids[name]).clip(0)
                if (largest := values.max(initial=0)) >= 2**31:
                    raise InputError(
                        f"{raw_file} has {largest} in column {name}, and DLRM's processed file "
                        "holds only int32. Use recjax train, which reads the raw file."
                    )
                files[name].write(values.astype(np.int32).tobytes())
            num_rows += len(batch.labels)
    return num_rows


def _raw_batches(raw_file: str) -> Iterator[Batch]:
    try:
        yield from read_keys(_RAW, raw_file)
    except InputError as error:
        raise InputError(
            f"{error}\n--raw-data-file takes Kaggle's train.txt: a label, 13 integers and 26 hex "
            "ids on each line. Settings for other files are those of recjax train."
        ) from error


def _number(file: pathlib.Path, max_ind_range: int) -> np.ndarray:
    """Replaces a file's keys by their `int32` numbers, and returns the key of each number."""
    keys = np.fromfile(file, np.uint64)
    if max_ind_range > 0:
        keys %= np.uint64(max_ind_range)
    if keys.max() >= 2**32:
        raise InputError(
            f"Column {file.name} has the id {keys.max():x}, and DLRM keeps only 32 bits. Set "
            "--max-ind-range, or use recjax train, which keeps 64."
        )
    encoded = pa.array(keys.astype(np.int32)).dictionary_encode()  # In order of first appearance.
    encoded.indices.to_numpy().tofile(file)
    return encoded.dictionary.to_numpy()


def _add(npz: zipfile.ZipFile, name: str, columns: list, dtype: str, shape: tuple) -> None:
    with npz.open(f"{name}.npy", "w", force_zip64=True) as member:
        header = {"descr": dtype, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(member, header)
        for start in range(0, shape[0], _ROWS_PER_WRITE):
            parts = [column[start : start + _ROWS_PER_WRITE] for column in columns]
            member.write(np.stack(parts, axis=1, dtype=dtype).tobytes())


def _even_days(num_rows: int) -> list[int]:
    return [(num_rows + _NUM_DAYS - 1 - day) // _NUM_DAYS for day in range(_NUM_DAYS)]


def _side_file(path: pathlib.Path, raw_file: str, kind: str) -> pathlib.Path:
    return path.parent / f"{_stem(raw_file)}_{kind}.npz"


def _stem(raw_file: str) -> str:
    return pathlib.Path(raw_file or "train").name.partition(".")[0]


@contextlib.contextmanager
def _reading(path: pathlib.Path) -> Iterator[None]:
    try:
        yield
    except (zipfile.BadZipFile, KeyError, ValueError, EOFError) as error:
        raise InputError(
            f"{path} is damaged, or is not DLRM's file of that name ({error}). Remove it and give "
            "--raw-data-file to make it again."
        ) from error
