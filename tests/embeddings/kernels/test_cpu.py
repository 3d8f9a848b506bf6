import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import PartitionSpec as P

from recjax.embeddings import native, rules
from recjax.embeddings.kernels import cpu
from recjax.embeddings.layout import RowLayout
from tests.embeddings.kernels import suite


class TestCpu(suite.KernelSuite):
    kernel = cpu.KERNEL


def large_case(dim=16, rule=suite.RULES[0], num_rows=50_000):
    """Enough ids for every phase to use the pool; one row is hot enough to span several tasks."""
    return suite.make_case(
        RowLayout(dim), rule, bag_sizes=(1, 30, 2), batch=2001, num_rows=num_rows
    )


def options_of(case):
    return {"bag_sizes": case.bag_sizes, "layout": case.layout}


def ordered_sums(case):
    """Each row's gradient, summed in float32 in the order of the batch."""
    samples, columns = np.nonzero(case.valid)
    terms = case.grads[samples, case.bag_of_column[columns]] * case.weights[samples, columns, None]
    sums = np.zeros_like(case.table)
    np.add.at(sums, case.ids[samples, columns], terms)
    return sums


def add_sums(case, table, ids, weights, grads):
    arguments = table, (), ids, weights, grads, -jnp.ones(1)
    return cpu.update(*arguments, rule=rules.SGD(1.0), **options_of(case))[0]


@pytest.mark.parametrize("rule", suite.RULES, ids=suite.rule_name)
def test_every_specialised_width(rule):
    for dim in 1, 8, 16, 32, 64, 128:
        case = suite.make_case(RowLayout(dim), rule)
        suite.check_lookup(cpu.KERNEL, case)
        suite.check_update(cpu.KERNEL, case)


@settings(max_examples=30)
@given(
    dim=st.integers(1, 70),
    rule=st.sampled_from(suite.RULES),
    bag_sizes=st.lists(st.integers(0, 4), min_size=1, max_size=4).map(tuple),
    batch=st.integers(0, 30),
    num_rows=st.sampled_from([2, 17, 256, 257, 5000]),
)
def test_any_shape(dim, rule, bag_sizes, batch, num_rows):
    case = suite.make_case(
        RowLayout(dim), rule, bag_sizes=bag_sizes, batch=batch, num_rows=num_rows
    )
    suite.check_lookup(cpu.KERNEL, case)
    suite.check_update(cpu.KERNEL, case)


@pytest.mark.parametrize("rule", suite.RULES, ids=suite.rule_name)
def test_threads_update_each_row_once(rule):
    case = large_case(dim=24, rule=rule)
    case.weights[case.ids == 1] *= 0.01  # Keeps the hot row's sum of 16,000 terms near 1.
    suite.check_update(cpu.KERNEL, case)


@pytest.mark.parametrize(("dim", "num_rows"), [(16, 2), (37, 50_000), (1, 5_000_000)])
def test_sums_follow_the_order_of_the_batch_bit_for_bit(dim, num_rows):
    """So they cannot depend on the number of threads, or on the instruction set."""
    case = large_case(dim, num_rows=num_rows)
    sums = add_sums(case, jnp.zeros(case.table.shape), case.ids, case.weights, case.grads)
    np.testing.assert_array_equal(sums, ordered_sums(case))

    pooled = np.zeros_like(case.grads)
    for column, bag in enumerate(case.bag_of_column):
        valid = case.valid[:, column]
        pooled[valid, bag] += (
            case.table[case.ids[valid, column]] * case.weights[valid, column, None]
        )
    np.testing.assert_array_equal(suite.run_lookup(cpu.KERNEL, case), pooled)


def test_long_bags_give_the_bits_of_short_ones():
    """Row-wise Adagrad squares the gradient of a long bag once, for its first weight."""
    long = suite.make_case(
        RowLayout(20), suite.RULES[2], bag_sizes=(9, 0, 12), batch=30, num_rows=900
    )
    long.weights[:, :15] = np.arange(1, 31)[:, None] / 7
    short = dataclasses.replace(long, bag_sizes=(1,) * 21, grads=long.grads[:, long.bag_of_column])
    results = (jax.tree.leaves(suite.run_update(cpu.KERNEL, case)) for case in (long, short))
    for found, expected in zip(*results, strict=True):
        np.testing.assert_array_equal(found, expected)


