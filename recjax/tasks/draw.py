"""Random numbers for a host's rows that do not depend on how the batch is shared out."""

import dataclasses
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from recjax.embeddings.initial_values import initial_rows
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
from recjax.tasks.catalogue import Catalogue

_BITS = 24  # Of each value of `initial_rows`.


class Drawn(NamedTuple):
    """`int32[rows, count]` ids, and the `float32` log of the chance of drawing each."""

    ids: np.ndarray
    log_probabilities: np.ndarray


@dataclasses.dataclass(frozen=True)
class Draw:
    """Each number is a hash of the seed, the step, a name, the row's place and an index.

    Attributes:
        step: The training step. It is `None` in evaluation, where a row always gets the same draws.
        rows: The places of this host's rows in the global batch or, in evaluation, in the data.
        features: The task's, by name.
        catalogue: The items, if the data has `data.catalogue`.
        batch_size: In training. Rows beyond it pad the batch for the mesh. They repeat the last
            row's draws, since Adam or a weight decay moves whatever is looked up.
    """

    seed: int
    step: int | None
    rows: range
    features: Mapping[str, FeatureSpec]
    catalogue: Catalogue | None = None
    batch_size: int | None = None

    def uniform(self, name: str, count: int = 1) -> np.ndarray:
        """Returns `float64[rows, count]` numbers from 0 up to 1. Another name gives others."""
        half, rows = 2 ** (_BITS - 1), np.arange(self.rows.start, self.rows.stop)
        rows = np.minimum(rows, self.batch_size - 1) if self.batch_size else rows
        stream = f"draw:{self.step}:{name}"
        words = initial_rows(self.seed, stream, rows, dim=2 * count, scale=half) + np.float64(half)
        return (words[:, ::2] + words[:, 1::2] / 2**_BITS) / 2**_BITS

    def items(self, name: str, count: int = 1) -> np.ndarray:
        """Draws `int32[rows, count]` numbers of items, evenly from the catalogue."""
        if self.catalogue is None:
            raise InputError("To draw items, name the item's feature in data.catalogue.")
        return (self.uniform(name, count) * len(self.catalogue)).astype(np.int32)

    def ids(self, feature: str, count: int = 1) -> Drawn:
        """Draws `count` ids a row for one of the task's features, evenly from its table."""
        if feature not in self.features:
            raise InputError(
                f"The task has no feature {feature!r} to draw ids for. "
                + suggest(feature, self.features)
            )
        table = self.features[feature].table
        if table.kind == "hash":
            raise InputError(
                f"Table {table.name!r} is a hash table, which has no fixed ids to draw from. Use "
                "draw.items, or give the feature a vocabulary."
            )
        ids = (self.uniform(feature, count) * table.vocabulary_size).astype(np.int32)
        return Drawn(ids, np.full(ids.shape, -np.log(table.vocabulary_size), np.float32))
