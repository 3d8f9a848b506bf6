"""Turns a parsed log of events into rows that hold their user's earlier events.

Users are dealt into buckets by a hash, and each bucket is sorted by itself. Their number depends on
the number of events alone, so the result does not depend on files, workers or memory.
"""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import END, HISTORY, NEGATIVE, Schema
from recjax.data.conversion import hashing
from recjax.data.parser.layout import ParsedLayout
from recjax.data.preprocessing import exchange, scratch_files, spill
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.split import EVAL, TEST, TRAIN, Rule
from recjax.data.preprocessing.workers import Workers

_EVENTS_PER_BUCKET = 2**16
_BYTES_PER_SPILL = 2**23


def build(
    schema: Schema, log: Sequence[Spill], rule: Rule, last: int, workers: Workers, folder: str
) -> tuple[list[Spill], Rule]:
    """Returns rows of the whole `schema` in `folder`, and the rule that gives their parts.

    Args:
        log: The events, as `schema.of_log` parses them.
        rule: Gives their parts.
        last: If above 0, so many of each user's last events are held out instead.
    """
    events, record = workers.new_folder(), _record(schema)
    num_buckets = 1 + sum(each.num_rows for each in log) // _EVENTS_PER_BUCKET
    starts = np.arange(num_buckets, dtype=np.uint64)
    own_runs = list(runs(log, workers.task_bytes // record.itemsize))
    groups = exchange.first_groups(starts, len(own_runs))
    whole = dataclasses.replace(rule, keep_negatives=1.0)
    tasks = [
        (schema, run, whole, num_buckets, groups, f"{events}/{i}{scratch_files.SUFFIX}")
        for i, run in enumerate(own_runs)
    ]
    cuts = np.array(workers.map("Grouping", _scatter, tasks))
    dealt = exchange.Dealt([task[-1] for task in tasks], len(groups), cuts)
    shares = exchange.shares(exchange.regroup(dealt, starts, record, workers, workers.new_folder()))
    max_bytes = min(_BYTES_PER_SPILL, workers.task_bytes)
    buckets = [(schema, share, last, max_bytes, f"{folder}/{i}") for i, share in enumerate(shares)]
    spills, num_rows = [], 0
    for each in (each for found in workers.map("Histories", _bucket, buckets) for each in found):
        spills.append(dataclasses.replace(each, first_row=num_rows))
        num_rows += each.num_rows
    layout = ParsedLayout(schema)  # Its line of times now holds each row's part.
    weight = layout.weights.get(schema.labels[0].name)
    by_part = Rule(cuts=(EVAL, TEST), time=layout.time, label_weight=weight, seed=rule.seed)
    return spills, dataclasses.replace(by_part, keep_negatives=rule.keep_negatives)


def _record(schema: Schema) -> np.dtype:
    """An event in one piece, with its bucket as the key."""
    return np.dtype([*ParsedLayout(schema.of_log).record.descr, ("part", "i8"), ("key", "u8")])


def _scatter(
    schema: Schema, run: list[Spill], rule: Rule, count: int, groups: np.ndarray, path: str
) -> np.ndarray:
    """Deals a run's events to groups of the `count` buckets, and returns where those start."""
    records, done = np.empty(sum(each.num_rows for each in run), _record(schema)), 0
    for each in run:
        own = records[done : (done := done + each.num_rows)]
        own["part"] = rule.parts(each)
        for field, matrix in zip(Block._fields, each.block(), strict=True):
            own[field] = matrix.T
    users = records["keys"][:, ParsedLayout(schema.of_log).group]
    records["key"] = hashing.mix(users) % np.uint64(count)
    return exchange.deal(path, records, groups)


def _bucket(
    schema: Schema, share: exchange.Share, last: int, max_bytes: int, prefix: str
) -> list[Spill]:
    events, layout = _Events(schema, share.read(_record(schema)), last), ParsedLayout(schema)
    step = max(max_bytes // layout.row_bytes, 1)
    blocks = (block for part in (TRAIN, EVAL, TEST) for block in events.rows(part, step))
    return [spill.write(f"{prefix}-{i}", block, layout) for i, block in enumerate(blocks)]


class _Events:
    """The events of some users, by user and time. Those of one time keep the log's order."""

    def __init__(self, schema: Schema, records: np.ndarray, last: int) -> None:
        assert schema.history
        self._history, self._log, self._layout = (
            schema.history,
            ParsedLayout(schema.of_log),
            ParsedLayout(schema),
        )
        if self._history.packed:
            is_positive = records["floats"][:, 0] >= 0.5
            records = records[is_positive]
        keys = records["keys"]
        records = records[np.lexsort((keys[:, self._log.time], keys[:, self._log.group]))]
        self._block = Block(*(records[field].T for field in Block._fields))
        users, self._times = self._block.keys[self._log.group], self._block.keys[self._log.time]
        self._firsts, ends = (users.searchsorted(users, side) for side in ("left", "right"))
        # Rows without a user have nothing to do with one another.
        self._counts = (self._block.floats[0] >= 0.5) & (users != hashing.MISSING_KEY)
        self._parts = records["part"]
        if last:
            held = np.arange(len(users)) - (ends - last - 1)
            is_held = (ends - self._firsts > last) & (users != hashing.MISSING_KEY)
            self._parts = np.where(is_held, held.clip(TRAIN), TRAIN)

    def rows(self, part: int, step: int) -> Iterator[Block]:
        """Yields a part's rows, `step` at a time. Their histories hold no event of a later part."""
        earlier = np.flatnonzero(self._counts & (self._parts <= part))
        length = self._history.length
        if self._history.packed and part == TRAIN:
            packed = _pack(_windows(self._firsts[earlier], length + 1), length + 1)
            for start in range(0, len(packed), step):
                yield self._packed(
                    [[earlier[w] for w in row] for row in packed[start : start + step]]
                )
            return
        rows = np.flatnonzero(self._parts == part)
        stops = earlier.searchsorted(rows)
        lengths = np.minimum(stops - earlier.searchsorted(self._firsts[rows]), length)
        kept = np.flatnonzero(lengths >= max(self._history.min_length, self._history.packed))
        for start in range(0, len(kept), step):
            own = kept[start : start + step]
            places = (stops - lengths)[own] + np.arange(length)[:, None]
            events = np.append(earlier, 0).take(places, mode="clip")
            block = self._rows(rows[own], events, lengths[own], part)
            yield self._with_negatives(block, rows[own]) if self._history.negative else block

    def _packed(self, rows: Sequence[Sequence[np.ndarray]]) -> Block:
        """Lays each row's sequences end to end. The very last event is the row's own."""
        events = np.zeros((self._history.length + 1, len(rows)), np.intp)
        is_end, lengths = np.zeros(events.shape, bool), np.zeros(len(rows), np.intp)
        for row, sequences in enumerate(rows):
            ends = np.cumsum([len(each) for each in sequences]) - 1
            events[: ends[-1] + 1, row], lengths[row] = np.concatenate(sequences), ends[-1]
            is_end[ends[:-1], row] = True
        block = self._rows(events[lengths, np.arange(len(rows))], events[:-1], lengths, TRAIN)
        self._gaps(block)[is_end[:-1]] = END
        return block

    def _rows(self, rows: np.ndarray, events: np.ndarray, lengths: np.ndarray, part: int) -> Block:
        """Returns the events `rows`, with the first `lengths` of `[length, rows]` as history."""
        log, layout, own = self._log, self._layout, self._block.take(rows)
        block, present = layout.zeros(len(rows)), np.arange(len(events))[:, None] < lengths
        block.floats[: 1 + log.num_dense] = own.floats[: 1 + log.num_dense]
        if others := len(own.floats) - 1 - log.num_dense:
            block.floats[-others:] = own.floats[-others:]
        block.keys[layout.num_keys :] = own.keys[log.num_keys :]
        block.keys[layout.time] = part
        for name, slot in layout.by_name.items():
            if source := log.by_name.get(name):
                block.keys[slot.values] = own.keys[source.values]
                if slot.lengths is not None:
                    block.ints[slot.lengths] = own.ints[source.lengths]
            else:
                line = log.by_name[name.removesuffix(HISTORY)].values.start
                block.keys[slot.values] = self._block.keys[line][events] * present
                block.ints[slot.lengths] = lengths
        if self._history.packed:
            times = np.vstack([self._times[events], self._times[rows]])
            times[lengths, np.arange(len(rows))] = self._times[rows]
            self._gaps(block)[...] = np.diff(times, axis=0) / 1e6 * present
        return block

    def _gaps(self, block: Block) -> np.ndarray:
        return block.floats[1 + self._log.num_dense : 1 + self._layout.num_dense]

    def _with_negatives(self, block: Block, rows: np.ndarray) -> Block:
        """Follows each row by a copy that has its negative as the item, and the label 0."""
        both = block.take(np.arange(block.num_rows).repeat(2))
        item = self._layout.by_name[self._history.features[0]].values.start
        both.keys[item, 1::2] = self._block.keys[self._log.by_name[NEGATIVE].values.start, rows]
        both.floats[list(self._layout.targets.values()), 1::2] = 0
        return both


def _windows(users: np.ndarray, size: int) -> list[slice]:
    """Cuts each user's run, from its end, into windows that share one event with the next."""
    starts = np.flatnonzero(np.diff(users, prepend=-1)).tolist()
    return [
        slice(max(start, stop - size), stop)
        for start, end in zip(starts, [*starts[1:], len(users)], strict=False)
        for stop in range(end, start + 1, 1 - size)
    ]


def _pack(windows: Sequence[slice], size: int) -> list[list[slice]]:
    """Puts each window, the longest first, into the fullest row that has room for it."""
    rows: list[list[slice]] = []
    by_room: dict[int, list[list[slice]]] = collections.defaultdict(list)
    for window in sorted(windows, key=lambda each: each.start - each.stop):
        needed = window.stop - window.start
        room = next((room for room in range(needed, size) if by_room[room]), size)
        if room == size:
            rows.append(row := [])
        else:
            row = by_room[room].pop()
        row.append(window)
        by_room[room - needed].append(row)
    return rows
