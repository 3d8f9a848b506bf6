"""The part of encoding that needs no fitting: checks raw rows, and makes their numbers and keys."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data import hashing, values
from recjax.data.block import Block, Layout, Slot
from recjax.data.schema import MAX_VOCABULARY_SIZE, Schema, SparseColumn, ValueType
from recjax.data.sources.chunk import Chunk, Piece, Request
from recjax.errors import InputError

_GROUP_VALUES = 2**15
"""Columns are parsed together up to this many values: few calls for a row, cached data for many."""

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_NOT_A_NUMBER = (
    "is not a finite number (texts that mean no value go in data.missing; for numbers like 12,5 "
    "set data.decimal_mark)"
)
_NOT_A_KEY = {
    "text": "is a float too large to hold an id exactly (keep ids as integers or text)",
    "integer": 'is not a 64-bit integer, exactly (for other values set type = "text")',
    "hex": "is not a text of up to 16 hex digits (a reader or spreadsheet that guesses types "
    'damages those; for other values set type = "text")',
}


class _Faults:
    """The bad rows of a chunk, and what is wrong with the first."""

    def __init__(self, chunk: Chunk):
        self.chunk = chunk
        self.rows = np.zeros(chunk.num_rows, bool)
        self._first = (chunk.num_rows, "", "")

    def add(self, names: Sequence[str], bad: np.ndarray, cause: str) -> None:
        """Notes `bad`, `bool[len(names), rows]` or flattened."""
        if bad.any():
            bad = bad.reshape(len(names), -1)
            rows = bad.any(axis=0)
            self.rows |= rows
            if (row := int(rows.argmax())) < self._first[0]:
                self._first = (row, names[int(bad[:, row].argmax())], cause)

    def message(self) -> str:
        row, name, cause = self._first
        value = self.chunk.columns[name][row].as_py()
        shown = "an empty value" if value in (None, "") else repr(value)
        shown = shown if len(shown) <= 60 else shown[:57] + "..."
        return f"{self.chunk.locate(row)}, column {name}: {shown} {cause}."


class Parser:
    """Parses chunks into blocks of `layout`: keys, and dense values short of standardizing.

    It keeps no state between calls, so threads may share it.
    """

    def __init__(self, schema: Schema):
        self.schema = schema
        self.layout = Layout([column.feature(None) for column in schema.sparse], len(schema.dense))
        self._slots = {slot.feature.name: slot for slot in self.layout.slots}
        dense = schema.dense
        self._dense_names = [column.name for column in dense]
        self._fill = np.array([c.fill for c in dense], float)[:, None]
        self._low = np.array([-np.inf if c.clip_min is None else c.clip_min for c in dense])[
            :, None
        ]
        self._high = np.array([np.inf if c.clip_max is None else c.clip_max for c in dense])[
            :, None
        ]
        self._log = np.array([column.log for column in dense], bool)[:, None]
        self._single: dict[str, list[SparseColumn]] = {}
        for column in schema.sparse:
            if column.column and not column.boundaries and not column.feature(None).has_bags:
                self._single.setdefault(column.type, []).append(column)
        self._keys = functools.partial(values.keys, rules=schema.key_rules)
        self._positive, self._negative = (
            self._keys(pa.array(labels, values.TEXT), "text", ()).values
            for labels in (schema.positive_labels, schema.negative_labels)
        )

    def read(self, piece: Piece, request: Request) -> Iterator[tuple[Block, int]]:
        """Yields the blocks of a piece, each with the number of bad rows that were left out."""
        max_rows = max(2 * request.chunk_bytes // self.layout.row_bytes, 1)
        for chunk in piece(request):
            for part in chunk.split(max_rows):
                block = self.parse(part, request)
                yield block, part.num_skipped + part.num_rows - block.num_rows

    def parse(self, chunk: Chunk, request: Request) -> Block:
        """Returns the chunk's rows in order. A bad one is an error unless the request skips it."""
        block, faults = self.layout.zeros(chunk.num_rows), _Faults(chunk)
        if not chunk.num_rows:
            return block
        if chunk.logged and self._log.any():
            raise InputError(
                f"{chunk.locate(0)}: these dense values are logarithms already, but the transform "
                "was fitted on raw ones. Use data of the form that it was fitted on."
            )
        if self.schema.label in chunk.columns:
            self._label(block, faults, request.labelled)
        self._dense(block, faults)
        for columns in self._single.values():
            self._single_keys(columns, block, faults)
        for column, slot in zip(self.schema.sparse, self.layout.slots, strict=True):
            if column.crossed:
                parts = (block.keys[self._slots[name].values] for name in column.crossed)
                block.keys[slot.values] = hashing.cross(parts)
            elif column.boundaries:
                block.keys[slot.values] = self._buckets(column, faults)
            elif slot.lengths is not None:
                self._bags(column, slot, block, faults)
            if column.encoding == "identity":
                size = column.vocabulary_size or MAX_VOCABULARY_SIZE
                faults.add(
                    [column.column],
                    (block.keys[slot.values].view(np.uint64) >= size).any(axis=0),
                    f'is not an id from 0 to {size - 1}, as encoding = "identity" needs (see '
                    "vocabulary_size and fill)",
                )
        if not faults.rows.any():
            return block
        if request.skip_bad_rows:
            return block.take(np.flatnonzero(~faults.rows))
        raise request.refuse(faults.message())

    def _groups(
        self, names: Iterable[str], faults: _Faults, parse: Callable[[pa.Array], values.Values]
    ) -> Iterator[tuple[list[int], list[str], values.Values]]:
        """Yields positions in `names`, those names, and their parsed values, `[names, rows]`."""
        by_type: dict[int, list] = {}
        for position, name in enumerate(names):
            array = faults.chunk.columns[name]
            if isinstance(array, pa.LargeListArray):
                lengths = _lengths(array)
                faults.add([name], lengths > 1, "has several values (a bag needs its bag_size)")
                firsts = pa.array(array.offsets.to_numpy()[:-1], mask=lengths == 0)
                array = array.values.take(firsts)
            by_type.setdefault(array.type.id, []).append((position, name, array))
        step = max(_GROUP_VALUES // len(faults.rows), 1)
        for members in by_type.values():
            for start in range(0, len(members), step):
                positions, group, arrays = map(
                    list, zip(*members[start : start + step], strict=True)
                )
                parsed = parse(arrays[0] if len(arrays) == 1 else pa.concat_arrays(arrays))
                yield positions, group, values.Values(*(a.reshape(len(group), -1) for a in parsed))

    def _numbers(self, array: pa.Array) -> values.Values:
        return values.numbers(array, self.schema.missing)

    def _label(self, block: Block, faults: _Faults, required: bool) -> None:
        names = [self.schema.label]
        if self.schema.positive_labels:
            [(_, _, keys)] = self._groups(names, faults, lambda a: self._keys(a, "text", ()))
            positive, negative = (np.isin(keys.values, k) for k in (self._positive, self._negative))
            valid = (positive | negative) & ~(keys.missing | keys.bad)
            cause = "is not a label in data.positive_labels or data.negative_labels"
        else:
            [(_, _, numbers)] = self._groups(names, faults, lambda a: values.numbers(a, ()))
            positive = numbers.values == 1
            valid = positive | (numbers.values == 0)
            cause = "is not a label of 0 or 1 (see data.positive_labels and data.negative_labels)"
        block.floats[:1] = positive & valid
        if required:
            faults.add(names, ~valid, cause)

    def _dense(self, block: Block, faults: _Faults) -> None:
        for at, names, parsed in self._groups(self._dense_names, faults, self._numbers):
            faults.add(names, parsed.bad, _NOT_A_NUMBER)
            log = self._log[at]
            clipped = _filled(parsed, self._fill[at]).clip(self._low[at], self._high[at])
            with np.errstate(all="ignore"):
                x = (clipped + log).astype(np.float32)
                x[log[:, 0]] = np.log(x[log[:, 0]])  # In float32 it is ten times as fast.
            if not (fits := np.isfinite(x)).all():
                cause = "is too large for float32, or not above -1 for log (see clip_min, clip_max)"
                faults.add(names, ~fits, cause)
                x[~fits] = 0
            block.floats[1:][at] = x

    def _single_keys(self, columns: list[SparseColumn], block: Block, faults: _Faults) -> None:
        kind, missing = _kind(columns[0], faults.chunk), self.schema.missing
        lines = np.array([self._slots[column.name].values.start for column in columns])
        fills = np.array([hashing.MISSING_KEY if c.fill is None else c.fill for c in columns])
        parse = functools.partial(self._keys, kind=kind, missing=missing)
        for at, names, parsed in self._groups((c.column for c in columns), faults, parse):
            faults.add(names, parsed.bad, _NOT_A_KEY[kind])
            block.keys[lines[at]] = _filled(parsed, fills[at, None])

    def _buckets(self, column: SparseColumn, faults: _Faults) -> np.ndarray:
        """Returns 0 for a missing value, else 1 and the number of boundaries not above it."""
        [(_, names, parsed)] = self._groups([column.column], faults, self._numbers)
        faults.add(names, parsed.bad, _NOT_A_NUMBER)
        # In float32, so that a frame's float32 0.7 falls where the text "0.7" does.
        edges = np.array(column.boundaries, np.float32)
        x = np.where(parsed.missing, column.fill or 0, parsed.values).clip(
            -_FLOAT32_MAX, _FLOAT32_MAX
        )
        buckets = 1 + edges.searchsorted(x.astype(np.float32), "right")
        return np.where(parsed.missing & (column.fill is None), 0, buckets)

    def _items(self, name: str, column: SparseColumn, chunk: Chunk) -> tuple[pa.Array, np.ndarray]:
        """Returns the items of all bags in the column `name`, and each bag's length."""
        array = chunk.columns[name]
        if array.type == values.TEXT:
            array = values.clean(array, self.schema.missing)
            if column.separator:
                array = pc.split_pattern(array, column.separator).cast(pa.large_list(values.TEXT))
            elif column.bag_size > 1 and column.type == "text" and array.null_count < len(array):
                raise InputError(
                    f"{chunk.locate(0)}, column {name}: bags that are written as text need their "
                    'separator in data.categorical, such as separator = "|".'
                )
        if isinstance(array, pa.LargeListArray):
            return array.flatten(), _lengths(array)
        present = pc.invert(array.is_null(nan_is_null=True))
        return array.filter(present), present.to_numpy(zero_copy_only=False).astype(np.int64)

    def _bags(self, column: SparseColumn, slot: Slot, block: Block, faults: _Faults) -> None:
        def count(rows: np.ndarray) -> np.ndarray:
            return np.bincount(rows, minlength=block.num_rows)

        items, lengths = self._items(column.column, column, faults.chunk)
        rows = np.arange(block.num_rows).repeat(lengths)
        keys = self._keys(items, _kind(column, faults.chunk), self.schema.missing)
        faults.add([column.column], count(rows[keys.bad]) > 0, _NOT_A_KEY[column.type])
        kept = np.flatnonzero(~keys.missing | (column.fill is not None))
        sizes = count(rows[kept])
        cause = f"has more than {column.bag_size} ids (raise bag_size: ids are never dropped)"
        faults.add([column.column], sizes > column.bag_size, cause)
        places = np.arange(len(kept)) - (sizes.cumsum() - sizes).repeat(sizes)
        kept, places = kept[places < column.bag_size], places[places < column.bag_size]
        filled = np.where(keys.missing, column.fill or 0, keys.values)
        block.keys[slot.values][places, rows[kept]] = filled[kept]
        block.ints[slot.lengths] = sizes
        if column.weights is not None:
            items, counts = self._items(column.weights, column, faults.chunk)
            weights = np.append(values.numbers(items, ()).values, np.nan)
            within = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
            weights = weights.take(((counts.cumsum() - counts)[rows] + within)[kept], mode="clip")
            fits = np.abs(weights) <= _FLOAT32_MAX
            bad = ((counts != lengths) & (lengths > 0)) | (count(rows[kept][~fits]) > 0)
            faults.add([column.weights], bad, f"is not a finite weight per id of {column.column}")
            block.floats[slot.weights][places, rows[kept]] = np.where(fits, weights, 0)


def _kind(column: SparseColumn, chunk: Chunk) -> ValueType:
    return "integer" if chunk.hex_parsed and column.type == "hex" else column.type


def _filled(parsed: values.Values, fills: np.ndarray) -> np.ndarray:
    """Returns the values with `fills` for missing ones, which come too irregularly to branch on."""
    if not parsed.missing.any():
        return parsed.values
    bits = parsed.values.view(np.int64)
    return (bits ^ (bits ^ fills.view(np.int64)) * parsed.missing).view(parsed.values.dtype)


def _lengths(lists: pa.LargeListArray) -> np.ndarray:
    return lists.value_lengths().fill_null(0).to_numpy()
