"""The compiled steps of a run, which train and evaluate its state."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.config.run import RunConfig, TrainConfig
from recjax.data import Batch, Transform
from recjax.embeddings.kernels.sparsecore import compiler_options
from recjax.pipeline.pipeline import Pipeline
from recjax.pipeline.transfer import DeviceBatch, host_rows
from recjax.sharding.mesh import batch_sharding, replicated_sharding
from recjax.tasks.catalogue import Catalogue, ItemVectors
from recjax.tasks.draw import Draw
from recjax.tasks.objective import inputs_of
from recjax.tasks.task import Inputs
from recjax.training.state import Blueprint, TrainState, variables_of
from recjax.training.update import StepResult, take_step

# On a CPU, the host's work for a dispatch takes its time from the step: a quarter of it at a batch
# of 128. Each dispatch also has its temporaries mapped and zeroed afresh. So batches go in groups.
_MAX_GROUP_SIZE = 16
_MAX_GROUP_ROWS = 8192


def _options(mesh: jax.sharding.Mesh, train: TrainConfig) -> dict[str, str]:
    # The default matrix library of JAX 0.10 is slower than Eigen on so many rows.
    is_slow = train.batch_size // mesh.size >= 8192 and jax.__version_info__ < (0, 11)
    device = mesh.devices.flat[0]
    if device.platform == "cpu" and (is_slow or train.cpu_matmul == "eigen"):
        return {"xla_cpu_experimental_ynn_fusion_type": ""}
    return compiler_options(device)


class CompiledSteps:
    """The compiled train and evaluation steps of one state, which they keep up to date.

    They pass plain lists of arrays, because walking the modules, as `nnx.jit` does on every call,
    takes longer than a small batch's step.

    Attributes:
        catalogue: The transform's, or without a transform one that is imagined.
        rows: Where this host's rows start and stop in a padded training batch.
        group_size: The most batches that `train` takes at once.
        rate_scale: Multiplies every learning rate, if the config cuts them. It is an argument of
            the step, so a new value compiles nothing.
    """

    def __init__(
        self, state: TrainState, config: RunConfig, transform: Transform | None = None
    ) -> None:
        self.catalogue = Catalogue.of(transform) if transform else None
        if config.data.catalogue and transform is None:
            self.catalogue = Blueprint.stated(config).data.catalogue
        self.state, self.config, self.task = state, config, config.create_task()
        embed, self._mesh = state.embed, state.embed.mesh
        self._features = {feature.name: feature for feature in embed.features}
        self.rows = host_rows(config.train.batch_size, self._mesh, config.train.microbatches)
        self.rate_scale = 1.0
        self.group_size, devices = 1, self._mesh.devices
        if devices.size == 1 and devices.item().platform == "cpu" and not embed.dynamic:
            fitting = _MAX_GROUP_ROWS // config.train.batch_size
            self.group_size = max(1, min(fitting, _MAX_GROUP_SIZE))
        self._variables, self._plan = variables_of(state), embed.plan
        self._define()

    def sampled(self, batch: Batch, step: int | None, first_row: int | None = None) -> Batch:
        """Returns a host's rows with what the task draws for them. Any thread may call it.

        Args:
            step: As in `Draw`.
            first_row: The place of the first; by default this host's in a training batch.
        """
        first = self.rows[0] if first_row is None else first_row
        rows = range(first, first + len(batch.mask))
        size = None if step is None else self.config.train.batch_size
        draw = Draw(self.config.seed, step, rows, self._features, self.catalogue, size)
        return self.task.sample(batch, draw)

    def pipeline(self, *, lookahead: int = 2) -> Pipeline[StepResult]:
        """Returns a pipeline that brings sampled batches, or lists of them, to these steps."""
        return Pipeline(self.state.embed, self.train, lookahead=lookahead, transfer=self._put)

    def train(self, batch: DeviceBatch | tuple[DeviceBatch, int]) -> StepResult:
        """Starts an update and returns its result, without waiting for it.

        For a group and a count it starts one for each of so many batches, and returns vectors.
        """
        values, scale = self._values(), self._scale()
        if isinstance(batch, tuple):
            values, result = self._train_group(values, batch[0], np.int32(batch[1]), scale)
        else:
            values, result = self._train(values, batch, scale)
        for variable, value in zip(self._variables, values, strict=True):
            variable.set_raw_value(value)
        return result

    def eval(
        self, batch: DeviceBatch, items: ItemVectors | None = None
    ) -> tuple[dict[str, jax.Array], jax.Array]:
        """Returns what the task collects of the global batch, and its mask, on every host."""
        values = self._values()
        return self._eval(values, batch, items)

    def embed_items(self, batch: DeviceBatch) -> tuple[jax.Array, jax.Array]:
        """Returns the signature `item`'s vectors, and the labels as a column, still sharded."""
        values = self._values()
        return self._embed_items(values, batch)

    def trace_train(self, batch: DeviceBatch) -> jax.stages.Traced:
        """Traces the train step, for a state and a batch that may be abstract."""
        return self._train.trace(self._values(), batch, self._scale())

    def _scale(self) -> np.float32 | None:
        return np.float32(self.rate_scale) if self.config.schedule.cut_factor else None

    def _put(self, batch: Batch | list[Batch]) -> Any:
        if isinstance(batch, list):
            return DeviceBatch.put_group(batch, self.group_size, self._mesh), len(batch)
        return DeviceBatch.put(batch, self._mesh)

    def _values(self) -> list[jax.Array]:
        if self._plan is not self.state.embed.plan:  # A pool has grown.
            self._plan = self.state.embed.plan
            self._define()
        return [variable.get_raw_value() for variable in self._variables]

    def _define(self) -> None:
        graph, arrays = nnx.split(self.state)
        structure, task, config = jax.tree.structure(arrays), self.task, self.config

        def merged(values: list[jax.Array]) -> TrainState:
            return nnx.merge(graph, jax.tree.unflatten(structure, values))

        def train_step(values: list[jax.Array], batch: DeviceBatch, scale: Any) -> Any:
            result = take_step(
                traced := merged(values),
                batch.unpack(),
                task=task,
                seed=config.seed,
                microbatches=config.train.microbatches,
                clip_norm=config.train.clip_norm,
                rate_scale=scale,
            )
            return jax.tree.leaves(nnx.state(traced)), result

        # One program for any count, so that where a group ends cannot change a result.
        def train_steps(values: list[jax.Array], group: DeviceBatch, count: Any, scale: Any) -> Any:
            def one_step(index: jax.Array, carry: Any) -> Any:
                values, result = once(carry[0], jax.tree.map(lambda x: x[index], group), scale)
                return values, jax.tree.map(lambda all_, x: all_.at[index].set(x), carry[1], result)

            once = jax.jit(train_step, inline=True)  # So that it is traced only once.
            _, names = jax.eval_shape(once, values, jax.tree.map(lambda x: x[0], group), scale)
            zeros = dict.fromkeys(names, jnp.zeros(len(group.words)))
            return jax.lax.fori_loop(0, count, one_step, (values, zeros))

        def look_up(values: list[jax.Array], packed: DeviceBatch) -> tuple[Any, Inputs, Batch]:
            traced, batch = merged(values), packed.unpack()
            traced.model.eval()
            vectors, _ = traced.embed(batch.ids)
            return traced.model, inputs_of(traced.embed.features, batch, vectors), batch

        def item_step(values: list[jax.Array], packed: DeviceBatch) -> tuple[Any, Any]:
            model, inputs, batch = look_up(values, packed)
            return task.signatures()["item"].outputs(model, inputs)["vector"], batch.labels[:, None]

        def eval_step(values: list[jax.Array], packed: DeviceBatch, items: Any) -> tuple[Any, Any]:
            model, inputs, batch = look_up(values, packed)
            inputs = dataclasses.replace(inputs, catalogue=items)
            with jax.named_scope("dense"):
                rows = dict(task.collect(model, inputs, batch))
            return rows if batch.groups is None else rows | {"groups": batch.groups}, batch.mask

        everywhere = replicated_sharding(self._mesh)
        shardings = [variable.get_raw_value().sharding for variable in self._variables]
        jit = functools.partial(jax.jit, compiler_options=_options(self._mesh, config.train))
        self._train, self._train_group = (
            jit(function, donate_argnums=0, out_shardings=(shardings, everywhere))
            for function in (train_step, train_steps)
        )
        self._eval = jit(eval_step, out_shardings=everywhere)
        self._embed_items = jit(item_step, out_shardings=batch_sharding(self._mesh))
