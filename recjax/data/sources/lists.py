"""Lists that were saved as text, and ids that come with their weights."""

from __future__ import annotations

import ast
import json

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.conversion import spellings, values
from recjax.data.sources.chunk import WEIGHTS, Request, warn_once
from recjax.deferred import pl
from recjax.errors import InputError

PAIR = ["key", "value"]
"""The fields of a map's entries."""

_QUOTED = r"""(?:'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*")"""
_NUMBER = r"[+-]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?"
_INSIDE = rf"(?:{_QUOTED}|[^\[\]])*"
_TUPLE = rf"\((?:{_INSIDE},(?: {_INSIDE})?)?\)"  # Accountants write -1234.5 as (1,234.5).
_NOTHING = ["None", "null", "NULL", "nan"]


def lengths(array: pa.Array) -> np.ndarray:
    return pc.list_value_length(array).fill_null(0).to_numpy().astype(np.int64)


def with_items(array: pa.Array, items: pa.Array) -> pa.Array:
    """Returns lists that are as long as those of `array`, and hold `items`."""
    offsets = np.append(0, lengths(array).cumsum())
    return pa.LargeListArray.from_arrays(offsets, items, mask=array.is_null())


def unpack(
    columns: dict[str, pa.Array], request: Request, *, is_json: bool = False
) -> dict[str, pa.Array]:
    """Returns the columns with lists in place of their texts, and maps as ids and weights.

    Args:
        is_json: Whether the texts come from a format that has no other way to write a list.
    """
    if request.as_written:
        return columns
    schema, columns = request.schema, dict(columns)
    separators = {column.column: column.separator for column in schema.dense}
    for each in request.bags.values():
        separators |= dict.fromkeys([each.column, each.weights or each.column], each.separator)
    for name, array in list(columns.items()):
        bag, separator = request.bags.get(name), separators.get(name)
        wants_pairs = bag and bag.weights == name + WEIGHTS and bag.weights not in columns
        if array.type == values.TEXT and name in separators:
            if is_json or schema.key_rules > 1 or wants_pairs:
                array = parse(array, separator, schema.missing, force=bool(wants_pairs))
            if bag and not bag.weights and request.labelled:
                _warn_of_weights(name, columns[name], array)
        if wants_pairs and not holds_pairs(array):
            array = _split_pairs(array, name)
        if holds_pairs(array):
            if not bag:
                raise InputError(f"Column {name!r} is a map, which makes a bag: give its bag_size.")
            ids, weights = array.flatten().flatten()
            columns[name + WEIGHTS] = with_items(array, weights)
            array = with_items(array, ids)
        columns[name] = array
    return columns


def holds_pairs(array: pa.Array) -> bool:
    return isinstance(array, pa.LargeListArray) and pa.types.is_struct(array.type.value_type)


def parse(
    texts: pa.Array, separator: str | None, missing: tuple[str, ...], *, force: bool = False
) -> pa.Array:
    """Returns lists if any text is a list or a map in brackets, or if `force`; else the texts.

    These are as JSON, Python, NumPy, Spark and PostgreSQL write them.
    """
    is_comma = (separator or ",").strip() in (",", "")
    if not force and not spellings.holds_any(texts, b"[{(" if is_comma else b"[{"):
        return texts
    series = pl.Series(values.clean(texts, missing))
    forms = [rf"\[{_INSIDE}\]", rf"\{{{_INSIDE}\}}", *[_TUPLE] * is_comma]
    is_list = series.str.contains(f"^(?:{'|'.join(forms)})$").fill_null(False)
    if not force and not is_list.any():
        return texts
    plain = series.str.split(separator or "\0")
    inside = series.str.slice(1).str.head(-1).zip_with(is_list, pl.Series([None], dtype=pl.String))
    if separator and not is_comma:
        inside = inside.str.replace_all(separator, ",", literal=True).zip_with(
            ~inside.str.contains("['\"]").fill_null(False), inside
        )
    array = _items(inside).zip_with(is_list, plain).to_arrow()
    if series.str.contains(rf"^\{{\s*(?:{_QUOTED}\s*:|[^,]*(?::\s| -> ))").any():
        return _split_pairs(array, "")
    return with_items(array, _unquote(array.flatten())) if is_list.any() else array


