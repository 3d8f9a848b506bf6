"""The catalogue as a task sees it: its items' features on the host, and their vectors."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from recjax.data import Batch, Feature, Transform
from recjax.data.columns import events
from recjax.data.columns.schema import Schema
from recjax.embeddings import search
from recjax.embeddings.bags import Array, Bags, as_bags, filled_places
from recjax.embeddings.search import NO_ITEM
from recjax.errors import InputError

_IMAGINED_ITEMS = 2**16


@dataclasses.dataclass(frozen=True, eq=False)
class Catalogue:
    """The items of the training rows, numbered from 0.

    Attributes:
        feature: The one whose ids name the items.
        items: A row for each, with the features and dense columns that an item decides.
        counts: How often each is a positive in training.
    """

    feature: str
    items: Batch
    counts: np.ndarray

    @classmethod
    def of(cls, transform: Transform) -> Self | None:
        """Encodes a transform's catalogue, less the items that are too rare to have an id."""
        if transform.catalogue is None:
            return None
        schema, (features, dense) = transform.schema, events.of_items(transform.schema)
        encoded = transform.only(features, dense=dense).encode(transform.catalogue.rows)
        has_id = transform.has_id(encoded)
        if not has_id.any():
            raise InputError(
                f"No value of {schema.catalogue[0]!r} has an id, so the catalogue is empty. Lower "
                "its frequency_threshold, or raise its max_vocabulary_size."
            )
        items = Batch(encoded.dense, encoded.ids, encoded.labels, encoded.mask)
        items = jax.tree.map(lambda array: array[has_id], items)
        return cls(schema.catalogue[0], items, transform.catalogue.counts[has_id])

    @classmethod
    def imagined(cls, schema: Schema, features: Mapping[str, Feature]) -> Self | None:
        """Returns a catalogue of the right form, for plans and synthetic data."""
        if not schema.catalogue:
            return None
        (names, dense), item = events.of_items(schema), features[schema.catalogue[0]]
        size = min(item.vocabulary_size or _IMAGINED_ITEMS, _IMAGINED_ITEMS)
        ids = {name: imagined_ids(features[name], size) for name in names}
        width = sum(column.column in dense for column in schema.dense)
        ones = np.ones(size, np.float32)
        return cls(item.name, Batch(np.zeros((size, width), "f4"), ids, ones, ones > 0), ones)

    def __len__(self) -> int:
        return len(self.counts)

    def find(self, ids: Array | Bags) -> np.ndarray:
        """Returns the `int32[rows, bag]` numbers of items' ids, and -1 for any other place."""
        bags, (order, ascending) = as_bags(ids), self._sorted
        places = ascending.searchsorted(np.asarray(bags.ids)).clip(max=len(self) - 1)
        is_item = ascending[places] == bags.ids
        if bags.lengths is not None:
            is_item &= filled_places(bags.lengths, places.shape[1])
        return np.where(is_item, order[places], NO_ITEM).astype(np.int32)

    def take(self, numbers: np.ndarray) -> Batch:
        """Returns the rows of `items` at `numbers`."""
        return jax.tree.map(lambda array: array[numbers], self.items)

    @functools.cached_property
    def num_positives(self) -> int:
        return max(int(self.counts.sum()), 1)

    @functools.cached_property
    def _sorted(self) -> tuple[np.ndarray, np.ndarray]:
        ids = np.asarray(self.items.ids[self.feature])
        return ids.argsort(), np.sort(ids)


def imagined_ids(feature: Feature, num_rows: int) -> Array | Bags:
    """Returns ids that count up, in the form that a loader gives a feature's."""
    dtype = np.int64 if feature.vocabulary_size is None else np.int32
    ids = (np.arange(num_rows) % (feature.vocabulary_size or num_rows)).astype(dtype)
    if not feature.has_bags:
        return ids
    weights = np.ones((num_rows, feature.bag_size), np.float32) if feature.weighted else None
    return Bags(np.tile(ids[:, None], feature.bag_size), np.ones(num_rows, np.int32), weights)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ItemVectors:
    """What the signature `item` gives for the whole catalogue, during an evaluation.

    Attributes:
        chunks: `float32[chunks, size, dim]`, each chunk shared out over the devices.
        counts: `float32[chunks, size, 1]`, as in `Catalogue`.
    """

    chunks: jax.Array
    counts: jax.Array
    num_items: int = dataclasses.field(metadata={"static": True})

    def top_k(self, queries: jax.Array, k: int, exclude: jax.Array) -> jax.Array:
        """Returns the `int32[queries, k]` numbers of the best items that are not excluded."""
        return search.top_k(queries, self.chunks, self.num_items, k, exclude)[1]

    def most_popular(self, k: int, exclude: jax.Array) -> jax.Array:
        """Returns what `top_k` would for a model that scores an item by its count."""
        none, count = jnp.full((1, 1), NO_ITEM), k + exclude.shape[1]
        best = search.top_k(jnp.ones((1, 1)), self.counts, self.num_items, count, none)[1]
        is_out = jax.vmap(lambda own: jnp.isin(best[0], own, method="sort"))(exclude)
        return best[0][jnp.argsort(is_out, axis=1, stable=True)[:, :k]]
