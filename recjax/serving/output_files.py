"""Writes a model's outputs to a CSV or Parquet file that appears whole or not at all."""

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from recjax.errors import InputError
from recjax.storage import Path, commit_file, expand, is_bucket

_NUMBER = r"^[-+]([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]+)?$"


def check_apart(source: str, path: str) -> None:
    """Raises `InputError` if `path` is a file that the file, folder or glob `source` takes in."""
    output = Path(path)
    named = set() if source.startswith("tfds://") else set(map(_real, expand(source)))
    if output.exists() and not output.is_dir() and named & {_real(output), _real(output).parent}:
        raise InputError(f"The scores would replace {path}, which is input. Name another output.")


def _real(path: Path) -> Path:
    return path if is_bucket(path) else Path(os.path.realpath(path))


def write_outputs(
    path: str | os.PathLike[str],
    chunks: Iterable[Mapping[str, np.ndarray]],
    kept: Iterator[pl.DataFrame] | None = None,
    id_type: pa.DataType | None = None,
) -> int:
    """Writes a model's outputs, and returns the number of rows.

    Each output gets a column. A vector is a list in Parquet, and in CSV has a column for each of
    its numbers. An error leaves `path` as it was.

    Args:
        kept: Columns of texts to write before them, for the same rows in parts of any size.
        id_type: That of the outputs that hold objects, which are items' ids.
    """
    output = Path(path)
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(f"{path} is not a regular file. Name one, such as scores.csv.")
    if output.suffix.lower() in (".gz", ".xlsx", ".json", ".jsonl", ".npy"):
        raise InputError(f"The scores are written as plain CSV or Parquet; end {path} in .csv.")
    is_parquet, num_rows = output.suffix.lower() == ".parquet", 0
    frames = (pl.DataFrame(dict(_columns(chunk, is_parquet, id_type))) for chunk in chunks)
    with commit_file(output) as file, contextlib.ExitStack() as stack:
        for frame in frames if kept is None else _beside(kept, frames):
            if is_parquet:
                table = frame.to_arrow()
                if not num_rows:
                    writer = stack.enter_context(pq.ParquetWriter(file, table.schema))
                writer.write_table(table.cast(writer.schema))
            else:
                frame = pl.DataFrame(_inert(c) if c.dtype == pl.String else c for c in frame)
                frame.columns = _inert(pl.Series(frame.columns)).to_list()
                file.write(frame.write_csv(include_header=not num_rows).encode())
            num_rows += len(frame)
    return num_rows


def _beside(kept: Iterator[pl.DataFrame], frames: Iterable[pl.DataFrame]) -> Iterator[pl.DataFrame]:
    ahead, changed = pl.DataFrame(), InputError("The input changed while it was read. Try again.")
    for frame in frames:
        while len(ahead) < len(frame):
            if (more := next(kept, None)) is None:
                raise changed
            ahead = ahead.vstack(more.select(c.replace("", None) for c in more))
        own = {name: f"{name}_input" for name in ahead.columns if name in frame.columns}
        yield ahead[: len(frame)].rename(own).hstack(frame)
        ahead = ahead[len(frame) :]
    if len(ahead) or any(map(len, kept)):
        raise changed


def _inert(texts: pl.Series) -> pl.Series:
    """Puts an apostrophe before each text that a spreadsheet would run as a formula."""
    is_formula = texts.str.contains(r"^([\t\r]|\s*[-+=@])") & ~texts.str.contains(_NUMBER)
    return ("'" + texts).zip_with(is_formula.fill_null(False), texts).rename(texts.name)


def _columns(
    outputs: Mapping[str, np.ndarray], as_lists: bool, id_type: pa.DataType | None
) -> Iterator[tuple[str, Any]]:
    for name, values in outputs.items():
        matrix, kind = values.reshape(len(values), -1), id_type if values.dtype == object else None
        if values.ndim == 1 or as_lists:
            flat = pa.array(matrix.ravel(), kind)
            lists = pa.LargeListArray.from_arrays(
                np.arange(len(values) + 1) * matrix.shape[1], flat
            )
            yield name, pl.Series(flat if values.ndim == 1 else lists)
        else:
            for i, column in enumerate(matrix.T):
                yield f"{name}_{i}", pl.Series(pa.array(column, kind))
