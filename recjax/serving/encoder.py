"""Turns whatever a request holds into batches of dense values and ids."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import jax
import numpy as np
from numpy.typing import ArrayLike

from recjax.data.batch import Batch
from recjax.data.columns.schema import DenseColumn, Schema, SparseColumn
from recjax.data.fitted.transform import Transform
from recjax.data.sources import discovery
from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving.addresses import Addressed, Addresser
from recjax.serving.columns import Column, columns_of
from recjax.serving.folder import Contents, Export, Function
from recjax.serving.row_reader import RowReader

_PREPROCESSED_ROWS_PER_READ = 2**15

Samples = Addressed | tuple[ArrayLike, Ids]
"""A batch with its addresses, or its dense values and ids."""


class Encoder:
    """Reads raw rows with an export's transform, and encoded ones as they are."""

    def __init__(
        self, export: Export, addresser: Addresser, before: "Encoder | None" = None
    ) -> None:
        is_loaded = before and before._contents.transform == export.contents.transform
        self.transform: Transform | None = (
            before.transform if before and is_loaded else export.load_transform()
        )
        self._contents: Contents = export.contents
        self._addresser = addresser
        self._transforms: dict[tuple[str, bool], Transform] = {}
        self._readers: dict[tuple[str, bool], RowReader] = {}

    def request(
        self, rows: Any, context: Mapping[str, Any] | None, encoded: bool, signature: Function
    ) -> Iterable[Samples]:
        """Returns the batches of rows in any form, by the shortest way."""
        if not isinstance(rows, Batch) and not discovery.is_path(rows):
            return [self.reader(signature, encoded).read(rows, context)]
        if context is not None:
            raise InputError("A context goes with dicts or a table, not with files or a Batch.")
        return self.samples(rows, encoded, signature)

    def reader(self, signature: Function, encoded: bool) -> RowReader:
        """Returns the reader of rows that are in memory."""
        if (key := (signature.name, encoded)) not in self._readers:
            self._readers[key] = RowReader(self.transform_for(signature, encoded), self._addresser)
        return self._readers[key]

    def columns(self, signature: Function) -> tuple[Column, ...]:
        """Returns the columns that a request must have, unless it is encoded."""
        return columns_of(self.transform_for(signature, False).schema)

    def samples(
        self, rows: Any, encoded: bool, signature: Function
    ) -> Iterator[tuple[np.ndarray, Ids]]:
        """Yields the dense values and ids of all real rows, in order."""
        num_rows = 0
        for batch in self._batches(rows, encoded, signature):
            if not (mask := np.asarray(batch.mask, bool)).all():
                batch = jax.tree.map(lambda array, mask=mask: np.asarray(array)[mask], batch)
            num_rows += len(batch.dense)
            yield np.asarray(batch.dense), batch.ids
        if not num_rows and discovery.is_path(rows):
            raise InputError(f"{rows} has no rows.")

    def _batches(self, rows: Any, encoded: bool, signature: Function) -> Iterator[Batch]:
        if isinstance(rows, Batch):
            yield rows
        elif discovery.is_preprocessed(rows):
            yield from self._preprocessed(rows)
        else:
            transform = self.transform_for(signature, encoded or not self.transform)
            if discovery.is_path(rows):
                yield from transform.encode_chunks(rows)
            else:
                yield transform.encode(rows)

    def _preprocessed(self, folder: str | os.PathLike[str]) -> Iterator[Batch]:
        if self.transform is None:
            raise InputError(
                f"The model was exported without a transform, so nothing shows that the ids in "
                f"{folder} are its own. Export it with the transform."
            )
        from recjax.data import Loader, encode_dataset  # They bring all of preprocessing.

        dataset = encode_dataset(self.transform, folder, folder)
        with Loader(dataset, _PREPROCESSED_ROWS_PER_READ) as loader:
            yield from loader.batches()

    def transform_for(self, signature: Function, encoded: bool) -> Transform:
        """Returns a transform that needs only the columns that the signature reads."""
        if (key := (signature.name, encoded)) not in self._transforms:
            whole = self.transform
            if encoded or whole is None:
                whole = Transform.of_schema(_schema_of_ids(self._contents))
            names = [each.name for each in self._contents.inputs_of(signature)]
            reads_all = signature.dense == self._contents.dense and len(names) == len(
                whole.features
            )
            self._transforms[key] = whole if reads_all else whole.only(names, dense=signature.dense)
        return self._transforms[key]


def _schema_of_ids(contents: Contents) -> Schema:
    """Describes rows whose columns hold the model's own inputs."""
    tables = {table.name: table for table in contents.tables}
    sparse = []
    for each in contents.inputs:
        own = [tables[lookup.table] for lookup in contents.lookups if lookup.input == each.name]
        limit = min((table.size for table in own if not table.hashed), default=None)
        sparse.append(
            SparseColumn(
                each.name,
                "raw" if limit is None else "identity",
                limit,
                frequency_threshold=1,
                max_vocabulary_size=None,
                column=each.name,
                type="text" if limit is None else "integer",
                bag_size=each.bag_size,
                separator="|",
                weights=f"{each.name}_weights" if each.weighted else None,
            )
        )
    return Schema(
        label="label",
        positive_labels=(),
        negative_labels=(),
        # An encoded value cannot be missing, and a fill of NaN makes that an error.
        dense=tuple(DenseColumn(name, np.nan, None, None, False, False) for name in contents.dense),
        sparse=tuple(sparse),
        columns=(),
        delimiter=None,
        quoted=True,
        skip_lines=0,
        missing=(),
    )
