"""The memory, traffic and work per device that a plan implies."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from recjax.display import format_bytes
from recjax.errors import InputError
from recjax.sharding.exchange import Exchange, SumCosts
from recjax.sharding.plan import Plan, Stack
from recjax.sharding.pooled_exchange import PooledExchange
from recjax.sharding.replicated_exchange import ReplicatedExchange
from recjax.sharding.row_exchange import RowExchange

_EXCHANGES: dict[str, type[Exchange]] = {
    "replicated": ReplicatedExchange,
    "pooled": PooledExchange,
    "rows": RowExchange,
}

# Work is counted in bytes of device-memory traffic. These rates are assumptions, not
# measurements; they only rank plans, and never change a result.
_WORK_PER_EXCHANGED_BYTE = 4
_WORK_PER_SORTED_ID = 256
_WORK_PER_STACK = 2**20
_WORK_PER_STORED_BYTE = 0.001

# On the hosts, just after their arrays have grown by half: a key's place in the map and its three
# counters, an offloaded row's slot, and a cache slot's row, age and mark.
_BYTES_PER_KEY, _BYTES_PER_OFFLOADED_ROW, _BYTES_PER_SLOT = 48, 6, 14


def create_exchange(
    plan: Plan,
    stack: Stack,
    bags: tuple[tuple[int, int], ...] | None = None,
    batch_size: int | None = None,
) -> Exchange:
    """Returns the exchange of `stack`, by default for the bags and batch that were planned for."""
    bags = bags or tuple(
        (index, size) for index, piece in enumerate(stack.pieces) for size in piece.table.bag_sizes
    )
    return _EXCHANGES[stack.exchange](
        stack,
        bags,
        batch_size or plan.local_batch_size,
        plan.data_size,
        plan.model_size,
        plan.wire_dtype,
    )


@dataclasses.dataclass(frozen=True)
class Estimate:
    """Figures for one device and one step. All devices have the same, as shards are padded.

    Attributes:
        table_bytes: Rows and their optimizer state.
        hbm_bytes: Those, the exchanges' buffers, activations, row gradients and the dense model.
        exchange_bytes: What the embeddings' collectives deliver, if no buffer overflows.
        work: Lookups and traffic on one scale, for ranking plans.
        missing_bytes: By how much `hbm_bytes` exceeds the device's memory, or 0.
    """

    table_bytes: int
    hbm_bytes: int
    exchange_bytes: int
    work: float
    missing_bytes: int

    @property
    def fits(self) -> bool:
        return self.missing_bytes == 0


def estimate(plan: Plan) -> Estimate:
    """Works out what `plan` asks of each device, without allocating anything."""
    table_bytes = temporary_bytes = held_bytes = exchange_bytes = 0
    work = 0.0
    # Fetching part of a cache line, or of a TPU's 128 lanes, costs as much as fetching it all.
    line_bytes = 512 if plan.hardware.platform == "tpu" else 64
    for stack in plan.stacks:
        exchange = create_exchange(plan, stack)
        costs = exchange.costs()
        table_bytes += stack.rows_per_shard * stack.bytes_per_row
        # The activations and their gradients.
        held_bytes += 2 * 4 * exchange.batch_size * len(exchange.bags) * stack.width
        if plan.has_row_gradients:
            # Clipping delivers the sums once for their norm, and again for the update.
            sums = exchange.sum_costs(plan.microbatches, deliveries=1 + plan.clips)
            held_bytes += sums.num_held * (8 + 4 * stack.width)
            update_bytes = _row_gradient_bytes(plan, stack, sums)
            exchange_bytes += sums.exchange_bytes
        else:
            batch_size, bag_sizes = exchange.owner_shape
            num_sources = plan.data_size * (
                plan.model_size if stack.exchange == "replicated" else 1
            )
            update_bytes = _update_bytes(plan, stack, num_sources * batch_size * sum(bag_sizes))
            exchange_bytes += costs.exchange_bytes
        temporary_bytes = max(temporary_bytes, costs.temporary_bytes + update_bytes)
        row_bytes = stack.width * jnp.dtype(stack.dtype).itemsize
        work += plan.microbatches * costs.num_row_visits * 2 * max(row_bytes, line_bytes)
        work += plan.microbatches * (costs.num_sorted_ids * _WORK_PER_SORTED_ID + _WORK_PER_STACK)
    work += exchange_bytes * _WORK_PER_EXCHANGED_BYTE + table_bytes * _WORK_PER_STORED_BYTE
    hbm_bytes = table_bytes + temporary_bytes + held_bytes + plan.reserved_bytes
    missing_bytes = max(0, hbm_bytes - (plan.hardware.hbm_bytes or hbm_bytes))
    return Estimate(table_bytes, hbm_bytes, exchange_bytes, work, missing_bytes)


def _row_gradient_bytes(plan: Plan, stack: Stack, sums: SumCosts) -> int:
    """Returns the buffers for a stack's partial sums on their way to the kernel, and in it."""
    update_bytes = _update_bytes(plan, stack, sums.num_delivered)
    if stack.exchange == "rows":  # They go through the buffers that any step has.
        return update_bytes
    gathered = sums.num_delivered if sums.num_delivered > sums.num_held else 0
    finished = min(sums.num_delivered, stack.rows_per_shard) if plan.clips else 0
    # The held sums are copied once, to scale or to join them.
    row_bytes = 8 + 4 * stack.width
    return gathered * row_bytes + max(update_bytes, (sums.num_held + finished) * row_bytes)


