"""Rows that are already in memory: Polars, pandas and Arrow tables, and dicts."""

from __future__ import annotations

import datetime
import decimal
import functools
import numbers
from collections.abc import Iterator, Mapping, Sequence, Sized
from typing import Any

import numpy as np
import pyarrow as pa

from recjax.data.conversion.values import TEXT
from recjax.data.sources import columns, lists
from recjax.data.sources.chunk import Chunk, Piece, Request, by_row
from recjax.deferred import pl
from recjax.errors import InputError, suggest

_WHERE = "The input"
_LISTS = (list, tuple, np.ndarray)


def read(rows: Any, request: Request) -> Chunk:
    """Returns a table, a list of dicts, a dict of lists or one row's dict as a chunk."""
    try:
        return Chunk(lists.unpack(_columns(rows, request), request), by_row(_WHERE, 0))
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


def follow(value: Any, steps: Sequence[str]) -> Any:
    """Returns what nested dicts hold at the keys `steps`; of a list of dicts, a list."""
    if not steps:
        return value
    if _is_list(value):
        return [follow(item, steps) for item in value]
    return follow(value.get(steps[0]), steps[1:]) if isinstance(value, Mapping) else None


def nested_names(row: Mapping[str, Any]) -> list[str]:
    """Returns a name such as `user.id` for each value of nested dicts that is not itself one."""
    names = []
    for key, value in row.items():
        first = value[0] if _is_list(value) and len(value) else value
        is_nested = isinstance(first, Mapping) and first
        names += [f"{key}.{name}" for name in nested_names(first)] if is_nested else [key]
    return names


def _columns(rows: Any, request: Request) -> dict[str, pa.Array]:
    if isinstance(rows, pa.Table | pa.RecordBatch):
        return columns.extract(rows.column, columns.select(rows.schema, request, _WHERE), request)
    if isinstance(rows, pl.DataFrame):
        names = rows.columns
        series = {name: rows.to_series(i) for name, i in _match(names, request).items()}
        arrays = {name: _from_polars(column) for name, column in series.items()}
        fields = [pa.field(name, array.type) for name, array in arrays.items()]
        selected = columns.select(fields, request, _WHERE) if _is_nested(arrays, request) else None
        return columns.extract(arrays.get, selected or {name: (name,) for name in arrays}, request)
    if hasattr(rows, "iloc") and hasattr(rows, "columns"):  # pandas, which is no dependency.
        if levels := [n for n in rows.index.names if n is not None and n not in rows.columns]:
            rows = rows.reset_index(levels)
        found = _match(list(rows.columns), request)
        series = {name: rows.iloc[:, i] for name, i in found.items()}
        return {name: _from_pandas(series, name, request) for name in _wanted(series, request)}
    return _from_lists(_lists(rows, request), request)


def _match(names: Sequence[Any], request: Request) -> dict[str, int]:
    """Finds the wanted columns. For `user.id` that is the column `user`, if it has no other."""
    outer = {name: name.partition(".")[0] for name in request.columns if "." in name}
    outer = {name: first for name, first in outer.items() if first in names}
    found = request.match(names, _WHERE, outer)
    return found | {first: names.index(first) for name, first in outer.items() if name not in found}


def _wanted(found: Mapping[str, Any], request: Request) -> list[str]:
    """Names the columns that `_match` has found, the nested ones too."""
    inner = [name for name in request.columns if name.partition(".")[0] in found]
    return [n for n in dict.fromkeys([*found, *inner]) if n in request.columns or request.keep_all]


def _is_nested(found: Mapping[str, Any], request: Request) -> bool:
    return any(name not in found for name in _wanted(found, request))


def _values(found: Mapping[str, Any], name: str) -> Sequence[Any]:
    if name in found:
        return found[name]
    first, *steps = name.split(".")
    values = [follow(value, steps) for value in found[first]]
    holders = [value for value in found[first] if isinstance(value, Mapping) and value]
    if holders and not any(steps[0] in holder for holder in holders) and len(holders) > 1:
        raise InputError(f"{_WHERE} has no {name!r}. {suggest(steps[0], map(str, holders[0]))}")
    return values


def _from_lists(found: Mapping[str, Sequence[Any]], request: Request) -> dict[str, pa.Array]:
    """Converts columns of Python values. No id passes through a float that it was not."""
    result = {}
    groups: dict[str, list[str]] = {}
    for name, values in found.items():
        kind = _arrow_type(frozenset(map(type, values)))
        if name in request.bags and kind in ("list", "mixed") and any(map(_is_map, values)):
            result[name] = _maps(values, name, request)
        elif kind == "list":
            result[name] = _bags(values, name, request)
        elif kind == "mixed":
            result[name] = _texts(values, name, request)
        else:
            groups.setdefault(kind, []).append(name)
    # One conversion for all columns of a type, because each call has a fixed cost.
    for kind, names in groups.items():
        values = [value for name in names for value in found[name]]
        try:
            array = pa.array(values, pa.type_for_alias(kind), from_pandas=False)
        except (OverflowError, pa.ArrowInvalid):  # Integers from 2**63 on.
            array = pa.concat_arrays([_texts(found[name], name, request) for name in names])
        size = len(values) // len(names)
        result.update((name, array.slice(i * size, size)) for i, name in enumerate(names))
    return result


