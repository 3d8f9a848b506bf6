"""Parses a column with several ids a row, and their weights."""

import numpy as np

from recjax.data.block import Block, Slot
from recjax.data.columns.schema import SparseColumn
from recjax.data.conversion import values
from recjax.data.parser.cells import FLOAT32_MAX, NOT_A_KEY, Cells
from recjax.errors import InputError


def parse(cells: Cells, column: SparseColumn, slot: Slot, block: Block) -> None:
    """Fills the feature's keys, lengths and weights."""

    def count(rows: np.ndarray) -> np.ndarray:
        return np.bincount(rows, minlength=block.num_rows)

    name, bag_size = column.column, column.bag_size
    items, lengths = cells.items(name, column.separator)
    is_whole_text = cells.chunk.columns[name].type == values.TEXT and not column.separator
    if is_whole_text and bag_size > 1 and column.type == "text" and len(items):
        raise InputError(
            f"{cells.chunk.locate(0)}, column {name}: bags that are written as text need their "
            'separator in data.categorical, such as separator = "|".'
        )
    rows = np.arange(block.num_rows).repeat(lengths)
    keys = cells.as_keys(column.type)(items)
    cells.refuse([name], count(rows[keys.bad]) > 0, NOT_A_KEY[column.type])
    kept = np.flatnonzero(~keys.missing | (column.fill is not None))
    sizes = count(rows[kept])
    cells.count_missing([name], sizes == 0)
    places = np.arange(len(kept)) - (sizes.cumsum() - sizes).repeat(sizes)
    if column.keep == "last":
        places -= np.maximum(sizes - bag_size, 0).repeat(sizes)
    elif column.keep is None:
        cause = f'has more than {bag_size} ids (raise bag_size, or set keep = "first" or "last")'
        cells.refuse([name], sizes > bag_size, cause)
    inside = (places >= 0) & (places < bag_size)
    kept, places = kept[inside], places[inside]
    filled = np.where(keys.missing, column.fill or 0, keys.values)
    block.keys[slot.values][places, rows[kept]] = filled[kept]
    block.ints[slot.lengths] = np.minimum(sizes, bag_size)
    if column.weights is not None:
        items, counts = cells.items(column.weights, column.separator)
        weights = np.append(values.numbers(items, ()).values, np.nan)
        within = np.arange(len(rows)) - (lengths.cumsum() - lengths)[rows]
        weights = weights.take(((counts.cumsum() - counts)[rows] + within)[kept], mode="clip")
        fits = np.abs(weights) <= FLOAT32_MAX
        bad = ((counts != lengths) & (lengths > 0)) | (count(rows[kept][~fits]) > 0)
        cells.refuse([column.weights], bad, f"is not a finite weight per id of {name}")
        block.floats[slot.weights][places, rows[kept]] = np.where(fits, weights, 0)
