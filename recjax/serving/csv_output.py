"""Writes probabilities to a CSV file that appears whole or not at all."""

import os
from collections.abc import Iterable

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


def write_probabilities(path: str | os.PathLike[str], chunks: Iterable[np.ndarray]) -> int:
    """Writes the column `probability` and returns its length. An error leaves `path` as it was."""
    output = Path(path)
    if os.path.exists(output) and not os.path.isfile(output):
        raise InputError(f"{path} is not a regular file. Name one, such as scores.csv.")
    if output.suffix.lower() in (".gz", ".parquet", ".xlsx", ".json", ".jsonl", ".npy"):
        raise InputError(f"The scores are written as plain CSV; end {path} in .csv.")
    num_rows = 0
    with commit_file(output) as file:
        file.write(b"probability\n")
        for chunk in chunks:
            file.write(pl.DataFrame({"": chunk}).write_csv(include_header=False).encode())
            num_rows += len(chunk)
    return num_rows
