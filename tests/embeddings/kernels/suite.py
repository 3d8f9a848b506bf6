"""The tests that every kernel back end must pass, against plain NumPy.

    class TestMine(suite.KernelSuite):
        kernel = mine.KERNEL
        packings = (False, True)

Sizes are tiny, because interpreted Pallas takes milliseconds a row.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recjax.embeddings import rules
from recjax.embeddings.layout import RowLayout

RULES = (
    rules.SGD(0.3),
    rules.Adagrad(0.3, eps=1e-2),
    rules.RowwiseAdagrad(0.3, eps=1e-2),
    rules.Adam(0.3, b1=0.8, b2=0.9, eps=1e-2),
    rules.EveryRowAdam(0.3, b1=0.8, b2=0.9, eps=1e-2),
    rules.FTRL(0.3, l1=1.5, l2=0.2, beta=0.1),
)
REGULARISED = tuple(dataclasses.replace(rule, l2=0.4, weight_decay=0.2) for rule in RULES[:5:2])
STEPS_TAKEN = 2


@dataclasses.dataclass
class Case:
    """A kernel's arguments. `table` and `state` are in stored form, padding lanes included."""

    layout: RowLayout
    rule: rules.RowRule
    bag_sizes: tuple[int, ...]
    table: np.ndarray
    state: tuple[np.ndarray, ...]
    ids: np.ndarray
    weights: np.ndarray
    grads: np.ndarray

    @property
    def layouts(self):
        return self.layout, *rules.state_layouts(self.rule, self.layout)

    @property
    def valid(self):
        return (self.ids >= 0) & (self.ids < len(rows_of(self.table, self.layout)))

    @property
    def bag_of_column(self):
        return np.repeat(np.arange(len(self.bag_sizes)), self.bag_sizes)


def rows_of(stored, layout):
    """Returns a writable `[capacity, dim]` view."""
    return stored.reshape(-1, layout.padded_dim)[:, : layout.dim]


