"""Writes probabilities to a CSV file that appears whole or not at all."""

import glob
import os
import pathlib
import uuid
from collections.abc import Iterable

import numpy as np
import polars as pl
from etils import epath

from recjax.errors import InputError
from recjax.storage.paths import absolute, is_bucket


def check_apart(source: str, path: str) -> None:
    """Raises `InputError` if `path` is a file that the file, folder or glob `source` takes in."""
    source, output = os.path.expanduser(source), pathlib.Path(path).expanduser().resolve()
    named = {pathlib.Path(each).resolve() for each in (source, *glob.glob(source))}
    if output.is_file() and named & {output, output.parent}:
        raise InputError(f"The scores would replace {path}, which is input. Name another output.")


def write_probabilities(path: str | os.PathLike[str], chunks: Iterable[np.ndarray]) -> int:
    """Writes the column `probability` and returns its length. An error leaves `path` as it was."""
    output = absolute(path)
    if not is_bucket(output):
        if os.path.exists(output) and not os.path.isfile(output):
            raise InputError(f"{path} is not a regular file. Name one, such as scores.csv.")
        output = epath.Path(os.path.realpath(output))
    if output.suffix.lower() in (".gz", ".parquet", ".xlsx", ".json", ".jsonl", ".npy"):
        raise InputError(f"The scores are written as plain CSV; end {path} in .csv.")
    output.parent.mkdir(parents=True, exist_ok=True)
    partial, num_rows = output.with_name(f".{output.name}.{uuid.uuid4().hex[:8]}.partial"), 0
    try:
        with partial.open("w") as file:
            file.write("probability\n")
            for chunk in chunks:
                file.write(pl.DataFrame({"": chunk}).write_csv(include_header=False))
                num_rows += len(chunk)
        partial.replace(output)
    finally:
        partial.unlink(missing_ok=True)
    return num_rows
