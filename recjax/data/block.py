"""Many rows as three matrices, so that moving them costs the same for any number of features."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from recjax.data.batch import Batch
from recjax.data.columns.schema import Feature, LabelColumn, Schema
from recjax.embeddings.bags import NO_ID, Array, Bags


class Block(NamedTuple):
    """Samples along the last axis. A `Layout` says what each line of a matrix holds.

    Attributes:
        floats: `float32[lines, rows]`: the label, the dense values, the weights of bags, further
            labels, then the weights of labels.
        ints: `int32[lines, rows]`: ids, then the lengths of bags.
        keys: `int64[lines, rows]`: raw keys, then the group.
    """

    floats: np.ndarray
    ints: np.ndarray
    keys: np.ndarray

    @property
    def num_rows(self) -> int:
        return self.floats.shape[1]

    def slice(self, start: int, stop: int) -> "Block":
        return Block(self.floats[:, start:stop], self.ints[:, start:stop], self.keys[:, start:stop])

    def take(self, rows: np.ndarray) -> "Block":
        return Block(*(matrix.take(rows, axis=1, mode="clip") for matrix in self))


def concatenate(blocks: Sequence[Block]) -> Block:
    """Returns a new block with the rows of all `blocks`."""
    return Block(*(np.concatenate(parts, axis=1) for parts in zip(*blocks, strict=True)))


class Slot(NamedTuple):
    """The lines of a block that hold one feature."""

    feature: Feature
    values: slice
    lengths: int | None
    weights: slice | None

    def of(self, block: Block) -> np.ndarray:
        """Returns a view of the feature's ids or keys, `[bag, rows]`."""
        return (block.keys if self.feature.vocabulary_size is None else block.ints)[self.values]

    def present(self, block: Block) -> np.ndarray:
        """Returns `bool[bag, rows]`, false past the end of each bag."""
        return np.arange(self.feature.bag_size)[:, None] < block.ints[self.lengths][None, :]


class Layout:
    """Where the labels, the dense values and each feature lie in a block.

    Args:
        full_bags: Whether every bag has `bag_size` ids, so that no lengths are kept.
        schema: Names the labels, their weights and the group. Without it there is one label.
        spare_keys: Further lines of `keys`, which no batch shows.

    Attributes:
        targets: The line of `floats` of each label, by name.
        weights: The same for the weights of the labels that have any.
        group: The line of `keys` with the group, if there is one.
        num_keys: The lines of `keys` that belong to features.
    """

    def __init__(
        self,
        features: Sequence[Feature],
        num_dense: int,
        *,
        full_bags: bool = False,
        schema: Schema | None = None,
        spare_keys: int = 0,
    ):
        self.features = tuple(features)
        self.num_dense = num_dense
        self.num_ids = sum(f.bag_size for f in features if f.vocabulary_size is not None)
        self.slots: list[Slot] = []
        floats, ids, ints, keys = 1 + num_dense, 0, self.num_ids, 0
        for feature in features:
            lengths = weights = None
            if feature.vocabulary_size is None:
                values = slice(keys, keys := keys + feature.bag_size)
            else:
                values = slice(ids, ids := ids + feature.bag_size)
            if feature.has_bags and not full_bags:
                lengths, ints = ints, ints + 1
            if feature.weighted:
                weights = slice(floats, floats := floats + feature.bag_size)
            self.slots.append(Slot(feature, values, lengths, weights))
        self.labels = schema.labels if schema else (LabelColumn("label", "label"),)
        self.targets = {label.name: i and floats + i - 1 for i, label in enumerate(self.labels)}
        floats += len(self.labels) - 1
        weighted = schema.weighted_labels if schema else ()
        self.weights = {name: floats + i for i, name in enumerate(weighted)}
        self.num_keys, self.group = keys, keys if schema and schema.group else None
        floats, keys = floats + len(weighted), keys + (self.group is not None) + spare_keys
        self.lines = (floats, ints, keys)
        # A row in one piece, with a field for each matrix.
        self.record = np.dtype(
            [("floats", "<f4", (floats,)), ("ints", "<i4", (ints,)), ("keys", "<i8", (keys,))]
        )
        self.row_bytes = 4 * floats + 4 * ints + 8 * keys
        # The rows that are read and shuffled together: about 4 MiB, whatever the memory budget.
        self.block_rows = 2 ** min(max((2**22 // self.row_bytes).bit_length() - 1, 10), 14)

    def zeros(self, num_rows: int) -> Block:
        floats, ints, keys = self.lines
        return Block(
            np.zeros((floats, num_rows), np.float32),
            np.zeros((ints, num_rows), np.int32),
            np.zeros((keys, num_rows), np.int64),
        )

    def padding(self, num_rows: int) -> Block:
        block = self.zeros(num_rows)
        block.ints[: self.num_ids] = NO_ID
        return block

    def to_batch(self, block: Block, num_real_rows: int | None = None) -> Batch:
        """Returns the rows as a batch, which takes over the block's memory."""
        floats, ints, keys = block
        ids: dict[str, Array | Bags] = {}
        for feature, values, lengths, weights in self.slots:
            matrix = keys if feature.vocabulary_size is None else ints
            if feature.bag_size == 1 and weights is None:
                ids[feature.name] = matrix[values.start]
            elif lengths is None and weights is None:
                ids[feature.name] = _by_sample(matrix[values])
            else:
                ids[feature.name] = Bags(
                    _by_sample(matrix[values]),
                    None if lengths is None else ints[lengths],
                    None if weights is None else _by_sample(floats[weights]),
                )
        mask = np.zeros(block.num_rows, bool)
        mask[:num_real_rows] = True
        return Batch(
            _by_sample(floats[1 : 1 + self.num_dense]),
            ids,
            floats[0],
            mask,
            targets={n: floats[line] for n, line in self.targets.items() if len(self.targets) > 1},
            weights={name: floats[line] for name, line in self.weights.items()},
            groups=None if self.group is None else keys[self.group],
        )


def _by_sample(lines: np.ndarray) -> np.ndarray:
    """Returns `lines.T.copy()`, up to four times faster.

    Lines a power of two apart share a set of the cache, which holds eight of them.
    """
    samples = np.empty(lines.shape[::-1], lines.dtype)
    for start in range(0, len(lines), 8):
        samples[:, start : start + 8] = lines[start : start + 8].T
    return samples
