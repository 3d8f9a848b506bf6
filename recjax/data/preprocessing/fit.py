"""Step 2: fits vocabularies and moments on the training rows, exactly, whatever the chunks.

Keys are counted per run of rows, and the runs are merged per range of hashes, so no task holds a
whole vocabulary.
"""

import collections
import dataclasses
import math
import os
from collections.abc import Iterator, Sequence
from fractions import Fraction

import numpy as np
import polars as pl

from recjax.data import hashing, vocabulary
from recjax.data.block import Slot
from recjax.data.parser import Parser
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.split import Split
from recjax.data.preprocessing.workers import Workers
from recjax.data.schema import MAX_VOCABULARY_SIZE, Schema, SparseColumn
from recjax.data.transform import Transform, open_vocabularies
from recjax.errors import InputError
from recjax.storage import Path

_Part = tuple[str, dict[int, int]]
"""A file of hashes and counts, and how many of them have each count."""


def fit(
    schema: Schema,
    spills: Sequence[Spill],
    split: Split,
    workers: Workers,
    scratch: str,
    folder: Path,
) -> Transform:
    """Returns the fitted transform, saved in `folder`."""
    slots = dict(zip(schema.sparse, Parser(schema).layout.slots, strict=True))
    training = [s for s in spills if s.first_row < max(split.num_train, split.num_shuffled)]
    counted = {column: slot for column, slot in slots.items() if column.encoding == "vocabulary"}
    parts = _count_all(counted, training, split, workers, scratch)
    sizes: dict[SparseColumn, int | None] = {}
    for column in slots:
        if column in counted:
            size = 1 + sum(sum(histogram.values()) for _, histogram in parts[column.table_name])
            sizes[column] = size = min(size, column.max_vocabulary_size or size)
            if size > MAX_VOCABULARY_SIZE:
                raise InputError(
                    f"Feature {column.name!r} has {size} values, more than int32 ids can number. "
                    "Set data.frequency_threshold or data.max_vocabulary_size."
                )
        elif column.encoding == "identity" and column.vocabulary_size is None:
            lines = [slot.values for c, slot in slots.items() if c.table_name == column.table_name]
            sizes[column] = 1 + max(int(s.largest[at].max()) for s in spills for at in lines)
        else:
            sizes[column] = None if column.encoding == "raw" else column.vocabulary_size
    folder.mkdir()
    kept = {table: sizes[column] or 1 for table, column in schema.vocabularies.items()}
    vocabulary.write(folder, ((n, _most_frequent(parts[c], n - 1)) for c, n in kept.items()))
    sparse = tuple(dataclasses.replace(c, vocabulary_size=size) for c, size in sizes.items())
    schema = dataclasses.replace(schema, sparse=sparse)
    vocabularies = open_vocabularies(folder, schema)
    moments = _moments(schema, training, split, workers)
    Transform(schema, moments, vocabularies, vocabularies.checksum()).write_manifest(folder)
    return Transform.load(folder, verify=False)