def test_all_devices_share_the_pool_inside_a_loop():
    case = large_case()
    mesh = jax.sharding.Mesh(jax.devices(), ("model",))
    num_rounds = 8

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("model"), out_specs=P("model"), check_vma=False)
    def run(table):
        def add_round(carry):
            table = add_sums(case, carry[1], case.ids, case.weights, case.grads)
            return jax.lax.pmax(carry[0] + jnp.isfinite(table[0, 0]).astype(int), "model"), table

        _, table = jax.lax.while_loop(lambda c: c[0] < num_rounds, add_round, (0, table))
        return table, cpu.lookup(table, case.ids, case.weights, **options_of(case))

    tables, pooled = run(np.tile(case.table, (mesh.size, 1)))
    sums = ordered_sums(case)
    for _ in range(num_rounds):
        case.table += sums
    np.testing.assert_array_equal(tables, np.tile(case.table, (mesh.size, 1)))
    one_device = suite.run_lookup(cpu.KERNEL, case)
    np.testing.assert_array_equal(pooled, np.tile(one_device, (mesh.size, 1, 1)))


def test_a_step_works_in_place_and_holds_only_the_activations():
    case = large_case(rule=suite.RULES[3])

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(table, state, ids, weights):
        grads = cpu.lookup(table, ids, weights, **options_of(case))
        coefficients = case.rule.coefficients(jnp.int32(0))
        arguments = table, state, ids, weights, grads, coefficients
        return cpu.update(*arguments, rule=case.rule, **options_of(case))

    table, state = jax.tree.map(jnp.array, (case.table, case.state))
    memory = step.lower(table, state, case.ids, case.weights).compile().memory_analysis()
    assert memory.temp_size_in_bytes <= case.grads.nbytes + 1024
    addresses = [array.unsafe_buffer_pointer() for array in (table, *state)]
    table, state = step(table, state, case.ids, case.weights)
    assert [array.unsafe_buffer_pointer() for array in (table, *state)] == addresses


def test_an_array_that_is_not_donated_stays_as_it_was():
    case = suite.make_case(RowLayout(4))
    table = jnp.array(case.table)
    assert not np.array_equal(add_sums(case, table, case.ids, case.weights, case.grads), table)
    np.testing.assert_array_equal(table, case.table)


@pytest.mark.parametrize("field", ["ids", "weights", "grads", "state"])
def test_mismatched_shapes_are_refused(field):
    case = suite.make_case(RowLayout(4), suite.RULES[1])
    setattr(case, field, jax.tree.map(lambda array: array[:, 1:], getattr(case, field)))
    with pytest.raises(Exception, match=r"INVALID_ARGUMENT.*(must be|does not match)"):
        suite.run_update(cpu.KERNEL, case)


def test_objections():
    @dataclasses.dataclass(frozen=True)
    class Mine(rules.SGD):
        pass

    plain, sgd = RowLayout(16), rules.SGD(0.1)
    assert [cpu.objection("cpu", plain, rule) for rule in suite.RULES] == [None] * 6
    assert "tpu" in cpu.objection("tpu", plain, sgd)
    assert "packed" in cpu.objection("cpu", RowLayout(16, packed=True), sgd)
    assert "Mine" in cpu.objection("cpu", plain, Mine(0.1))


def test_without_the_library_the_objection_names_the_cure(monkeypatch):
    monkeypatch.setattr(native, "_PATH", "recjax/embeddings/absent.so")
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    monkeypatch.setattr(cpu, "_register", cpu._register.__wrapped__)
    assert "C++ compiler" in cpu.objection("cpu", RowLayout(16), rules.SGD(0.1))


@pytest.mark.parametrize("shape", [(1, 1), (700_001, 3)])
def test_full_fills_every_element(shape):
    np.testing.assert_array_equal(cpu.full(shape, 0.1), np.full(shape, 0.1, np.float32))
