"""Turns features' bags into the ids and weights that kernels take."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from recjax.embeddings.bags import NO_ID, Array, Bags, as_bags, filled_places
from recjax.embeddings.specs import Combiner, FeatureSpec
from recjax.errors import InputError

Ids = Mapping[str, Array | Bags]


def feature_bags(features: Sequence[FeatureSpec], ids: Ids) -> dict[str, Bags]:
    """Returns each feature's bags, once their shapes and dtypes are checked."""
    result: dict[str, Bags] = {}
    for feature in features:
        if feature.ids_key not in ids:
            raise InputError(
                f"The batch has no ids for feature {feature.ids_key!r}; it has {', '.join(ids)}."
            )
        bags = result[feature.name] = as_bags(ids[feature.ids_key])
        shape, batch_size = bags.ids.shape, len(result[features[0].name].ids)
        problem = None
        if not jnp.issubdtype(bags.ids.dtype, jnp.integer):
            problem = f"ids of dtype {bags.ids.dtype}; they must be integers"
        elif len(shape) != 2 or 0 in shape:
            problem = f"ids of shape {shape}; give [batch] or [batch, bag], with no size of 0"
        elif shape[0] != batch_size:
            problem = f"{shape[0]} samples, but {features[0].name!r} has {batch_size}"
        elif bags.lengths is not None and bags.lengths.shape != shape[:1]:
            problem = f"lengths of shape {bags.lengths.shape} for ids of shape {shape}"
        elif bags.weights is not None and bags.weights.shape != shape:
            problem = f"weights of shape {bags.weights.shape} for ids of shape {shape}"
        if problem:
            raise InputError(f"Feature {feature.name!r} has {problem}.")
    return result


def check_ids(features: Sequence[FeatureSpec], ids: Ids) -> None:
    """Raises `InputError` for an id outside its table or a length outside its bag."""
    for feature, bags in zip(features, feature_bags(features, ids).values(), strict=True):
        values, limit = np.asarray(bags.ids), feature.table.vocabulary_size
        wrong = ((values < 0) | (values >= limit)) & (values != NO_ID)
        if bags.lengths is not None:
            lengths, bag_size = np.asarray(bags.lengths), values.shape[1]
            if (outside := lengths[(lengths < 0) | (lengths > bag_size)]).size:
                raise InputError(
                    f"Feature {feature.name!r} has a bag of length {outside[0]}, but room for "
                    f"{bag_size} ids."
                )
            wrong &= filled_places(lengths, bag_size)
        if wrong.any():
            raise InputError(
                f"Feature {feature.name!r} has the id {values[wrong][0]} in sample "
                f"{np.argwhere(wrong)[0, 0]}, but table {feature.table.name!r} takes ids from 0 to "
                f"{limit - 1}. Mark a missing id with recjax.NO_ID."
            )


def side_by_side(
    features: Sequence[FeatureSpec], bags: Mapping[str, Bags]
) -> tuple[jax.Array, jax.Array]:
    """Returns the `int32[batch, ids]` ids of `features`, -1 for none, and their `float32` weights.

    A compiled step cannot raise, so there an id outside its table reads row 0 with a weight of
    NaN, which shows in that sample's activations and in the loss.
    """
    all_ids = [present_ids(bags[feature.name]) for feature in features]
    ids = jnp.concatenate(all_ids, axis=1)
    if all(f.combiner in ("sum", "none") and bags[f.name].weights is None for f in features):
        weights = jnp.ones(ids.shape, jnp.float32)
    else:
        weights = jnp.concatenate(
            [
                _weights(feature.combiner, each != NO_ID, bags[feature.name].weights)
                for feature, each in zip(features, all_ids, strict=True)
            ],
            axis=1,
        )
    sizes = np.array([feature.table.vocabulary_size for feature in features], np.int32)
    limits = np.repeat(sizes, [each.shape[1] for each in all_ids])[None]
    absent, valid = ids == NO_ID, (ids >= 0) & (ids < limits)
    weights = jnp.where(valid, weights, jnp.where(absent, 0, np.float32(np.nan)))
    return jnp.where(valid, ids, jnp.where(absent, -1, 0)), weights


def present_ids(bags: Bags) -> jax.Array:
    ids = jnp.asarray(bags.ids).astype(jnp.int32)
    if bags.lengths is None:
        return ids
    places = jnp.arange(ids.shape[1], dtype=jnp.int32)[None]
    return jnp.where(places < bags.lengths.astype(np.int32)[:, None], ids, NO_ID)


def _weights(combiner: Combiner, present: jax.Array, given: Array | None) -> jax.Array:
    weights = jnp.where(present, 1.0 if given is None else given.astype(np.float32), 0.0)
    if combiner == "mean":
        divisor = weights.sum(axis=1, keepdims=True)
    elif combiner == "sqrtn":
        divisor = jnp.sqrt((weights * weights).sum(axis=1, keepdims=True))
    else:
        return weights.astype(jnp.float32)
    return (weights / jnp.where(divisor == 0, jnp.inf, divisor)).astype(jnp.float32)
