"""The reference back end: gathers, a sort and scatters that any PJRT device can run."""

import functools
import itertools
from collections.abc import Iterator

import jax
import jax.numpy as jnp

from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rounding import Rounding
from recjax.embeddings.rules import SGD, RowRule, State, state_layouts
from recjax.sharding.distinct import find_distinct


def _runs(
    ids: jax.Array, weights: jax.Array, bag_sizes: tuple[int, ...]
) -> Iterator[tuple[slice, jax.Array, jax.Array]]:
    """Yields each run of equally long bags, with its ids and weights as `[bag, batch * bags]`.

    Looping over the leading axis keeps temporaries at the size of the activations, however long
    the bags are.
    """
    column = bag = 0
    for size, run in itertools.groupby(bag_sizes):
        count = len(list(run))
        run_ids, run_weights = (
            array[:, column : column + size * count].reshape(-1, size).T for array in (ids, weights)
        )
        yield slice(bag, bag + count), run_ids, run_weights
        column, bag = column + size * count, bag + count


def _in_range(table: jax.Array, ids: jax.Array, layout: RowLayout) -> jax.Array:
    return (ids >= 0) & (ids < layout.capacity(table))


def lookup(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    *,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
) -> jax.Array:
    """See `interface.Lookup`."""
    weights = jnp.where(_in_range(table, ids, layout), weights, 0)

    def add_rows(total: jax.Array, column: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, None]:
        return total + layout.read(table, column[0]) * column[1][:, None], None

    pooled = []
    for _, run_ids, run_weights in _runs(ids, weights, bag_sizes):
        total = layout.read(table, run_ids[0]) * run_weights[0][:, None]
        if len(run_ids) > 1:
            total, _ = jax.lax.scan(add_rows, total, (run_ids[1:], run_weights[1:]))
        pooled.append(total.reshape(len(ids), -1, layout.dim))
    return jnp.concatenate(pooled, axis=1)


def _add_grads(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    grads: jax.Array,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
) -> jax.Array:
    for bags, run_ids, run_weights in _runs(ids, weights, bag_sizes):
        run_grads = grads[:, bags].reshape(-1, layout.dim)

        def add_column(
            table: jax.Array, column: tuple[jax.Array, jax.Array], grads: jax.Array = run_grads
        ) -> tuple[jax.Array, None]:
            return layout.add(table, column[0], grads * column[1][:, None]), None

        table, _ = jax.lax.scan(add_column, table, (run_ids, run_weights))
    return table


def update(
    table: jax.Array,
    state: State,
    ids: jax.Array,
    weights: jax.Array,
    grads: jax.Array,
    coefficients: jax.Array,
    *,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
    rule: RowRule,
    rounding: Rounding | None = None,
) -> tuple[jax.Array, State]:
    """See `interface.Update`."""
    # Such a step is linear, so repeats need not meet first.
    if type(rule) is SGD and not rule.is_regularised and not rounding:
        return _add_grads(table, ids, -coefficients[0] * weights, grads, bag_sizes, layout), ()

    ids = jnp.where(_in_range(table, ids, layout), ids, -1)
    (distinct,), places = find_distinct((ids,), limit=layout.capacity(table))
    sums = jnp.zeros((len(distinct), layout.dim), jnp.float32)
    sums = _add_grads(sums, places, weights, grads, bag_sizes, RowLayout(layout.dim))

    arrays, layouts = (table, *state), (layout, *state_layouts(rule, layout))
    old = [form.read(array, distinct) for form, array in zip(layouts, arrays, strict=True)]
    new_rows, new_state = rule.update(old[0], tuple(old[1:]), sums, coefficients)
    if rounding:
        new_rows = rounding.round(new_rows, distinct)
    # A scatter that is fused with reads of its own operand makes XLA copy the table.
    old, new = jax.lax.optimization_barrier((old, [new_rows, *new_state]))

    def put(form: RowLayout, array: jax.Array, before: jax.Array, after: jax.Array) -> jax.Array:
        if not form.packed:
            return form.write(array, distinct, after)
        # Packed rows share lines, so they add their change, which leaves the neighbours alone.
        add = functools.partial(form.add, ids=distinct, ascending=True)
        if form.dtype == "float32":
            return add(array, rows=after - before)
        return add(add(array, rows=-before), rows=after)  # The difference would be rounded.

    table, *state_arrays = map(put, layouts, arrays, old, new)
    return table, tuple(state_arrays)


KERNEL = Kernel("xla", lookup, update, objection=lambda platform, layout, rule: None)
