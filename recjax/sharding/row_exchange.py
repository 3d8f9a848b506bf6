"""Send distinct ids, return rows, pool at the source.

Each destination has a buffer of fixed capacity. When one overflows, further rounds run inside the
step until every id is served, so skew costs time and never an id.
"""

import collections
import dataclasses
import functools
import math
import statistics
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recjax.sharding.distinct import find_distinct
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
)
from recjax.sharding.mesh import ALL_AXES, DATA
from recjax.sharding.plan import WireDtype

# One full buffer costs all devices a further round. So on uniform ids, few steps may have one.
_OVERFLOWING_STEPS = 0.02
_LEAST_DEVIATIONS = 4.5
_NO_LIMIT = np.iinfo(np.int32).max


class _Queues(NamedTuple):
    """A device's distinct rows, as one ascending queue for each destination.

    Attributes:
        rows: `int32[n]`, the queues one after another.
        bounds: `int32[model + 1]`, where each queue starts and the last one ends.
        shards: `int32[batch, ids]`, the destination of each id of the batch.
        ranks: `int32[batch, ids]`, its place in that queue, or -1 for no id.
    """

    rows: jax.Array
    bounds: jax.Array
    shards: jax.Array
    ranks: jax.Array

    @property
    def lengths(self) -> jax.Array:
        return jnp.diff(self.bounds)

    def peek(self, first: jax.Array, count: int, fill: int) -> jax.Array:
        """Returns `int32[model, count]`: each queue from rank `first` on, then `fill`."""
        ranks = first[:, None] + jnp.arange(count, dtype=jnp.int32)[None]
        rows = self.rows.at[self.bounds[:-1, None] + ranks].get(mode="clip")
        return jnp.where(ranks < self.lengths[:, None], rows, fill)


