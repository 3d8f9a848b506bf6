"""One update and one batch of predictions, and their compiled forms."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.config.run import RunConfig
from recjax.data import Batch
from recjax.embeddings.gradients import clip_by_global_norm
from recjax.embeddings.kernels.sparsecore import compiler_options
from recjax.embeddings.route import Route
from recjax.pipeline.transfer import DeviceBatch
from recjax.sharding.mesh import replicated_sharding
from recjax.tasks.loss import LossConfig, sample_losses
from recjax.tasks.model_config import Model
from recjax.training.state import TrainState


class StepResult(NamedTuple):
    """Means over a batch's real rows, before the update; each is `float32[]`."""

    loss: jax.Array
    accuracy: jax.Array


def take_step(
    state: TrainState,
    batch: Batch,
    *,
    loss: LossConfig,
    seed: int,
    microbatches: int = 1,
    clip_norm: float | None = None,
) -> StepResult:
    """Updates `state` from one global batch."""
    embed = state.embed
    num_rows = jnp.maximum(batch.mask.sum(dtype=jnp.float32), 1)
    step_key = jax.random.fold_in(jax.random.key(np.uint32(seed)), state.row_optimizer.step[...])

    def differentiate(part: Batch, key: jax.Array) -> tuple[StepResult, Any, Route, Any]:
        def mean(values: jax.Array) -> jax.Array:
            return jnp.where(part.mask, values.astype(jnp.float32), 0).sum() / num_rows

        def loss_fn(model: Model, activations: Any) -> tuple[jax.Array, StepResult]:
            logits = model(jnp.asarray(part.dense), activations, dropout_key=key)
            value = mean(sample_losses(loss, logits, jnp.asarray(part.labels)))
            return value, StepResult(value, mean((logits >= 0) == (part.labels >= 0.5)))

        activations, route = embed(part.ids)
        with jax.named_scope("dense"):
            grads, result = jax.grad(loss_fn, (0, 1), has_aux=True)(state.model, activations)
        return result, nnx.state(grads[0]), route, grads[1]

    def differentiate_rows(part: Batch, key: jax.Array) -> tuple[StepResult, Any, Any]:
        result, grads, route, activation_grads = differentiate(part, key)
        return result, grads, embed.row_gradients(route, activation_grads)

    if microbatches == 1 and clip_norm is None:
        result, grads, route, activation_grads = differentiate(batch, step_key)
        if embed.mesh.devices.flat[0].platform == "cpu":
            grads = _after_all(grads)
        state.row_optimizer.update(embed, route, activation_grads)
    else:
        result, grads, row_grads = _accumulate(differentiate_rows, batch, step_key, microbatches)
        if clip_norm is not None:
            grads, row_grads, _ = clip_by_global_norm(grads, row_grads, clip_norm)
        state.row_optimizer.apply(embed, row_grads)
    with jax.named_scope("dense"):
        state.optimizer.update(state.model, grads)
    return result


def _after_all(grads: Any) -> Any:
    """Makes each gradient depend on all of them.

    On a CPU, XLA copies a weight whose update could start before the backward pass has read it.
    """
    zero = 0 * sum(leaf[(0,) * leaf.ndim] for leaf in jax.tree.leaves(grads))
    return jax.tree.map(lambda leaf: leaf + jax.lax.optimization_barrier(zero), grads)


