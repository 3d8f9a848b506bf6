"""The items that a retrieval model can recommend, as their raw rows."""

import dataclasses
import functools
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recjax.errors import InputError
from recjax.storage import Path, commit_file, manifest

_FILE, _KEY, _COUNT = "catalogue.parquet", "#key", "#count"


@dataclasses.dataclass(frozen=True, eq=False)
class Catalogue:
    """One row for each item of the training rows, in the order of their keys.

    Attributes:
        rows: The columns of `data.catalogue` as they were written. The first has the items' ids.
        keys: `int64[items]`, the keys of those ids, ascending.
        counts: `int64[items]`, how often each occurs in training with a positive label.
    """

    rows: pa.Table
    keys: np.ndarray
    counts: np.ndarray

    @functools.cached_property
    def fingerprint(self) -> str:
        """Depends on the values alone, and not on the library that wrote the file."""
        others = [[*map(str, column.to_pylist())] for column in self.rows.columns[1:]]
        return manifest.digest([self.keys.tobytes().hex(), self.counts.tobytes().hex(), others])

    @classmethod
    def load(cls, folder: Path) -> Self:
        try:
            data = pa.BufferReader((folder / _FILE).read_bytes())
            table = pq.ParquetFile(data, page_checksum_verification=True).read()
            keys, counts = (table[name].to_numpy() for name in (_KEY, _COUNT))
        except (OSError, KeyError, pa.ArrowException) as error:
            raise InputError(
                f"{folder / _FILE} is missing or damaged ({error}). Copy the folder again."
            ) from error
        return cls(table.drop_columns([_KEY, _COUNT]), keys, counts)

    def save(self, folder: Path) -> None:
        table = self.rows.append_column(_KEY, [self.keys]).append_column(_COUNT, [self.counts])
        pq.write_table(table, sink := pa.BufferOutputStream(), write_page_checksum=True)
        with commit_file(folder / _FILE) as file:
            file.write(sink.getvalue().to_pybytes())