def _bags(values: Sequence[Any], name: str, request: Request) -> pa.Array:
    bags = [v if _is_list(v) else [] if _is_missing(v) else [v] for v in values]
    items = _items([item for bag in bags for item in bag], name, request)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, bags)]), items)


def _items(items: list[Any], name: str, request: Request) -> pa.Array:
    if _arrow_type(frozenset(map(type, items))) in ("list", "mixed"):
        return _texts(items, name, request)
    return _from_lists({name: items}, request)[name]


def _is_map(value: Any) -> bool:
    """Whether `value` is a dict, or a map as Arrow or Polars gives it to Python."""
    first = value[0] if _is_list(value) and len(value) else None
    is_pair = isinstance(first, tuple) or (isinstance(first, Mapping) and [*first] == lists.PAIR)
    return isinstance(value, Mapping) or (is_pair and len(first) == 2)  # type: ignore[arg-type]


def _maps(values: Sequence[Any], name: str, request: Request) -> pa.Array:
    try:
        rows = [
            v.items() if isinstance(v, Mapping) else () if _is_missing(v) else v for v in values
        ]
        pairs = [[*p.values()] if isinstance(p, Mapping) else p for row in rows for p in row]
        ids, weights = [key for key, _ in pairs], [weight for _, weight in pairs]
    except (TypeError, ValueError):
        raise InputError(
            f"Column {name!r} holds maps in some rows only. Give one in each."
        ) from None
    parts = [_items(ids, name, request), _items(weights, f"{name}'s weights", request)]
    items = pa.StructArray.from_arrays(parts, lists.PAIR)
    return pa.LargeListArray.from_arrays(np.cumsum([0, *map(len, rows)]), items)


def _read_part(table: pa.Table, start: int, request: Request) -> Iterator[Chunk]:
    arrays = {name: table[name].combine_chunks() for name in table.column_names}
    yield Chunk(arrays, by_row(_WHERE, start))


def _from_polars(series: pl.Series) -> pa.Array:
    is_wide = series.dtype.is_integer() and "128" in str(series.dtype)  # Arrow has no such type.
    return (series.cast(pl.String) if is_wide else series).to_arrow()


def _from_pandas(found: Mapping[str, Any], name: str, request: Request) -> pa.Array:
    if name not in found:
        return _from_lists({name: _values(found, name)}, request)[name]
    if (series := found[name]).dtype == object:
        return _from_lists({name: series.where(series.notna(), None).tolist()}, request)[name]
    return columns.normalize(pa.array(series), name, request.schema.key_rules)


def _lists(rows: Any, request: Request) -> dict[str, Sequence[Any]]:
    if isinstance(rows, Mapping):
        if not all(map(_is_list, rows.values())):
            return _lists([rows], request)
        values = list(rows.values())
        found = {name: values[i] for name, i in _match(list(rows), request).items()}
        if len(sizes := set(map(len, found.values()))) > 1:
            raise InputError(
                f"The columns have different lengths, {sorted(sizes)}. Give one row whose values "
                "are all lists as [row]."
            )
    elif isinstance(rows, list | tuple) and all(isinstance(row, Mapping) for row in rows):
        names = list(rows[0] if rows else request.columns)
        keys = {name: names[i] for name, i in _match(names, request).items()}
        try:
            found = {name: [row[key] for row in rows] for name, key in keys.items()}
        except KeyError as error:
            row = next(i for i, row in enumerate(rows) if error.args[0] not in row)
            raise InputError(
                f"{_WHERE}, row {row + 1} has no {error}; give None for a missing value."
            ) from None
    else:
        raise InputError(
            f"Cannot read rows from this {type(rows).__name__}. Give a Polars, pandas or Arrow "
            "table, a dict or a list of dicts."
        )
    return {name: _values(found, name) for name in _wanted(found, request)}


@functools.cache
def _arrow_type(kinds: frozenset[type]) -> str:
    """Names the Arrow type that holds values of these classes exactly, or "list" or "mixed"."""
    kinds -= {type(None)}
    if any(issubclass(kind, _LISTS) for kind in kinds):
        return "list"
    if kinds <= {str}:
        return "large_string"
    if not kinds & {bool, np.timedelta64} and all(
        issubclass(kind, numbers.Integral) for kind in kinds
    ):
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
            return columns.spell_bytes(value)
        if is_hex and not isinstance(value, str):
            return f"{value} ({type(value).__name__})"  # Its digits must not pass for hex ones.
        if request.schema.key_rules > 1:
            if isinstance(value, decimal.Decimal):
                return columns.spell_decimal(value)
            if isinstance(value, datetime.timedelta | np.timedelta64):
                return str(value / np.timedelta64(1, "s"))
        return f"{value:.1f}" if isinstance(value, float) and value.is_integer() else str(value)

    return pa.array(map(spell, values), TEXT)
