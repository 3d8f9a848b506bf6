"""Send ids, pool at the owner, return pooled vectors. It has no loop and cannot overflow."""

import dataclasses
import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from recjax.sharding.exchange import (
    BagGradients,
    Carry,
    Costs,
    Exchange,
    PartialSums,
    Residuals,
    RowOps,
    SumCosts,
    all_to_all,
    sum_distinct,
)
from recjax.sharding.mesh import DATA, MODEL


@dataclasses.dataclass(frozen=True)
class PooledExchange(Exchange):
    """Each position pools, for the samples of all positions, the bags whose rows it holds.

    All devices run one program, so all have the same slots: slot `j` is as long as the longest
    bag that is `j`-th longest on some position. Ids that a position does not own reach it as -1.
    """

    def lookup(
        self, ops: RowOps, shard: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        columns, moduli, remainders, offsets = self._column_map()
        ids, weights = (array.T[columns].transpose(0, 2, 1) for array in (ids, weights))
        moduli, remainders, offsets = moduli[:, None], remainders[:, None], offsets[:, None]
        rows = jnp.where((ids >= 0) & (ids % moduli == remainders), offsets + ids // moduli, -1)
        rows, weights = (all_to_all(a).reshape(-1, a.shape[-1]) for a in (rows, weights))

        pooled = self.send(all_to_all, ops.lookup(shard, rows, weights, self._slot_sizes))
        by_slot = pooled.reshape(self.model_size, self.batch_size, -1, self.stack.width)
        by_slot = by_slot.transpose(0, 2, 1, 3).reshape(-1, self.batch_size, self.stack.width)
        by_bag = jax.ops.segment_sum(by_slot, self._slot_bags().ravel(), len(self.bags))
        return by_bag.transpose(1, 0, 2), (rows, weights)

    def partial_sums(self, ops: RowOps, residuals: Residuals, grads: jax.Array) -> PartialSums:
        rows, sums = sum_distinct(ops, self._to_owners(residuals, grads), self.stack.rows_per_shard)
        return PartialSums(jnp.full_like(rows, jax.lax.axis_index(MODEL)), rows, sums)

    def deliver(
        self,
        ops: RowOps,
        gradients: tuple[Residuals, jax.Array] | PartialSums,
        consume: Callable[[Carry, BagGradients], Carry],
        carry: Carry,
    ) -> Carry:
        if isinstance(gradients, PartialSums):
            owned = BagGradients.of_rows(gradients.rows, gradients.sums)
        else:
            owned = self._to_owners(*gradients)
        return consume(carry, self.gather(owned, (DATA,)))

    def costs(self) -> Costs:
        num_samples = self.model_size * self.batch_size
        num_ids = num_samples * sum(self._slot_sizes)
        one_way = 8 * num_ids + num_samples * len(self._slot_sizes) * self.wire_bytes_per_vector
        gathered = self.data_size * one_way if self.data_size > 1 else 0
        return Costs(
            exchange_bytes=2 * one_way - 8 * num_ids + gathered,
            temporary_bytes=2 * one_way + gathered,
            num_row_visits=(1 + self.data_size) * num_ids,
        )

    def sum_costs(self, microbatches: int, deliveries: int) -> SumCosts:
        num_ids = self.model_size * self.batch_size * sum(self._slot_sizes)
        held = microbatches * min(num_ids, self.stack.rows_per_shard)
        delivered = self.data_size * held
        gathered = delivered * (8 + self.wire_bytes_per_vector) if self.data_size > 1 else 0
        lookups = microbatches * dataclasses.replace(self, data_size=1).costs().exchange_bytes
        return SumCosts(held, delivered, lookups + deliveries * gathered)

    @property
    def owner_shape(self) -> tuple[int, tuple[int, ...]]:
        return self.model_size * self.batch_size, self._slot_sizes

    def _to_owners(self, residuals: Residuals, grads: jax.Array) -> BagGradients:
        # An unused slot gets some bag's gradient, which its ids, all -1, never take.
        bags = np.minimum(self._slot_bags(), len(self.bags) - 1)
        by_slot = grads.transpose(1, 0, 2)[bags].transpose(0, 2, 1, 3)
        received = self.send(all_to_all, by_slot.reshape(-1, *by_slot.shape[2:]))
        return BagGradients(residuals[0], residuals[1], received, self._slot_sizes)

    @functools.cached_property
    def _held_bags(self) -> list[list[int]]:
        """For each position, the bags that it holds rows for, longest first."""
        held: list[list[int]] = [[] for _ in range(self.model_size)]
        for bag in sorted(range(len(self.bags)), key=lambda bag: -self.bag_sizes[bag]):
            for position in self.pieces[bag].positions:
                held[position].append(bag)
        return held

    @functools.cached_property
    def _slot_sizes(self) -> tuple[int, ...]:
        sizes = ([self.bag_sizes[bag] for bag in bags] for bags in self._held_bags)
        return tuple(max(slot) for slot in itertools.zip_longest(*sizes, fillvalue=0))

    def _slot_bags(self) -> np.ndarray:
        """Returns `int32[model, slots]`: each slot's bag, or `len(bags)` if it is unused."""
        bags = np.full((self.model_size, len(self._slot_sizes)), len(self.bags), np.int32)
        for position, held in enumerate(self._held_bags):
            bags[position, : len(held)] = held
        return bags

    def _column_map(self) -> np.ndarray:
        """Returns `int32[4, model, sum(slot_sizes)]`.

        For each column that a position receives: the column it comes from, the modulus and
        remainder of the ids that the position owns, and its offset for them.
        """
        bag_starts, slot_starts = (np.cumsum((0, *s)) for s in (self.bag_sizes, self._slot_sizes))
        result = np.empty((4, self.model_size, slot_starts[-1]), np.int32)
        result[:] = np.reshape((0, 1, -1, 0), (4, 1, 1))
        for position, held in enumerate(self._held_bags):
            for slot, bag in enumerate(held):
                piece, size = self.pieces[bag], self.bag_sizes[bag]
                rank = piece.positions.index(position)
                target = result[:, position, slot_starts[slot] : slot_starts[slot] + size]
                target[0] = bag_starts[bag] + np.arange(size)
                target[1:] = np.reshape((len(piece.positions), rank, piece.offsets[rank]), (3, 1))
        return result