def _count_all(
    slots: dict[SparseColumn, Slot],
    spills: Sequence[Spill],
    split: Split,
    workers: Workers,
    scratch: str,
) -> dict[str, list[_Part]]:
    """Returns the frequent hashes of each table."""
    thresholds = {column.table_name: column.frequency_threshold for column in slots}
    max_keys = workers.task_bytes // 16
    owners = []
    tasks: list[tuple] = []
    for column, slot in slots.items():
        for run in runs(spills, max_keys // column.bag_size):
            owners.append(column.table_name)
            tasks.append((run, slot, split, f"{scratch}/counts-{len(tasks)}"))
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
    parts: dict[str, list[_Part]] = {table: [] for table in thresholds}
    for table, part in zip(owners, workers.map("Merging", _merge, merges), strict=True):
        parts[table].append(part)
    for task in tasks:
        os.remove(task[-1])
    return parts


def _count(spills: list[Spill], slot: Slot, split: Split, path: str) -> int:
    """Writes a feature's distinct hashes, rising, and then their counts; returns how many."""
    parts = []
    for spill in spills:
        rows = split.training(spill.rows)
        keys = spill.keys(slot.values)[:, rows]
        if slot.lengths is not None:
            lengths = spill.ints(slice(slot.lengths, slot.lengths + 1))[:, rows]
            keys = keys[np.arange(len(keys))[:, None] < lengths]
        parts.append(keys.ravel())
    # Polars sorts, because NumPy's AVX-512 sort measured half as fast on an AMD EPYC.
    keys = pl.Series(np.concatenate(parts)).sort(multithreaded=False).to_numpy()
    firsts = _firsts(keys)
    hashes, counts = hashing.mix(keys[firsts]), np.diff(firsts, append=len(keys))
    order = pl.Series(hashes).arg_sort().to_numpy()
    np.stack([hashes[order], counts[order].astype(np.uint64)]).tofile(path)
    return len(order)


def _firsts(ordered: np.ndarray) -> np.ndarray:
    """Returns where each run of equal values starts."""
    return np.flatnonzero(np.append(len(ordered) > 0, ordered[1:] != ordered[:-1]))


def _merge(
    files: list[tuple[str, int]], bounds: tuple[int, int], threshold: int, path: str
) -> _Part:
    """Sums the counts of the hashes within `bounds`, and writes those that reach the threshold."""
    parts = []
    for name, size in files:
        run = np.memmap(name, np.uint64, "r", shape=(2, size))
        start = run[0].searchsorted(np.uint64(bounds[0]))
        parts.append(np.array(run[:, start : run[0].searchsorted(np.uint64(bounds[1]), "right")]))
    merged = np.concatenate(parts, axis=1)
    hashes, counts = merged.take(merged[0].argsort(kind="stable"), axis=1)
    firsts = _firsts(hashes)
    hashes, counts = hashes[firsts], np.add.reduceat(counts, firsts)
    frequent = counts >= threshold
    np.stack([hashes[frequent], counts[frequent]]).tofile(path)
    values, times = np.unique(counts[frequent], return_counts=True)
    return path, dict(zip(values.tolist(), times.tolist(), strict=True))


def _most_frequent(parts: list[_Part], size: int) -> Iterator[np.ndarray]:
    """Yields the `size` most frequent hashes, rising. Among equals the lower hash stays."""
    histogram: collections.Counter[int] = collections.Counter()
    for _, part in parts:
        histogram.update(part)
    cutoff, room = 0, size
    for cutoff in sorted(histogram, reverse=True):
        if histogram[cutoff] >= room:
            break
        room -= histogram[cutoff]
    for path, _ in parts:
        hashes, counts = np.fromfile(path, np.uint64).reshape(2, -1)
        os.remove(path)
        kept, ties = counts > cutoff, np.flatnonzero(counts == cutoff)[:room]
        kept[ties], room = True, room - len(ties)
        yield hashes[kept]


def _moments(
    schema: Schema, spills: Sequence[Spill], split: Split, workers: Workers
) -> dict[str, tuple[float, float]]:
    """Returns mean and standard deviation (of a sample; 1 if constant) per standardized column."""
    lines = {column.name: 1 + i for i, column in enumerate(schema.dense) if column.standardize}
    tasks = [(spill, list(lines.values()), split) for spill in spills if lines]
    sums = workers.map("Measuring", _power_sums, tasks)
    moments, n = {}, split.num_train
    for i, name in enumerate(lines):
        total, squares = (sum(part[i][power] for part in sums) for power in (0, 1))
        variance = (squares - total * total / n) / max(n - 1, 1)
        moments[name] = (float(total / n), math.sqrt(variance) or 1.0)
    return moments


def _power_sums(spill: Spill, lines: list[int], split: Split) -> list[tuple[Fraction, Fraction]]:
    """Returns each line's exact sum and sum of squares, as rounding would depend on the chunks."""
    result = []
    for values in spill.floats()[lines][:, split.training(spill.rows)]:
        # Values of one exponent are multiples of one unit, and float64 sums those without error.
        # A square has 48 bits, and is summed as two float32 halves.
        fractions, exponents = np.frexp(values)
        squares = np.square(fractions, dtype=np.float64)
        high = squares.astype(np.float32)
        bins = exponents.astype(np.intp) + 150
        sums = np.stack([np.bincount(bins, x) for x in (fractions, high, squares - high)])
        total = total_squares = Fraction(0)
        for used in np.flatnonzero(sums[1]):
            unit = Fraction(2) ** int(used - 150)
            total += Fraction(sums[0, used]) * unit
            total_squares += (Fraction(sums[1, used]) + Fraction(sums[2, used])) * unit**2
        result.append((total, total_squares))
    return result
