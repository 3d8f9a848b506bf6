"""Builds everything that a run trains from its config."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np
from flax import nnx

from recjax.config.run import RunConfig
from recjax.config.tables import feature_specs
from recjax.data import Feature
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.planning import plan_tables
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.specs import FeatureSpec
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh, replicated_sharding
from recjax.sharding.plan import Plan
from recjax.tasks.model_config import Model, build_model
from recjax.training.sizing.dense_memory import dense_bytes


class TrainState(nnx.Module):
    """The tables, the dense model and the optimizer of each."""

    def __init__(self, embed: EmbeddingCollection, model: Model, optimizer: nnx.Optimizer) -> None:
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

    def specs(self) -> tuple[list[FeatureSpec], list[FeatureSpec]]:
        """Returns the deep features and the wide ones."""
        return feature_specs(
            self.config.embeddings,
            self.features,
            model=self.config.model,
            data=self.config.data,
            optimizer=self.config.optimizer,
            schedule=self.config.schedule,
        )

    def dense_parts(self) -> tuple[Model, nnx.Optimizer]:
        """Creates the dense model and its optimizer."""
        config, (deep, wide) = self.config, self.specs()
        dims = {feature.name: feature.table.embedding_dim for feature in deep}
        rngs = nnx.Rngs(jax.random.key(np.uint32(config.seed)))
        model = build_model(config.model, self.num_dense, dims, [f.name for f in wide], rngs)
        transformation = config.optimizer.dense_transformation(config.schedule)
        return model, nnx.Optimizer(model, transformation, wrt=nnx.Param)

    def plan(self, hardware: Hardware) -> Plan:
        """Places the tables in the memory that the dense model leaves."""
        deep, wide = self.specs()
        train = self.config.train
        local_batch_size = -(-train.batch_size // (train.microbatches * hardware.num_devices))
        return plan_tables(
            deep + wide,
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
        deep, wide = self.specs()
        embed = EmbeddingCollection(
            deep + wide,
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
            state = TrainState(embed, *nnx.eval_shape(self.dense_parts))
        else:
            state = TrainState(embed, *jax.jit(self.dense_parts, out_shardings=everywhere)())
        for variable in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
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

    def _dense_bytes(self, local_batch_size: int) -> int:
        """Estimates what the dense model and its passes take of each device."""

        def rows(*shape: int) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct((local_batch_size, *shape), np.float32)

        def loss(model: Model, activations: dict[str, jax.Array], dense: jax.Array) -> jax.Array:
            return model(dense, activations, dropout_key=jax.random.key(0)).sum()

        deep, wide = self.specs()
        model, optimizer = nnx.eval_shape(self.dense_parts)
        return dense_bytes(
            loss,
            model,
            optimizer,
            {feature.name: rows(feature.table.embedding_dim) for feature in deep + wide},
            rows(self.num_dense),
            microbatches=self.config.train.microbatches,
        )
