"""Turns a request's ids and keys into the rows that it reads, for all features at once."""

import dataclasses
import itertools
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from recjax.data.string_keys import as_keys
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

        self.groups: list[Group] = []
        self._lookups: list[Lookup] = []
        sources: list[int] = []
        offsets: list[int] = []
        for dim, members in itertools.groupby(contents.tables, lambda table: table.dim):
            names, start = [table.name for table in members], len(sources)
            lookups = [
                (each, sizes[each.input]) for each in contents.lookups if each.table in names
            ]
            lookups.sort(key=lambda pair: pair[1])  # Kernels take equally long bags in one piece.
            for lookup, size in lookups:
                sources += range(starts[lookup.input], starts[lookup.input] + size)
                offsets += [firsts[lookup.table] - firsts[names[0]]] * size
                self._lookups += [lookup] * size
            num_rows, lines = sum(tables[n].num_rows for n in names), slice(start, len(sources))
            self.groups.append(Group(dim, num_rows, lines, tuple(lookups)))

        self._sources, self._offsets = np.array(sources), np.array(offsets)[:, None]
        of_line = [tables[lookup.table] for lookup in self._lookups]
        limits = {
            now.name: then.num_rows if then.hashed else now.size
            for then, now in zip(contents.tables, export.contents.tables, strict=True)
        }
        self._limits = np.array([limits[table.name] for table in of_line], np.uint64)[:, None]
        names_of_lines = np.array([table.name for table in of_line])
        self._changes = {
            name: (np.flatnonzero(names_of_lines == name), each) for name, each in changes.items()
        }
        hashed = [table for table in contents.tables if table.hashed]
        self._hash_lines = np.flatnonzero([table.hashed for table in of_line])
        self._hash_tables = np.array([hashed.index(table) for table in of_line if table.hashed])
        self._is_static = np.array([not table.hashed for table in of_line])[:, None]
        self._keyed = {each.input for each in contents.lookups if tables[each.table].hashed}
        # The dtypes in which an input has exactly one id for each sample.
        self._plain = {
            each.name: () if each.bag_size > 1 else _KEYS if each.name in self._keyed else _IDS
            for each in self._inputs
        }
        self.index = index or (KeyIndex(full) if hashed else None)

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
            rows = np.array([ids[lookup.input] for lookup in self._lookups], np.int64)
            absent = weights = None
        else:
            rows, absent, weights = self._stack(ids, batch_size)
        keys = [rows[lines] for lines, _ in self._changes.values()]
        absent = self._locate(rows, absent)
        for own, (lines, changes) in zip(keys, self._changes.values(), strict=True):
            rows[lines] = changes.apply(own, rows[lines])
        if absent is not None:
            np.putmask(rows, absent, ABSENT)
        return rows, weights

    def rows_of(self, table: str, keys: np.ndarray) -> np.ndarray:
        """Returns the rows of one table's keys, or `UNKNOWN`."""
        line = [lookup.table for lookup in self._lookups].index(table)
        rows = keys
        if self.index and not self._is_static[line, 0]:
            rows = self.index.find(self._hash_tables[self._hash_lines == line], keys[None])[0]
        is_inside = rows.view(np.uint64) < self._limits[line]
        rows = np.where(is_inside, rows + self._offsets[line], UNKNOWN)
        return self._changes[table][1].apply(keys, rows) if table in self._changes else rows

    def _locate(self, rows: np.ndarray, absent: np.ndarray | None) -> np.ndarray | None:
        """Turns ids into the full export's rows, in place. Returns the places that hold no id."""
        if self.index:
            # A few lines at a time, so that the search's temporaries stay in the processor's cache.
            step = max(2**15 // max(rows.shape[1], 1), 1)
            for start in range(0, len(self._hash_lines), step):
                lines, tables = (
                    a[start : start + step] for a in (self._hash_lines, self._hash_tables)
                )
                rows[lines] = self.index.find(tables, rows[lines])
        outside = rows.view(np.uint64) >= self._limits
        if absent is None and not outside.any():
            rows += self._offsets
            return None
        wrong = outside & self._is_static
        if wrong.any():
            absent = (rows == NO_ID) if absent is None else absent | (rows == NO_ID)
            self._refuse(rows, wrong & ~absent)
        rows += self._offsets
        rows |= -outside.view(np.int8)  # `UNKNOWN` is all ones, and this does not branch.
        return absent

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

    def _refuse(self, ids: np.ndarray, wrong: np.ndarray) -> None:
        if wrong.any():
            sample, line = np.argwhere(wrong.T)[0]
            lookup = self._lookups[line]
            raise InputError(
                f"Feature {lookup.input!r} has the id {ids[line, sample]} in sample {sample}, but "
                f"table {lookup.table!r} takes ids from 0 to {self._limits[line, 0] - 1}. Mark a "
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
