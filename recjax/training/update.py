"""One update of a state from one batch, for any task."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.data import Batch
from recjax.embeddings.gradients import clip_by_global_norm
from recjax.tasks.objective import inputs_of, mean_losses
from recjax.tasks.task import Task
from recjax.training.state import TrainState

StepResult = dict[str, jax.Array]
"""Means over a batch's real rows, before the update: `loss`, and what else the task logs."""


def take_step(
    state: TrainState,
    batch: Batch,
    *,
    task: Task,
    seed: int,
    microbatches: int = 1,
    clip_norm: float | None = None,
    rate_scale: jax.Array | None = None,
) -> StepResult:
    """Updates `state` from one global batch. `rate_scale` multiplies every learning rate."""
    embed = state.embed
    step_key = jax.random.fold_in(jax.random.key(np.uint32(seed)), state.row_optimizer.step[...])
    # The buffers are what a call changes by itself, such as batch statistics and random streams.
    graph, variables = nnx.split(state.model)
    params, buffers = nnx.split_state(variables, nnx.Param, ...)

    def differentiate(buffers: Any, part: Batch, key: jax.Array) -> tuple[Any, ...]:
        def loss_fn(params: Any, vectors: Any) -> tuple[jax.Array, Any]:
            model = nnx.merge(graph, params, buffers, copy=True)
            inputs = inputs_of(embed.features, part, vectors, key)
            result = mean_losses(task, model, inputs, part, batch)
            return result["loss"], (nnx.state(model, nnx.Not(nnx.Param)), result)

        vectors, route = embed(part.ids)
        with jax.named_scope("dense"):
            grads, (changed, result) = jax.grad(loss_fn, (0, 1), has_aux=True)(params, vectors)
        return changed, result, grads[0], route, grads[1]

    def differentiate_rows(buffers: Any, part: Batch, key: jax.Array) -> tuple[Any, ...]:
        *others, route, vector_grads = differentiate(buffers, part, key)
        return *others, embed.row_gradients(route, vector_grads)

    if microbatches == 1 and clip_norm is None:
        buffers, result, grads, route, vector_grads = differentiate(buffers, batch, step_key)
        if embed.mesh.devices.flat[0].platform == "cpu":
            grads = _after_all(grads)
        state.row_optimizer.update(embed, route, vector_grads, rate_scale=rate_scale)
    else:
        buffers, result, grads, row_grads = _accumulate(
            differentiate_rows, buffers, batch, step_key, microbatches
        )
        if clip_norm is not None:
            grads, row_grads, _ = clip_by_global_norm(grads, row_grads, clip_norm)
        state.row_optimizer.apply(embed, row_grads, rate_scale=rate_scale)
    with jax.named_scope("dense"):
        nnx.update(state.model, buffers)
        extra = {} if rate_scale is None else {"rate_scale": rate_scale}
        state.optimizer.update(state.model, grads, **extra)
    return result


def _after_all(grads: Any) -> Any:
    """Makes each gradient depend on all of them.

    On a CPU, XLA copies a weight whose update could start before the backward pass has read it.
    """
    zero = 0 * sum(leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(grads) if leaf.size)
    return jax.tree.map(lambda leaf: leaf + jax.lax.optimization_barrier(zero), grads)


def _accumulate(
    differentiate: Callable[[Any, Batch, jax.Array], tuple[Any, ...]],
    buffers: Any,
    batch: Batch,
    key: jax.Array,
    count: int,
) -> tuple[Any, ...]:
    """Sums the results and the gradients of `count` microbatches, taken one after another."""
    if count == 1:
        return differentiate(buffers, batch, key)
    # Row i goes to part i % count: no row changes device, and padding changes no row's part.
    parts = jax.tree.map(
        lambda x: x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1),
        dataclasses.replace(batch, shared={}),
    )
    inputs = parts, jax.random.split(key, count)

    def of_part(buffers: Any, part: Batch, key: jax.Array) -> tuple[Any, ...]:
        return differentiate(buffers, dataclasses.replace(part, shared=batch.shared), key)

    def add_part(carry: Any, part_and_key: Any) -> tuple[Any, Any]:
        buffers, result, grads, row_grads = of_part(carry[0], *part_and_key)
        return (buffers, jax.tree.map(jnp.add, carry[1], (result, grads))), row_grads

    shapes = jax.eval_shape(of_part, buffers, *jax.tree.map(lambda x: x[0], inputs))[1:3]
    (buffers, (result, grads)), row_grads = jax.lax.scan(
        add_part, (buffers, jax.tree.map(jnp.zeros_like, shapes)), inputs
    )
    return buffers, result, grads, row_grads.sum_steps()
