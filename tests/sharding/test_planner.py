"""What each strategy decides, and what `auto` promises, without any device."""

import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import recjax
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.plan import TableShape
from recjax.sharding.planner import make_plan
from recjax.sharding.strategies import FIXED_STRATEGIES

FOUR = Hardware("four", "gpu", 4, None)
TABLES = [
    TableShape("a", 1_000_000, 8, 32),
    TableShape("b", 6000, 8, 32),
    TableShape("c", 6001, 6, 24),
    TableShape("d", 50_000, 8, 36, group=1, splittable=False),
]


def plan(tables=TABLES, hardware=FOUR, **sharding):
    batch_size = 256 * hardware.num_devices
    return make_plan(tables, hardware, recjax.ShardingConfig(**sharding), batch_size=batch_size)


def positions(**sharding):
    return [placement.positions for placement in plan(**sharding).placements]


@pytest.mark.parametrize(
    ("strategy", "expected"),
    [
        ("replicated", [(), (), (), ()]),
        ("round_robin", [((0,),), ((1,),), ((2,),), ((3,),)]),
        ("hybrid", [((0,),), (), ((1,),), ((2,),)]),
        ("uniform", [((0, 1, 2, 3),), ((1, 2, 3, 0),), ((2, 3, 0, 1),), ((3, 0, 1, 2),)]),
        ("column", [((0,), (1,), (2,), (3,))] * 2 + [((0,), (1,), (2,)), ((3, 0, 1, 2),)]),
    ],
)
def test_fixed_strategies(strategy, expected):
    assert positions(strategy=strategy) == expected


def test_hugectrs_shard_matrix():
    matrix = ("a", "b"), ("b", "c"), ("a", "b"), ("b", "d", "a")
    strategy = ("mp", ("a", "c", "d")), ("dp", ("b",))
    found = positions(shard_matrix=matrix, shard_strategy=strategy)
    assert found == [((0, 2, 3),), (), ((1,),), ((3,),)]


@pytest.mark.parametrize(
    ("sharding", "message"),
    [
        ({"strategy": "unifrom"}, "Did you mean 'uniform'"),
        ({"model_parallel": 3}, "Choose from 1, 2, 4"),
        ({"placements": {"e": (0,)}}, "no table 'e'"),
        ({"placements": {"a": (4,)}}, "from 0 to 3"),
        ({"placements": {"a": (1, 1)}}, "distinct positions"),
        ({"placements": {"a": 0}}, "a list of distinct positions"),
        ({"placements": {"a": (0, (1,))}}, "a list of distinct positions"),
        ({"placements": {"a": "table_wise"}}, "a list of distinct positions"),
        ({"placements": {"a": ()}}, "a list of distinct positions"),
        ({"shard_matrix": (("a",),) * 4, "shard_strategy": (("DP", ("a",)),)}, "got 'DP'"),
        ({"placements": {"d": ((0,), (1,))}}, "cannot be split by column"),
        ({"shard_matrix": (("a",),)}, "one for each of the 4"),
        ({"shard_matrix": (("a",),) * 4}, "not in shard_strategy"),
        ({"shard_matrix": (("a",), (), (), ()), "shard_strategy": (("dp", ("a",)),)}, "every row"),
    ],
)
def test_mistakes_are_named(sharding, message):
    with pytest.raises(recjax.InputError, match=re.escape(message)):
        plan(**sharding)


def test_positions_may_be_numpys():
    chosen = plan(placements={"a": np.arange(1, 3), "b": np.array([[0, 1], [3, 2]])})
    assert [each.positions for each in chosen.placements[:2]] == [((1, 2),), ((0, 1), (3, 2))]
    assert recjax.Plan.from_json(chosen.to_json()) == chosen


def test_an_empty_batch_is_refused():
    with pytest.raises(recjax.InputError, match="batch_size is 0"):
        make_plan(TABLES, FOUR, recjax.ShardingConfig(), batch_size=0)


def test_rows_past_int32_are_split_or_refused():
    tables = [TableShape(name, 2**31 - 1, 1, 4) for name in "ab"]
    assert max(stack.rows_per_shard for stack in plan(tables).stacks) < 2**31 - 1
    with pytest.raises(recjax.InputError, match="int32"):
        plan(tables, strategy="replicated")


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.sampled_from([2, 3, 8]))
def test_auto_fits_whenever_a_fixed_strategy_does(seed, num_devices):
    rng = np.random.default_rng(seed)
    sizes = zip(10 ** rng.uniform(0, 7, 6), rng.choice([4, 16], 6), rng.zipf(2, 6), strict=True)
    tables = [
        TableShape(f"t{i}", int(rows), int(dim), 8 * int(dim), (int(min(bag, 50)),))
        for i, (rows, dim, bag) in enumerate(sizes)
    ]
    roomy = Hardware("roomy", "tpu", num_devices, None)
    least = min(estimate(plan(tables, roomy, strategy=s)).hbm_bytes for s in FIXED_STRATEGIES)
    chosen = plan(tables, Hardware("tight", "tpu", num_devices, least))
    assert estimate(chosen).fits
    assert all(placement.reason for placement in chosen.placements)
    assert recjax.Plan.from_json(chosen.to_json()) == chosen


def test_auto_pools_long_bags_at_the_owner_and_sends_rows_on_a_pod():
    long_bags = [TableShape(f"t{i}", 10**6, 64, 256, (100,)) for i in range(8)]
    chosen = plan(long_bags, Hardware.named("v3-8")).placements
    assert {(each.kind, each.exchange) for each in chosen} == {("table-wise", "pooled")}
    assert len({each.positions for each in chosen}) == 8
    one_hot = [TableShape(f"t{i}", 10**8, 128, 512) for i in range(8)]
    chosen = plan(one_hot, Hardware.named("v6e-256")).placements
    assert {(each.kind, each.exchange) for each in chosen} == {("row-wise", "rows")}


def test_a_tables_name_stays_text_in_a_notebook():
    page = plan([TableShape("<b>", 5, 4, 16)])._repr_html_()
    assert "&lt;b&gt;" in page and "<b>" not in page


@pytest.mark.parametrize(
    ("target", "num_devices"),
    [
        ("v3-8", 8),
        ("v4-128", 64),
        ("v5litepod-16", 16),
        ("v5p-32", 16),
        ("tpu7x-16", 16),
        ("gpu-3", 3),
    ],
)
def test_targets_count_their_devices(target, num_devices):
    assert Hardware.named(target).num_devices == num_devices


@pytest.mark.parametrize(
    ("target", "message"), [("v9-8", "generations"), ("v5e-5", "v5e-4, v5e-8")]
)
def test_unknown_targets_list_the_known(target, message):
    with pytest.raises(recjax.InputError, match=message):
        Hardware.named(target)
