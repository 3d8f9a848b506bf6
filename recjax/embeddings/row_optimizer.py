"""The NNX module that holds the rows' optimizer state and updates the tables."""

from collections.abc import Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from recjax.embeddings import access
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.gradients import RowGradients, check_row_gradients
from recjax.embeddings.route import Route, join_by_stack
from recjax.embeddings.rules import is_frozen, scaled
from recjax.embeddings.stacked import StackedTables
from recjax.errors import InputError, suggest
from recjax.sharding.exchange import Exchange, PartialSums, Residuals
from recjax.sharding.mesh import replicated_sharding


class RowState(nnx.Variable):
    """Optimizer state that is stored and sharded like the rows it belongs to."""


class RowOptimizer(nnx.Module):
    """Updates each table of a collection in place, by the rule in its `TableSpec`.

    The gradients of a repeated id are summed, across features and devices, and then its row is
    updated once. It holds the rules' state, so it serves the one collection that it was made for.

    Attributes:
        step: `int32[]`, the number of updates so far, which schedules are read at.
    """

    def __init__(self, embed: EmbeddingCollection) -> None:
        if not isinstance(embed, EmbeddingCollection):
            raise InputError(
                f"A RowOptimizer is made from an EmbeddingCollection, not {type(embed).__name__}. "
                "Its rules, such as recjax.Adagrad(0.05), go into the TableSpecs."
            )
        self._contents = _contents(embed)
        abstract = isinstance(embed.tables[0].get_value(), jax.ShapeDtypeStruct)
        step = jnp.zeros(
            (), jnp.int32, device=None if abstract else replicated_sharding(embed.mesh)
        )
        self.step = nnx.Variable(step)
        self.states = nnx.List(nnx.List(_states(stack, abstract)) for stack in embed.stacks)
        for index, pool in embed.dynamic.pools.items() if embed.dynamic else ():
            pool.attach(self.states[index])

    def update(
        self,
        embed: EmbeddingCollection,
        route: Route,
        activation_grads: Mapping[str, jax.Array],
        *,
        rate_scale: jax.Array | None = None,
    ) -> None:
        """Takes one step from the gradients of a lookup's activations.

        It equals `apply(embed, embed.row_gradients(route, activation_grads))`, but is fused.
        `rate_scale` multiplies every table's learning rate in this step.
        """
        grads = join_by_stack(route, embed.stacks, activation_grads)
        gradients = list(zip(route.residuals, grads, strict=True))
        self._take_step(embed, route.exchanges, gradients, rate_scale)

    def apply(
        self,
        embed: EmbeddingCollection,
        row_grads: RowGradients,
        *,
        rate_scale: jax.Array | None = None,
    ) -> None:
        """Takes one step from row gradients, which may have been clipped or accumulated."""
        check_row_gradients(row_grads, embed.stacks)
        self._take_step(embed, row_grads.exchanges, row_grads.partial_sums, rate_scale)

    def _take_step(
        self,
        embed: EmbeddingCollection,
        exchanges: Sequence[Exchange],
        gradients: Sequence[tuple[Residuals, jax.Array] | PartialSums],
        rate_scale: jax.Array | None,
    ) -> None:
        self._check_owner(embed)
        step = self.step.get_value()
        for index, stack in enumerate(embed.stacks):
            if is_frozen(stack.rule):
                continue
            table, state = embed.tables[index], self.states[index]
            old = table.get_value(), tuple(variable.get_value() for variable in state)
            numbers = scaled(stack.rule, rate_scale).coefficients(step)
            new_table, new_state = stack.update(
                exchanges[index], old, gradients[index], numbers, step
            )
            for variable, value in zip((table, *state), (new_table, *new_state), strict=True):
                variable.set_value(value)
        self.step.set_value(step + 1)

    def read_state(
        self, embed: EmbeddingCollection, table: str, state: str, ids: ArrayLike | None = None
    ) -> np.ndarray:
        """Returns one of a table's states, such as `accumulator`, as `read_rows` does its rows."""
        return self._array(embed, table, state).read(ids)

    def write_state(
        self,
        embed: EmbeddingCollection,
        table: str,
        state: str,
        values: ArrayLike,
        ids: ArrayLike | None = None,
    ) -> None:
        """Sets one of a table's states, as `write_rows` does its rows."""
        self._array(embed, table, state).write(values, ids)

    def _array(self, embed: EmbeddingCollection, table: str, state: str) -> access.TableArray:
        self._check_owner(embed)
        names = [spec.name for spec in embed.table_spec(table).optimizer.state_specs]
        if state not in names:
            advice = suggest(state, names) if names else "Its optimizer keeps none."
            raise InputError(f"Table {table!r} has no optimizer state {state!r}. {advice}")
        which = names.index(state)
        holdings = [
            (embed.stacks[index].state_storages[which], self.states[index][which], piece)
            for index, piece in embed.pieces(table)
        ]
        return access.TableArray(embed.table_spec(table), state, holdings, embed.dynamic)

    def _check_owner(self, embed: EmbeddingCollection) -> None:
        if _contents(embed) != self._contents:
            raise InputError("This RowOptimizer was made for another EmbeddingCollection.")


def _states(stack: StackedTables, abstract: bool) -> Iterator[RowState]:
    values = [spec.initial_value for spec in stack.rule.state_specs] + [0.0] * stack.has_tags
    for value, storage in zip(values, stack.state_storages, strict=True):
        yield RowState(storage.abstract() if abstract else storage.full(value))


def _contents(embed: EmbeddingCollection) -> tuple:
    """Returns what decides the meaning of each number of the state. A pool may grow under it."""
    return tuple(
        (
            tuple(piece.table.members or piece for piece in stacked.storage.stack.pieces),
            stacked.storage.layout,
            tuple(spec.name for spec in stacked.rule.state_specs),
        )
        for stacked in embed.stacks
    )
