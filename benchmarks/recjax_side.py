"""recjax's lookup + update and its whole step, for the benchmarks that time them."""

import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.data import Loader, prepare
from recjax.pipeline.transfer import DeviceBatch
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

BATCH_SIZES = {"dlrm_kaggle": 128, "dlrm_random": 2048, "dlrm_day0": 8192}
IDS_PER_CYCLE = 2**21  # Batches repeat only after so many ids, so their rows leave the caches.


class RecjaxSide:
    """The trainer's state and step, with one kernel."""

    def __init__(self, config, batches, activation_grads):
        self.state = Blueprint.stated(config).create_state()
        self.steps = CompiledSteps(self.state, config)
        self.batches = [DeviceBatch.put(batch, self.state.embed.mesh) for batch in batches]
        self.activation_grads = jnp.asarray(activation_grads)
        modules = self.state.embed, self.state.row_optimizer
        structure = jax.tree.structure(modules)
        self.variables = jax.tree.leaves(modules, is_leaf=lambda x: isinstance(x, nnx.Variable))
        names = [feature.name for feature in self.state.embed.features]

        # Two programs, since in one nothing would order a fixed gradient's update after the
        # lookup, and XLA would copy the table to be safe.
        @jax.jit
        def lookup(values, batch):
            embed, _ = jax.tree.unflatten(structure, values)
            activations, route = embed(batch.unpack().ids)
            return jnp.concatenate([activations[name] for name in names], axis=1), route

        @functools.partial(jax.jit, donate_argnums=0)
        def update(values, route, grads):
            embed, row_optimizer = jax.tree.unflatten(structure, values)
            by_name = dict(zip(names, jnp.split(grads, len(names), axis=1), strict=True))
            row_optimizer.update(embed, route, by_name)
            return jax.tree.leaves((embed, row_optimizer))

        self.lookup, self.update = lookup, update

    def lookup_and_update(self, index):
        """Returns a batch's `[batch, features * dim]` activations, and applies fixed gradients."""
        values = [variable.get_raw_value() for variable in self.variables]
        activations, route = self.lookup(values, self.batches[index])
        values = self.update(values, route, self.activation_grads)
        for variable, value in zip(self.variables, values, strict=True):
            variable.set_raw_value(value)
        return activations

    def whole_step(self, index):
        """Trains on a batch and returns its loss."""
        return self.steps.train(self.batches[index])["loss"]

    def wait(self):
        """Returns when all steps have ended."""
        jax.block_until_ready([variable.get_raw_value() for variable in self.variables])

    def read_rows(self, ids):
        """Returns the rows at each table's `ids`, one table after another."""
        return np.concatenate([self.state.embed.read_rows(name, ids[name]) for name in ids])


def make_batches(config):
    num_ids = config.train.batch_size * sum(feature.bag_size for feature in config.data.features())
    dataset = prepare(config.data, "synthetic", "", seed=0).train
    with Loader(dataset, config.train.batch_size) as loader:
        return list(loader.batches(0, max(4, IDS_PER_CYCLE // num_ids)))


def make_gradients(config):
    shape = config.train.batch_size, len(config.data.features()) * config.embeddings.dim
    return np.random.default_rng(0).standard_normal(shape, np.float32) / shape[0]


def time_turn(side, task, indices, count):
    """Returns the seconds per step."""
    time.sleep(0.05)  # The last side's threads spin for a while before they sleep.
    start = time.perf_counter()
    for index in itertools.islice(indices, count):
        getattr(side, task)(index)
    side.wait()
    return (time.perf_counter() - start) / count
