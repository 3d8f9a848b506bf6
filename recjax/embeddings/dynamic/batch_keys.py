"""The distinct keys of a batch, and the batch with ids in their place. Neither has any state."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from recjax.embeddings import pooling
from recjax.embeddings.bags import NO_ID, Array, Bags, filled_places
from recjax.embeddings.dynamic.pool import KeyCounts
from recjax.embeddings.key_map import KeyMap
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError


def distinct(keys: np.ndarray, counts: np.ndarray | None = None) -> tuple[KeyCounts, np.ndarray]:
    """Returns the distinct keys as they first occur, their total counts, and each key's place."""
    places, firsts = KeyMap(num_slots=len(keys)).insert(keys)
    totals = np.bincount(places, counts, len(firsts))
    return (keys[firsts], totals.astype(np.int32)), places


def check_ids(features: Sequence[FeatureSpec], ids: pooling.Ids) -> None:
    """Does what `pooling.check_ids` does, except that any key suits a hash table."""
    for feature, bags in zip(features, pooling.feature_bags(features, ids).values(), strict=True):
        if feature.table.kind == "static":
            pooling.check_ids([feature], ids)
        elif bags.lengths is not None:
            zeros = np.zeros(bags.ids.shape, np.int32)
            pooling.check_ids([feature], {feature.ids_key: Bags(zeros, bags.lengths)})


@dataclasses.dataclass(frozen=True)
class TableKeys:
    """What this host's rows of a batch ask of one table."""

    key_counts: KeyCounts
    _places: np.ndarray
    _uses: list[tuple[FeatureSpec, Bags, np.ndarray]]

    @staticmethod
    def of(features: Sequence[FeatureSpec], ids: pooling.Ids, mask: Array | None) -> "TableKeys":
        """Collects the keys of the features of one table, less those of padding."""
        check_ids(features, ids)
        uses, keys = [], []
        for feature, bags in zip(
            features, pooling.feature_bags(features, ids).values(), strict=True
        ):
            values = np.asarray(bags.ids)
            if values.dtype == np.uint64:
                values = values.view(np.int64)
            # Among 64-bit keys, `NO_ID` is a key like any other.
            is_key = feature.table.kind == "hash" and values.dtype != np.int32
            present = np.ones(values.shape, bool) if is_key else values.astype(np.int64) != NO_ID
            if bags.lengths is not None:
                present &= filled_places(bags.lengths, values.shape[1])
            if mask is not None and not feature.drawn:
                if np.shape(mask) != values.shape[:1]:
                    raise InputError(
                        f"The mask has shape {np.shape(mask)}, but feature {feature.name!r} has "
                        f"{len(values)} samples."
                    )
                present &= np.asarray(mask, bool)[:, None]
            uses.append((feature, bags, present))
            keys.append(values[present])
        counts = None
        if any(feature.drawn for feature in features):
            counts = np.repeat([not each.drawn for each in features], [*map(len, keys)])
        return TableKeys(*distinct(np.concatenate(keys, dtype=np.int64), counts), uses)

    def with_ids(self, ids: np.ndarray) -> dict[str, Array | Bags]:
        """Returns the features' bags, given the id, or `NO_ID`, of each distinct key."""
        result: dict[str, Array | Bags] = {}
        flat = ids[self._places]
        for feature, bags, present in self._uses:
            values, count = np.full(present.shape, NO_ID, np.int32), np.count_nonzero(present)
            values[present], flat = flat[:count], flat[count:]
            result[feature.slots_key] = (
                values if bags.weights is None else Bags(values, None, bags.weights)
            )
        return result
