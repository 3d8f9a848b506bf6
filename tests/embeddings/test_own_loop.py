"""The variations and mistakes of someone who writes their own loop and row rule."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from flax import nnx

import recjax

SGD = recjax.SGD(1.0)
IDS = {"f": np.int32([1, 2, 2, 3])}
ONES = {"f": np.ones((4, 2), np.float32)}


def features(rule=SGD, rows=6):
    return [recjax.FeatureSpec("f", recjax.TableSpec("t", rows, 2, optimizer=rule, init_scale=0))]


def collection(rule=SGD, rows=6, **options):
    return recjax.EmbeddingCollection(features(rule, rows), devices=jax.devices()[:1], **options)


def sharded(**sharding):
    plan = recjax.plan_tables(features(), batch_size=4, sharding=recjax.ShardingConfig(**sharding))
    return recjax.EmbeddingCollection(features(), plan=plan)


def counts(embed, ids=IDS["f"]):
    """Returns row gradients that are each id's number of lookups."""
    activations, route = embed({"f": ids})
    return embed.row_gradients(route, jax.tree.map(jnp.ones_like, activations))


@pytest.fixture(scope="module")
def embed():
    return collection()


@pytest.mark.parametrize("size", [1e3, np.int16(1000), jnp.int32(1000)])
def test_a_size_may_be_any_whole_number(size):
    table = recjax.TableSpec("t", size, size, optimizer=SGD)
    feature = recjax.FeatureSpec("f", table, bag_size=size)
    assert repr((table.vocabulary_size, table.embedding_dim, feature.bag_size)) == repr((1000,) * 3)


@pytest.mark.parametrize("ids", [[1, 2], pd.Series([1, 2]), recjax.Bags([[1, 5], [2, 5]], [1, 1])])
def test_ids_may_be_lists_and_columns(ids):
    embed = collection()
    embed.write_rows("t", np.arange(12).reshape(6, 2))
    assert embed({"f": ids})[0]["f"].tolist() == [[2, 3], [4, 5]]


def test_devices_may_be_a_meshs_array(embed):
    assert recjax.EmbeddingCollection(features(), devices=embed.mesh.devices).mesh == embed.mesh


def test_rows_are_packed_where_the_devices_need_it_whatever_the_plan_was_for(monkeypatch):
    monkeypatch.setattr("recjax.embeddings.collection.needs_packing", lambda name: name == "cpu")
    plan = recjax.plan_tables(features(), batch_size=4, target="gpu-1")
    assert collection(plan=plan, abstract=True).tables[0].shape[1] == 128


@pytest.mark.parametrize(
    ("strategy", "exchange"), [("replicated", "auto"), ("uniform", "pooled"), ("uniform", "rows")]
)
def test_two_lookups_of_different_sizes_make_one_update_also_with_64_bit_types(strategy, exchange):
    @nnx.jit
    def step(embed, optimizer, few, many):
        total = sum([counts(embed, few), counts(embed, many)]) / np.float64(2)
        optimizer.apply(embed, recjax.clip_by_global_norm(None, total, math.inf)[1])
        activations, route = embed({"f": few})
        optimizer.update(embed, route, jax.tree.map(jnp.zeros_like, activations))

    with jax.enable_x64(True), jax.numpy_dtype_promotion("standard"):
        embed = sharded(strategy=strategy, exchange=exchange)
        step(embed, recjax.RowOptimizer(embed), np.array([1, 5]), np.full((9, 2), 5))
        assert embed.read_rows("t")[:, 0].tolist() == [0, -0.5, 0, 0, 0, -9.5]


@pytest.mark.parametrize(
    "arithmetic",
    [lambda g: jax.tree.map(jnp.add, g, g), lambda g: jax.tree.map(lambda x: x * 2, g)],
)
def test_arithmetic_on_the_leaves_of_row_gradients_fails_since_some_are_ids(embed, arithmetic):
    with jax.numpy_dtype_promotion("standard"), pytest.raises(TypeError, match="key"):
        arithmetic(counts(embed))


def test_row_gradients_from_a_scan_must_be_summed(embed):
    _, stacked = jax.lax.scan(lambda _, ids: (None, counts(embed, ids)), None, np.int32([[1], [1]]))
    assert stacked.sum_steps().of_table("t")[1].tolist() == [[2, 2]]
    with pytest.raises(recjax.InputError, match="call sum_steps"):
        stacked.global_norm()


@pytest.mark.parametrize("kernel", ["xla", "auto"])
def test_differentiating_the_weights_of_bags_is_refused_on_every_kernel(kernel):
    embed = collection(kernel=kernel)
    with pytest.raises(recjax.InputError, match="combiner='none'"):
        jax.grad(lambda w: embed({"f": recjax.Bags(IDS["f"], None, w)})[0]["f"].sum())(jnp.ones(4))


