"""Every strategy and exchange, on every mesh, trains as one device and the reference do."""

import dataclasses
import itertools

import jax
import numpy as np
import pytest

import recjax
from recjax.sharding.estimate import create_exchange
from recjax.sharding.row_exchange import RowExchange
from tests.embeddings import harness

BATCH_SIZE = 50
MESHES = {"1x4": (4, 4), "2x2": (4, 2), "4x1": (4, 1), "1x3": (3, 3)}
STRATEGIES = ["auto", "replicated", "round_robin", "uniform", "hybrid", "column"]


def mixed_batches(shards):
    rng = np.random.default_rng(1)
    kinds = ["uniform", "equal", "one shard", "skewed"] * 5
    return [harness.make_batch(rng, BATCH_SIZE, kind, shards=shards) for kind in kinds]


def check(mesh, optimizer="Adagrad", **sharding):
    num_devices, model_size = MESHES[mesh]
    embed = harness.make_collection(optimizer, num_devices, model_parallel=model_size, **sharding)
    return harness.check_training(embed, optimizer, mixed_batches(model_size))


@pytest.fixture(scope="module")
def one_device():
    return {
        shards: harness.check_training(
            harness.make_collection(num_devices=1), "Adagrad", mixed_batches(shards)
        ).read_rows("large")
        for shards in range(1, 5)
    }


@pytest.mark.parametrize("mesh", MESHES)
@pytest.mark.parametrize("strategy", STRATEGIES)
def test_strategy_equals_one_device(strategy, mesh, one_device, monkeypatch):
    monkeypatch.setattr("recjax.sharding.strategies.HYBRID_REPLICATED_ROWS", 10)
    trained = check(mesh, strategy=strategy).read_rows("large")
    np.testing.assert_allclose(trained, one_device[MESHES[mesh][1]], atol=1e-5, rtol=0)


@pytest.mark.parametrize("exchange", ["pooled", "rows"])
@pytest.mark.parametrize(
    ("mesh", "placements"),
    [
        ("1x4", {"large": (3, 0, 1), "small": "row_wise", "odd": ((2,), (1, 3))}),
        ("2x2", {"large": ((0, 1), (1,)), "small": (1,), "odd": "row_wise"}),
    ],
)
def test_placements_by_hand(mesh, placements, exchange):
    check(mesh, placements=placements, exchange=exchange)


