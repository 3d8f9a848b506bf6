"""Writes a model's outputs to a CSV file that appears whole or not at all."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import polars as pl

from recjax.errors import InputError
from recjax.storage import Path, commit_file, expand, is_bucket


def check_apart(source: str, path: str) -> None:
    """Raises `InputError` if `path` is a file that the file, folder or glob `source` takes in."""
    output = Path(path)
    named = set() if source.startswith("tfds://") else set(map(_real, expand(source)))
    if output.exists() and not output.is_dir() and named & {_real(output), _real(output).parent}:
        raise InputError(f"The scores would replace {path}, which is input. Name another output.")


def _real(path: Path) -> Path:
    return path if is_bucket(path) else Path(os.path.realpath(path))


def write_outputs(path: str | os.PathLike[str], names: Sequence[str], chunks: Iterable[Any]) -> int:
    """Writes what `Predictor.predict_chunks` yields, and returns the number of rows.

    Each output gets a column, or a vector one for each number. An error leaves `path` as it was.
    """
    output = Path(path)
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(f"{path} is not a regular file. Name one, such as scores.csv.")
    if output.suffix.lower() in (".gz", ".parquet", ".xlsx", ".json", ".jsonl", ".npy"):
        raise InputError(f"The scores are written as plain CSV; end {path} in .csv.")
    num_rows = 0
    with commit_file(output) as file:
        for chunk in chunks:
            frame = pl.DataFrame(dict(_columns(chunk if len(names) > 1 else {names[0]: chunk})))
            file.write(frame.write_csv(include_header=not num_rows).encode())
            num_rows += len(frame)
    return num_rows


def _columns(outputs: Mapping[str, np.ndarray]) -> Iterator[tuple[str, np.ndarray]]:
    for name, values in outputs.items():
        if values.ndim == 1:
            yield name, values
        else:
            yield from ((f"{name}_{i}", x) for i, x in enumerate(values.reshape(len(values), -1).T))
