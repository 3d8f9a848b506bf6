"""`l2`, `weight_decay` and frozen tables, against the plain rules' reference."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import recjax
from recjax.config.optimizers import OptimizerConfig
from recjax.config.schedule import ScheduleConfig
from tests.embeddings import harness, reference

L2, DECAY = 0.3, 0.2
NAMES = [name for name in harness.OPTIONS if name != "FTRL"]


@pytest.mark.parametrize(
    ("name", "kernel", "packed"),
    [*((name, "cpu", False) for name in NAMES), ("EveryRowAdam", "xla", True)],
)
def test_each_row_is_regularised_once_a_step(name, kernel, packed):
    rule = getattr(recjax, name)(0.1, l2=L2, weight_decay=DECAY, **harness.OPTIONS[name])
    features = [recjax.FeatureSpec("f", recjax.TableSpec("t", 31, 3, optimizer=rule))]
    sharding = recjax.ShardingConfig(strategy="uniform")
    plan = recjax.plan_tables(features, batch_size=8, sharding=sharding)
    embed = recjax.EmbeddingCollection(features, plan=plan, kernel=kernel, packed=packed)
    optimizer, rng = recjax.RowOptimizer(embed), np.random.default_rng(0)
    table, plain = embed.read_rows("t").astype(float), reference.Optimizer(name, (31, 3))
    for _ in range(20):
        ids, grads = rng.integers(12, size=8), rng.normal(size=(8, 3)).astype(np.float32)
        optimizer.update(embed, embed({"f": ids})[1], {"f": jnp.asarray(grads)})

        rows = np.arange(31) if name == "EveryRowAdam" else np.unique(ids)
        sums = L2 * table
        np.add.at(sums, ids, grads)
        table[rows] *= 1 - 0.1 * DECAY
        plain.step(table, sums, rows, 0.1)
    np.testing.assert_allclose(embed.read_rows("t"), table, atol=1e-5)


@pytest.mark.parametrize("kind", ["adam", "every_row_adam"])
def test_dense_parameters_get_the_formula_of_optax(kind):
    config = OptimizerConfig(kind=kind, learning_rate=0.1, l2=L2, weight_decay=DECAY, eps=1e-12)
    theirs = optax.chain(optax.add_decayed_weights(L2), optax.adamw(0.1, weight_decay=DECAY))
    grads = np.random.default_rng(0).normal(size=(5, 2, 3)).astype(np.float32)

    def train(transformation):
        def step(carry, grad):
            updates, state = transformation.update(grad, carry[1], carry[0])
            return (carry[0] + updates, state), None

        return jax.lax.scan(step, (grads[0], transformation.init(grads[0])), grads)[0][0]

    ours = config.dense_transformation(ScheduleConfig())
    with jax.numpy_dtype_promotion("standard"):  # Optax raises a float to an integer power.
        expected = train(theirs)
    np.testing.assert_allclose(train(ours), expected, atol=1e-5)


def test_ftrl_has_no_weight_decay():
    with pytest.raises(recjax.InputError, match="ftrl has no weight_decay"):
        OptimizerConfig(kind="ftrl", weight_decay=0.1)


def test_a_frozen_table_is_not_updated_at_all():
    frozen = recjax.TableSpec("frozen", 5, 2, optimizer=recjax.SGD(0))
    tables = frozen, dataclasses.replace(frozen, name="free", optimizer=recjax.SGD(1))
    embed = recjax.EmbeddingCollection([recjax.FeatureSpec(t.name, t) for t in tables])
    before, ids = embed.read_rows("frozen"), np.arange(4)
    _, route = embed({"frozen": ids, "free": ids})
    grads = dict.fromkeys(["frozen", "free"], jnp.full((4, 2), jnp.nan))
    recjax.RowOptimizer(embed).update(embed, route, grads)
    np.testing.assert_array_equal(embed.read_rows("frozen"), before)
    assert np.isnan(embed.read_rows("free", ids)).all()
