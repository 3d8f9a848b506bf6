"""Turns a request's ids and keys into the rows that it reads, for all features at once."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recjax.data.block import Block, Layout
from recjax.data.conversion.string_keys import as_keys
from recjax.embeddings.bags import NO_ID, Bags
from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving.deltas import Changes
from recjax.serving.folder import Export, Input, Lookup
from recjax.serving.key_index import UNKNOWN, KeyIndex

ABSENT = -2
"""The row of a place in a bag that holds no id."""

_KEYS = (np.dtype(np.int64),)
_IDS = (np.dtype(np.int32), *_KEYS)


@dataclasses.dataclass(frozen=True)
class Group:
    """The tables of one width, whose rows are numbered through and share a cache.

    Attributes:
        lines: Its part of the matrix of rows.
        lookups: Each with its bag size, in the order of the lines.
    """

    dim: int
    num_rows: int
    lines: slice
    lookups: tuple[tuple[Lookup, int], ...]


class Addressed(NamedTuple):
    """Samples that are ready for the cache.

    Attributes:
        dense: `float32[batch, num_dense]`.
        rows: `int64[lines, batch]`: each id's row in its group, `UNKNOWN` or `ABSENT`.
        weights: `float32[lines, batch]`, if any id has a weight.
        shared: Lines that hold one row from a first sample up to a last, which is not included.
    """

    dense: np.ndarray
    rows: np.ndarray
    weights: np.ndarray | None
    shared: tuple[tuple[np.ndarray, int, int], ...] = ()


def concatenate(parts: Sequence[Addressed]) -> Addressed:
    """Joins samples that all have weights, or none."""
    if len(parts) == 1:
        return parts[0]
    starts = itertools.accumulate((len(part.dense) for part in parts), initial=0)
    weights = [part.weights for part in parts if part.weights is not None]
    return Addressed(
        np.concatenate([part.dense for part in parts]),
        np.concatenate([part.rows for part in parts], axis=1),
        np.concatenate(weights, axis=1) if weights else None,
        tuple(
            (lines, start + first, start + last)
            for part, start in zip(parts, starts, strict=False)
            for lines, first, last in part.shared
        ),
    )


class Line(NamedTuple):
    """One place in the bag of one lookup.

    Attributes:
        limit: The table's ids, or the full export's rows of a hash table, are below this.
        offset: Where the table starts in its group.
        hashed: The table's number among the hash tables, if it is one.
        changes: What a chain of deltas has done to the table.
    """

    input: str
    place: int
    table: str
    limit: int
    offset: int
    hashed: int | None
    changes: Changes | None


class Addresser:
    """Makes `int64[lines, batch]` matrices of rows, a line for each place in each lookup's bag.

    Args:
        changes: What the export's chain of deltas has changed, by table.
        index: That of the chain's full export, if it has been opened.
    """

    def __init__(
        self, export: Export, changes: Mapping[str, Changes], index: KeyIndex | None = None
    ) -> None:
        full = export.chain[0]
        contents = dataclasses.replace(export.contents, tables=full.contents.tables)
        self._inputs = contents.inputs
        sizes = {each.name: each.bag_size for each in self._inputs}
        starts = dict(zip(sizes, itertools.accumulate(sizes.values(), initial=0), strict=False))
        self._input_lines = [slice(starts[name], starts[name] + sizes[name]) for name in sizes]
        tables = {table.name: table for table in contents.tables}
        firsts = dict(zip(tables, full.first_rows.tolist(), strict=False))
        hashed = {name: i for i, name in enumerate(t.name for t in contents.tables if t.hashed)}
        limits = {
            now.name: then.num_rows if then.hashed else now.size
            for then, now in zip(contents.tables, export.contents.tables, strict=True)
        }

        self.groups: list[Group] = []
        self.lines: list[Line] = []
        for dim, members in itertools.groupby(contents.tables, lambda table: table.dim):
            names, start = {table.name for table in members}, len(self.lines)
            first_row = min(firsts[name] for name in names)
            lookups = [
                (each, sizes[each.input]) for each in contents.lookups if each.table in names
            ]
            lookups.sort(key=lambda pair: pair[1])  # Kernels take equally long bags in one piece.
            for lookup, size in lookups:
                name, offset = lookup.table, firsts[lookup.table] - first_row
                of_table = name, limits[name], offset, hashed.get(name), changes.get(name)
                self.lines += [Line(lookup.input, place, *of_table) for place in range(size)]
            num_rows = sum(table.size for table in export.contents.tables if table.dim == dim)
            self.groups.append(Group(dim, num_rows, slice(start, len(self.lines)), tuple(lookups)))

        self._sources = np.array([starts[line.input] + line.place for line in self.lines])
        self._keyed = {line.input for line in self.lines if line.table in hashed}
        # The dtypes in which an input has exactly one id for each sample.
        self._plain = {
            each.name: () if each.bag_size > 1 else _KEYS if each.name in self._keyed else _IDS
            for each in self._inputs
        }
        self.index = index or (KeyIndex(full) if hashed else None)
        self._resolver = _Resolver(self.lines, self.index)

    def rows(
        self, ids: Ids, batch_size: int, unread: Collection[str] = ()
    ) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns each id's row in its group, `UNKNOWN` or `ABSENT`, and its weight if any has one.

        Args:
            unread: The inputs that this request does not need. They count as absent.

        Raises:
            InputError: For an id outside a static table, or arrays of the wrong shape.
        """
        if unread:
            ids = {**ids, **dict.fromkeys(unread, np.full((batch_size, 1), NO_ID, np.int32))}
        if all(_is_plain(ids.get(name), batch_size, types) for name, types in self._plain.items()):
            rows = np.array([ids[line.input] for line in self.lines], np.int64)
            absent = weights = None
        else:
            rows, absent, weights = self._stack(ids, batch_size)
        return self._resolver.rows(rows, absent), weights

    def rows_of(self, table: str, keys: np.ndarray) -> np.ndarray:
        """Returns the rows of one table's keys, or `UNKNOWN`."""
        line, rows = next(line for line in self.lines if line.table == table), keys
        if self.index and line.hashed is not None:
            rows = self.index.find(np.array([line.hashed]), keys[None])[0]
        rows = np.where(rows.view(np.uint64) < line.limit, rows + line.offset, UNKNOWN)
        return rows if line.changes is None else line.changes.apply(keys, rows)

    def _stack(self, ids: Ids, batch_size: int) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """Returns the ids, the places that hold none, and any weights, as `[lines, batch]`."""
        values = np.zeros((self._input_lines[-1].stop, batch_size), np.int64)
        absent, weights = np.zeros(values.shape, bool), None
        for each, lines in zip(self._inputs, self._input_lines, strict=True):
            if (given := ids.get(each.name)) is None:
                raise InputError(f"There are no ids for {each.name!r}, only for {', '.join(ids)}.")
            if _is_plain(given, batch_size, self._plain[each.name]):
                values[lines.start] = np.asarray(given)
                continue
            bags = _checked(each, given, batch_size, each.name in self._keyed)
            used = slice(lines.start, lines.start + bags.ids.shape[1])
            values[used] = bags.ids.T
            absent[lines] = np.arange(each.bag_size)[:, None] >= np.asarray(bags.lengths)
            if bags.ids.dtype == np.int32:  # Among 64-bit keys, `NO_ID` is a key like any other.
                absent[used] |= bags.ids.T == NO_ID
            if bags.weights is not None:
                weights = np.ones(values.shape, np.float32) if weights is None else weights
                weights[used] = np.where(absent[used], 0, bags.weights.T)
        sources = self._sources
        return values[sources], absent[sources], None if weights is None else weights[sources]


