"""Settles what a config leaves open from the first rows, so that one config serves every format."""

import dataclasses
import itertools
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from recjax.data.columns.schema import DenseColumn, LabelColumn, Schema, SparseColumn
from recjax.data.conversion import values
from recjax.data.parser import times
from recjax.data.parser.cells import Cells
from recjax.data.sources.chunk import WEIGHTS, Chunk, Piece, Request, warn_once

_ROWS = 1000
_YEAR_1973 = 1096 * 86_400 * 10**6
_LARGE = 2**24
"""From here on float32 cannot hold every whole number."""


def adapt(schema: Schema, request: Request, pieces: Sequence[Piece]) -> Schema:
    """Returns the schema for the form that the request's columns have in `pieces`."""
    first_rows: list[Cells] = []
    room = _ROWS
    for chunk in itertools.chain.from_iterable(piece(request) for piece in pieces):
        if chunk.num_rows:
            first_rows.append(Cells(next(chunk.split(room)), schema))
            if (room := room - chunk.num_rows) <= 0:
                break
    if not first_rows:
        return schema
    chunk = first_rows[0].chunk
    schema = dataclasses.replace(
        schema,
        dense=tuple(each for column in schema.dense for each in _dense(column, first_rows)),
        sparse=tuple(_sparse(column, chunk) for column in schema.sparse),
    )
    for name in {c.column for c in schema.sparse if c.time_part and c.column in chunk.columns}:
        _warn_of_early_times(name, first_rows[0])
    if request.labelled and _has_soft_labels(schema, first_rows):
        warn_once(f"Column {schema.label!r} holds fractions, which are taken as soft labels.")
        soft = LabelColumn(schema.label, schema.label, "soft")
        return dataclasses.replace(schema, label_columns=(soft,))
    return schema


def _sparse(column: SparseColumn, chunk: Chunk) -> SparseColumn:
    """Binary formats hold as numbers what text holds as hex digits, and maps bring weights.

    A column of single ids needs no bags.
    """
    if not column.holds_keys or column.column not in chunk.columns:
        return column
    array = chunk.columns[column.column]
    is_list = isinstance(array, pa.LargeListArray)
    numeric = values.is_numeric(array.values if is_list else array)
    if column.type == "hex" and numeric and not chunk.hex_parsed:
        column = dataclasses.replace(column, type="integer")
    if not (is_list or column.separator) and column.type != "text":
        column = dataclasses.replace(column, bag_size=1)
    if column.weights is None and column.column + WEIGHTS in chunk.columns:
        column = dataclasses.replace(column, weights=column.column + WEIGHTS)
    return column


def _dense(column: DenseColumn, first_rows: list[Cells]) -> tuple[DenseColumn, ...]:
    """TorchRec's files hold logarithms, and a column of lists holds vectors of the usual length."""
    chunk = first_rows[0].chunk
    if column.vector or column.name not in chunk.columns:
        return (column,)
    if chunk.logged and column.log:
        return (dataclasses.replace(column, log=False, clip_min=None, clip_max=None),)
    arrays = [cells.chunk.columns[column.name] for cells in first_rows]
    lists = [a.value_lengths().drop_null() for a in arrays if isinstance(a, pa.LargeListArray)]
    if not lists:
        _warn_of_large_numbers(column, arrays[0])
        return (column,)
    size = 1 + int(np.bincount(np.concatenate(lists), minlength=2)[1:].argmax())
    return column.elements(size) if size > 1 else (column,)


def _warn_of_large_numbers(column: DenseColumn, array: pa.Array) -> None:
    if column.log or column.standardize or column.clip_max is not None:
        return
    if (np.abs(values.numbers(array, ()).values) > _LARGE).any():
        warn_once(
            f"Dense column {column.name!r} has numbers above {_LARGE:,}, which a model learns "
            "badly from. Set standardize or log for it; for a time, see time_parts too."
        )


def _warn_of_early_times(name: str, cells: Cells) -> None:
    """Dates like 20240501, a spreadsheet's days, and seconds read as ms all end up there."""
    found = times.microseconds(cells.single(name), cells.schema).values
    if found.min() >= 0 and 0 < found.max() < _YEAR_1973:
        warn_once(
            f"The times in column {name!r} are read as lying in 1970 to 1972. If they do not, "
            "their hours and weekdays are wrong: set data.time_unit or data.time_format."
        )


def _has_soft_labels(schema: Schema, first_rows: list[Cells]) -> bool:
    """Whether fractions are too common in `data.label` to be mistakes."""
    if (
        schema.label_columns
        or schema.positive_labels
        or schema.keep_negatives < 1
        or not schema.label
    ):
        return False
    labels = np.concatenate([values.numbers(c.single(schema.label), ()).values for c in first_rows])
    count = np.count_nonzero((labels > 0) & (labels < 1))
    return schema.key_rules > 1 and bool(count > max(1, len(labels) // 10))
