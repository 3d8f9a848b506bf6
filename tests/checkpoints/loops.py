"""A user's own model and loop, with dropout and batch norm."""

import contextlib
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx

import recjax
from recjax.storage import paths


class Model(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.projection = np.random.default_rng(seed).random((12, 4), "f4")
        self.norm = nnx.BatchNorm(4, rngs=rngs)
        self.dropout = nnx.Dropout(0.3, rngs=rngs)
        self.out = nnx.Linear(4, 1, rngs=rngs)

    def __call__(self, activations):
        hidden = jnp.concatenate(list(activations.values()), axis=1) @ self.projection
        return self.out(self.dropout(self.norm(hidden)))[:, 0]


@nnx.jit(donate_argnums=(0, 1, 2, 3))
def _step(embed, row_optimizer, model, optimizer, batch):
    def loss_fn(model, activations):
        return ((model(activations) - batch.labels) ** 2).mean()

    activations, route = embed(batch.ids)
    loss, (grads, activation_grads) = nnx.value_and_grad(loss_fn, argnums=(0, 1))(
        model, activations
    )
    optimizer.update(model, grads)
    row_optimizer.update(embed, route, activation_grads)
    return loss


def dense_parts(seed):
    model = Model(seed)
    return model, nnx.Optimizer(model, optax.sgd(0.1, momentum=0.5), wrt=nnx.Param)


class Loop:
    """A table that stays on the devices, one that is offloaded, and a hash table."""

    def __init__(self, num_devices=1, *, cache_fraction=0.25, abstract=False, seed=0, dim=4):
        rule = recjax.Adagrad(0.1, initial_accumulator=0.1)
        tables = [
            recjax.TableSpec("small", 7, dim, optimizer=rule),
            recjax.TableSpec("large", 200, 4, optimizer=rule),
            recjax.TableSpec("hash", 64, 4, optimizer=rule, kind="hash", admit_after=2),
        ]
        features = [recjax.FeatureSpec(table.name, table) for table in tables]
        devices = jax.devices()[:num_devices]
        plan = recjax.plan_tables(
            features,
            batch_size=12,
            target=devices,
            sharding=recjax.ShardingConfig(strategy="uniform"),
            cache_fraction=cache_fraction,
        )
        self.embed = recjax.EmbeddingCollection(
            features, plan=plan, devices=devices, kernel="xla", abstract=abstract
        )
        self.row_optimizer = recjax.RowOptimizer(self.embed)
        self.dense = nnx.eval_shape(lambda: dense_parts(seed)) if abstract else dense_parts(seed)

    def save(self, path):
        return recjax.save_checkpoint(path, self.embed, self.row_optimizer, self.dense)

    def restore(self, path):
        return recjax.restore_checkpoint(path, self.embed, self.row_optimizer, self.dense)

    def train(self, steps):
        objects, batches = (self.embed, self.row_optimizer, *self.dense), map(_batch, steps)
        with recjax.Pipeline(self.embed, lambda batch: _step(*objects, batch), lookahead=0) as feed:
            return [float(feed.progress(batches)) for _ in steps]

    def values(self):
        """Returns all that a checkpoint should hold, read without the checkpoint's own code."""
        found = {"step": self.row_optimizer.step[...], "keys": self.embed.keys("hash")}
        for table in "small", "large", "hash":
            found[table] = self.embed.read_rows(table)
            found[table, "state"] = self.row_optimizer.read_state(self.embed, table, "accumulator")
        for path, leaf in jax.tree.leaves_with_path(nnx.state(self.dense)):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            found[jax.tree_util.keystr(path)] = jax.random.key_data(leaf) if is_key else leaf
        return {name: (each.dtype, np.array(each).tobytes()) for name, each in found.items()}


def _batch(step):
    random = np.random.default_rng(step)
    ids = {
        "small": random.integers(7, size=12),
        "large": random.integers(200, size=12),
        "hash": random.integers(25, size=12) << 40,
    }
    return recjax.Batch(np.zeros((12, 1), "f4"), ids, random.random(12, "f4"), np.ones(12, bool))


@contextlib.contextmanager
def intercepted(before):
    """Calls `before(index, operation, arguments)` ahead of each operation on storage."""
    perform, indices = paths._perform, itertools.count()

    def perform_after(operation, *arguments):
        before(next(indices), operation, arguments)
        return perform(operation, *arguments)

    paths._perform = perform_after
    try:
        yield
    finally:
        paths._perform = perform