class BlockAddresser:
    """Addresses the features of a transform's blocks, with no work for each feature.

    Attributes:
        lines: Which of the addresser's lines those features fill.
    """

    def __init__(self, addresser: Addresser, layout: Layout) -> None:
        slots = {slot.feature.name: slot for slot in layout.slots}
        self.lines = np.flatnonzero([line.input in slots for line in addresser.lines])
        own = [addresser.lines[i] for i in self.lines]
        self._resolver = _Resolver(own, addresser.index)
        sources, bags, weighted = [], [], []
        for i, line in enumerate(own):
            feature, values, lengths, weights = slots[line.input]
            first = layout.lines[1] if feature.vocabulary_size is None else 0
            sources.append(first + values.start + line.place)
            if lengths is not None:
                bags.append((i, lengths, line.place))
            if weights is not None:
                weighted.append((i, weights.start + line.place))
        self._sources = np.array(sources, np.intp)
        self._bags, self._weighted = (np.array(a).T if a else None for a in (bags, weighted))

    def rows(self, block: Block) -> tuple[np.ndarray, np.ndarray | None]:
        """Returns what `Addresser.rows` does, for its own lines."""
        ids = np.concatenate((block.ints, block.keys)).take(self._sources, axis=0)
        absent = weights = None
        if self._bags is not None:
            lines, lengths, places = self._bags
            absent = np.zeros(ids.shape, bool)
            absent[lines] = places[:, None] >= block.ints[lengths]
        if self._weighted is not None:
            lines, sources = self._weighted
            weights = np.ones(ids.shape, np.float32)
            weights[lines] = block.floats[sources]
        return self._resolver.rows(ids, absent), weights


