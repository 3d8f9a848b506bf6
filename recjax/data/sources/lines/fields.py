"""Splits text into rows and fields, with quotes as RFC 4180 or Spark writes them.

The CSV readers of Arrow and Polars know one of those forms at a time, take a space before a quote
for text, and let a stray quote swallow rows. So Polars is given the grammar instead.
"""

from __future__ import annotations

import functools
import re
from typing import NamedTuple

import numpy as np

from recjax.deferred import pl

STAND_IN = "\x1f"
"""Takes the place of a delimiter that is longer than a byte."""

_ESCAPED = r'"(?:[^"\\]|\\(?s:.))*"'
_DOUBLED = r'"(?:[^"]|"")*"'


class Rows(NamedTuple):
    """Rows of text.

    Attributes:
        texts: Each row as it is written.
        fields: A list for each row, still with quotes.
        malformed: Whether a quote does not end with its field.
        lines: The line on which each row starts, from 0.
    """

    texts: pl.Series
    fields: pl.Series
    malformed: pl.Series
    lines: pl.Series

    def filter(self, mask: pl.Series) -> Rows:
        return Rows(*(series.filter(mask) for series in self))


def split(text: str, delimiter: str, quoted: bool) -> Rows:
    """Splits lines that end in LF."""
    if not quoted or '"' not in text:
        texts = pl.Series(text.split("\n"))
        return Rows(
            texts, texts.str.split(delimiter), texts.is_null(), pl.Series(np.arange(len(texts)))
        )
    if len(delimiter.encode()) > 1:
        rows = split(text.replace(delimiter, STAND_IN), STAND_IN, quoted)
        return rows._replace(texts=rows.texts.str.replace_all(STAND_IN, delimiter, literal=True))
    field, end = _grammar(delimiter)
    texts = pl.Series([text + "\n"]).str.extract_all(rf"(?:{field}{end})*{field}\n|.*\n")[0]
    heights = texts.str.count_matches("\n", literal=True).cast(pl.Int64)
    texts = texts.str.strip_suffix("\n")
    fields = (texts + delimiter).str.extract_all(field + end)
    malformed = fields.list.join("").str.len_bytes() != texts.str.len_bytes() + 1
    fields = fields.list.eval(pl.element().str.strip_suffix(delimiter))
    return Rows(texts, fields, malformed, heights.cum_sum() - heights)


@functools.lru_cache(maxsize=64)
def first_row(text: str, delimiter: str, quoted: bool) -> tuple[tuple[str, ...], int]:
    """Returns the first row's fields and its number of lines, without Polars' fixed cost."""
    if not quoted or '"' not in text:
        return tuple(text.split(delimiter)), 1
    (field, end), text = _grammar(STAND_IN), text.replace(delimiter, STAND_IN) + "\n"
    row = re.match(rf"(?:(?>{field}{end}))*+{field}\n", text)
    line = row[0][:-1] if row else text.partition("\n")[0]
    texts = (each.strip(" ") for each in re.findall(f"({field}){end}", line + STAND_IN))
    bare = (re.sub(r'["\\]"', '"', t[1:-1]) if t.startswith('"') else t for t in texts)
    return tuple(t.replace(STAND_IN, delimiter) for t in bare), 1 + line.count("\n")


def _grammar(delimiter: str) -> tuple[str, str]:
    """Returns the patterns of a field and of the delimiter."""
    end, space = f"\\x{ord(delimiter):02x}", "" if delimiter == " " else " *"
    return rf'{space}(?:(?:{_ESCAPED}|{_DOUBLED}){space}|(?:[^ "\n{end}][^\n{end}]*)?)', end


def unquote(fields: pl.Expr, delimiter: str) -> pl.Expr:
    """Takes the quotes and their escapes off the fields that have them."""
    bare = fields.str.strip_chars(" ")
    inside = bare.str.strip_prefix('"').str.strip_suffix('"')
    if len(delimiter.encode()) > 1:
        inside = inside.str.replace_all(STAND_IN, delimiter, literal=True)
    is_escaped = inside.str.contains('\\"', literal=True) & bare.str.contains(f"^{_ESCAPED}$")
    return (
        pl.when(~bare.str.starts_with('"'))
        .then(fields)
        .when(is_escaped)
        .then(inside.str.replace_all(r'\\(["\\])', "$1"))
        .otherwise(inside.str.replace_all('""', '"', literal=True))
    )