@pytest.mark.parametrize("optimizer", ["Adagrad", "EveryRowAdam"])
@pytest.mark.parametrize("mesh", ["1x4", "2x2", "1x3"])
def test_many_overflow_rounds_lose_nothing(mesh, optimizer, monkeypatch):
    capacity, (num_devices, model_size) = 8, MESHES[mesh]
    monkeypatch.setattr(RowExchange, "capacity", capacity)
    ids, lengths, *_ = mixed_batches(model_size)[2]["history"]
    first_device = slice(BATCH_SIZE // num_devices)
    distinct = np.unique(ids[first_device][np.arange(12) < lengths[first_device, None]])
    assert len(distinct) > 4 * capacity
    check(mesh, optimizer, strategy="uniform", exchange="rows")


def test_a_stack_of_more_rows_than_int32_counts_queues_each_distinct_row_once():
    last = 2**31 - 2
    rule = recjax.SGD(0.1)
    features = [
        recjax.FeatureSpec(n, recjax.TableSpec(n, last + 1, 1, optimizer=rule)) for n in "ab"
    ]
    rows = recjax.ShardingConfig(placements=dict.fromkeys("ab", "row_wise"), exchange="rows")
    plan = recjax.plan_tables(features, batch_size=16, sharding=rows, target="gpu-4")
    exchange = create_exchange(plan, *plan.stacks)
    ids = np.int32([[last, last], [3, -1], [last, 0], [2, 3]])

    queues = exchange._enqueue(*exchange._addresses(ids))

    # Id i is row i // 4 on position i % 4, and the rows of b follow the 2**29 of a.
    bounds, listed = queues.bounds.tolist(), queues.rows.tolist()
    by_position = [[2**29], [], [0, 2**29 - 1, 2**30 - 1], [0, 2**29]]
    assert [listed[start:stop] for start, stop in itertools.pairwise(bounds)] == by_position
    assert queues.ranks.tolist() == [[1, 2], [0, -1], [1, 0], [0, 1]]


def test_the_sort_of_such_a_stack_trains_as_the_usual_one(monkeypatch):
    enqueue = RowExchange._enqueue

    def as_if_huge(self, shards, rows):
        stack = dataclasses.replace(self.stack, rows_per_shard=2**30)
        return enqueue(dataclasses.replace(self, stack=stack), shards, rows)

    monkeypatch.setattr(RowExchange, "_enqueue", as_if_huge)
    # A new function, so that no program of another test is reused.
    step = jax.jit(lambda *arguments: harness.step.__wrapped__(*arguments))
    embed = harness.make_collection(strategy="uniform", exchange="rows", model_parallel=2)
    harness.check_training(embed, "Adagrad", mixed_batches(2), step=step)


def test_ids_of_one_shard_overflow_the_real_buffers():
    table = recjax.TableSpec("t", 100_000, 2, optimizer=recjax.Adagrad(1.0, initial_accumulator=1))
    features = [recjax.FeatureSpec("f", table, bag_size=16)]
    sharding = recjax.ShardingConfig(strategy="uniform", exchange="rows")
    plan = recjax.plan_tables(features, batch_size=1024, sharding=sharding)
    embed = recjax.EmbeddingCollection(features, plan=plan)
    optimizer, before = recjax.RowOptimizer(embed), embed.read_rows("t")
    ids = 4 * np.random.default_rng(0).integers(25_000, size=(1024, 16))

    activations, route = embed({"f": ids})
    optimizer.update(embed, route, {"f": np.ones((1024, 2), np.float32)})

    assert len(np.unique(ids[:256])) > 3 * route.exchanges[0].capacity
    np.testing.assert_allclose(activations["f"], before[ids].sum(axis=1), atol=1e-6)
    counts = np.bincount(ids.ravel(), minlength=100_000)[:, None]
    np.testing.assert_allclose(
        embed.read_rows("t"), before - counts / np.sqrt(1 + counts**2), atol=1e-6
    )


@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_bfloat16_halves_the_wire_and_only_rounds(exchange):
    sharding = {"strategy": "uniform", "exchange": exchange, "model_parallel": 2}
    embed = harness.make_collection(wire_dtype="bfloat16", **sharding)
    batches = mixed_batches(2)
    text = harness.step.lower(embed, recjax.RowOptimizer(embed), batches[0]).as_text()
    sent = [line for line in text.splitlines() if "all_to_all" in line]
    assert sum("bf16" in line for line in sent) == 2 * len(embed.stacks)
    harness.check_training(embed, "Adagrad", batches, tolerance=2**-8)


@pytest.mark.parametrize(("num_rows", "collective"), [(3, "all_reduce"), (10_000, "all_gather")])
def test_replicas_all_reduce_small_tables_and_gather_for_large_ones(num_rows, collective):
    table = recjax.TableSpec("t", num_rows, 4, optimizer=recjax.Adam(0.1), init_scale=0)
    features = [recjax.FeatureSpec("f", table)]
    plan = recjax.plan_tables(
        features, batch_size=8, sharding=recjax.ShardingConfig(model_parallel=1)
    )
    embed = recjax.EmbeddingCollection(features, plan=plan)

    @jax.jit
    def step(embed, optimizer, ids, grads):
        optimizer.update(embed, embed({"f": ids})[1], {"f": grads})
        return embed, optimizer

    state, ones = (embed, recjax.RowOptimizer(embed)), np.ones((8, 4), np.float32)
    text = step.lower(*state, np.zeros(8, np.int32), ones).as_text()
    assert {name for name in ("all_reduce", "all_gather") if name in text} == {collective}
    state = step(*state, np.array([0, 1] * 4), ones)
    embed, _ = step(*state, np.array([1] * 8), 0 * ones)
    # Row 1 was touched with a zero gradient and so moves on; row 0 was not touched.
    np.testing.assert_allclose(embed.read_rows("t", [0, 1, 2])[:, 0], [-0.1, -0.167, 0], atol=1e-4)
