"""Parses dense columns: fills, clips and logs numbers and vectors of them."""

from collections.abc import Iterator, Sequence

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import DenseColumn
from recjax.data.conversion import values
from recjax.data.parser.cells import NOT_A_NUMBER, Cells, filled
from recjax.data.parser.layout import ParsedLayout
from recjax.errors import InputError


class DenseParser:
    """Fills the dense lines of a block, but for those of the columns in `joined`."""

    def __init__(self, columns: Sequence[DenseColumn], layout: ParsedLayout, joined: Sequence[str]):
        def each(numbers: list) -> np.ndarray:
            return np.array(numbers, float)[:, None]

        self._columns = columns
        self._fill = each([np.nan if c.fill == "mean" else c.fill for c in columns])
        self._low = each([-np.inf if c.clip_min is None else c.clip_min for c in columns])
        self._high = each([np.inf if c.clip_max is None else c.clip_max for c in columns])
        self._log = np.array([column.log for column in columns], bool)[:, None]
        self._exact = np.array([layout.exact.get(column.name, -1) for column in columns], int)
        own = [(i, column) for i, column in enumerate(columns) if column.column not in joined]
        self._singles = np.array([i for i, column in own if not column.vector], int)
        self._names = [columns[i].name for i in self._singles]
        self._vectors = [i for i, column in own if column.vector and not column.index]

    def parse(self, cells: Cells, block: Block) -> None:
        if cells.chunk.logged and self._log[self._singles].any():
            raise InputError(
                f"{cells.chunk.locate(0)}: these dense values are logarithms already, but the "
                "transform was fitted on raw ones. Use data of the form that it was fitted on."
            )
        for at, names, parsed in self._numbers(cells):
            cells.refuse(names, parsed.bad, NOT_A_NUMBER)
            log = self._log[at]
            clipped = filled(parsed, self._fill[at]).clip(self._low[at], self._high[at])
            with np.errstate(all="ignore"):
                x = (clipped + log).astype(np.float32)
                logged = slice(None) if log.all() else log[:, 0]
                x[logged] = np.log(x[logged])  # In float32 it is ten times as fast.
            if not (fits := np.isfinite(x)).all():
                cause = "is too large for float32, or not above -1 for log (see clip_min, clip_max)"
                cells.refuse(names, ~fits & ~parsed.missing, cause)
                x[~fits] = 0
            block.floats[1:][at] = x
            if (fitted := self._exact[at] >= 0).any():
                block.keys[self._exact[at][fitted]] = clipped[fitted].view(np.int64)

    def _numbers(self, cells: Cells) -> Iterator[tuple[np.ndarray, list[str], values.Values]]:
        """Yields places among the dense values, their columns' names, and `[places, rows]`."""
        for positions, names, parsed in cells.groups(self._names, cells.as_numbers):
            cells.count_missing(names, parsed.missing)
            yield self._singles[positions], names, parsed
        for first in self._vectors:
            column = self._columns[first]
            yield first + np.arange(column.size), [column.column] * column.size, _of(column, cells)


def _of(column: DenseColumn, cells: Cells) -> values.Values:
    """Returns a column of vectors as `[size, rows]`. All numbers of an empty one are missing."""
    items, lengths = cells.items(column.column, column.separator)
    if column.padded:
        return _padded(cells.as_numbers(items), lengths, column.size)
    whole = lengths == column.size
    cause = f"is not a vector of {column.size} numbers (see size and separator in data.dense)"
    cells.refuse([column.column], ~whole & (lengths > 0), cause)
    cells.count_missing([column.column], lengths == 0)
    shape = column.size, len(lengths)
    result = values.Values(np.zeros(shape), np.ones(shape, bool), np.zeros(shape, bool))
    for target, flat in zip(result, cells.as_numbers(items), strict=True):
        target[:, whole] = flat[whole.repeat(lengths)].reshape(-1, column.size).T
    return result


def _padded(items: values.Values, lengths: np.ndarray, size: int) -> values.Values:
    """Returns the last `size` numbers of each list as `[size, rows]`, with the rest missing."""
    shape, kept = (size, len(lengths)), np.minimum(lengths, size)
    result = values.Values(np.zeros(shape), np.ones(shape, bool), np.zeros(shape, bool))
    present = np.arange(size)[:, None] < kept
    places = lengths.cumsum() - kept + np.arange(size)[:, None]
    for target, flat in zip(result, items, strict=True):
        target[present] = flat[places[present]]
    return result