def _accumulate(
    differentiate: Callable[[Batch, jax.Array], tuple[StepResult, Any, Any]],
    batch: Batch,
    key: jax.Array,
    count: int,
) -> tuple[StepResult, Any, Any]:
    if count == 1:
        return differentiate(batch, key)
    # Row i goes to part i % count: no row changes device, and padding changes no row's part.
    parts = jax.tree.map(
        lambda x: x.reshape(len(x) // count, count, *x.shape[1:]).swapaxes(0, 1), batch
    )
    inputs = parts, jax.random.split(key, count)

    def add_part(totals: Any, part_and_key: Any) -> tuple[Any, Any]:
        result, grads, row_grads = differentiate(*part_and_key)
        return jax.tree.map(jnp.add, totals, (result, grads)), row_grads

    shapes = jax.eval_shape(differentiate, *jax.tree.map(lambda x: x[0], inputs))[:2]
    (result, grads), row_grads = jax.lax.scan(
        add_part, jax.tree.map(jnp.zeros_like, shapes), inputs
    )
    return result, grads, row_grads.sum_steps()


def predict_logits(state: TrainState, batch: Batch) -> jax.Array:
    """Returns `float32[batch]` logits."""
    activations, _ = state.embed(batch.ids)
    with jax.named_scope("dense"):
        return state.model(jnp.asarray(batch.dense), activations)


def _options(device: jax.Device, local_batch_size: int) -> dict[str, str]:
    if device.platform == "cpu" and local_batch_size >= 8192 and jax.__version_info__ < (0, 11):
        # This JAX's default matrix library is slower than Eigen on so many rows.
        return {"xla_cpu_experimental_ynn_fusion_type": ""}
    return compiler_options(device)


class CompiledSteps:
    """The compiled train and evaluation steps of one state, which they keep up to date.

    They pass plain lists of arrays, because walking the modules, as `nnx.jit` does on every call,
    takes longer than a small batch's step.
    """

    def __init__(self, state: TrainState, config: RunConfig) -> None:
        self.state = state
        self._variables = jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable))
        structure, mesh = jax.tree.structure(state), state.embed.mesh

        def train_step(values: list[jax.Array], batch: DeviceBatch) -> tuple[list, StepResult]:
            traced = jax.tree.unflatten(structure, values)
            result = take_step(
                traced,
                batch.unpack(),
                loss=config.loss,
                seed=config.seed,
                microbatches=config.train.microbatches,
                clip_norm=config.train.clip_norm,
            )
            return jax.tree.leaves(traced), result

        # One program for any count, so that where a group ends cannot change a result.
        def train_steps(values: list[jax.Array], group: DeviceBatch, count: jax.Array) -> Any:
            def one_step(index: jax.Array, carry: Any) -> Any:
                batch = dataclasses.replace(group, words=group.words[index])
                values, result = train_step(carry[0], batch)
                return values, jax.tree.map(lambda all_, x: all_.at[index].set(x), carry[1], result)

            zeros = jnp.zeros(len(group.words))
            return jax.lax.fori_loop(0, count, one_step, (values, StepResult(zeros, zeros)))

        def eval_step(values: list[jax.Array], packed: DeviceBatch) -> tuple[Any, ...]:
            batch = packed.unpack()
            logits = predict_logits(jax.tree.unflatten(structure, values), batch)
            return logits, batch.labels, batch.mask

        everywhere = replicated_sharding(mesh)
        shardings = [value.sharding for value in self._values()]
        options = _options(mesh.devices.flat[0], config.train.batch_size // mesh.size)
        jit = functools.partial(jax.jit, compiler_options=options)
        self._train, self._train_group = (
            jit(function, donate_argnums=0, out_shardings=(shardings, everywhere))
            for function in (train_step, train_steps)
        )
        self._eval = jit(eval_step, out_shardings=everywhere)

    def train(self, batch: DeviceBatch) -> StepResult:
        """Starts one update and returns its result, without waiting for it."""
        return self._keep(*self._train(self._values(), batch))

    def train_group(self, group: DeviceBatch, count: int) -> StepResult:
        """Starts an update for each of a group's first `count` batches; the results are vectors."""
        return self._keep(*self._train_group(self._values(), group, np.int32(count)))

    def eval(self, batch: DeviceBatch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the global batch's logits, labels and mask, whole on every host."""
        return self._eval(self._values(), batch)

    def trace_train(self, batch: DeviceBatch) -> jax.stages.Traced:
        """Traces the train step, for a state and a batch that may be abstract."""
        return self._train.trace(self._values(), batch)

    def _keep(self, values: list[jax.Array], result: StepResult) -> StepResult:
        for variable, value in zip(self._variables, values, strict=True):
            variable.set_raw_value(value)
        return result

    def _values(self) -> list[jax.Array]:
        return [variable.get_raw_value() for variable in self._variables]
