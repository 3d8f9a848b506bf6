"""Applies a task to a batch: its inputs, its mode, and the means of its losses."""

import contextvars
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.data import Batch
from recjax.embeddings import pooling
from recjax.embeddings.bags import NO_ID, Array, as_bags
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError
from recjax.tasks.task import Inputs, Task

_REAL_ROWS: contextvars.ContextVar[Array] = contextvars.ContextVar("real_rows")


def inputs_of(
    features: Sequence[FeatureSpec],
    batch: Batch,
    vectors: Mapping[str, jax.Array],
    key: jax.Array | None = None,
) -> Inputs:
    """Returns the inputs of a batch whose ids have been looked up."""
    present = {
        each.name: pooling.present_ids(
            as_bags(batch.ids[each.slots_key if each.slots_key in batch.ids else each.ids_key])
        )
        != NO_ID
        for each in features
        if each.combiner == "none"
    }
    return Inputs(jnp.asarray(batch.dense), vectors, present, key)


def mean_losses(
    task: Task, model: nnx.Module, inputs: Inputs, part: Batch, whole: Batch
) -> dict[str, jax.Array]:
    """Returns what a microbatch adds to the means over the `whole` batch.

    `loss` is the sum to minimise. The others are what the task logs and, if it has several, its
    losses. `model` is put in training mode, so it should be a copy.
    """
    model.train()
    for _, module in nnx.iter_modules(model):
        if isinstance(module, nnx.BatchNorm):
            object.__setattr__(module, "__class__", _over_real_rows(type(module)))
    token = _REAL_ROWS.set(part.mask)
    try:
        losses = task.losses(model, inputs, part)
    finally:
        _REAL_ROWS.reset(token)
    if not isinstance(losses, Mapping) or not losses.keys() - set(task.logged()):
        raise InputError(f"{type(task).__name__}.losses must return a dict of named losses.")
    weights, all_weights = task.weights(part), task.weights(whole)
    means = {}
    for name, values in losses.items():
        values, weight = jnp.asarray(values).astype(jnp.float32), weights.get(name)
        if values.ndim == 0:
            means[name] = values * (len(part.mask) / len(whole.mask))
            continue
        if len(values) != len(part.mask) or (weight is not None and weight.shape != values.shape):
            raise InputError(
                f"The loss {name!r} of {type(task).__name__} has shape {values.shape} for "
                f"{len(part.mask)} rows{'' if weight is None else f' and weights {weight.shape}'}. "
                "A loss has a row for each sample, and the shape of its weights."
            )
        if weight is None:
            total = jnp.maximum(whole.mask.sum(dtype=jnp.float32), 1) * math.prod(values.shape[1:])
            means[name] = _of_real_rows(values, part.mask).sum() / total
        else:
            weight = _of_real_rows(weight.astype(jnp.float32), part.mask)
            total = _of_real_rows(all_weights[name].astype(jnp.float32), whole.mask).sum()
            weighted = jnp.where(weight == 0, 0, values) * weight
            means[name] = weighted.sum() / jnp.where(total == 0, 1, total)
    logged = {name: means.pop(name) for name in task.logged()}
    return (
        (means if len(means) > 1 else {})
        | logged
        | {"loss": functools.reduce(jnp.add, means.values())}
    )


def _of_real_rows(values: Array, mask: Array) -> jax.Array:
    return jnp.where(mask.reshape(-1, *[1] * (values.ndim - 1)), values, 0)


@functools.cache
def _over_real_rows(base: type[nnx.BatchNorm]) -> type[nnx.BatchNorm]:
    """Returns a batch norm that leaves padding out of its statistics, unless it is given a mask."""

    def call(self: Any, x: jax.Array, *args: Any, mask: Any = None, **kwargs: Any) -> jax.Array:
        rows = _REAL_ROWS.get()
        if mask is None and len(x) % len(rows) == 0:  # Positions may be folded into the rows.
            mask = jnp.repeat(rows | ~rows.any(), len(x) // len(rows))
            mask = mask.reshape(-1, *[1] * (x.ndim - 1))
        before = [(each, each[...]) for each in (self.mean, self.var)]
        result = base.__call__(self, x, *args, mask=mask, **kwargs)
        for each, value in before:  # A microbatch at the end of an epoch may be all padding.
            each[...] = jnp.where(rows.any(), each[...], value)
        return result

    return type(base)(base.__name__, (base,), {"__call__": call})  # type: ignore[misc]
