"""Parses rows that are JSON objects, one a line. A row may leave out what it has no value for."""

from __future__ import annotations

import json
import re

import numpy as np
import pyarrow as pa

from recjax.data.conversion.values import TEXT
from recjax.data.sources import frames, lists
from recjax.data.sources.chunk import Chunk, Request
from recjax.data.sources.lines.spans import Lines
from recjax.deferred import pl

_SAMPLED_ROWS = 1000


def parse(lines: Lines, request: Request) -> Chunk:
    """Returns the wanted columns. Values are read as text, so no id passes through a float."""
    texts = pl.Series(lines.text().split("\n"))
    numbers = (texts.str.strip_chars() != "").arg_true().to_numpy()
    texts, num_skipped = texts[numbers], 0
    keys = _keys(lines, texts, request)
    types = {key: pl.String for spelt in keys.values() for key in spelt}
    try:
        frame = (
            pl.read_ndjson(lines.data, schema=types) if len(texts) else pl.DataFrame(None, types)
        )
    except pl.exceptions.PolarsError:
        is_good = np.array([_names(text) is not None for text in texts])
        if not request.skip_bad_rows or is_good.all():
            raise request.refuse(
                f"{lines.locate(numbers[is_good.argmin()])} is not a JSON object. Each line must "
                "hold one, with null for NaN."
            ) from None
        good = "\n".join(texts.filter(is_good)).encode()
        frame = pl.read_ndjson(good, schema=types) if good else pl.DataFrame(None, types)
        numbers, num_skipped = numbers[is_good], int((~is_good).sum())
    columns = {}
    for name, (first, *others) in keys.items():
        column = frame[first]
        for key in others:
            is_outer = len(key) < len(name)
            column = column.fill_null(_inner(frame[key], name, key) if is_outer else frame[key])
        columns[name] = column.to_arrow()
    named = {name for name, column in columns.items() if column.null_count < len(column)}
    named |= set(_names(texts[0]) or ()) if len(texts) else set()
    # What no row has is missing in all, unless it is a partition key or need not be there.
    constants = lines.constants(request, named, numbers)
    columns = {k: v for k, v in columns.items() if k in named or request.columns.get(k)} | constants
    return Chunk(
        lists.unpack(columns, request, is_json=True),
        lambda row: lines.locate(numbers[row]),
        num_skipped,
        named=frozenset(named | set(constants)),
    )


def _keys(lines: Lines, texts: pl.Series, request: Request) -> dict[str, list[str]]:
    """Returns the keys that may hold each column: as it is named, in another case, or around it."""
    names = dict.fromkeys(request.columns)
    if request.keep_all:
        found = (name for text in texts[:_SAMPLED_ROWS] for name in _names(text) or ())
        taken = set(map(str.casefold, names))
        names |= dict.fromkeys(name for name in found if name.casefold() not in taken)
    keys = {}
    for name in names:
        key, spelt = f'"{name}"'.encode(), [name, name.partition(".")[0]]
        for data in (span.data for span in lines.spans if key not in span.data):
            if other := re.search(re.escape(key) + rb"(?=\s*:)", data, re.IGNORECASE):
                spelt.append(other[0][1:-1].decode())
        keys[name] = list(dict.fromkeys(spelt))
    return keys


def _names(text: str) -> list[str] | None:
    """Returns the names of an object's values, or `None` if the text is not an object."""
    try:
        row = json.loads(text, parse_constant=int)  # Which raises for NaN.
    except (ValueError, RecursionError):
        return None
    return frames.nested_names(row) if isinstance(row, dict) else None


def _inner(objects: pl.Series, name: str, outer: str) -> pl.Series:
    """Returns the values at a name such as `user.id`, from the JSON of the objects `user`."""
    steps = name.removeprefix(f"{outer}.").split(".")
    values = (
        frames.follow(json.loads(text), steps) if text and text[0] in "[{" else None
        for text in objects
    )
    texts = [v if v is None or isinstance(v, str) else json.dumps(v) for v in values]
    return pl.Series(pa.array(texts, TEXT))