def update(embed, owner=None, route_of=None):
    recjax.RowOptimizer(owner or embed).update(embed, (route_of or embed)(IDS)[1], ONES)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda e: features(rows=6.5), "vocabulary_size 6.5; use an integer"),
        (lambda e: features(rule=recjax.Adam), "with its learning rate.*not Adam"),
        (lambda e: recjax.FeatureSpec("f", "t"), "needs a TableSpec"),
        (lambda e: recjax.FeatureSpec(e.features[0].table, "f"), "first argument.*its name"),
        (lambda e: recjax.EmbeddingCollection([e.features[0].table]), "list of FeatureSpecs"),
        (lambda e: recjax.EmbeddingCollection(iter(e.features)), "list of FeatureSpecs"),
        (lambda e: recjax.EmbeddingCollection(e.features, devices=[]), "list of devices"),
        (lambda e: recjax.EmbeddingCollection(e.features, devices=e.mesh), "list of devices"),
        (lambda e: collection(seed=jax.random.key(0)), "seed must be an integer"),
        (lambda e: collection(plan=recjax.ShardingConfig()), "come from plan_tables"),
        (lambda e: recjax.plan_tables(e.features, batch_size=4, sharding="uniform"), "Config"),
        (lambda e: recjax.SGD(optax.adam(0.1)), "learning_rate must be in"),
        (lambda e: recjax.SGD(np.float32(-1)), "learning_rate must be in"),
        (lambda e: recjax.Bags.from_jagged([1, 2], [1.5, 0.5]), "must be whole"),
        (lambda e: recjax.Bags.from_jagged([[1, 2], [3]], [2, 1]), "one flat list"),
        (lambda e: e(IDS["f"]), "dict of ids"),
        (lambda e: e.check_ids(IDS["f"]), "dict of ids"),
        (lambda e: e({"f": 1}), "a row for each sample"),
        (lambda e: e({"f": [[1, 2], [3]]}), "from_jagged"),
        (lambda e: jax.jit(lambda ids: e(ids))({"f": [1, 2]}), "np.array before"),
        (lambda e: jax.jit(lambda e: e.read_rows("t"))(e), "not inside jit"),
        (lambda e: e.read_rows(e.features[0].table), "Choose from: t"),
        (lambda e: recjax.RowOptimizer(SGD), "made from an EmbeddingCollection"),
        (lambda e: update(e, route_of=collection(rows=9)), "route comes from another"),
        (lambda e: update(e, owner=collection(rows=9)), "made for another"),
        (lambda e: update(collection(recjax.Adam(1)), collection(recjax.FTRL(1))), "for another"),
        (lambda e: recjax.RowOptimizer(e).update(e, *e(IDS)), "Give the route"),
        (lambda e: recjax.RowOptimizer(e).apply(e, ONES), "embed.row_gradients"),
        (lambda e: recjax.clip_by_global_norm(None, ONES, 1), "embed.row_gradients"),
        (lambda e: recjax.clip_by_global_norm(None, counts(e), -1), "above 0"),
        (lambda e: counts(e).sum_steps(), "scan has stacked"),
    ],
)
def test_mistakes_are_named(embed, mistake, message):
    with pytest.raises(recjax.InputError, match=message):
        mistake(embed)


@dataclasses.dataclass(frozen=True)
class Clamped(recjax.RowRule):
    low: float = -1.5
    high: float = math.inf

    def update(self, rows, state, grads, coefficients):
        return jnp.clip(rows - coefficients[0] * grads, self.low, self.high), ()


def test_the_fields_of_a_users_rule_may_be_negative_or_infinite():
    embed = collection(Clamped(1.0))
    update(embed)
    assert embed.read_rows("t")[:, 0].tolist() == [0, -1, -1.5, -1, 0, 0]


def own_rule(**members):
    return type("Mine", (Clamped,), members)(1.0)


def init_with_an_option(self, learning_rate):
    Clamped.__init__(self, learning_rate)
    self.decay = 0.5


MOMENT = recjax.StateSpec("moment")


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (own_rule(__init__=init_with_an_option), "must be a @dataclasses.dataclass"),
        (Clamped(1.0, low=np.zeros(2)), "must be hashable"),
        (own_rule(state_specs=MOMENT), "tuple of StateSpecs"),
        (own_rule(state_specs=lambda self: (MOMENT,)), "tuple of StateSpecs"),
        (own_rule(state_specs=(MOMENT, MOMENT)), "distinct names"),
        (own_rule(update=lambda self, rows, *_: rows), r"gave float32\[8, 2\]"),
        (
            own_rule(state_specs=(MOMENT,), update=lambda self, rows, *_: (rows, (rows[:, :1],))),
            r"gave \(float32\[8, 2\], \(float32\[8, 1\],\)\)",
        ),
    ],
)
def test_a_users_rule_that_breaks_the_contract_is_refused_at_once(rule, message):
    with pytest.raises(recjax.InputError, match=message):
        features(rule)


@pytest.mark.parametrize("kernel", ["xla", "auto"])
def test_a_lookup_can_be_mapped_over_batches(kernel):
    embed = collection(kernel=kernel)
    rows = np.arange(12, dtype=np.float32).reshape(6, 2)
    embed.write_rows("t", rows)
    ids = np.int32([[1, 2, 2], [5, 0, 3]])
    np.testing.assert_array_equal(jax.vmap(lambda x: embed({"f": x})[0]["f"])(ids), rows[ids])
