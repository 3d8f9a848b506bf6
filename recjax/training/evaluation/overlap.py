"""Finds out how many of the rows to score a model was trained on."""

import numpy as np

from recjax.data import Dataset, PreparedData
from recjax.data.conversion import hashing

_TRAINED_ROWS = 2**21
_SCORED_ROWS = 2**17
_MIN_MATCHES = 100


def trained_share(scored: Dataset, data: PreparedData) -> float | None:
    """Estimates the share of `scored` that is among `data.train`, or returns `None` if it cannot.

    Rows also repeat by chance. How often they do is taken from the held-out rows, and discounted.
    """
    trained = np.sort(_hashes(data.train, _TRAINED_ROWS))
    searched = len(trained) / data.train.num_rows

    def share(rows: Dataset) -> float:
        hashes = _hashes(rows, _SCORED_ROWS)
        found = trained.take(trained.searchsorted(hashes), mode="clip") == hashes
        return float(found.mean() / searched)

    held_out = data.eval or data.test
    by_chance = share(held_out) if held_out else 0.0
    is_blind = searched < 1 and searched * min(scored.num_rows, _SCORED_ROWS) < _MIN_MATCHES
    if by_chance > 0.8 or is_blind:
        return None
    return float(np.clip((share(scored) - by_chance) / (1 - by_chance), 0, 1))


def spread_blocks(dataset: Dataset, max_rows: int) -> list[int]:
    """Returns the numbers of blocks from all over a data set that hold up to about `max_rows`."""
    size = dataset.layout.block_rows
    total = -(-dataset.num_rows // size)
    return np.linspace(0, total - 1, min(total, -(-max_rows // size))).astype(int).tolist()


def _hashes(dataset: Dataset, max_rows: int) -> np.ndarray:
    """Returns a hash of the first label and the inputs of each of some rows."""
    layout, parts = dataset.layout, []
    for block in map(dataset.read_block, spread_blocks(dataset, max_rows)):
        floats = block.floats[: 1 + layout.num_dense].view(np.int32)
        lines = (*floats, *block.ints, *block.keys[: layout.num_keys])
        parts.append(hashing.cross(line.astype(np.int64) for line in lines))
    return np.concatenate(parts)
