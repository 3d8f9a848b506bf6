"""Writes a model's outputs to a CSV file that appears whole or not at all."""

import os
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import polars as pl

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
) -> int:
    """Writes a model's outputs, and returns the number of rows.

    Each output gets a column, or a vector one for each number. An error leaves `path` as it was.

    Args:
        kept: Columns of texts to write before them, for the same rows in parts of any size.
    """
    output = Path(path)
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(f"{path} is not a regular file. Name one, such as scores.csv.")
    if output.suffix.lower() in (".gz", ".parquet", ".xlsx", ".json", ".jsonl", ".npy"):
        raise InputError(f"The scores are written as plain CSV; end {path} in .csv.")
    num_rows, ahead = 0, pl.DataFrame()
    changed = InputError("The input changed while it was read. Try again.")
    with commit_file(output) as file:
        for chunk in chunks:
            frame = pl.DataFrame(dict(_columns(chunk)))
            if kept is not None:
                while len(ahead) < len(frame):
                    if (more := next(kept, None)) is None:
                        raise changed
                    ahead = ahead.vstack(more.select(_inert(c.replace("", None)) for c in more))
                own = {name: f"{name}_input" for name in ahead.columns if name in frame.columns}
                frame, ahead = ahead[: len(frame)].rename(own).hstack(frame), ahead[len(frame) :]
            if not num_rows:
                frame.columns = _inert(pl.Series(frame.columns)).to_list()
            file.write(frame.write_csv(include_header=not num_rows).encode())
            num_rows += len(frame)
        if kept is not None and (len(ahead) or any(map(len, kept))):
            raise changed
    return num_rows


def _inert(texts: pl.Series) -> pl.Series:
    """Puts an apostrophe before each text that a spreadsheet would run as a formula."""
    is_formula = texts.str.contains(r"^([\t\r]|\s*[-+=@])") & ~texts.str.contains(_NUMBER)
    return ("'" + texts).zip_with(is_formula.fill_null(False), texts).rename(texts.name)


def _columns(outputs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in outputs.items():
        if values.ndim == 1:
            yield name, values
        else:
            yield from ((f"{name}_{i}", x) for i, x in enumerate(values.reshape(len(values), -1).T))
