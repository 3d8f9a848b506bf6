"""Turns tables, hardware and a user's wishes into a plan."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

from recjax.errors import InputError
from recjax.sharding.config import ShardingConfig, requested_positions
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import mesh_shape
from recjax.sharding.plan import ExchangeName, Placement, Plan, TableShape
from recjax.sharding.strategies import FIXED_STRATEGIES, Deal, candidates

# The estimate of work is rough, so among plans this close to the best, the least traffic wins.
_CLOSE_WORK = 1.25
_PLATFORMS_WITH_LOOPS = ("cpu", "gpu", "tpu")


def make_plan(
    tables: Sequence[TableShape],
    hardware: Hardware,
    config: ShardingConfig,
    *,
    batch_size: int,
    reserved_bytes: int = 0,
    microbatches: int = 1,
    clips: bool = False,
) -> Plan:
    """Returns the best plan that `config` allows or, if none fits, the one that comes nearest.

    Args:
        batch_size, reserved_bytes, microbatches, clips: As in `Plan`.
    """
    if batch_size < 1:
        raise InputError(f"batch_size is {batch_size}; give the samples of a global batch.")
    data_size, model_size = mesh_shape(hardware.num_devices, config.model_parallel)
    empty = Plan(hardware, data_size, model_size, batch_size, (), config.wire_dtype, reserved_bytes)
    empty = dataclasses.replace(empty, microbatches=microbatches, clips=clips)
    by_hand = requested_positions(config, tables, model_size)
    rest = [table for table in tables if table.name not in by_hand]
    requested: Deal = {name: (positions, "as requested") for name, positions in by_hand.items()}
    if model_size == 1:
        deals: list[Deal] = [{t.name: ((), "the model axis has one position") for t in tables}]
    elif config.strategy == "auto":
        deals = [deal | requested for deal in candidates(rest, model_size, empty.local_batch_size)]
    else:
        deals = [FIXED_STRATEGIES[config.strategy](rest, model_size) | requested]

    exchanges = _allowed_exchanges(config, hardware)
    plans: dict[tuple, Plan] = {}
    for deal in deals:
        for placements in _with_exchanges(tables, deal, exchanges, model_size):
            key = tuple((placement.positions, placement.exchange) for placement in placements)
            plans.setdefault(key, dataclasses.replace(empty, placements=placements))
    return _best(list(plans.values()))


def _allowed_exchanges(config: ShardingConfig, hardware: Hardware) -> tuple[ExchangeName, ...]:
    if config.exchange != "auto":
        return (config.exchange,)
    return ("pooled", "rows") if hardware.platform in _PLATFORMS_WITH_LOOPS else ("pooled",)


def _with_exchanges(
    tables: Sequence[TableShape], deal: Deal, exchanges: tuple[ExchangeName, ...], model_size: int
) -> Iterator[tuple[Placement, ...]]:
    """Yields every choice of one exchange for each kind of table: whole, or split by row with
    short bags or with long ones. Choosing per table would only multiply the stacks."""

    def kind(table: TableShape) -> str:
        if all(len(positions) == 1 for positions in deal[table.name][0]):
            return "whole"
        return "long" if table.ids_per_sample >= model_size * len(table.bag_sizes) else "short"

    kinds = {table.name: kind(table) for table in tables if deal[table.name][0]}
    present = sorted(set(kinds.values()))
    for choice in itertools.product(exchanges, repeat=len(present)):
        chosen = {name: choice[present.index(kind)] for name, kind in kinds.items()}
        yield tuple(
            Placement(t, deal[t.name][0], chosen.get(t.name, "replicated"), deal[t.name][1])
            for t in tables
        )


def _best(plans: list[Plan]) -> Plan:
    # One below the int32 limit, which marks padding in sorts.
    addressable = [p for p in plans if all(s.rows_per_shard < 2**31 - 1 for s in p.stacks)]
    if not addressable:
        raise InputError(
            "A device would hold 2**31 rows or more of one width and optimizer, which int32 ids "
            "cannot address. Split the tables by row over more devices."
        )
    rated = [(estimate(plan), plan) for plan in addressable]
    fitting = [(figures, plan) for figures, plan in rated if figures.fits]
    if not fitting:
        return min(rated, key=lambda pair: pair[0].hbm_bytes)[1]
    if plans[0].has_row_gradients and plans[0].hardware.platform == "cpu":
        # A plan decides a CPU run's bits. These stay as they were before row gradients counted.
        plain = functools.partial(dataclasses.replace, microbatches=1, clips=False)
        fitting = [(estimate(plain(plan)), plan) for _, plan in fitting]
    least_work = min(figures.work for figures, _ in fitting)
    close = [pair for pair in fitting if pair[0].work <= _CLOSE_WORK * least_work]
    return min(close, key=lambda pair: (pair[0].exchange_bytes, pair[0].work))[1]
