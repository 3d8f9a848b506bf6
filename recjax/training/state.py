"""Builds everything that a run trains from its config."""

import dataclasses
import functools
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from recjax.config.run import RunConfig
from recjax.config.tables import feature_specs
from recjax.data import Batch, Feature
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.planning import plan_tables
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.specs import FeatureSpec
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh, replicated_sharding
from recjax.sharding.plan import Plan
from recjax.tasks import rehearsal
from recjax.tasks.catalogue import Catalogue
from recjax.tasks.objective import inputs_of, mean_losses
from recjax.tasks.task import DataSpec, Task
from recjax.training.sizing.dense_memory import dense_bytes


class TrainState(nnx.Module):
    """The tables, the dense model and the optimizer of each."""

    def __init__(
        self, embed: EmbeddingCollection, model: nnx.Module, optimizer: nnx.Optimizer
    ) -> None:
        self.embed = embed
        self.model = model
        self.row_optimizer = RowOptimizer(embed)
        self.optimizer = optimizer

    @property
    def step(self) -> int:
        """The number of updates so far. Reading it waits for them."""
        return int(self.row_optimizer.step.get_value())


@dataclasses.dataclass(frozen=True)
class Blueprint:
    """A config together with the features of its data, which is all that a model depends on."""

    config: RunConfig
    features: tuple[Feature, ...]
    num_dense: int

    @staticmethod
    def stated(config: RunConfig) -> "Blueprint":
        """Takes the table sizes that the config states, with no data."""
        features = config.data.features(raw_keys=config.embeddings.raw_keys)
        return Blueprint(config, features, config.data.num_dense)

    @functools.cached_property
    def task(self) -> Task:
        return self.config.create_task()

    @functools.cached_property
    def data(self) -> DataSpec:
        features, data = {each.name: each for each in self.features}, self.config.data
        schema = data.schema()
        return DataSpec(
            self.num_dense,
            features,
            tuple(data.cross_names),
            schema.labels,
            weighted=schema.weighted_labels,
            has_groups=schema.group is not None,
            batch_size=self.config.train.batch_size,
            dense_columns=tuple(column.column for column in schema.dense),
            catalogue=Catalogue.imagined(schema, features),
        )

    @functools.cached_property
    def specs(self) -> list[FeatureSpec]:
        """The task's lookups."""
        return feature_specs(
            self.config.embeddings,
            self.task,
            self.data,
            columns=self.config.data.schema().sparse,
            optimizer=self.config.optimizer,
            schedule=self.config.schedule,
        )

    def dense_parts(self) -> tuple[nnx.Module, nnx.Optimizer]:
        """Creates the dense model and its optimizer."""
        rngs = nnx.Rngs(jax.random.key(np.uint32(self.config.seed)))
        model = self.task.build(self.data, self.specs, rngs)
        rehearsal.check_module(self.task, model)
        transformation = self.config.optimizer.dense_transformation(self.config.schedule)
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    def check(self) -> None:
        """Raises `InputError` unless the task can be trained, evaluated and exported."""
        with rehearsal.explained():
            rehearsal.rehearse(self.task, self.data, self.specs, self._abstract_parts[0])

    def plan(self, hardware: Hardware) -> Plan:
        """Places the tables in the memory that the dense model leaves."""
        train = self.config.train
        local_batch_size = -(-train.batch_size // (train.microbatches * hardware.num_devices))
        return plan_tables(
            self.specs,
            batch_size=train.batch_size,
            sharding=self.config.sharding,
            target=hardware,
            reserved_bytes=self._dense_bytes(local_batch_size),
            cache_fraction=self.config.embeddings.cache_fraction,
            microbatches=train.microbatches,
            clip_norm=train.clip_norm,
        )

    def create_state(
        self,
        devices: Sequence[jax.Device] | None = None,
        *,
        plan: Plan | None = None,
        kernel: Kernel | None = None,
        packed: bool | None = None,
        abstract: bool = False,
    ) -> TrainState:
        """Creates the state before the first step.

        Args:
            devices: By default all devices of every host.
            plan: By default the config's, for those devices.
            kernel: Replaces the config's.
            packed: As in `EmbeddingCollection`.
            abstract: Gives every variable a `jax.ShapeDtypeStruct` with its sharding for a value.
        """
        embed = EmbeddingCollection(
            self.specs,
            seed=self.config.seed,
            plan=plan or self.plan(Hardware.of(create_mesh(devices))),
            devices=devices,
            kernel=kernel or self.config.embeddings.kernel,
            packed=packed,
            abstract=abstract,
            offload_dir=self.config.embeddings.offload_dir,
        )
        everywhere = replicated_sharding(embed.mesh)
        if abstract:
            state = TrainState(embed, *nnx.clone(self._abstract_parts))
        else:  # Split, so that weights that are tied stay so.
            # It runs once, so LLVM's higher levels would cost far more time than they save.
            is_cpu = embed.mesh.devices.flat[0].platform == "cpu"
            hurry = is_cpu and not jax.config.read("jax_disable_most_optimizations")
            create = jax.jit(
                lambda: nnx.split(self.dense_parts()),
                out_shardings=everywhere,
                compiler_options={"xla_backend_optimization_level": 1} if hurry else None,
            )
            state = TrainState(embed, *nnx.merge(*create()))
        for variable in variables_of(state):
            value = variable.get_value()
            if getattr(value.sharding, "mesh", None) == embed.mesh:
                continue
            if abstract:
                variable.set_value(
                    jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=everywhere)
                )
            else:
                variable.set_value(jax.device_put(np.asarray(value), everywhere))
        return state

    @functools.cached_property
    def _abstract_parts(self) -> tuple[nnx.Module, nnx.Optimizer]:
        return nnx.eval_shape(self.dense_parts)

    def _dense_bytes(self, local_batch_size: int) -> int:
        """Estimates what the dense model and its passes take of each device."""

        def loss(model: nnx.Module, vectors: dict[str, jax.Array], batch: Batch) -> jax.Array:
            inputs = inputs_of(self.specs, batch, vectors, jax.random.key(0))
            return mean_losses(self.task, model, inputs, batch, batch)["loss"]

        with rehearsal.explained():
            return dense_bytes(
                loss,
                *self._abstract_parts,
                *rehearsal.abstract_batch(self.task, self.data, self.specs, local_batch_size),
                microbatches=self.config.train.microbatches,
            )


def variables_of(module: nnx.Module) -> list[nnx.Variable]:
    """Returns each of a module's variables once, in the order of `nnx.split`."""
    return jax.tree.leaves(nnx.state(module), is_leaf=lambda x: isinstance(x, nnx.Variable))