class _Resolver:
    """Turns the ids and keys of some lines into rows."""

    def __init__(self, lines: Sequence[Line], index: KeyIndex | None) -> None:
        self._lines, self._index = lines, index
        self._offsets = np.array([line.offset for line in lines], np.int64)[:, None]
        self._limits = np.array([line.limit for line in lines], np.uint64)[:, None]
        self._is_static = np.array([line.hashed is None for line in lines], bool)[:, None]
        self._hash_lines = np.flatnonzero(~self._is_static)
        self._hash_tables = np.array([line.hashed for line in lines if line.hashed is not None])
        tables = np.array([line.table for line in lines])
        changed = {line.table: line.changes for line in lines if line.changes is not None}
        self._changes = [(np.flatnonzero(tables == name), each) for name, each in changed.items()]

    def rows(self, rows: np.ndarray, absent: np.ndarray | None) -> np.ndarray:
        """Works in place on `int64[lines, batch]`."""
        keys = [rows[lines] for lines, _ in self._changes]
        absent = self._locate(rows, absent)
        for own, (lines, changes) in zip(keys, self._changes, strict=True):
            rows[lines] = changes.apply(own, rows[lines])
        if absent is not None:
            np.putmask(rows, absent, ABSENT)
        return rows

    def _locate(self, rows: np.ndarray, absent: np.ndarray | None) -> np.ndarray | None:
        """Turns ids into the full export's rows, in place. Returns the places that hold no id."""
        if self._index:
            # A few lines at a time, so that the search's temporaries stay in the processor's cache.
            step = max(2**15 // max(rows.shape[1], 1), 1)
            for start in range(0, len(self._hash_lines), step):
                lines, tables = (
                    a[start : start + step] for a in (self._hash_lines, self._hash_tables)
                )
                rows[lines] = self._index.find(tables, rows[lines])
        outside = rows.view(np.uint64) >= self._limits
        if absent is None and not np.count_nonzero(outside):
            rows += self._offsets
            return None
        wrong = outside & self._is_static
        if wrong.any():
            absent = (rows == NO_ID) if absent is None else absent | (rows == NO_ID)
            self._refuse(rows, wrong & ~absent)
        rows += self._offsets
        rows |= -outside.view(np.int8)  # `UNKNOWN` is all ones, and this does not branch.
        return absent

    def _refuse(self, ids: np.ndarray, wrong: np.ndarray) -> None:
        if wrong.any():
            sample, at = np.argwhere(wrong.T)[0].tolist()
            line = self._lines[at]
            raise InputError(
                f"Feature {line.input!r} has the id {ids[at, sample]} in sample {sample}, but "
                f"table {line.table!r} takes ids from 0 to {line.limit - 1}. Mark a "
                "missing id with recjax.NO_ID."
            )


def _is_plain(given: Any, batch_size: int, dtypes: tuple[np.dtype, ...]) -> bool:
    return isinstance(given, np.ndarray) and given.shape == (batch_size,) and given.dtype in dtypes


def _checked(expected: Input, given: Any, batch_size: int, is_keyed: bool) -> Bags:
    """Returns bags of NumPy arrays with lengths, no wider than the export's."""
    bags = given if isinstance(given, Bags) else Bags(given)
    ids = np.asarray(bags.ids)
    if is_keyed:
        ids = as_keys(expected.name, ids)
    if ids.dtype == np.uint64:
        ids = ids.view(np.int64)
    weights = None if bags.weights is None else np.asarray(bags.weights)
    width = ids.shape[1] if ids.ndim == 2 else 1
    lengths = np.full(batch_size, width) if bags.lengths is None else np.asarray(bags.lengths)
    problem = None
    if ids.size and ids.dtype.kind not in "iu":
        problem = f"ids of dtype {ids.dtype}; they must be integers"
    elif ids.shape not in ((batch_size,), (batch_size, width)):
        problem = f"ids of shape {ids.shape} for {batch_size} samples"
    elif weights is not None and weights.shape != ids.shape:
        problem = f"weights of shape {weights.shape} for ids of shape {ids.shape}"
    elif lengths.shape != (batch_size,) or ((lengths < 0) | (lengths > width)).any():
        problem = f"lengths that are not one count from 0 to {width} per sample"
    elif lengths.max(initial=0) > expected.bag_size:
        problem = (
            f"a bag of {lengths.max()} ids, but was exported with a bag_size of "
            f"{expected.bag_size}; export it with a larger one"
        )
    if problem:
        raise InputError(f"Feature {expected.name!r} has {problem}.")
    ids = ids.reshape(batch_size, width)[:, : expected.bag_size]
    if weights is not None:
        weights = weights.reshape(batch_size, width)[:, : expected.bag_size]
    return Bags(ids, lengths, weights)
