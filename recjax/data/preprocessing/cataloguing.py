"""Collects the catalogue: each training item's count, and its columns as they were written."""

import dataclasses
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from recjax.data.columns.schema import HISTORY, Schema
from recjax.data.conversion import values
from recjax.data.fitted.catalogue import Catalogue
from recjax.data.parser import Parser
from recjax.data.parser.cells import Cells
from recjax.data.parser.layout import ParsedLayout
from recjax.data.preprocessing.spill import runs
from recjax.data.preprocessing.split import TRAIN, Placed
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources.chunk import Chunk, Piece, Request
from recjax.errors import InputError

_ROW = "#row"


def collect(
    schema: Schema,
    request: Request,
    pieces: Sequence[Piece],
    rows: Sequence[Placed],
    workers: Workers,
) -> Catalogue:
    """Returns the catalogue. An item whose columns differ from row to row has its last row's."""
    training = [placed for placed in rows if placed.counts[TRAIN]]
    counted = workers.map("", _count, [(schema, run) for run in runs(training, 2**18)])
    keys, counts = _totals(*map(np.concatenate, zip(*counted, strict=True)))
    request = dataclasses.replace(request, keep=schema.catalogue)
    found = workers.map("Listing items", _read, [(piece, request) for piece in pieces])
    seen, table = _last_of_each([each for each in found if len(each[0])] or found[:1])
    is_listed = np.isin(keys, seen)  # A missing id is no item, and nor is a mere negative.
    if not is_listed.any():
        raise InputError(f"No training row has a value of {schema.catalogue[0]!r}, the item.")
    keys = keys[is_listed]
    return Catalogue(table.take(seen.searchsorted(keys)), keys, counts[is_listed])


def union(old: Catalogue, new: Catalogue) -> Catalogue:
    """Returns the items of both, with their counts added and their latest columns."""
    keys, rows = _last_of_each([(old.keys, old.rows), (new.keys, new.rows)])
    _, counts = _totals(np.append(old.keys, new.keys), np.append(old.counts, new.counts))
    return Catalogue(rows, keys, counts)


def _count(schema: Schema, run: Sequence[Placed]) -> tuple[np.ndarray, np.ndarray]:
    slots, item = ParsedLayout(schema).by_name, schema.catalogue[0]
    keys, counts = [], []
    for placed in run:
        spill, own = placed.spill, placed.training()
        keys.append(spill.keys(slots[item].values)[0, own].astype(np.int64))
        counts.append(spill.float_line(0)[own] >= 0.5)
        if schema.history and (slot := slots.get(item + HISTORY)):
            block = spill.block().take(np.arange(spill.num_rows)[own])
            keys.append(earlier := slot.of(block)[slot.present(block)].astype(np.int64))
            # Unless they are packed, the events of a history have rows of their own.
            counts.append(np.full(len(earlier), schema.history.packed))
    return _totals(np.concatenate(keys), np.concatenate(counts))


def _totals(keys: np.ndarray, counts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    distinct, places = np.unique(keys, return_inverse=True)
    return distinct, np.bincount(places, counts).astype(np.int64)


def _read(piece: Piece, request: Request) -> tuple[np.ndarray, pa.Table]:
    names, parts = request.schema.catalogue, []
    for chunk in piece(request):
        if chunk.num_rows:
            cells = Cells(chunk, request.schema)
            keys = cells.keys(names[0], request.schema.key_type(names[0]))
            columns = {name: chunk.columns[name] for name in names} | {
                names[0]: cells.single(names[0])
            }
            is_item = ~(keys.missing | keys.bad)
            if request.skip_bad_rows:
                is_item &= _are_sound(chunk, request)
            parts.append((keys.values[is_item], pa.table(columns).filter(is_item)))
            parts = [_last_of_each(parts)]
    return parts[0] if parts else (np.zeros(0, np.int64), pa.table({}))


def _are_sound(chunk: Chunk, request: Request) -> np.ndarray:
    """Returns which rows the parser keeps, as far as the catalogue's columns decide."""
    schema = request.schema
    own = dataclasses.replace(
        schema,
        dense=tuple(c for c in schema.dense if c.column in schema.catalogue),
        sparse=tuple(c for c in schema.sparse if c.column in schema.catalogue),
        side_tables=(),
        group=_ROW,
    )
    numbers = 2**40 + np.arange(chunk.num_rows)  # A small one might be in `data.missing`.
    chunk = dataclasses.replace(chunk, columns=chunk.columns | {_ROW: pa.array(numbers)})
    parser = Parser(own)
    return np.isin(numbers, parser.parse(chunk, request).keys[parser.layout.group])


def _last_of_each(parts: Sequence[tuple[np.ndarray, pa.Table]]) -> tuple[np.ndarray, pa.Table]:
    """Returns the distinct keys, ascending, and the last row of each."""
    keys, tables = np.concatenate([keys for keys, _ in parts]), [table for _, table in parts]
    for name in tables[0].column_names:
        if len({table[name].type for table in tables}) > 1:  # The files had different writers.
            index = tables[0].column_names.index(name)
            tables = [t.set_column(index, name, t[name].cast(values.TEXT)) for t in tables]
    distinct, from_end = np.unique(keys[::-1], return_index=True)
    return distinct, pa.concat_tables(tables).take(len(keys) - 1 - from_end).combine_chunks()
