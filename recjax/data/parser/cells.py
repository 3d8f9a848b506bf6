"""Reads a chunk's columns as numbers, keys or lists, and notes what is missing or wrong."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.columns.schema import Schema, ValueType
from recjax.data.conversion import values
from recjax.data.sources.chunk import Chunk

_GROUP_VALUES = 2**15
"""Columns are parsed together up to this many values: few calls for a row, cached data for many."""

FLOAT32_MAX = float(np.finfo(np.float32).max)
NOT_A_NUMBER = (
    "is not a finite number (texts that mean no value go in data.missing; for numbers like 12,5 "
    "set data.decimal_mark)"
)
NOT_A_KEY = {
    "text": "is a float too large to hold an id exactly (keep ids as integers or text)",
    "integer": 'is not a 64-bit integer, exactly (for other values set type = "text")',
    "hex": "is not a text of up to 16 hex digits (a reader or spreadsheet that guesses types "
    'damages those; for other values set type = "text")',
}
_SEVERAL = "has several values (a bag needs its bag_size, and a dense vector its size)"


@dataclasses.dataclass
class Tally:
    """Counts of the rows that were parsed, bad ones included.

    Attributes:
        missing: By column, the rows that have no value.
        unmatched: By side table, the rows whose key it lacks.
    """

    num_rows: int = 0
    missing: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)
    unmatched: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def add(self, other: "Tally") -> None:
        self.num_rows += other.num_rows
        self.missing.update(other.missing)
        self.unmatched.update(other.unmatched)


class Cells:
    """One chunk while it is parsed.

    Attributes:
        bad_rows: `bool[rows]`, true where a fault has been noted.
        tally: Of this chunk alone, if it is wanted.
    """

    def __init__(self, chunk: Chunk, schema: Schema, *, counting: bool = False):
        self.chunk, self.schema = chunk, schema
        self.bad_rows = np.zeros(chunk.num_rows, bool)
        self.tally = Tally(chunk.num_rows) if counting else None
        self._first = (chunk.num_rows, "", "")

    def refuse(self, names: Sequence[str], bad: np.ndarray, cause: str) -> None:
        """Notes `bad`, `bool[len(names), rows]` or flattened."""
        if bad.any():
            bad = bad.reshape(len(names), -1)
            rows = bad.any(axis=0)
            self.bad_rows |= rows
            if (row := int(rows.argmax())) < self._first[0]:
                self._first = (row, names[int(bad[:, row].argmax())], cause)

    def count_missing(self, names: Sequence[str], missing: np.ndarray) -> None:
        """Notes `missing`, which is shaped like the `bad` of `refuse`."""
        if self.tally:
            for name, line in zip(names, missing.reshape(len(names), -1), strict=True):
                self.tally.missing[name] = int(np.count_nonzero(line))

    def first_fault(self) -> str:
        row, name, cause = self._first
        value = self.chunk.columns[name][row].as_py()
        shown = "an empty value" if value in (None, "") else repr(value)
        shown = shown if len(shown) <= 60 else shown[:57] + "..."
        return f"{self.chunk.locate(row)}, column {name}: {shown} {cause}."

    def groups(
        self, names: Iterable[str], parse: Callable[[pa.Array], values.Values]
    ) -> Iterator[tuple[list[int], list[str], values.Values]]:
        """Yields positions in `names`, those names, and their parsed values, `[names, rows]`."""
        by_type: dict[int, list] = {}
        for position, name in enumerate(names):
            array = self.single(name)
            by_type.setdefault(array.type.id, []).append((position, name, array))
        step = max(_GROUP_VALUES // len(self.bad_rows), 1)
        for members in by_type.values():
            for start in range(0, len(members), step):
                positions, group, arrays = map(
                    list, zip(*members[start : start + step], strict=True)
                )
                parsed = parse(arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays))
                yield positions, group, values.Values(*(a.reshape(len(group), -1) for a in parsed))

    def single(self, name: str) -> pa.Array:
        """Returns a column that has one value a row, which may be written as a list of one."""
        array = self.chunk.columns[name]
        if not isinstance(array, pa.LargeListArray):
            return array
        lengths = _lengths(array)
        self.refuse([name], lengths > 1, _SEVERAL)
        return array.values.take(pa.array(array.offsets.to_numpy()[:-1], mask=lengths == 0))

    def items(self, name: str, separator: str | None) -> tuple[pa.Array, np.ndarray]:
        """Returns the items of all lists in a column, and the length of each list."""
        array = self.chunk.columns[name]
        if array.type == values.TEXT:
            array = values.clean(array, self.schema.missing)
            if separator:
                array = pc.split_pattern(array, separator).cast(pa.large_list(values.TEXT))
        if isinstance(array, pa.LargeListArray):
            return array.flatten(), _lengths(array)
        present = pc.invert(array.is_null(nan_is_null=True))
        return array.filter(present), present.to_numpy(zero_copy_only=False).astype(np.int64)

    def as_numbers(self, array: pa.Array) -> values.Values:
        return values.numbers(array, self.schema.missing)

    def as_keys(self, kind: ValueType) -> Callable[[pa.Array], values.Values]:
        kind = "integer" if self.chunk.hex_parsed and kind == "hex" else kind
        missing, rules = self.schema.missing, self.schema.key_rules
        return functools.partial(values.keys, kind=kind, missing=missing, rules=rules)

    def numbers(self, name: str) -> values.Values:
        parsed = self.as_numbers(self.single(name))
        self.refuse([name], parsed.bad, NOT_A_NUMBER)
        return parsed

    def keys(self, name: str, kind: ValueType) -> values.Values:
        parsed = self.as_keys(kind)(self.single(name))
        self.refuse([name], parsed.bad, NOT_A_KEY[kind])
        return parsed

    def thresholds(self, name: str, edges: Sequence[float]) -> np.ndarray:
        """Returns `edges` to compare a column with, so that a float32 0.7 is not below 0.7."""
        kind, exact = self.chunk.columns[name].type, np.array(edges, np.float64)
        kind = getattr(kind, "value_type", kind)
        if not pa.types.is_floating(kind) or kind == pa.float64():
            return exact
        with np.errstate(over="ignore"):
            rounded = exact.astype(f"f{kind.byte_width}")
        return np.sort(np.where(exact == exact.round(), exact, rounded))


def filled(parsed: values.Values, fills: np.ndarray) -> np.ndarray:
    """Returns the values with `fills` for missing ones, which come too irregularly to branch on."""
    if not parsed.missing.any():
        return parsed.values
    bits = parsed.values.view(np.int64)
    return (bits ^ (bits ^ fills.view(np.int64)) * parsed.missing).view(parsed.values.dtype)


def _lengths(lists: pa.LargeListArray) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy()
