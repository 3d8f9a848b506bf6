"""A small training problem that runs on recjax and on the NumPy reference."""

import jax
import jax.numpy as jnp
import numpy as np

import recjax
from tests.embeddings import reference

SEED = 7
TABLES = {"large": (601, 4), "small": (3, 4), "odd": (37, 3)}
# Name: table, combiner, bag size. Two tables are shared, and one is smaller than the mesh.
FEATURES = {
    "history": ("large", "mean", 12),
    "item": ("large", "sum", 1),
    "device": ("small", "sum", 2),
    "tags": ("odd", "sqrtn", 4),
    "sequence": ("odd", "none", 3),
}
OPTIONS = {
    "SGD": {},
    "Adagrad": {"eps": 1e-3, "initial_accumulator": 0.1},
    "RowwiseAdagrad": {"eps": 1e-3, "initial_accumulator": 0.1},
    "Adam": {"eps": 1e-3},
    "EveryRowAdam": {"eps": 1e-3},
    "FTRL": {"l1": 0.002, "l2": 0.1, "beta": 0.5},
}
REFERENCE_FEATURES = {name: feature[:2] for name, feature in FEATURES.items()}


def rate_schedule(optimizer):
    # The paper's FTRL, which the reference follows, equals ours at a constant rate.
    return lambda step: 0.1 if optimizer == "FTRL" else 0.1 - step / 400


def make_features(optimizer="Adagrad", dtype="float32"):
    schedule = rate_schedule(optimizer)
    rate = lambda step: schedule(step.astype(jnp.float32))  # noqa: E731
    rule = getattr(recjax, optimizer)(rate, **OPTIONS[optimizer])
    tables = {
        name: recjax.TableSpec(name, *shape, optimizer=rule, init_scale=0.5, dtype=dtype)
        for name, shape in TABLES.items()
    }
    return [
        recjax.FeatureSpec(name, tables[table], combiner=combiner, bag_size=size)
        for name, (table, combiner, size) in FEATURES.items()
    ]


def make_collection(
    optimizer="Adagrad", num_devices=4, *, packed=None, kernel="auto", dtype="float32", **sharding
):
    features, devices = make_features(optimizer, dtype), jax.devices()[:num_devices]
    plan = recjax.plan_tables(
        features, batch_size=64, sharding=recjax.ShardingConfig(**sharding), target=devices
    )
    return recjax.EmbeddingCollection(
        features, seed=SEED, plan=plan, devices=devices, packed=packed, kernel=kernel
    )


def make_batch(rng, batch_size, ids="uniform", *, shards=4, full=False):
    batch = {}
    for name, (table, combiner, size) in FEATURES.items():
        (num_rows, dim), shape = TABLES[table], (batch_size, size)
        values = {
            "uniform": rng.integers(num_rows, size=shape),
            "skewed": rng.zipf(1.5, shape) % num_rows,
            "equal": np.full(shape, num_rows - 1),
            "one shard": rng.integers(num_rows, size=shape) // shards * shards,
        }[ids]
        lengths = np.full(batch_size, size) if full else rng.integers(size + 1, size=batch_size)
        batch[name] = (
            values.astype(np.int32),
            lengths.astype(np.int32),
            rng.uniform(0.2, 1.5, shape).astype(np.float32),
            rng.normal(size=(*(shape if combiner == "none" else shape[:1]), dim)).astype(
                np.float32
            ),
        )
    return batch


def differentiate(embed, batch):
    activations, route = embed({name: recjax.Bags(*parts[:3]) for name, parts in batch.items()})

    def loss_fn(activations):
        return sum(
            0.5 * ((a - batch[name][3]) ** 2).sum() / len(a) for name, a in activations.items()
        )

    loss, grads = jax.value_and_grad(loss_fn)(activations)
    return loss, route, grads


@jax.jit
def step(embed, row_optimizer, batch):
    loss, route, grads = differentiate(embed, batch)
    row_optimizer.update(embed, route, grads)
    return embed, row_optimizer, loss


def initial_tables():
    return {
        name: reference.initial_table(SEED, name, *shape, 0.5) for name, shape in TABLES.items()
    }


def check_training(embed, optimizer, batches, *, step=step, tolerance=1e-5):
    """Trains a copy of `embed` and the reference on `batches`, and compares losses and tables."""
    tables = initial_tables()
    expected = reference.train(
        tables, REFERENCE_FEATURES, batches, optimizer, rate_schedule(optimizer)
    )
    row_optimizer, losses = recjax.RowOptimizer(embed), []
    everywhere = jax.NamedSharding(embed.mesh, jax.P())
    embed.gradient_guard.set_value(jax.device_put(np.float32(0), everywhere))
    for batch in batches:
        embed, row_optimizer, loss = step(embed, row_optimizer, batch)
        losses.append(float(loss))
    np.testing.assert_allclose(losses, expected, rtol=tolerance)
    for name, table in tables.items():
        np.testing.assert_allclose(
            embed.read_rows(name), table, atol=tolerance, rtol=0, err_msg=name
        )
    return embed
