"""Numbers in text files from places that write 1.234,5 for 1234.5."""

from __future__ import annotations

from collections.abc import Callable

from recjax.data.columns.schema import Schema
from recjax.deferred import pl
from recjax.errors import InputError

_GROUPED = r"^\s*[+-]?[1-9][0-9]{0,2}(\.[0-9]{3})+(,[0-9]*)?\s*$"
_BELOW_THOUSAND = r"^\s*[+-]?[0-9]{1,3}\s*$"


def matter(schema: Schema, delimiter: str) -> bool:
    """Says whether a file's numbers must go through `with_points` as texts."""
    return schema.decimal_mark == "," or (schema.decimal_mark is None and delimiter == ";")


def with_points(
    columns: dict[str, pl.Series], schema: Schema, locate: Callable[[int], str]
) -> dict[str, pl.Series]:
    """Returns the columns with decimal points, or refuses points that may mark thousands."""
    names = [column.column for column in schema.dense if column.separator != ","]
    names += [column.column for column in schema.sparse if column.boundaries]
    names += [c.weights for c in schema.sparse if c.weights and c.separator != ","]
    names += sorted(schema.numeric_columns) if schema.key_rules > 1 else []
    columns = dict(columns)
    for name in dict.fromkeys(name for name in names if name in columns):
        texts = columns[name]
        if texts.str.starts_with("[").any():  # A list, whose commas divide its numbers.
            continue
        pointed = texts.str.contains(".", literal=True)
        if schema.decimal_mark == ",":
            ungrouped = texts.str.replace_all(".", "", literal=True)
            texts = ungrouped.zip_with(texts.str.contains(_GROUPED), texts)
            columns[name] = texts.str.replace_all(",", ".", literal=True)
        elif (
            pointed.any()
            and texts.filter(pointed).str.contains(_GROUPED).all()
            and texts.str.contains(_BELOW_THOUSAND).any()
        ):
            row = pointed.arg_true()[0]
            raise InputError(
                f"{locate(row)}, column {name}: the point in {texts[row][:60]!r} may mark "
                'thousands or decimals. Set data.decimal_mark to "," or ".".'
            )
    return columns
