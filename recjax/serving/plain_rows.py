"""Parses a few rows of plain Python values without Arrow, whose every call has a fixed cost.

It gives what `Parser` gives, and declines whatever is unusual or wrong. `Parser` then reads those
rows, so each rule about odd values, and each message, is written only there.
"""

import bisect
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import MAX_VOCABULARY_SIZE, Schema, SparseColumn
from recjax.data.conversion import hashing
from recjax.data.parser.layout import ParsedLayout
from recjax.deferred import pl

MAX_ROWS = 32
"""For more rows Arrow is faster."""

Row = tuple[Sequence[float | None], list[int]]
"""A row's dense values as they were given, and then its keys and the lengths of its bags."""

_NUMBERS = frozenset((int, float, type(None)))
_HEX = re.compile("[0-9a-fA-F]{1,16}").fullmatch
_INTEGER = re.compile("0|-?[1-9][0-9]{0,17}").fullmatch
# Texts that no rule takes for a number or a time, and that need no trimming.
_WORD = re.compile("[0-9]*[A-Za-z_][0-9A-Za-z_]*|[A-Za-z_][ -~]*[!-~]").fullmatch
_LONGEST_WORD = 128
_BOOLEANS = {"false", "False", "FALSE", "true", "True", "TRUE"}


class _Declined(Exception):
    """A value is for `Parser` to read."""


