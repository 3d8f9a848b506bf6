"""What is asked of a source, and what it delivers: some rows' columns, as Arrow arrays."""

import bisect
import dataclasses
import functools
import itertools
import logging
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import pyarrow as pa

from recjax.data.columns.schema import Schema, SparseColumn
from recjax.errors import InputError, suggest
from recjax.storage import Path

WEIGHTS = ":weights"
"""Added to the name of a column of ids with weights, this names the weights."""


class File(NamedTuple):
    """A file of a source.

    Attributes:
        constants: Columns that are not in it and have one value in all its rows: partition keys.
    """

    path: Path
    size: int
    constants: Mapping[str, str | None]


@dataclasses.dataclass(frozen=True)
class Request:
    """What to read, and how.

    Attributes:
        schema: The columns that are wanted.
        labelled: Whether the schema's `training_columns` must be there. Otherwise they are read
            if they are.
        skip_bad_rows: Whether to count bad rows instead of raising.
        chunk_bytes: About how much of a file to read at once.
        wanted: The columns to read in place of the schema's.
        keep: Further columns. With any, all columns are left as they were written.
        keep_all: Reads every column that can be read, as it was written. Those of a text without a
            header are named `column_1` and so on.
        fitted: Whether a trained model fixes the columns, so that no config can rename them.
    """

    schema: Schema
    labelled: bool = True
    skip_bad_rows: bool = False
    chunk_bytes: int = 2**23
    wanted: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    keep_all: bool = False
    fitted: bool = False

    @functools.cached_property
    def columns(self) -> dict[str, bool]:
        """The names to read, and whether each must be there."""
        columns = dict.fromkeys(self.wanted or self.schema.inputs, True)
        columns |= {name + WEIGHTS: False for name in self.bags if name + WEIGHTS in columns}
        if not self.wanted:
            columns |= dict.fromkeys(self.schema.training_columns, self.labelled)
        return columns | dict.fromkeys(self.keep, True)

    @functools.cached_property
    def bags(self) -> dict[str, SparseColumn]:
        """The features with bags, by their columns."""
        return {c.column: c for c in self.schema.sparse if c.feature(None).has_bags}

    @property
    def as_written(self) -> bool:
        return bool(self.keep) or self.keep_all

    @property
    def chunk_rows(self) -> int:
        values = len(self.schema.dense) + sum(column.bag_size for column in self.schema.sparse)
        return max(self.chunk_bytes // (8 * max(values, len(self.columns))), 1)

    def refuse(self, fault: str) -> InputError:
        """Returns the error for a bad row. Rows to score are never skipped."""
        cure = " Correct it, or leave such rows out with data.skip_bad_rows = true."
        return InputError(fault + (cure if self.labelled else ""))

    def match(
        self, names: Sequence[object], where: str, elsewhere: Collection[str] = ()
    ) -> dict[str, int]:
        """Returns the position in `names` of each wanted column, whatever its letter case.

        A column in `elsewhere` need not be among them.
        """
        exact = {name: i for i, name in enumerate(names)}
        if len(exact) == len(names) and exact.keys() >= self._required and not self.keep_all:
            found = {name: exact[name] for name in self.columns if name in exact}
            if len(found) in (len(self.columns), len(names)):
                return found
        positions: dict[str, list[int]] = {}
        for position, name in enumerate(names):
            positions.setdefault(str(name).strip().casefold(), []).append(position)
        if self.keep_all:
            if twins := [str(names[i]) for key, (i, *rest) in positions.items() if key and rest]:
                warn_once(f"{where} has several columns named {twins[0]!r}, which are left out.")
            return {
                str(names[i]).strip(): i for k, (i, *rest) in positions.items() if k and not rest
            }
        found = {}
        for name, is_required in self.columns.items():
            if len(same := positions.get(name.casefold(), [])) > 1:
                raise InputError(f"{where} has {len(same)} columns named {name!r}; keep one.")
            if same:
                found[name] = same[0]
            elif is_required and name.casefold() not in map(str.casefold, elsewhere):
                raise self.lacks(name, [*names, *elsewhere], where)
        return found

    @functools.cached_property
    def _required(self) -> set[str]:
        return {name for name, is_required in self.columns.items() if is_required}

    def lacks(self, name: str, names: Sequence[object], where: str) -> InputError:
        """Returns the error for a column that is not among `names`."""
        if self.fitted and name not in self.keep:
            unread = [str(other)[:40] for other in names if other not in self.columns]
            return InputError(
                f"{where}: there is no column {name!r}, which the model reads. Add it, even if its "
                "values are missing"
                + (f", or rename one. {suggest(name, unread)}" if unread else ".")
            )
        cause = "the label is missing: " if name == self.schema.label else ""
        setting = "--keep" if name in self.keep else "data.label" if cause else "[data]"
        return InputError(
            f"{where}: {cause}there is no column {name!r}. Correct the data, or the name in "
            f"{setting}. " + suggest(name, [str(other)[:40] for other in names])
        )

    def constants(self, file: File, read: Collection[str]) -> dict[str, str | None]:
        """Returns the file's constants that are wanted, and are not among the columns `read`."""
        taken = set(map(str.casefold, read))
        names = {name.casefold(): name for name in (*file.constants, *self.columns)}
        return {
            name: value
            for key, value in file.constants.items()
            if key.casefold() not in taken
            and ((name := names[key.casefold()]) in self.columns or self.keep_all)
        }


@dataclasses.dataclass(frozen=True)
class Chunk:
    """Consecutive rows of a source.

    Attributes:
        columns: By the schema's names; numbers, texts or large lists of either.
        locate: Names a row of this chunk for a message, such as "train.tsv, line 41".
        num_skipped: Malformed lines that were left out.
        logged: Whether the format stores dense values after their logarithm.
        hex_parsed: Whether the reader has already turned hex digits into their numbers.
        named: Where each row names its own columns, those that some row has named.
    """

    columns: dict[str, pa.Array]
    locate: Callable[[int], str]
    num_skipped: int = 0
    logged: bool = False
    hex_parsed: bool = False
    named: frozenset[str] | None = None

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))

    def split(self, max_rows: int) -> Iterator["Chunk"]:
        """Yields parts of at most `max_rows` rows; one empty part if there are no rows."""
        for start in range(0, max(self.num_rows, 1), max_rows):

            def locate(row: int, start: int = start) -> str:
                return self.locate(start + row)

            columns = {name: array.slice(start, max_rows) for name, array in self.columns.items()}
            skipped = 0 if start else self.num_skipped
            yield dataclasses.replace(self, columns=columns, locate=locate, num_skipped=skipped)


Piece = Callable[[Request], Iterator[Chunk]]
"""A part of a source that one worker reads by itself. It can be pickled."""


def by_row(where: str, first_row: int) -> Callable[[int], str]:
    return lambda row: f"{where}, row {first_row + row + 1}"


def concatenate(chunks: Sequence[Chunk]) -> Chunk:
    """Joins chunks whose columns have the same types."""
    first, locators = chunks[0], [chunk.locate for chunk in chunks]
    if len(chunks) == 1:
        return first
    starts = [0, *itertools.accumulate(chunk.num_rows for chunk in chunks[:-1])]

    def locate(row: int) -> str:
        number = bisect.bisect_right(starts, row) - 1
        return locators[number](row - starts[number])

    columns = {name: pa.concat_arrays([c.columns[name] for c in chunks]) for name in first.columns}
    return dataclasses.replace(first, columns=columns, locate=locate)


@functools.lru_cache(maxsize=256)
def warn_once(message: str) -> None:
    logging.getLogger(__name__).warning("%s", message)