def _update_bytes(plan: Plan, stack: Stack, num_ids: int) -> int:
    """With state or rounding, the `xla` kernel holds all the rows that it updates at once."""
    if plan.hardware.platform == "cpu":  # Its own kernel goes row by row.
        return 0
    num_arrays, per_row = stack.float32_bytes_per_row // (4 * stack.width), 0
    if plan.hardware.platform == "tpu" and num_arrays > 1:  # Each comes as 128 lanes.
        per_row = num_arrays * 4 * max(0, 128 - stack.width)
    # Its gradient, and itself before and after. The row exchange counts them among its buffers.
    is_plain = stack.dtype == "float32" and stack.bytes_per_row <= 4 * stack.width
    if stack.exchange != "rows" and not is_plain:
        per_row += 4 * stack.width + 2 * stack.float32_bytes_per_row
    return min(num_ids, stack.rows_per_shard) * per_row


class HostMemory(NamedTuple):
    """What all hosts hold together, once each hash or offloaded table has its stated rows.

    Attributes:
        key_map_bytes: The maps from keys to rows and slots, just after they have grown.
        offloaded_bytes: Rows and their state, in memory or in the files of `offload_dir`.
    """

    key_map_bytes: int
    offloaded_bytes: int


def estimate_hosts(plan: Plan) -> HostMemory:
    """Works out what `plan` asks of the hosts. They take it only as keys come."""
    key_map_bytes = offloaded_bytes = 0
    for pool in (placement.table for placement in plan.placements if placement.table.members):
        num_keys = round(pool.num_rows / pool.cache_fraction)
        key_map_bytes += num_keys * _BYTES_PER_KEY
        if pool.cache_fraction < 1:
            key_map_bytes += num_keys * _BYTES_PER_OFFLOADED_ROW + pool.num_rows * _BYTES_PER_SLOT
            offloaded_bytes += num_keys * pool.bytes_per_row
    return HostMemory(key_map_bytes, offloaded_bytes)


def check_fit(plan: Plan, advice: str = "Use more devices, or smaller tables.") -> None:
    """Raises `InputError`, ending in `advice`, if the plan needs more memory than there is."""
    figures = estimate(plan)
    if not figures.fits:
        raise InputError(
            f"The model does not fit on {plan.hardware.name}: each device needs "
            f"{format_bytes(figures.hbm_bytes)}, which is {format_bytes(figures.missing_bytes)} "
            f"more than it has. {advice}"
        )