class PlainRows:
    """Reads dicts of numbers, `None`, simple texts and lists of those. Threads may share it."""

    def __init__(self, schema: Schema) -> None:
        self._layout = layout = ParsedLayout(schema)
        self._is_able = not (
            schema.side_tables
            or any(column.vector for column in schema.dense)
            or any(c.weights or c.time_part for c in schema.sparse)
            or any(c.boundaries and schema.key_rules == 1 for c in schema.sparse)
        )
        self._inputs, self._labels = frozenset(schema.inputs), frozenset(schema.training_columns)
        self._folded = {name.casefold() for name in self._inputs | self._labels}
        self._missing: set[str | float] = set(schema.missing)
        if schema.missing:
            self._missing.update(pl.Series(schema.missing).cast(float, strict=False).drop_nulls())
        self._is_able &= len(self._folded) == len(self._inputs | self._labels)

        dense = schema.dense
        self._numbers = _getter([column.name for column in dense])
        self._fill = _column([np.nan if c.fill == "mean" else c.fill for c in dense])
        self._low = _column([-np.inf if c.clip_min is None else c.clip_min for c in dense])
        self._high = _column([np.inf if c.clip_max is None else c.clip_max for c in dense])
        self._log = np.array([column.log for column in dense], bool)[:, None]
        self._ones = self._log.astype(np.float64)
        self._fitted = [i for i, column in enumerate(dense) if column.name in layout.exact]
        self._exact_lines = list(layout.exact.values())

        slots = layout.by_name
        singles = [c for c in schema.sparse if c.column and not c.feature(None).has_bags]
        bags = [c for c in schema.sparse if c.column and c.feature(None).has_bags]
        self._singles = _getter([column.column for column in singles])
        self._readers = [self._bucket(c) if c.boundaries else self._key(c) for c in singles]
        self._bags = [(column, self._key(column, in_bag=True)) for column in bags]
        spans = (slots[column.name].values for column in singles + bags)
        self._key_lines = np.array([i for s in spans for i in range(s.start, s.stop)], np.intp)
        self._length_lines = np.array([slots[column.name].lengths for column in bags], np.intp)
        self._crosses = [
            (slots[c.name].values, [slots[name].values for name in c.crossed])
            for c in schema.sparse
            if c.crossed
        ]
        identities = [
            (line, c.vocabulary_size or MAX_VOCABULARY_SIZE)
            for c in schema.sparse
            if c.encoding == "identity"
            for line in range(slots[c.name].values.start, slots[c.name].values.stop)
        ]
        self._identity_lines = np.array([line for line, _ in identities], np.intp)
        self._identity_sizes = np.array([size for _, size in identities], np.uint64)[:, None]

    def read(self, rows: Any) -> list[Row] | None:
        """Returns the values of one row's dict or of a short list of dicts, or else `None`."""
        if type(rows) is dict and not all(type(value) is list for value in rows.values()):
            rows = [rows]
        if not (self._is_able and type(rows) is list and 0 < len(rows) <= MAX_ROWS):
            return None
        first = rows[0]
        if type(first) is not dict or any(
            type(row) is not dict or row.keys() != first.keys() for row in rows[1:]
        ):
            return None
        try:
            return [self._row(row) for row in rows]
        except (_Declined, KeyError, OverflowError):
            return None

    def block(self, rows: Sequence[Row]) -> Block | None:
        """Returns what `Parser.parse` does but for labels, or `None` if a value is out of range."""
        block = self._layout.zeros(len(rows))
        numbers, integers = zip(*rows, strict=True)
        if numbers[0] and not self._fill_dense(numbers, block):
            return None
        lines, num_keys = np.array(integers, np.int64).T, len(self._key_lines)
        block.keys[self._key_lines] = lines[:num_keys]
        if self._bags:
            block.ints[self._length_lines] = lines[num_keys:]
        for target, parts in self._crosses:
            block.keys[target] = hashing.cross(block.keys[part] for part in parts)
        if len(self._identity_lines):
            ids = block.keys[self._identity_lines].view(np.uint64)
            if np.count_nonzero(ids >= self._identity_sizes):
                return None
        return block

    def _row(self, row: dict[str, Any]) -> Row:
        if len(row) > len(self._inputs):
            for name in row.keys() - self._inputs:
                is_label = name in self._labels and type(row[name]) in _NUMBERS
                if not is_label and str(name).strip().casefold() in self._folded:
                    raise _Declined
        numbers = self._numbers(row)
        if not _NUMBERS.issuperset(map(type, numbers)):
            raise _Declined
        if self._missing:
            numbers = [x if x is None or float(x) not in self._missing else None for x in numbers]
        integers = list(map(operator.call, self._readers, self._singles(row)))
        lengths = []
        for column, read in self._bags:
            size, items = column.bag_size, row[column.column]
            if type(items) is not list or (len(items) > size and not column.keep):
                raise _Declined
            keys = list(map(read, items))
            keys = keys[-size:] if column.keep == "last" else keys[:size]
            integers += keys + [0] * (size - len(keys))
            lengths.append(len(keys))
        return numbers, integers + lengths

    def _fill_dense(self, numbers: Sequence[Sequence[float | None]], block: Block) -> bool:
        try:
            x = np.array(numbers, np.float64).T
        except OverflowError:
            return False
        if np.count_nonzero(np.isinf(x)):
            return False
        missing = np.isnan(x)
        np.copyto(x, self._fill, where=missing)
        np.maximum(x, self._low, out=x)
        np.minimum(x, self._high, out=x)
        dense = block.floats[1 : 1 + len(x)]
        with np.errstate(all="ignore"):
            dense[...] = x + self._ones
            np.log(dense, out=dense, where=self._log)
        if np.count_nonzero(fits := np.isfinite(dense)) < fits.size:
            if np.count_nonzero(~fits & ~missing):
                return False
            dense[~fits] = 0
        if self._fitted:
            block.keys[self._exact_lines] = x[self._fitted].view(np.int64)
        return True

    def _key(self, column: SparseColumn, *, in_bag: bool = False) -> Callable[[Any], int]:
        """Returns the function from a value of this column to its key."""
        fill = hashing.MISSING_KEY if column.fill is None else column.fill
        missing, is_text = self._missing, column.type == "text"

        def absent(value: Any) -> int:
            if in_bag or not (value is None or (type(value) is str and not value)):
                raise _Declined
            return fill

        def of_hex(value: Any) -> int:
            if type(value) is str and _HEX(value) and value not in missing:
                key = int(value, 16)
                return key if len(value) < 16 else key - (key >> 63 << 64)
            return absent(value)

        def of_other(value: Any) -> int:
            key = value
            if type(value) is str and len(value) <= _LONGEST_WORD and value not in missing:
                key = _key_of_text(value, is_text)
            if type(key) is int and -(2**63) <= key < 2**63:
                return absent(None) if missing and float(key) in missing else key
            return absent(value)

        return of_hex if column.type == "hex" else of_other

    def _bucket(self, column: SparseColumn) -> Callable[[Any], int]:
        """Returns the function from a number to its bucket."""

        def read(value: Any) -> int:
            if type(value) not in _NUMBERS or (value is not None and not math.isfinite(value)):
                raise _Declined
            if value is None or float(value) in self._missing:
                value = column.fill
            return 0 if value is None else 1 + bisect.bisect_right(column.boundaries, float(value))

        return read


@functools.lru_cache(maxsize=2**15)
def _key_of_text(text: str, hashes: bool) -> int | None:
    """Returns the integer that a text spells, or a word's `hashing.hash_text`."""
    if _INTEGER(text):
        return int(text)
    if not hashes or not _WORD(text) or text in _BOOLEANS:
        return None
    data = text.encode()
    words = (int.from_bytes(data[i : i + 8], "little") for i in range(0, len(data), 8))
    key = _mix(sum(_mix(word ^ _mix(i)) for i, word in enumerate(words)) + len(data))
    return key - (key >> 63 << 64)


def _mix(state: int) -> int:
    """Returns `hashing.mix` of one integer."""
    x = (state + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def _getter(names: Sequence[str]) -> Callable[[dict[str, Any]], Sequence[Any]]:
    return operator.itemgetter(*names) if len(names) > 1 else lambda row: [row[n] for n in names]


def _column(numbers: Sequence[Any]) -> np.ndarray:
    return np.array(numbers, np.float64)[:, None]
