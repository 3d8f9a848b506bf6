"""Counts the keys of the training rows, exactly, whatever the chunks.

Keys are counted per run of rows, and the runs are merged per range of hashes, so no task holds a
whole vocabulary.
"""

import collections
import os
import shutil
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recjax.data.block import Slot
from recjax.data.columns.schema import MAX_VOCABULARY_SIZE, SparseColumn
from recjax.data.conversion import hashing
from recjax.data.fitted.counts import records_of
from recjax.data.preprocessing import exchange
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.split import Placed
from recjax.data.preprocessing.workers import Workers
from recjax.deferred import pl
from recjax.errors import InputError

_RECORD = np.dtype([("key", "u8"), ("count", "u8")])


class Part(NamedTuple):
    """A file with the hashes of a range, and their counts.

    Attributes:
        histogram: How many of them have each count, from the frequency threshold on.
        num_distinct: All of them.
    """

    path: str
    histogram: dict[int, int]
    num_distinct: int

    def read(self) -> np.ndarray:
        return np.fromfile(self.path, np.uint64).reshape(2, -1)


def count(
    slots: dict[SparseColumn, Slot], training: Sequence[Placed], workers: Workers
) -> dict[str, list[Part]]:
    """Returns the hashes of each table, by rising ranges."""
    thresholds = {column.table_name: column.frequency_threshold for column in slots}
    max_keys, scratch, merged = workers.task_bytes // 16, workers.new_folder(), workers.new_folder()
    # The ranges are not known yet. These are as many as files that are read directly can need.
    groups = _ranges(2 * exchange.MAX_DIRECT_FILES)
    owners = []
    tasks: list[tuple] = []
    for column, slot in slots.items():
        for run in runs(training, max_keys // column.bag_size):
            owners.append(column.table_name)
            tasks.append((run, slot, groups, f"{scratch}/{len(tasks)}"))
    files: dict[str, dict[str, np.ndarray]] = collections.defaultdict(dict)
    for table, task, own in zip(owners, tasks, workers.map("Counting", _count, tasks), strict=True):
        if own[-1]:
            files[table][task[-1]] = own
    owners = []
    merges: list[tuple] = []
    for number, (table, found) in enumerate(files.items()):
        cuts = np.array([*found.values()], np.int64)
        needed = -(-2 * int(cuts[:, -1].sum()) // max_keys)
        starts = _ranges(min(needed, 2 * len(found)))
        first = _ranges(exchange.num_groups(len(starts), len(found)))
        cuts = cuts[:, :: max(len(groups) // len(first), 1)]
        dealt = exchange.Dealt([*found], cuts.shape[1] - 1, cuts)
        os.mkdir(folder := f"{scratch}/table-{number}")
        for share in exchange.shares(exchange.regroup(dealt, starts, _RECORD, workers, folder)):
            owners.append(table)
            merges.append((share, thresholds[table], f"{merged}/{len(merges)}"))
    parts: dict[str, list[Part]] = {table: [] for table in thresholds}
    for table, part in zip(owners, workers.map("Merging", _merge, merges), strict=True):
        parts[table].append(part)
    shutil.rmtree(scratch)
    return parts


def _ranges(at_least: int) -> np.ndarray:
    """Returns the hashes at which equal ranges start. Their number is a power of two."""
    count = 1 << (at_least - 1).bit_length()
    return np.array([i * 2**64 // count for i in range(count)], np.uint64)


def keys_of(spill: Spill, slot: Slot, rows: np.ndarray | slice) -> np.ndarray:
    """Returns all keys that a feature has in some rows."""
    keys = spill.keys(slot.values)[:, rows]
    if slot.lengths is not None:
        lengths = spill.ints(slice(slot.lengths, slot.lengths + 1))[:, rows]
        keys = keys[np.arange(len(keys))[:, None] < lengths]
    return keys.ravel()


def _count(run: list[Placed], slot: Slot, groups: np.ndarray, path: str) -> np.ndarray:
    """Writes a feature's distinct hashes, rising, with their counts; returns the groups' cuts."""
    parts = [keys_of(placed.spill, slot, placed.training()) for placed in run]
    keys = _sorted(np.concatenate(parts))
    starts = firsts(keys)
    hashes, counts = hashing.mix(keys[starts]), np.diff(starts, append=len(keys))
    # Most keys of a large vocabulary occur once, and placing the others beats an argsort of all.
    ordered, repeated = _sorted(hashes), np.flatnonzero(counts > 1)
    repeated = repeated[pl.Series(hashes[repeated]).arg_sort().to_numpy()]
    counted = np.empty(len(ordered), _RECORD)
    counted["key"], counted["count"] = ordered, 1
    counted["count"][ordered.searchsorted(hashes[repeated])] = counts[repeated]
    _write(path, counted)
    return np.append(ordered.searchsorted(groups), len(ordered)).astype(np.uint32)


def _sorted(keys: np.ndarray) -> np.ndarray:
    # Polars sorts, because NumPy's AVX-512 sort measured half as fast on an AMD EPYC.
    return pl.Series(keys).sort(multithreaded=False).to_numpy()


def _write(path: str, *arrays: np.ndarray) -> None:
    with open(path, "wb") as file:
        file.writelines(np.ascontiguousarray(each).view(np.uint8).data for each in arrays)


def firsts(ordered: np.ndarray) -> np.ndarray:
    """Returns where each run of equal values starts."""
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _merge(share: exchange.Share, threshold: int, path: str) -> Part:
    """Sums the counts of each hash of a range, and writes them."""
    found = share.read(_RECORD)
    hashes, counts = found["key"], found["count"]
    if (hashes[1:] <= hashes[:-1]).any():
        found = found.take(hashes.argsort(kind="stable"))
        hashes, counts = found["key"], found["count"]
        starts = firsts(hashes)
        hashes, counts = hashes[starts], np.add.reduceat(counts, starts)
    _write(path, hashes, counts)
    values, times = np.unique(counts[counts >= threshold], return_counts=True)
    return Part(path, dict(zip(values.tolist(), times.tolist(), strict=True)), len(hashes))


def checked_size(column: SparseColumn, size: int) -> int:
    if size > MAX_VOCABULARY_SIZE:
        raise InputError(
            f"Feature {column.name!r} has {size} values, more than int32 ids can number. "
            "Set data.frequency_threshold or data.max_vocabulary_size."
        )
    return size


def records(parts: list[Part]) -> Iterator[np.ndarray]:
    """Yields all hashes with their counts, as `Counts` stores them."""
    return (records_of(*part.read()) for part in parts)


def most_frequent(parts: list[Part], size: int) -> Iterator[np.ndarray]:
    """Yields the `size` most frequent hashes, rising. Among equals the lower hash stays."""
    histogram: collections.Counter[int] = collections.Counter()
    for part in parts:
        histogram.update(part.histogram)
    cutoff, room = 2**63, size
    for cutoff in sorted(histogram, reverse=True):
        if histogram[cutoff] >= room:
            break
        room -= histogram[cutoff]
    for part in parts:
        hashes, counts = part.read()
        os.remove(part.path)
        kept, ties = counts > cutoff, np.flatnonzero(counts == cutoff)[:room]
        kept[ties], room = True, room - len(ties)
        yield hashes[kept]
