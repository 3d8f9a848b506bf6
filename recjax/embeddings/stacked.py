"""The pure functions on one stack of tables: lookup, gradient sums, their norm and the update."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from recjax.embeddings.bags import Bags
from recjax.embeddings.kernels.interface import Kernel, Workload
from recjax.embeddings.layout import SUBLANES, RowLayout
from recjax.embeddings.pooling import side_by_side
from recjax.embeddings.rounding import Rounding, column_multipliers, key_tags, step_salt
from recjax.embeddings.rules import SGD, RowRule, State, state_layouts
from recjax.embeddings.specs import FeatureSpec
from recjax.embeddings.storage import Storage
from recjax.sharding.estimate import create_exchange
from recjax.sharding.exchange import BagGradients, Exchange, PartialSums, Residuals, sum_distinct
from recjax.sharding.mesh import BY_DEVICE, MODEL
from recjax.sharding.plan import Plan

_VALUES_PER_CHUNK = 2**18


@dataclasses.dataclass(frozen=True, eq=False)
class StackedTables:
    """All that is static about one stack. Arguments and results are global arrays.

    Attributes:
        uses: Each feature that reads the stack, with the index of a piece that it reads.
        seed: The collection's.
    """

    plan: Plan
    storage: Storage
    workload: Workload
    kernel: Kernel
    uses: tuple[tuple[FeatureSpec, int], ...]
    seed: int

    @property
    def rule(self) -> RowRule:
        return self.workload.rule

    @property
    def has_tags(self) -> bool:
        """Whether its rows carry their tags for rounding, as those of a `bfloat16` pool must."""
        stack = self.storage.stack
        return stack.dtype == "bfloat16" and bool(stack.pieces[0].table.members)

    @property
    def state_storages(self) -> tuple[Storage, ...]:
        """The form of each array of optimizer state, and then of the tags if it has them."""
        layouts = state_layouts(self.rule, self.storage.layout)
        layouts += (RowLayout(1, self.storage.layout.packed),) * self.has_tags
        return tuple(dataclasses.replace(self.storage, layout=layout) for layout in layouts)

    def exchange(self, num_ids: Mapping[str, int], batch_size: int) -> Exchange:
        """Returns the exchange for a global batch with `num_ids` ids per sample of each feature."""
        bags = tuple(
            (piece, size)
            for feature, piece in self.uses
            for size in feature.bag_sizes(num_ids[feature.name])
        )
        local_batch_size = -(-batch_size // self.storage.mesh.size)
        return create_exchange(self.plan, self.storage.stack, bags, local_batch_size)

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def lookup(
        self, exchange: Exchange, table: jax.Array, bags: Mapping[str, Bags]
    ) -> tuple[jax.Array, Residuals]:
        """Returns the vectors of all `uses` side by side, as `float32[batch, vectors * width]`."""
        ids, weights = side_by_side([feature for feature, _ in self.uses], bags)
        with jax.named_scope("lookup"):
            pooled, residuals = self.storage.on_devices(
                functools.partial(exchange.lookup, self._ops),
                (self.storage.spec, BY_DEVICE, BY_DEVICE),
                BY_DEVICE,
            )(table, self._pad(ids, -1), self._pad(weights, 0))
        return pooled[: len(ids)].reshape(len(ids), -1), residuals

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def partial_sums(
        self, exchange: Exchange, residuals: Residuals, grads: jax.Array
    ) -> PartialSums:
        """Returns each device's gradients by row, under a leading device axis.

        Args:
            grads: The gradient of what `lookup` returned.
        """

        def on_device(residuals: Residuals, grads: jax.Array) -> PartialSums:
            return jax.tree.map(
                lambda x: x[None], exchange.partial_sums(self._ops, residuals, grads)
            )

        return self.storage.on_devices(on_device, BY_DEVICE, BY_DEVICE)(
            residuals, self._by_bag(grads)
        )

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def squared_norm(self, exchange: Exchange, partial_sums: PartialSums) -> jax.Array:
        """Returns the sum of squares of the finished gradient sums."""

        def add_squares(total: jax.Array, gradients: BagGradients) -> jax.Array:
            _, sums = sum_distinct(self._ops, gradients, self.storage.stack.rows_per_shard)
            return total + jnp.sum(sums * sums)

        def on_device(partial_sums: PartialSums) -> jax.Array:
            total = exchange.deliver(self._ops, _own(partial_sums), add_squares, jnp.float32(0))
            return jax.lax.psum(total, MODEL) if self.storage.is_sharded else total

        return self.storage.on_devices(on_device, BY_DEVICE, PartitionSpec())(partial_sums)

    @functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
    def update(
        self,
        exchange: Exchange,
        arrays: tuple[jax.Array, State],
        gradients: tuple[Residuals, jax.Array] | PartialSums,
        coefficients: jax.Array,
        step: jax.Array,
    ) -> tuple[jax.Array, State]:
        """Returns the table and its optimizer state after one more step, updated in place."""

        def on_device(
            arrays: tuple[jax.Array, State],
            gradients: Any,
            coefficients: jax.Array,
            step: jax.Array,
        ) -> tuple[jax.Array, State]:
            table, state = arrays
            state, tags = (state[:-1], state[-1:]) if self.has_tags else (state, ())
            rounding = self._rounding(step, *tags) if table.dtype == jnp.bfloat16 else None

            def apply(
                arrays: tuple[jax.Array, State], owned: BagGradients
            ) -> tuple[jax.Array, State]:
                return self._ops.update(*arrays, owned, coefficients, self.rule, rounding)

            if isinstance(gradients, PartialSums):
                gradients = _own(gradients)
            table, state = exchange.deliver(self._ops, gradients, apply, (table, state))
            if rounding is None:
                return self.rule.finish_step(table, state, coefficients)
            if type(self.rule).finish_step is not RowRule.finish_step:
                last = dataclasses.replace(rounding, salt=step_salt(step, finishing=True))
                table, state = self._finish_rounded(table, state, coefficients, last)
            return table, (*state, *tags)

        if not isinstance(gradients, PartialSums):
            gradients = gradients[0], self._by_bag(gradients[1])
        in_specs = self.storage.spec, BY_DEVICE, PartitionSpec(), PartitionSpec()
        with jax.named_scope("update"):
            return self.storage.on_devices(on_device, in_specs, self.storage.spec)(
                arrays, gradients, coefficients, step
            )

    def _rounding(self, step: jax.Array, tags: jax.Array | None = None) -> Rounding:
        """Returns this device's."""
        stack = self.storage.stack
        first_rows, first_ids, strides = self.storage.stretches().astype(np.uint32).swapaxes(0, 1)
        zero = np.zeros(1, np.int64)
        origins = np.concatenate([key_tags(self.seed, p.table.name, zero) for p in stack.pieces])
        bases = origins + first_ids - first_rows * strides
        pieces = jnp.asarray(np.stack([first_rows, bases, strides], axis=1))
        shard = jax.lax.axis_index(MODEL) if self.storage.is_sharded else 0
        columns = np.array([np.arange(piece.start, piece.stop) for piece in stack.pieces])
        multipliers = jnp.asarray(column_multipliers(columns))
        return Rounding(step_salt(step), pieces[shard], multipliers, tags)

    def _finish_rounded(
        self, table: jax.Array, state: State, coefficients: jax.Array, rounding: Rounding
    ) -> tuple[jax.Array, State]:
        """Runs the rule's `finish_step` in `float32` and rounds, a chunk of lines at a time."""
        layout = self.storage.layout
        size = SUBLANES * max(1, _VALUES_PER_CHUNK // (SUBLANES * table.shape[1]))

        def finish(lines: jax.Array, state: State, first: ArrayLike) -> tuple[jax.Array, State]:
            values, state = self.rule.finish_step(lines.astype(jnp.float32), state, coefficients)
            rows = (
                jnp.arange(layout.capacity(lines), dtype=jnp.int32) + first * layout.rows_per_line
            )
            return layout.pack(rounding.round(layout.unpack(values), rows)), state

        def finish_chunk(arrays: Any, first: ArrayLike, count: int) -> Any:
            cut = functools.partial(
                jax.lax.dynamic_slice_in_dim, start_index=first, slice_size=count
            )
            put = functools.partial(jax.lax.dynamic_update_slice_in_dim, start_index=first, axis=0)
            lines, state = jax.tree.map(cut, arrays)
            return jax.tree.map(put, arrays, finish(lines, state, first))

        # A packed state with one number a row has other lines than its table.
        if len(table) <= size or any(len(each) != len(table) for each in state):
            return finish(table, state, 0)
        num_chunks, rest = divmod(len(table), size)
        arrays = jax.lax.fori_loop(
            0, num_chunks, lambda i, arrays: finish_chunk(arrays, i * size, size), (table, state)
        )
        return finish_chunk(arrays, num_chunks * size, rest) if rest else arrays

    @property
    def _ops(self) -> "_KernelOps":
        return _KernelOps(self.kernel, self.storage.layout)

    def _pad(self, array: jax.Array, value: int) -> jax.Array:
        """Pads the batch axis until the devices divide it."""
        extra = -len(array) % self.storage.mesh.size
        return jnp.pad(array, ((0, extra), (0, 0)), constant_values=value)

    def _by_bag(self, grads: jax.Array) -> jax.Array:
        grads = self._pad(grads, 0)
        return grads.reshape(len(grads), -1, self.storage.stack.width)


def _own(partial_sums: PartialSums) -> PartialSums:
    return jax.tree.map(lambda x: x[0], partial_sums)


@dataclasses.dataclass(frozen=True)
class _KernelOps:
    """A kernel bound to a layout, as the `RowOps` that exchanges call."""

    kernel: Kernel
    layout: RowLayout

    def lookup(
        self, shard: jax.Array, ids: jax.Array, weights: jax.Array, bag_sizes: tuple[int, ...]
    ) -> jax.Array:
        return self.kernel.lookup(shard, ids, weights, bag_sizes=bag_sizes, layout=self.layout)

    def store(self, rows: jax.Array) -> jax.Array:
        return self.layout.pack(rows)

    def update(
        self,
        shard: jax.Array,
        state: State,
        gradients: BagGradients,
        coefficients: jax.Array,
        rule: RowRule,
        rounding: Rounding | None = None,
    ) -> tuple[jax.Array, State]:
        return self.kernel.update(
            shard,
            state,
            gradients.ids,
            gradients.weights,
            gradients.grads,
            coefficients,
            bag_sizes=gradients.bag_sizes,
            layout=self.layout,
            rule=rule,
            **({"rounding": rounding} if rounding else {}),
        )

    def sum_by_row(self, gradients: BagGradients, num_rows: int) -> jax.Array:
        # A step of SGD from zero at a rate of -1 leaves each row holding its sum.
        zeros = jnp.zeros(self.layout.stored_shape(num_rows), jnp.float32)
        exact = _KernelOps(self.kernel, self.layout.in_float32)
        sums, _ = exact.update(zeros, (), gradients, jnp.full(1, -1.0, jnp.float32), SGD(1.0))
        return self.layout.unpack(sums)[:num_rows]
