"""Tables that every device holds whole: lookups are local, and only gradients travel."""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp

from recjax.sharding.exchange import (
    BagGradients,
    Carry,
    Costs,
    Exchange,
    PartialSums,
    Residuals,
    RowOps,
    SumCosts,
    sum_distinct,
)
from recjax.sharding.mesh import ALL_AXES


@dataclasses.dataclass(frozen=True)
class ReplicatedExchange(Exchange):
    """Gathers all devices' gradients or, where that is less, all-reduces a dense gradient."""

    def lookup(
        self, ops: RowOps, shard: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        offsets = self.per_column([piece.offsets[0] for piece in self.pieces])
        rows = jnp.where(ids < 0, -1, ids + offsets)
        return ops.lookup(shard, rows, weights, self.bag_sizes), (rows, weights)

    def partial_sums(self, ops: RowOps, residuals: Residuals, grads: jax.Array) -> PartialSums:
        gradients = BagGradients(residuals[0], residuals[1], grads, self.bag_sizes)
        rows, sums = sum_distinct(ops, gradients, self.stack.rows_per_shard)
        return PartialSums(jnp.zeros_like(rows), rows, sums)

    def deliver(
        self,
        ops: RowOps,
        gradients: tuple[Residuals, jax.Array] | PartialSums,
        consume: Callable[[Carry, BagGradients], Carry],
        carry: Carry,
    ) -> Carry:
        if isinstance(gradients, PartialSums):
            local = BagGradients.of_rows(gradients.rows, gradients.sums)
        else:
            (ids, weights), grads = gradients
            local = BagGradients(ids, weights, grads, self.bag_sizes)
        if not self._all_reduces:
            return consume(carry, self.gather(local, ALL_AXES))

        num_rows = self.stack.rows_per_shard
        touched = jnp.zeros(num_rows, jnp.float32).at[jnp.where(local.ids < 0, num_rows, local.ids)]
        dense = touched.set(1.0, mode="drop"), ops.sum_by_row(local, num_rows)
        with jax.named_scope("exchange"):
            counts, sums = jax.lax.psum(dense, ALL_AXES)
        rows = jnp.where(counts > 0, jnp.arange(num_rows, dtype=jnp.int32), -1)
        return consume(carry, BagGradients.of_rows(rows, sums))

    def costs(self) -> Costs:
        num_ids = self.batch_size * sum(self.bag_sizes)
        if self._num_devices == 1:
            return Costs(0, 8 * num_ids, 2 * num_ids)
        if self._all_reduces:
            visits = 2 * num_ids + self.stack.rows_per_shard
            return Costs(self._dense_bytes, 2 * self._dense_bytes, visits)
        return Costs(self._gathered_bytes, self._gathered_bytes, (1 + self._num_devices) * num_ids)

    def sum_costs(self, microbatches: int, deliveries: int) -> SumCosts:
        num_rows = self.stack.rows_per_shard
        held = microbatches * min(self.batch_size * sum(self.bag_sizes), num_rows)
        if self._all_reduces:
            return SumCosts(held, num_rows, deliveries * self._dense_bytes)
        delivered = self._num_devices * held
        gathered = delivered * (8 + self.wire_bytes_per_vector) if self._num_devices > 1 else 0
        return SumCosts(held, delivered, deliveries * gathered)

    @property
    def _num_devices(self) -> int:
        return self.data_size * self.model_size

    @property
    def _dense_bytes(self) -> int:
        return 4 * self.stack.rows_per_shard * (self.stack.width + 1)

    @property
    def _gathered_bytes(self) -> int:
        per_sample = len(self.bags) * self.wire_bytes_per_vector + 8 * sum(self.bag_sizes)
        return self._num_devices * self.batch_size * per_sample

    @property
    def _all_reduces(self) -> bool:
        # An all-reduce moves its buffer twice: once to sum it and once to spread the sum.
        return self._num_devices > 1 and 2 * self._dense_bytes < self._gathered_bytes