@dataclasses.dataclass(frozen=True)
class RowExchange(Exchange):
    """Its traffic follows the distinct ids of a device, whatever the size of the mesh."""

    def lookup(
        self, ops: RowOps, shard: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        queues = self._enqueue(*self._addresses(ids))

        def one_round(index: jax.Array, total: jax.Array) -> jax.Array:
            first = index * self.capacity
            wanted = queues.peek(jnp.full(self.model_size, first), self.capacity, fill=-1)
            asked = all_to_all(wanted).reshape(-1, 1)
            rows = ops.lookup(shard, asked, jnp.ones(asked.shape, jnp.float32), (1,))[:, 0]
            received = ops.store(all_to_all(rows.astype(self._row_dtype)))
            slots = self._slots(queues, first, first + self.capacity)
            return total + ops.lookup(received, slots, weights, self.bag_sizes)

        with jax.named_scope("exchange"):
            longest = jax.lax.pmax(queues.lengths.max(), ALL_AXES)
        zeros = jnp.zeros((len(ids), len(self.bags), self.stack.width), jnp.float32)
        pooled = jax.lax.fori_loop(0, -(-longest // self.capacity), one_round, zeros)
        return pooled, (queues, weights)

    def partial_sums(self, ops: RowOps, residuals: Residuals, grads: jax.Array) -> PartialSums:
        queues, weights = residuals
        places = jnp.where(queues.ranks < 0, -1, queues.bounds[queues.shards] + queues.ranks)
        size = len(queues.rows)
        sums = ops.sum_by_row(BagGradients(places, weights, grads, self.bag_sizes), size)
        shards = jnp.searchsorted(
            queues.bounds[1:], jnp.arange(size, dtype=jnp.int32), side="right"
        )
        return PartialSums(shards.astype(jnp.int32), queues.rows, sums)

    def deliver(
        self,
        ops: RowOps,
        gradients: tuple[Residuals, jax.Array] | PartialSums,
        consume: Callable[[Carry, BagGradients], Carry],
        carry: Carry,
    ) -> Carry:
        if isinstance(gradients, PartialSums):
            queues = self._enqueue(gradients.shards[:, None], gradients.rows[:, None])
            local = BagGradients.of_rows(gradients.rows, gradients.sums)
        else:
            (queues, weights), grads = gradients
            local = BagGradients(queues.ranks, weights, grads, self.bag_sizes)

        def one_round(
            state: tuple[jax.Array, jax.Array, Carry],
        ) -> tuple[jax.Array, jax.Array, Carry]:
            _, sent, carry = state
            # A row must get all its gradients in one round. So an owner takes only the rows below
            # the smallest one that any source, in any replica, has no room for.
            ahead = queues.peek(sent, self.capacity + 1, fill=_NO_LIMIT)
            with jax.named_scope("exchange"):
                limits = jax.lax.pmin(ahead[:, -1], ALL_AXES)
            rows = jnp.where(ahead[:, :-1] < limits[:, None], ahead[:, :-1], -1)
            now_sent = sent + (rows >= 0).sum(axis=1, dtype=jnp.int32)
            slots = self._slots(queues, sent[queues.shards], now_sent[queues.shards])
            sums = ops.sum_by_row(dataclasses.replace(local, ids=slots), rows.size)
            owned = BagGradients.of_rows(all_to_all(rows).ravel(), self.send(all_to_all, sums))
            carry = consume(carry, self.gather(owned, (DATA,)))
            return (limits < _NO_LIMIT).any(), now_sent, carry

        start = jnp.array(True), jnp.zeros(self.model_size, jnp.int32), carry
        return jax.lax.while_loop(lambda state: state[0], one_round, start)[2]

    def costs(self) -> Costs:
        num_ids = self.batch_size * sum(self.bag_sizes)
        num_slots = self.model_size * self.capacity
        one_way = num_slots * (4 + self.wire_bytes_per_vector)
        both_ways = self._lookup_bytes + one_way
        gathered = self.data_size * (one_way + 4 * num_slots) if self.data_size > 1 else 0
        # The `xla` kernel reads all the rows that it updates, and their state, at once.
        updated = self.data_size * num_slots * self.stack.float32_bytes_per_row
        return Costs(
            exchange_bytes=both_ways + gathered,
            temporary_bytes=both_ways + gathered + updated + 16 * num_ids,
            num_row_visits=2 * num_ids + (1 + self.data_size) * num_slots,
            num_sorted_ids=num_ids,
        )

    def sum_costs(self, microbatches: int, deliveries: int) -> SumCosts:
        num_ids = self.batch_size * sum(self.bag_sizes)
        held = microbatches * min(num_ids, self.model_size * self.stack.rows_per_shard)
        num_slots = self.model_size * self.capacity
        lookup = self._lookup_bytes
        # The buffers are one microbatch's, so a delivery takes up to a round for each.
        sent = lookup + deliveries * (self.costs().exchange_bytes - lookup)
        return SumCosts(held, self.data_size * num_slots, microbatches * sent)

    @property
    def owner_shape(self) -> tuple[int, tuple[int, ...]]:
        return self.model_size * self.capacity, (1,)

    @functools.cached_property
    def capacity(self) -> int:
        """Distinct rows per destination and round: enough for uniform ids, which repeat least."""
        draws: collections.Counter[int] = collections.Counter()
        for index, size in self.bags:
            draws[index] += self.batch_size * size
        mean, variance, most = np.zeros((3, self.model_size))
        for index, count in draws.items():
            piece = self.stack.pieces[index]
            chance = 1 - (1 - 1 / piece.table.num_rows) ** count
            positions = np.array(piece.positions)
            rows = -(-(piece.table.num_rows - np.arange(len(positions))) // len(positions))
            mean[positions] += rows * chance
            variance[positions] += rows * chance * (1 - chance)
            most[positions] += np.minimum(rows, count)
        share = _OVERFLOWING_STEPS / (self.data_size * self.model_size**2)
        deviations = max(_LEAST_DEVIATIONS, -statistics.NormalDist().inv_cdf(share))
        needed = np.minimum(mean + deviations * np.sqrt(variance), most)
        return 8 * math.ceil(needed.max() / 8)

    @property
    def _row_dtype(self) -> WireDtype:
        """Rows travel as they are stored, where that is smaller; it rounds nothing."""
        return "bfloat16" if self.stack.dtype == "bfloat16" else self.wire_dtype

    @property
    def _lookup_bytes(self) -> int:
        row_bytes = self.stack.width * jnp.dtype(self._row_dtype).itemsize
        return self.model_size * self.capacity * (4 + row_bytes)

    def _addresses(self, ids: jax.Array) -> tuple[jax.Array, jax.Array]:
        """Returns the shard of each id and its row there, which is -1 for no id."""
        pieces = self.stack.pieces
        starts = np.cumsum([0] + [len(piece.positions) for piece in pieces])
        moduli = self.per_column([len(piece.positions) for piece in self.pieces])
        entries = self.per_column([int(starts[index]) for index, _ in self.bags]) + ids % moduli
        shards = jnp.asarray(np.concatenate([piece.positions for piece in pieces]), jnp.int32)
        offsets = jnp.asarray(np.concatenate([piece.offsets for piece in pieces]), jnp.int32)
        return shards[entries], jnp.where(ids < 0, -1, offsets[entries] + ids // moduli)

    def _enqueue(self, shards: jax.Array, rows: jax.Array) -> _Queues:
        size = self.stack.rows_per_shard
        if (limit := self.model_size * size) < _NO_LIMIT:  # Sorting by one word is much faster.
            words = jnp.where(rows < 0, -1, shards * size + rows)
            (words,), places = find_distinct((words,), limit=limit)
            owners, distinct = words // size, jnp.where(words < 0, -1, words % size)
        else:
            (owners, distinct), places = find_distinct((shards, rows), limit=limit)
        owners = jnp.where(distinct < 0, self.model_size, owners)
        positions = jnp.arange(self.model_size + 1, dtype=jnp.int32)
        bounds = jnp.searchsorted(owners, positions).astype(jnp.int32)
        return _Queues(distinct, bounds, shards, jnp.where(places < 0, -1, places - bounds[shards]))

    def _slots(self, queues: _Queues, first: jax.Array, stop: jax.Array) -> jax.Array:
        """Returns each id's place in the buffers of a round that takes ranks `first:stop`."""
        taken = (first <= queues.ranks) & (queues.ranks < stop)
        return jnp.where(taken, queues.shards * self.capacity + queues.ranks - first, -1)