def as_text(array: pa.Array) -> pa.Array:
    """Returns a column of a chunk as texts, with lists and maps in brackets."""
    if not isinstance(array, pa.LargeListArray):
        return array.cast(values.TEXT)
    rows = array.to_pylist()
    if holds_pairs(array):
        rows = [row and {pair["key"]: pair["value"] for pair in row} for row in rows]
    texts = [None if row is None else json.dumps(row, ensure_ascii=False) for row in rows]
    return pa.array(texts, values.TEXT)


def _items(inside: pl.Series) -> pl.Series:
    """Splits what stands between brackets. NumPy puts no commas there."""
    inside = inside.str.replace_all(r"np\.\w+\(([^()]*)\)", "$1")
    is_spaced = inside.str.contains(rf"^\s*(?:(?:{_NUMBER}|nan|\.\.\.)(?:\s+|$))*$").fill_null(
        False
    )
    inside = inside.str.replace_all(r"\s+", ",").zip_with(is_spaced, inside)
    if inside.str.contains(r"[0-9.'],?\s*\.\.\.,?\s*[-0-9']").any():
        raise InputError(
            "A list was saved with '...' in place of some of its items, as NumPy prints long "
            "arrays. Save the column as Python lists, or the table as Parquet."
        )
    return inside.str.extract_all(rf"{_QUOTED}(?:\s*:[^,]*)?|[^,\s][^,]*")


def _unquote(items: pa.Array) -> pa.Array:
    series = pl.Series(items).str.strip_chars().replace(_NOTHING, None)
    is_quoted = series.str.contains(f"^{_QUOTED}$").fill_null(False)
    bare = series.str.slice(1).str.head(-1).zip_with(is_quoted, series)
    escaped = (is_quoted & series.str.contains("\\", literal=True)).arg_true()
    return bare.scatter(
        escaped, pl.Series(map(_unescape, series[escaped]), dtype=pl.String)
    ).to_arrow()


def _unescape(quoted: str) -> str:
    try:
        text = ast.literal_eval(quoted.replace("\\/", "/"))
        return text.encode("utf-16", "surrogatepass").decode("utf-16")  # JSON's pairs.
    except (SyntaxError, ValueError):
        return quoted[1:-1]


def _split_pairs(array: pa.Array, name: str) -> pa.Array:
    """Turns lists of `id:weight` into lists of pairs. An id without a weight gets a null."""
    if array.type != pa.large_list(values.TEXT):
        if array.null_count < len(array) and (
            not hasattr(array, "flatten") or len(array.flatten())
        ):
            raise InputError(f"Column {name!r} has ids without weights. Give a map, or id:weight.")
        array = pa.nulls(len(array), pa.large_list(values.TEXT))
    items = pl.Series(array.flatten())
    parts = items.str.extract_groups("(?s)^(.*)(?::| -> )(.*)$").struct.unnest()
    ids = _unquote(parts["1"].fill_null(items).to_arrow())
    return with_items(array, pa.StructArray.from_arrays([ids, parts["2"].to_arrow()], PAIR))


def _warn_of_weights(name: str, texts: pa.Array, parsed: pa.Array) -> None:
    weighted = r"[^\s:]:[0-9]*\.[0-9]"
    if not holds_pairs(parsed) and spellings.matches(texts.slice(0, 100), weighted).any():
        warn_once(
            f"Column {name!r} seems to hold id:weight pairs, and each whole pair is read as an id. "
            f'For weights, give its group in data.categorical weights = ["{name}{WEIGHTS}"].'
        )
