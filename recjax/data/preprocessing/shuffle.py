"""Step 4: encodes the rows and moves each to its position, by way of `exchange`."""

import collections
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np

from recjax.data import store
from recjax.data.block import Block
from recjax.data.fitted.transform import Transform
from recjax.data.preprocessing import exchange, scratch_files
from recjax.data.preprocessing.spill import runs
from recjax.data.preprocessing.split import NAMES, TRAIN, Placed, Split
from recjax.data.preprocessing.stages import Stages
from recjax.data.preprocessing.workers import Workers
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
    rows: Sequence[Placed],
    split: Split,
    shared: Transform | Path,
    workers: Workers,
    stages: Stages,
    folder: Path,
) -> Written:
    """Writes `folder/train` and the like, using up the spills.

    Args:
        shared: The transform, or the folder from which each task is to load it.
    """
    transform = _loaded(shared)
    layout = transform.layout
    max_rows = min(workers.task_bytes, _MAX_FILE_BYTES) // layout.row_bytes
    file_rows = max(max_rows // layout.block_rows, 1) * layout.block_rows
    paths, sizes = [], []
    for name, num_rows in zip(NAMES, split.sizes, strict=True):
        if own := [min(file_rows, num_rows - start) for start in range(0, num_rows, file_rows)]:
            store.write_listing(folder / name, own, transform)
            paths += [folder / name / store.file_name(i) for i in range(len(own))]
            sizes += own
    starts = np.cumsum([0, *sizes], dtype=np.uint64)[:-1]
    encode = functools.partial(_deal, list(runs(rows, max_rows)), split, shared, starts, workers)
    spills = (placed.spill.path for placed in rows)
    dealt, unseen = stages.run("encoding", tuple[exchange.Dealt, dict[str, float]], encode, spills)
    regrouped = [dealt]
    if not exchange.is_direct(len(dealt.paths)):
        regroup = functools.partial(exchange.regroup, dealt, starts, _record(transform), workers)
        regrouped = stages.run("regrouping", list[exchange.Dealt], regroup, dealt.paths)
    files = zip(exchange.shares(regrouped), starts, paths, strict=True)
    written = workers.map("Writing", _gather, ((*each, shared) for each in files))
    return Written(file_rows, [each for file in written for each in file], unseen)


def _deal(
    own_runs: list[list[Placed]],
    split: Split,
    shared: Transform | Path,
    starts: np.ndarray,
    workers: Workers,
    folder: str,
) -> tuple[exchange.Dealt, dict[str, float]]:
    """Encodes the rows into `folder`, and also returns `Written.unseen`."""
    groups = exchange.first_groups(starts, len(own_runs))
    paths = [f"{folder}/{i}{scratch_files.SUFFIX}" for i in range(len(own_runs))]
    tasks = [(run, split, shared, groups, path) for run, path in zip(own_runs, paths, strict=True)]
    scattered = workers.map("Encoding", _scatter, tasks)
    totals = _unseen_counts()
    for _, counts in scattered:
        for name, pair in counts.items():
            totals[name] += pair
    unseen = {name: float(pair[0] / pair[1]) for name, pair in totals.items() if pair[1]}
    return exchange.Dealt(paths, len(groups), np.array([cuts for cuts, _ in scattered])), unseen


def _unseen_counts() -> dict[str, np.ndarray]:
    return collections.defaultdict(lambda: np.zeros(2, np.int64))


def _record(transform: Transform) -> np.dtype:
    """A row in one piece, with its position as the key."""
    return np.dtype([*transform.layout.record.descr, ("key", "u8")])


def _loaded(shared: Transform | Path) -> Transform:
    return shared if isinstance(shared, Transform) else Transform.load(shared, verify=False)


def _scatter(
    run: list[Placed], split: Split, shared: Transform | Path, groups: np.ndarray, path: str
) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """Deals a run's rows to the groups of output files that start at the positions `groups`.

    Returns:
        Where each group starts, and by feature the `Unseen` of the held-out rows.
    """
    transform = _loaded(shared)
    records = np.empty(sum(sum(placed.counts) for placed in run), _record(transform))
    unseen, done = _unseen_counts(), 0
    for placed in run:
        block, positions = _encode(placed, split, transform)
        if placed.counts[TRAIN] < block.num_rows:
            is_held = positions >= split.sizes[TRAIN]
            held = block if is_held.all() else block.take(np.flatnonzero(is_held))
            for name, counts in transform.count_unseen(transform.layout.to_batch(held).ids).items():
                unseen[name] += counts
        span = slice(done, done := done + block.num_rows)
        records["key"][span] = positions
        for field, matrix in zip(Block._fields, block, strict=True):
            _transpose(matrix.T, records[field][span])
    return exchange.deal(path, records, groups), dict(unseen)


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


def _gather(
    share: exchange.Share, first: np.uint64, path: Path, shared: Transform | Path
) -> list[store.Checksums]:
    """Writes the output file that starts at the position `first`."""
    transform = _loaded(shared)
    records = share.read(_record(transform))
    order = np.empty(len(records), np.intp)
    order[(records["key"] - first).view(np.int64)] = np.arange(len(records))

    def blocks() -> Iterator[Block]:
        for start in range(0, len(records), transform.layout.block_rows):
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
