"""Step 1: parses the source once, into scratch files that the later steps read by line."""

import dataclasses
import os
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

import numpy as np

from recjax.data.block import Block, Layout
from recjax.data.parser import Parser
from recjax.data.parser.cells import Tally
from recjax.data.parser.side_tables import SideTables
from recjax.data.preprocessing import scratch_files
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources.chunk import Piece, Request
from recjax.errors import InputError


class _HasRows(Protocol):
    @property
    def num_rows(self) -> int: ...


Rows = TypeVar("Rows", bound=_HasRows)


@dataclasses.dataclass(frozen=True)
class Spill:
    """A parsed block on disk, one line after another.

    Attributes:
        lines: Of floats, of ints, of the features' keys, and of the other keys.
        key_type: Of the features' keys: `u4` if all fit that, else `i8`.
        largest: The largest key of each of those lines.
        first_row: Its place in its source, once that is known.
    """

    path: str
    lines: tuple[int, int, int, int]
    num_rows: int
    key_type: str
    largest: scratch_files.UInt64s
    first_row: int = 0

    @property
    def rows(self) -> np.ndarray:
        return np.arange(self.first_row, self.first_row + self.num_rows)

    def floats(self, lines: slice = slice(None)) -> np.ndarray:
        return self._read(0, lines)

    def ints(self, lines: slice = slice(None)) -> np.ndarray:
        return self._read(1, lines)

    def keys(self, lines: slice = slice(None)) -> np.ndarray:
        return self._read(2, lines)

    def float_line(self, line: int) -> np.ndarray:
        return self._read(0, slice(line, line + 1))[0]

    def key_line(self, line: int) -> np.ndarray:
        """Returns a line of the block's keys that is no feature's."""
        return self._read(3, slice(line - self.lines[2], line - self.lines[2] + 1))[0]

    def block(self) -> Block:
        keys = self.keys()
        if self.lines[3]:
            keys = np.concatenate([keys, self._read(3, slice(None))], dtype=np.int64)
        return Block(self.floats(), self.ints(), keys)

    def _read(self, matrix: int, lines: slice) -> np.ndarray:
        types = [np.dtype(name) for name in ("f4", "i4", self.key_type, "i8")]
        start, stop, _ = lines.indices(self.lines[matrix])
        before = zip((*self.lines[:matrix], start), types, strict=False)
        offset = self.num_rows * sum(count * kind.itemsize for count, kind in before)
        flat = np.fromfile(self.path, types[matrix], (stop - start) * self.num_rows, offset=offset)
        return flat.reshape(stop - start, self.num_rows)


class Parsed(NamedTuple):
    """A source, or a piece of one, in scratch files."""

    spills: list[Spill]
    num_skipped: int
    tally: Tally

    @property
    def num_rows(self) -> int:
        return sum(spill.num_rows for spill in self.spills)


def parse(
    name: str,
    pieces: Sequence[Piece],
    request: Request,
    side_tables: SideTables | None,
    workers: Workers,
    folder: str,
) -> Parsed:
    """Parses the source that messages call `name` into `folder`."""
    beat = workers.on_progress if workers.are_local else None
    tasks = [(p, request, side_tables, f"{folder}/{i}", beat) for i, p in enumerate(pieces)]
    try:
        results = workers.map("Reading", _parse_piece, tasks)
    except BaseException:
        # A task may be minutes from the end of its gzip file. Its next write now fails.
        os.rename(folder, f"{workers.folder}/abandoned")
        raise
    spills, num_rows, num_skipped, tally = [], 0, 0, Tally()
    for result in results:
        for spill in result.spills:
            spills.append(dataclasses.replace(spill, first_row=num_rows))
            num_rows += spill.num_rows
        num_skipped += result.num_skipped
        tally.add(result.tally)
    if not num_rows:
        cure = " that are not bad; to see why, unset data.skip_bad_rows" if num_skipped else ""
        raise InputError(f"{name} has no rows{cure}.")
    return Parsed(spills, num_skipped, tally)


def _parse_piece(
    piece: Piece,
    request: Request,
    side_tables: SideTables | None,
    prefix: str,
    on_progress: Callable[[], object] | None,
) -> Parsed:
    # Freeing a large buffer makes glibc keep smaller ones from then on, instead of returning them
    # to the kernel and faulting them in again for every chunk.
    np.empty(31 * 2**20, np.uint8)
    parser, spills, num_skipped, tally = Parser(request.schema, side_tables), [], 0, Tally()
    for number, (block, num_bad) in enumerate(parser.read(piece, request, tally)):
        num_skipped += num_bad
        if on_progress:
            on_progress()
        if block.num_rows:
            spills.append(write(f"{prefix}-{number}", block, parser.layout))
    return Parsed(spills, num_skipped, tally)


def write(prefix: str, block: Block, layout: Layout) -> Spill:
    """Puts a parsed block that has rows into a scratch file."""
    keys, others = np.split(block.keys, [layout.num_keys])
    largest = keys.view(np.uint64).max(axis=1)
    key_type = "u4" if largest.max() < 2**32 else "i8"
    path = prefix + scratch_files.SUFFIX
    scratch_files.write(path, (block.floats, block.ints, keys.astype(key_type, copy=False), others))
    lines = len(block.floats), len(block.ints), len(keys), len(others)
    return Spill(path, lines, block.num_rows, key_type, largest)


def runs(spills: Sequence[Rows], max_rows: int) -> Iterator[list[Rows]]:
    """Groups consecutive spills up to `max_rows` rows, with at least one in each group."""
    run: list[Rows] = []
    num_rows = 0
    for spill in spills:
        if run and num_rows + spill.num_rows > max_rows:
            yield run
            run, num_rows = [], 0
        run.append(spill)
        num_rows += spill.num_rows
    if run:
        yield run
