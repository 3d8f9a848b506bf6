"""Step 3: encodes the rows and moves each to its position, through one more scratch copy."""

import dataclasses
import os
from collections.abc import Iterator, Sequence

import numpy as np

from recjax.data import store
from recjax.data.block import Block
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.split import Split
from recjax.data.preprocessing.workers import Workers
from recjax.data.transform import Transform
from recjax.storage import Path

_MAX_FILE_BYTES = 2**28
_TILE_ROWS = 2**10


@dataclasses.dataclass(frozen=True)
class Written:
    """The rows in each full file, and a checksum of every block in order."""

    file_rows: int
    checksums: list[int]


def write(
    spills: Sequence[Spill],
    split: Split,
    transform: Transform,
    workers: Workers,
    scratch: str,
    folder: Path,
    final_folder: Path,
) -> Written:
    """Writes `folder/train` and `folder/eval`, using up the spills.

    Workers read the transform from `folder/transform`.
    """
    layout, saved = transform.layout, str(folder / "transform")
    max_rows = min(workers.task_bytes, _MAX_FILE_BYTES) // layout.row_bytes
    file_rows = max(max_rows // layout.block_rows, 1) * layout.block_rows
    paths, sizes = [], []
    for name, num_rows in (("train", split.num_train), ("eval", split.num_eval)):
        if own := [min(file_rows, num_rows - start) for start in range(0, num_rows, file_rows)]:
            (folder / name).mkdir()
            store.write_listing(folder / name, final_folder / name, own, transform)
            paths += [str(folder / name / store.file_name(i)) for i in range(len(own))]
            sizes += own
    starts = np.cumsum([0, *sizes])
    tasks = [
        (run, split, saved, starts, f"{scratch}/rows-{i}")
        for i, run in enumerate(runs(spills, max_rows))
    ]
    cuts = np.array(workers.map("Encoding", _scatter, tasks))
    sources = [task[-1] for task in tasks]
    gathers = [(sources, cuts[:, i : i + 2], saved, path) for i, path in enumerate(paths)]
    checksums = workers.map("Writing", _gather, gathers)
    return Written(file_rows, [checksum for file in checksums for checksum in file])


def _record(transform: Transform) -> np.dtype:
    """A row in one piece, with its place in its file."""
    floats, ints, keys = transform.layout.lines
    return np.dtype([("", "f4", (floats,)), ("", "i4", (ints,)), ("", "i8", (keys,)), ("at", "i4")])


def _scatter(
    spills: list[Spill], split: Split, saved: str, starts: np.ndarray, path: str
) -> np.ndarray:
    """Writes a run's rows grouped by output file, and returns where each group starts."""
    transform = Transform.load(saved, verify=False)
    positions = split.positions(np.concatenate([spill.rows for spill in spills]))
    files = starts.searchsorted(positions, "right") - 1
    records, done = np.empty(len(positions), _record(transform)), 0
    records["at"] = positions - starts[files]
    for spill in spills:
        block = transform.apply(spill.block())
        os.remove(spill.path)
        for field, matrix in zip(("f0", "f1", "f2"), block, strict=True):
            _transpose(matrix.T, records[field][done : done + block.num_rows])
        done += block.num_rows
    order = files.astype(np.min_scalar_type(len(starts))).argsort(kind="stable")
    with open(path, "wb") as file:
        for start in range(0, len(order), 16 * _TILE_ROWS):
            file.write(records.take(order[start : start + 16 * _TILE_ROWS]).view(np.uint8).data)
    return np.append(0, np.bincount(files, minlength=len(starts) - 1).cumsum())


def _gather(sources: list[str], cuts: np.ndarray, saved: str, path: str) -> list[int]:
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
            for field, matrix in zip(("f0", "f1", "f2"), block, strict=True):
                _transpose(rows[field], matrix.T)
            yield block

    return store.write_file(path, blocks(), transform)


def _transpose(source: np.ndarray, target: np.ndarray) -> None:
    """Copies between row-major and column-major `[rows, lines]`, in tiles that stay in cache."""
    for start in range(0, len(source) if source.size else 0, _TILE_ROWS):
        target[start : start + _TILE_ROWS] = source[start : start + _TILE_ROWS]