def make_case(layout, rule=RULES[0], *, bag_sizes=(1, 1, 3, 2), batch=4, num_rows=11, seed=0):
    """Returns random arguments whose ids repeat, skip, and reach the first and the last row."""
    rng = np.random.default_rng(seed)
    table = rng.normal(size=layout.stored_shape(num_rows)).astype(np.float32)
    capacity = len(rows_of(table, layout))
    state = tuple(
        rng.uniform(0.1, 1, form.stored_shape(capacity)).astype(np.float32)
        for form in rules.state_layouts(rule, layout)
    )
    shape = batch, sum(bag_sizes)
    ids = rng.integers(num_rows, size=shape, dtype=np.int32)
    ids[ids % 4 == 2] = 1  # One hot row, and untouched rows between touched ones.
    weights = rng.normal(size=shape).astype(np.float32)
    edges = [0, capacity - 1, -1, capacity, -(2**31), 2**31 - 1, -capacity][: ids.size // 2]
    ids.flat[rng.choice(ids.size, len(edges), replace=False)] = edges
    grads = rng.normal(size=(batch, len(bag_sizes), layout.dim)).astype(np.float32)
    case = Case(layout, rule, bag_sizes, table, state, ids, weights, grads)
    weights[~case.valid] = np.nan
    return case


def expected_lookup(case):
    samples, columns = np.nonzero(case.valid)
    rows = rows_of(case.table, case.layout)[case.ids[samples, columns]].astype(np.float64)
    pooled = np.zeros(case.grads.shape)
    terms = rows * case.weights[samples, columns, None]
    np.add.at(pooled, (samples, case.bag_of_column[columns]), terms)
    return pooled


def apply_rule(rule, w, state, g):
    """Returns `[new rows, *new state]` by the formulas in the rules' docstrings."""
    rate, t = rule.learning_rate, STEPS_TAKEN + 1
    if getattr(rule, "is_regularised", False):
        plain, g = dataclasses.replace(rule, l2=0, weight_decay=0), g + rule.l2 * w
        if type(rule) is rules.EveryRowAdam:  # It marks the row for `finish_step`, which decays it.
            w, m, v = apply_rule(plain, w, state, g)
            return [w, m, -v]
        return apply_rule(plain, w * (1 - rate * rule.weight_decay), state, g)
    match type(rule):
        case rules.SGD:
            return [w - rate * g]
        case rules.Adagrad:
            s = state[0] + g**2
            return [w - rate * g / (np.sqrt(s) + rule.eps), s]
        case rules.RowwiseAdagrad:
            s = state[0] + np.mean(g**2, axis=1, keepdims=True)
            return [w - rate * g / (np.sqrt(s) + rule.eps), s]
        case rules.Adam:
            m = rule.b1 * state[0] + (1 - rule.b1) * g
            v = rule.b2 * state[1] + (1 - rule.b2) * g**2
            move = m / (1 - rule.b1**t) / (np.sqrt(v / (1 - rule.b2**t)) + rule.eps)
            return [w - rate * move, m, v]
        case rules.EveryRowAdam:  # The decay and the move belong to `finish_step`.
            return [w, state[0] + (1 - rule.b1) * g, state[1] + (1 - rule.b2) * g**2]
        case rules.FTRL:
            n = state[0] + g**2
            z = state[1] + rate * g - (np.sqrt(n) - np.sqrt(state[0])) * w
            shrunk = np.sign(z) * np.maximum(np.abs(z) - rate * rule.l1, 0)
            return [-shrunk / (rule.beta + np.sqrt(n) + rate * rule.l2), n, z]
    raise NotImplementedError(rule)


def expected_update(case):
    """Returns the touched rows' ids, and their new values in the table and each state array."""
    samples, columns = np.nonzero(case.valid)
    touched, places = np.unique(case.ids[samples, columns], return_inverse=True)
    grads = case.grads[samples, case.bag_of_column[columns]].astype(np.float64)
    sums = np.zeros((len(touched), case.layout.dim))
    np.add.at(sums, places, grads * case.weights[samples, columns, None])
    rows, *state = (
        rows_of(array, form)[touched].astype(np.float64)
        for array, form in zip((case.table, *case.state), case.layouts, strict=True)
    )
    return touched, apply_rule(case.rule, rows, state, sums)


def run_lookup(kernel, case):
    lookup = functools.partial(kernel.lookup, bag_sizes=case.bag_sizes, layout=case.layout)
    return np.asarray(jax.jit(lookup)(case.table, case.ids, case.weights))


def run_update(kernel, case):
    """Returns `[table, *state]` after one update."""
    options = {"bag_sizes": case.bag_sizes, "layout": case.layout, "rule": case.rule}

    def update(*arguments):
        return kernel.update(*arguments, case.rule.coefficients(jnp.int32(STEPS_TAKEN)), **options)

    table, state = jax.jit(update)(case.table, case.state, case.ids, case.weights, case.grads)
    assert isinstance(state, tuple)
    return [np.array(array) for array in (table, *state)]


def check_lookup(kernel, case):
    pooled = run_lookup(kernel, case)
    assert pooled.dtype == np.float32 and pooled.shape == case.grads.shape
    np.testing.assert_allclose(pooled, expected_lookup(case), rtol=1e-5, atol=1e-5)


def check_update(kernel, case):
    """Touched rows follow the rule; every other row and lane keeps its bits."""
    touched, expected = expected_update(case)
    arrays = (case.table, *case.state), run_update(kernel, case), expected, case.layouts
    for before, after, rows, form in zip(*arrays, strict=True):
        assert after.dtype == np.float32 and after.shape == before.shape
        np.testing.assert_allclose(rows_of(after, form)[touched], rows, rtol=1e-5, atol=1e-5)
        rows_of(after, form)[touched] = rows_of(before, form)[touched]
        np.testing.assert_array_equal(after.view(np.uint32), before.view(np.uint32))


def rule_name(rule):
    return type(rule).__name__


class KernelSuite:
    """Subclass as `Test...`, and set `kernel` and the values of `RowLayout.packed` it supports."""

    kernel = None
    packings = (False,)

    def pytest_generate_tests(self, metafunc):
        if "packed" in metafunc.fixturenames:
            names = ["packed" if packed else "plain" for packed in self.packings]
            metafunc.parametrize("packed", self.packings, ids=names)

    @pytest.mark.parametrize("dim", [1, 5, 16, 128, 131])
    def test_lookup_pools_weighted_rows(self, dim, packed):
        check_lookup(self.kernel, make_case(RowLayout(dim, packed)))

    @pytest.mark.parametrize("rule", RULES, ids=rule_name)
    def test_update_applies_the_rule_once_to_summed_gradients(self, rule, packed):
        check_update(self.kernel, make_case(RowLayout(13, packed), rule))

    @pytest.mark.parametrize("rule", REGULARISED, ids=rule_name)
    def test_l2_and_weight_decay_act_once_on_each_touched_row(self, rule, packed):
        check_update(self.kernel, make_case(RowLayout(5, packed), rule, bag_sizes=(2,)))

    @pytest.mark.parametrize(
        ("dim", "rule"),
        [(1, RULES[1]), (16, RULES[0]), (128, RULES[3]), (131, RULES[2])],
        ids=lambda value: value if isinstance(value, int) else rule_name(value),
    )
    def test_update_at_other_widths(self, dim, rule, packed):
        check_update(self.kernel, make_case(RowLayout(dim, packed), rule, seed=1))

    @pytest.mark.parametrize(("bag_sizes", "batch"), [((1,), 1), ((1,), 17), ((19,), 1)])
    def test_one_bag(self, bag_sizes, batch, packed):
        case = make_case(RowLayout(8, packed), RULES[2], bag_sizes=bag_sizes, batch=batch)
        check_lookup(self.kernel, case)
        check_update(self.kernel, case)

    def test_skipped_ids_do_nothing_even_beside_rows_that_are_not_finite(self, packed):
        case = make_case(RowLayout(4, packed), RULES[3], bag_sizes=(1, 2), batch=3)
        capacity = len(rows_of(case.table, case.layout))
        case.ids[:] = [-1, capacity, -2]
        case.table[[0, -1]] = np.inf
        case.grads[:] = np.nan
        np.testing.assert_array_equal(run_lookup(self.kernel, case), 0)
        check_update(self.kernel, case)

    def test_a_row_looked_up_with_weight_zero_counts_as_touched(self, packed):
        case = make_case(RowLayout(4, packed), RULES[3], bag_sizes=(1, 2), batch=3)
        case.ids[:] = [3, 3, 5]
        case.weights[:] = 0
        check_update(self.kernel, case)
