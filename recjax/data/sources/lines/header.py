"""Reads the top of a CSV or TSV file: its delimiter, its columns' names and its first row."""

import dataclasses
import re
from collections.abc import Iterable

from recjax.data.sources.chunk import WEIGHTS, File, Request
from recjax.data.sources.lines import fields
from recjax.data.sources.lines.spans import Header, not_utf8
from recjax.errors import InputError

_MAX_TITLE_LINES = 20
_NUMBER = re.compile(r"\s*[+-]?([0-9]+[.,]?[0-9]*|\.[0-9]+)([eE][+-]?[0-9]+)?\s*")


class Top:
    """The first lines of a text, and what they mean for a request."""

    def __init__(self, file: File, lines: list[bytes], request: Request) -> None:
        self._file, self._request, self._raw = file, request, lines
        self._schema = request.schema
        self._lines = [line.decode("utf-8-sig", "replace").rstrip("\r") for line in lines]
        self._filled = [i for i, line in enumerate(self._lines) if line.strip(" \t,;")]
        # Kept columns have no say, so that they start at the same line as the rows that are scored.
        read = (dataclasses.replace(request, keep=()) if request.keep else request).columns
        wanted = (name for name in read if not name.endswith(WEIGHTS))
        self._wanted = _folded(wanted) - _folded(file.constants)

    def find(self) -> tuple[Header, int] | None:
        """Returns the header, and the number of the line at which rows start, if any has text."""
        schema, request = self._schema, self._request
        skipped = schema.skip_lines if request.labelled else self._titles_to_score()
        if not (numbers := [i for i in self._filled if i >= skipped]):
            return None
        number = numbers[0]
        where, line = f"{self._file.path}, line {number + 1}", self._lines[number]
        if "\0" in line or line.encode() not in self._raw[number]:
            raise not_utf8(where)
        delimiter, names, height = self._split(number)
        count = len(self._wanted & _folded(names))
        inputs = self._wanted - _folded(schema.training_columns[1:])
        needed = self._wanted - _folded(() if request.labelled else schema.training_columns)
        names_all = bool(needed) and needed <= _folded(names)
        if 2 * count > len(inputs) or (count and not schema.columns) or names_all:
            end = number + height
            return Header(delimiter, names, "\n".join(self._lines[number:end])), end
        for later in numbers[1 : 1 + _MAX_TITLE_LINES]:
            is_named = all(name in self._lines[later].casefold() for name in self._wanted)
            if self._wanted and is_named and self._wanted <= _folded(self._split(later)[1]):
                raise InputError(
                    f"{where} is not the header, which seems to be line {later + 1}. Pass over the "
                    f"lines above it with data.skip_lines = {later}."
                )
        size = len(schema.columns)
        if form := self._form(names):
            if request.labelled and schema.label.casefold() in self._wanted - _folded(form):
                raise InputError(
                    f"{where} has {len(names)} fields, not {size}: the label is missing. Rows "
                    "without labels can be scored, but not trained or evaluated on."
                )
            return Header(delimiter, form), skipped  # Even a line of empty fields may be a row.
        if request.keep_all and not size and len(names) > 1:
            return Header(delimiter, tuple(f"column_{i + 1}" for i in range(len(names)))), skipped
        expected = f"the {size} of data.columns" if size else "a header with the config's names"
        raise InputError(
            f"{where} has {len(names)} field(s), {line[:60]!r}, and not {expected}. Name the "
            "fields of a file without a header in data.columns, pass over a title with "
            "data.skip_lines, or set data.delimiter."
        )

    def _titles_to_score(self) -> int:
        """Counts the lines above the rows, since a file to score need not have training's title."""
        skipped = self._schema.skip_lines
        inputs = self._wanted - _folded(self._schema.training_columns)
        rows = {i: self._split(i)[1] for i in self._filled if i <= skipped} if skipped else {}
        headers = [i for i, names in rows.items() if inputs <= _folded(names)]
        firsts = (i for i, texts in rows.items() if i < skipped and self._is_row(i, texts))
        return headers[0] if headers else next(firsts, skipped)

    def _is_row(self, number: int, texts: tuple[str, ...]) -> bool:
        """A title has text where a number must be. A row has numbers, or values that recur."""
        schema, names = self._schema, self._form(texts)
        numeric = (t for n, t in zip(names, texts, strict=False) if n in schema.numeric_columns)
        if not names or any(
            not _NUMBER.fullmatch(t) and t.strip() not in ("", *schema.missing) for t in numeric
        ):
            return False
        below = {pair for i in self._filled if i > number for pair in enumerate(self._split(i)[1])}
        is_numbering = texts in (tuple(map(str, range(i, len(texts) + i))) for i in (0, 1))
        if not is_numbering and any(
            _NUMBER.fullmatch(text) or (text and (i, text) in below) for i, text in enumerate(texts)
        ):
            return True
        raise InputError(
            f"{self._file.path}, line {number + 1} may be a row to score, or a title like the "
            f"one that training passed over. Begin the file with a header, {', '.join(names)}."
        )

    def _form(self, texts: tuple[str, ...]) -> tuple[str, ...]:
        """Names the fields of a row without a header, which may lack what a file need not hold."""
        for absent in ((), [self._schema.label], self._schema.training_columns):
            for keys in (_folded(absent), _folded([*absent, *self._file.constants])):
                form = tuple(name for name in self._schema.columns if name.casefold() not in keys)
                if len(form) == len(texts):
                    return form
        return ()

    def _split(self, number: int) -> tuple[str, tuple[str, ...], int]:
        """Returns the delimiter that suits a row best, its fields, and how many lines it has."""
        text, schema = self._lines[number], self._schema
        if schema.quoted and text.count('"') % 2:
            text = "\n".join(self._lines[number:])
        choices = (
            [schema.delimiter] if schema.delimiter else [d for d in "\t,;" if d in text] or "\t"
        )
        return max(
            (
                (delimiter, *fields.first_row(text, delimiter, schema.quoted))
                for delimiter in choices
            ),
            key=lambda row: (
                len(self._wanted & _folded(row[1])),
                len(row[1]) == len(schema.columns),
                len(row[1]),
            ),
        )


def _folded(names: Iterable[str]) -> set[str]:
    return {name.strip().casefold() for name in names}
