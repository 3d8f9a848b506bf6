"""Rows that are already in memory: Polars, pandas and Arrow tables, and dicts."""

import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa

from recjax.data.sources.chunk import Chunk, Piece, Request, by_row, normalize
from recjax.data.values import TEXT
from recjax.errors import InputError

_WHERE = "The input"
_LISTS = (list, tuple, np.ndarray)


def read(rows: Any, request: Request) -> Chunk:
    """Returns a table, a list of dicts, a dict of lists or one row's dict as a chunk."""
    try:
        return Chunk(_columns(rows, request), by_row(_WHERE, 0))
    except (pa.ArrowException, UnicodeError) as error:
        raise InputError(
            f"{_WHERE} has a column that is not numbers, text or lists of them: {error}"
        ) from error


def pieces(table: pa.Table, request: Request) -> list[Piece]:
    """Cuts a table of `read`'s columns into parts."""
    step = max(request.chunk_bytes * table.num_rows // max(table.nbytes, 1), 1)
    return [
        functools.partial(_read_part, table.slice(start, step), start)
        for start in range(0, table.num_rows, step)
    ]


def _columns(rows: Any, request: Request) -> dict[str, pa.Array]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        found = request.match(rows.column_names, _WHERE)
        columns = {name: rows.column(i) for name, i in found.items()}
    elif isinstance(rows, pl.DataFrame):
        found = request.match(rows.columns, _WHERE)
        columns = {name: rows.to_series(i).to_arrow() for name, i in found.items()}
    elif hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas, which is no dependency.
        found = request.match(list(rows.columns), _WHERE)
        columns = {name: _from_pandas(rows.iloc[:, i], name, request) for name, i in found.items()}
    else:
        return _from_lists(_lists(rows, request), request)
    return {name: normalize(array, name) for name, array in columns.items()}


def _from_lists(lists: Mapping[str, Sequence[Any]], request: Request) -> dict[str, pa.Array]:
    """Converts columns of Python values. No id passes through a float that it was not."""
    columns = {}
    groups: dict[str, list[str]] = {}
    for name, values in lists.items():
        kind = _arrow_type(frozenset(map(type, values)))
        if kind == "list":
            columns[name] = _bags(values, name, request)
        elif kind == "mixed":
            columns[name] = _texts(values, name, request)
        else:
            groups.setdefault(kind, []).append(name)
    # One conversion for all columns of a type, because each call has a fixed cost.
    for kind, names in groups.items():
        values = [value for name in names for value in lists[name]]
        try:
            array = pa.array(values, pa.type_for_alias(kind), from_pandas=False)
        except (OverflowError, pa.ArrowInvalid):  # Integers from 2**63 on.
            array = pa.concat_arrays([_texts(lists[name], name, request) for name in names])
        size = len(values) // len(names)
        columns.update((name, array.slice(i * size, size)) for i, name in enumerate(names))
    return columns


def _bags(values: Sequence[Any], name: str, request: Request) -> pa.Array:
    bags = [v if _is_list(v) else [] if _is_missing(v) else [v] for v in values]
    items = [item for bag in bags for item in bag]
    if _arrow_type(frozenset(map(type, items))) == "list":
        array = _texts(items, name, request)
    else:
        array = _from_lists({name: items}, request)[name]
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, bags)]), array)


def _read_part(table: pa.Table, start: int, request: Request) -> Iterator[Chunk]:
    yield Chunk(read(table, request).columns, by_row(_WHERE, start))


def _from_pandas(series: Any, name: str, request: Request) -> pa.Array:
    if series.dtype == object:
        return _from_lists({name: series.where(series.notna(), None).tolist()}, request)[name]
    return pa.array(series)


def _lists(rows: Any, request: Request) -> dict[str, Sequence[Any]]:
    if isinstance(rows, Mapping):
        if not all(map(_is_list, rows.values())):
            return _lists([rows], request)
        values = list(rows.values())
        lists = {name: values[i] for name, i in request.match(list(rows), _WHERE).items()}
        if len(sizes := set(map(len, lists.values()))) > 1:
            raise InputError(
                f"The columns have different lengths, {sorted(sizes)}. Give one row whose values "
                "are all lists as [row]."
            )
        return lists
    if not isinstance(rows, list | tuple) or not all(isinstance(row, Mapping) for row in rows):
        raise InputError(
            f"Cannot read rows from this {type(rows).__name__}. Give a Polars, pandas or Arrow "
            "table, a dict or a list of dicts."
        )
    names = list(rows[0]) if rows else [request.schema.label, *request.schema.inputs]
    found = {name: names[i] for name, i in request.match(names, _WHERE).items()}
    try:
        return {name: [row[key] for row in rows] for name, key in found.items()}
    except KeyError as error:
        row = next(i for i, row in enumerate(rows) if error.args[0] not in row)
        raise InputError(
            f"{_WHERE}, row {row + 1} has no {error}; give None for a missing value."
        ) from None


@functools.cache
def _arrow_type(kinds: frozenset[type]) -> str:
    """Names the Arrow type that holds values of these classes exactly, or "list" or "mixed"."""
    kinds -= {type(None)}
    if any(issubclass(kind, _LISTS) for kind in kinds):
        return "list"
    if kinds <= {str}:
        return "large_string"
    if bool not in kinds and all(issubclass(kind, numbers.Integral) for kind in kinds):
        return "int64"
    if kinds <= {float, np.float64}:
        return "float64"
    return "float32" if kinds == {np.float32} else "mixed"


def _is_container(value: object) -> bool:
    is_sized = isinstance(value, Sized) and not isinstance(value, str | bytes)
    return is_sized and getattr(value, "ndim", 1) > 0


def _is_list(value: object) -> bool:
    return isinstance(value, _LISTS) and getattr(value, "ndim", 1) > 0


def _is_missing(value: object) -> bool:
    if value is None or type(value).__name__ == "NAType":  # pandas' NA is neither equal nor not.
        return True
    return not _is_container(value) and value != value


def _texts(values: Sequence[Any], name: str, request: Request) -> pa.Array:
    """Spells values of mixed classes so that each is read as it would be among its own kind."""
    is_hex = any(c.column == name and c.type == "hex" for c in request.schema.sparse)

    def spell(value: object) -> str | None:
        if _is_container(value):
            raise InputError(
                f"Column {name!r} holds a {type(value).__name__} in place of a number or a text. "
                "Give a column or a bag as a flat list or NumPy array, and a table as it is."
            )
        if _is_missing(value):
            return None
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        if is_hex and not isinstance(value, str):
            return f"{value} ({type(value).__name__})"  # Its digits must not pass for hex ones.
        return f"{value:.1f}" if isinstance(value, float) and value.is_integer() else str(value)

    return pa.array(map(spell, values), TEXT)
