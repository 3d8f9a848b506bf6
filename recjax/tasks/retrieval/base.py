"""What every retrieval task has: queries, items, and metrics against the whole catalogue."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from recjax.data import Batch
from recjax.data.columns.schema import HISTORY, Schema
from recjax.embeddings.bags import Array
from recjax.embeddings.search import NO_ITEM
from recjax.errors import InputError
from recjax.tasks.draw import Draw
from recjax.tasks.task import Inputs, Metric, Rows, Task

# Each is a mean over the rows of what this gives for the rank of the row's item, counted from 1.
_GAINS: dict[str, Callable[[np.ndarray], Any]] = {
    "recall": np.ones_like,
    "hr": np.ones_like,
    "ndcg": lambda ranks: 1 / np.log2(ranks + 1),
    "mrr": lambda ranks: 1 / ranks,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Retrieval(Task):
    """Scores an item by the dot product of the `vector`s of its signatures `query` and `item`.

    Attributes:
        normalize: Gives both vectors the length 1.
        temperature: Divides the scores in training.
        k: The lengths of the lists that are evaluated.
        exclude_seen: Leaves the items of a row's history out of its list.
    """

    schema: Schema
    normalize: bool = False
    temperature: PositiveFloat = 1.0
    k: tuple[PositiveInt, ...] = (10, 100)
    exclude_seen: bool = False

    def __post_init__(self) -> None:
        if not self.schema.catalogue:
            raise InputError(
                f"{type(self).__name__} needs data.catalogue, which names the item's feature, as "
                'in catalogue = ["item_id"].'
            )
        if not self.k:
            raise InputError("task.settings.k needs at least one length, such as [10].")
        if self.exclude_seen and self.history not in (each.name for each in self.schema.sparse):
            raise InputError(f"exclude_seen needs the feature {self.history!r}; see data.history.")

    @property
    def item(self) -> str:
        return self.schema.catalogue[0]

    @property
    def history(self) -> str:
        return self.item + HISTORY

    def query(self, model: Any, inputs: Inputs) -> jax.Array:
        """Returns the query vectors, for inputs that have all dense columns."""
        raise NotImplementedError

    def scaled(self, vectors: jax.Array) -> jax.Array:
        if not self.normalize:
            return vectors
        return vectors * jax.lax.rsqrt(jnp.maximum((vectors**2).sum(-1, keepdims=True), 1e-12))

    def sample(self, batch: Batch, draw: Draw) -> Batch:
        """Adds the catalogue's number of each row's `item`, and in evaluation those `seen`."""
        assert draw.catalogue
        numbers: dict[str, Array] = {"item": draw.catalogue.find(batch.ids[self.item])[:, 0]}
        if draw.step is None:
            none = np.full((len(batch.mask), 1), NO_ITEM, np.int32)
            seen = draw.catalogue.find(batch.ids[self.history]) if self.exclude_seen else none
            numbers["seen"] = seen
        return dataclasses.replace(batch, targets=numbers)

    def row_weights(self, batch: Batch) -> Array:
        """Only positives count: a row weighs its label, times any weight of its own."""
        return batch.labels * batch.weights.get(self.schema.labels[0].name, 1.0)

    def collect(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, Array]:
        assert inputs.catalogue
        item, seen, k = batch.targets["item"], jnp.asarray(batch.targets["seen"]), max(self.k)

        def ranks(found: jax.Array) -> jax.Array:
            hits = (found == item[:, None]) & (found != NO_ITEM)
            return jnp.where(hits.any(axis=1), 1 + hits.argmax(axis=1), k + 1)

        queries = self.query(model, inputs)
        found = inputs.catalogue.top_k(queries, k, seen)
        return {
            "ranks": ranks(found),
            "popularity/ranks": ranks(inputs.catalogue.most_popular(k, seen)),
            "found": found[:, : min(self.k)],
            "num_items": jnp.full(len(found), inputs.catalogue.num_items),
            "weights": self.row_weights(batch),
            "query_lengths": jnp.linalg.norm(queries, axis=1),  # So that NaN does not pass unseen.
        }

    def metrics(self) -> Mapping[str, Metric]:
        def of(prefix: str) -> dict[str, Metric]:
            return {
                f"{prefix}{name}@{k}": Metric(functools.partial(_mean, prefix, _GAINS[name], k))
                for k in self.k
                for name in (("recall", "ndcg") if prefix else ("recall", "hr", "ndcg"))
            } | {
                prefix + "mrr": Metric(functools.partial(_mean, prefix, _GAINS["mrr"], max(self.k)))
            }

        return of("") | {f"coverage@{min(self.k)}": Metric(_coverage)} | of("popularity/")


def _mean(prefix: str, gain: Callable, k: int, rows: Rows) -> float | None:
    ranks, weights = rows[prefix + "ranks"].astype(np.float64), rows["weights"]
    return np.average(gain(ranks) * (ranks <= k), weights=weights) if weights.any() else None


def _coverage(rows: Rows) -> float:
    """Returns the share of the catalogue that is in some row's list."""
    found = np.unique(rows["found"][rows["weights"] > 0])
    return np.count_nonzero(found != NO_ITEM) / rows["num_items"][0]
