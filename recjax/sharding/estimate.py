"""The memory, traffic and work per device that a plan implies."""

import dataclasses

from recjax.display import format_bytes
from recjax.errors import InputError
from recjax.sharding.exchange import Exchange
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
        hbm_bytes: Those, the exchanges' buffers, the activations and the dense model.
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
    table_bytes = temporary_bytes = activation_bytes = exchange_bytes = 0
    work = 0.0
    # Fetching part of a cache line, or of a TPU's 128 lanes, costs as much as fetching it all.
    line_bytes = 512 if plan.hardware.platform == "tpu" else 64
    for stack in plan.stacks:
        exchange = create_exchange(plan, stack)
        costs = exchange.costs()
        table_bytes += stack.rows_per_shard * stack.bytes_per_row
        updated = _tpu_update_bytes(exchange) if plan.hardware.platform == "tpu" else 0
        temporary_bytes = max(temporary_bytes, costs.temporary_bytes + updated)
        activation_bytes += 4 * exchange.batch_size * len(exchange.bags) * stack.width
        exchange_bytes += costs.exchange_bytes
        work += costs.num_row_visits * 2 * max(4 * stack.width, line_bytes)
        work += costs.num_sorted_ids * _WORK_PER_SORTED_ID + _WORK_PER_STACK
    work += exchange_bytes * _WORK_PER_EXCHANGED_BYTE + table_bytes * _WORK_PER_STORED_BYTE
    hbm_bytes = table_bytes + temporary_bytes + 2 * activation_bytes + plan.reserved_bytes
    missing_bytes = max(0, hbm_bytes - (plan.hardware.hbm_bytes or hbm_bytes))
    return Estimate(table_bytes, hbm_bytes, exchange_bytes, work, missing_bytes)


def _tpu_update_bytes(exchange: Exchange) -> int:
    """With optimizer state, the `xla` kernel holds all the rows that it updates at once."""
    stack, (batch_size, bag_sizes) = exchange.stack, exchange.owner_shape
    num_sources = exchange.data_size * (
        exchange.model_size if stack.exchange == "replicated" else 1
    )
    num_rows = min(num_sources * batch_size * sum(bag_sizes), stack.rows_per_shard)
    num_arrays = stack.bytes_per_row // (4 * stack.width)
    # Each comes as 128 lanes.
    per_row = num_arrays * 4 * max(0, 128 - stack.width) if num_arrays > 1 else 0
    # Its gradient, and itself before and after. The row exchange counts them among its buffers.
    if stack.exchange != "rows" and stack.bytes_per_row > 4 * stack.width:
        per_row += 4 * stack.width + 2 * stack.bytes_per_row
    return num_rows * per_row


def check_fit(plan: Plan, advice: str = "Use more devices, or smaller tables.") -> None:
    """Raises `InputError`, ending in `advice`, if the plan needs more memory than there is."""
    figures = estimate(plan)
    if not figures.fits:
        raise InputError(
            f"The model does not fit on {plan.hardware.name}: each device needs "
            f"{format_bytes(figures.hbm_bytes)}, which is {format_bytes(figures.missing_bytes)} "
            f"more than it has. {advice}"
        )
