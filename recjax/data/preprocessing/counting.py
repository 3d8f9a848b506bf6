"""Counts the keys of the training rows, exactly, whatever the chunks.

Keys are counted per run of rows, and the runs are merged per range of hashes, so no task holds a
whole vocabulary.
"""

import collections
import os
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recjax.data import hashing
from recjax.data.block import Slot
from recjax.data.counts import records_of
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.split import Placed
from recjax.data.preprocessing.workers import Workers
from recjax.data.schema import MAX_VOCABULARY_SIZE, SparseColumn
from recjax.deferred import pl
from recjax.errors import InputError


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
    max_keys, scratch = workers.task_bytes // 16, workers.new_folder()
    owners = []
    tasks: list[tuple] = []
    for column, slot in slots.items():
        for run in runs(training, max_keys // column.bag_size):
            owners.append(column.table_name)
            tasks.append((run, slot, f"{scratch}/counts-{len(tasks)}"))
    files: dict[str, list[tuple[str, int]]] = collections.defaultdict(list)
    sizes = workers.map("Counting", _count, tasks)
    for table, task, size in zip(owners, tasks, sizes, strict=True):
        files[table] += [(task[-1], size)] if size else []
    owners = []
    merges: list[tuple] = []
    for table, threshold in thresholds.items():
        num_ranges = -(-2 * sum(size for _, size in files[table]) // max_keys)
        for i in range(num_ranges):
            bounds = (i * 2**64 // num_ranges, (i + 1) * 2**64 // num_ranges - 1)
            owners.append(table)
            path = f"{scratch}/merged-{len(merges)}"
            merges.append((files[table], bounds, threshold, path))
    parts: dict[str, list[Part]] = {table: [] for table in thresholds}
    for table, part in zip(owners, workers.map("Merging", _merge, merges), strict=True):
        parts[table].append(part)
    for task in tasks:
        os.remove(task[-1])
    return parts


def keys_of(spill: Spill, slot: Slot, rows: np.ndarray | slice) -> np.ndarray:
    """Returns all keys that a feature has in some rows."""
    keys = spill.keys(slot.values)[:, rows]
    if slot.lengths is not None:
        lengths = spill.ints(slice(slot.lengths, slot.lengths + 1))[:, rows]
        keys = keys[np.arange(len(keys))[:, None] < lengths]
    return keys.ravel()


def _count(run: list[Placed], slot: Slot, path: str) -> int:
    """Writes a feature's distinct hashes, rising, and then their counts; returns how many."""
    parts = [keys_of(placed.spill, slot, placed.training()) for placed in run]
    keys = _sorted(np.concatenate(parts))
    starts = firsts(keys)
    hashes, counts = hashing.mix(keys[starts]), np.diff(starts, append=len(keys))
    # Most keys of a large vocabulary occur once, and placing the others beats an argsort of all.
    ordered, repeated = _sorted(hashes), np.flatnonzero(counts > 1)
    repeated = repeated[pl.Series(hashes[repeated]).arg_sort().to_numpy()]
    ordered_counts = np.ones(len(ordered), np.uint64)
    ordered_counts[ordered.searchsorted(hashes[repeated])] = counts[repeated]
    _write(path, ordered, ordered_counts)
    return len(ordered)


def _sorted(keys: np.ndarray) -> np.ndarray:
    # Polars sorts, because NumPy's AVX-512 sort measured half as fast on an AMD EPYC.
    return pl.Series(keys).sort(multithreaded=False).to_numpy()


def _write(path: str, hashes: np.ndarray, counts: np.ndarray) -> None:
    with open(path, "wb") as file:
        file.writelines(np.ascontiguousarray(each).data for each in (hashes, counts))


def firsts(ordered: np.ndarray) -> np.ndarray:
    """Returns where each run of equal values starts."""
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _merge(
    files: list[tuple[str, int]], bounds: tuple[int, int], threshold: int, path: str
) -> Part:
    """Sums the counts of the hashes within `bounds`, and writes them."""
    parts = []
    for name, size in files:
        run = np.memmap(name, np.uint64, "r", shape=(2, size))
        start = run[0].searchsorted(np.uint64(bounds[0]))
        parts.append(np.array(run[:, start : run[0].searchsorted(np.uint64(bounds[1]), "right")]))
    hashes, counts = parts[0]
    if len(parts) > 1:
        merged = np.concatenate(parts, axis=1)
        hashes, counts = merged.take(merged[0].argsort(kind="stable"), axis=1)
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
