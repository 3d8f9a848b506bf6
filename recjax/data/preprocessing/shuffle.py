"""Step 4: encodes the rows and moves each to its position, through one more scratch copy."""

import collections
import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np

from recjax.data import store
from recjax.data.block import Block
from recjax.data.preprocessing.spill import runs
from recjax.data.preprocessing.split import NAMES, TRAIN, Placed, Split
from recjax.data.preprocessing.workers import Workers
from recjax.data.transform import Transform
from recjax.storage import Path

_MAX_FILE_BYTES = 2**28
_TILE_ROWS = 2**10


@dataclasses.dataclass(frozen=True)
class Written:
    """What `write` found.

    Attributes:
        file_rows: The rows in each full file.
        checksums: Of every block, in order.
        unseen: For each feature with a vocabulary, the share of held-out values that it lacks.
    """

    file_rows: int
    checksums: list[store.Checksums]
    unseen: dict[str, float]


def write(
    rows: Sequence[Placed], split: Split, saved: Path, workers: Workers, folder: Path
) -> Written:
    """Writes `folder/train` and the like with the transform in `saved`, using up the spills."""
    transform, scratch = Transform.load(saved, verify=False), workers.new_folder()
    layout = transform.layout
    max_rows = min(workers.task_bytes, _MAX_FILE_BYTES) // layout.row_bytes
    file_rows = max(max_rows // layout.block_rows, 1) * layout.block_rows
    paths, sizes = [], []
    for name, num_rows in zip(NAMES, split.sizes, strict=True):
        if own := [min(file_rows, num_rows - start) for start in range(0, num_rows, file_rows)]:
            store.write_listing(folder / name, own, transform)
            paths += [folder / name / store.file_name(i) for i in range(len(own))]
            sizes += own
    starts = np.cumsum([0, *sizes])
    tasks = [
        (run, split, saved, starts, f"{scratch}/{i}") for i, run in enumerate(runs(rows, max_rows))
    ]
    scattered = workers.map("Encoding", _scatter, tasks)
    cuts, sources = np.array([each for each, _ in scattered]), [task[-1] for task in tasks]
    gathers = [(sources, cuts[:, i : i + 2], saved, path) for i, path in enumerate(paths)]
    checksums = [each for file in workers.map("Writing", _gather, gathers) for each in file]
    totals = _unseen_counts()
    for _, counts in scattered:
        for name, pair in counts.items():
            totals[name] += pair
    unseen = {name: float(pair[0] / pair[1]) for name, pair in totals.items() if pair[1]}
    return Written(file_rows, checksums, unseen)


def _unseen_counts() -> dict[str, np.ndarray]:
    return collections.defaultdict(lambda: np.zeros(2, np.int64))


def _record(transform: Transform) -> np.dtype:
    """A row in one piece, with its place in its file."""
    return np.dtype([*transform.layout.record.descr, ("at", "i4")])


def _scatter(
    run: list[Placed], split: Split, saved: Path, starts: np.ndarray, path: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Writes a run's rows grouped by output file.

    Returns:
        Where each group starts, and by feature the `Unseen` of the held-out rows.
    """
    transform = Transform.load(saved, verify=False)
    records = np.empty(sum(sum(placed.counts) for placed in run), _record(transform))
    files, done = np.empty(len(records), np.min_scalar_type(len(starts))), 0
    unseen = _unseen_counts()
    for placed in run:
        block, positions = _encode(placed, split, transform)
        os.remove(placed.spill.path)
        if placed.counts[TRAIN] < block.num_rows:
            is_held = positions >= split.sizes[TRAIN]
            held = block if is_held.all() else block.take(np.flatnonzero(is_held))
            for name, counts in transform.count_unseen(transform.layout.to_batch(held).ids).items():
                unseen[name] += counts
        span = slice(done, done := done + block.num_rows)
        files[span] = starts.searchsorted(positions, "right") - 1
        records["at"][span] = positions - starts[files[span]]
        for field, matrix in zip(Block._fields, block, strict=True):
            _transpose(matrix.T, records[field][span])
    order = files.argsort(kind="stable")
    with open(path, "wb") as file:
        for start in range(0, len(order), 16 * _TILE_ROWS):
            file.write(records.take(order[start : start + 16 * _TILE_ROWS]).view(np.uint8).data)
    return np.append(0, np.bincount(files, minlength=len(starts) - 1).cumsum()), dict(unseen)


def _encode(placed: Placed, split: Split, transform: Transform) -> tuple[Block, np.ndarray]:
    """Returns the spill's rows that are kept, and their positions."""
    block, positions = transform.apply(placed.spill.block()), split.positions(placed)
    if (share := placed.rule.keep_negatives) == 1:
        return block, positions
    # For the other labels, a kept negative stands for those that were dropped as well.
    sampled = placed.rule.negatives(placed.spill) & (positions < split.sizes[TRAIN])
    for label in transform.schema.labels[1:]:
        block.floats[transform.layout.weights[label.name], sampled] /= share
    kept = np.flatnonzero(positions >= 0)
    return block.take(kept), positions[kept]


def _gather(sources: list[str], cuts: np.ndarray, saved: Path, path: Path) -> list[store.Checksums]:
    """Collects one output file's rows from every run."""
    transform = Transform.load(saved, verify=False)
    records, done = np.empty(np.diff(cuts).sum(), _record(transform)), 0
    for source, (start, stop) in zip(sources, cuts, strict=True):
        with open(source, "rb") as file:
            file.seek(start * records.itemsize)
            done += (
                file.readinto(records[done : done + stop - start].view(np.uint8))
                // records.itemsize
            )
    assert done == len(records)
    order = np.empty(done, np.intp)
    order[records["at"]] = np.arange(done)

    def blocks() -> Iterator[Block]:
        for start in range(0, done, transform.layout.block_rows):
            rows = records.take(order[start : start + transform.layout.block_rows])
            block = transform.layout.zeros(len(rows))
            for field, matrix in zip(Block._fields, block, strict=True):
                _transpose(rows[field], matrix.T)
            yield block

    return store.write_file(path, blocks(), transform)


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Copies between row-major and column-major `[rows, lines]`, in tiles that stay in cache."""
    for start in range(0, len(source) if source.size else 0, _TILE_ROWS):
        target[start : start + _TILE_ROWS] = source[start : start + _TILE_ROWS]
