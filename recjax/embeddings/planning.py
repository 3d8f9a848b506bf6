"""Describes tables to the planner.

It sees hash and offloaded tables as pools: one table of slots for each width, optimizer and
dtype.
"""

import dataclasses
import logging
import math
from collections.abc import Collection, Sequence
from typing import Literal

import jax

from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rules import FTRL, SGD, Adagrad, Adam, EveryRowAdam, RowRule, state_layouts
from recjax.embeddings.specs import FeatureSpec, TableSpec, tables_of
from recjax.errors import InputError
from recjax.sharding.config import ShardingConfig
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from recjax.sharding.plan import Placement, Plan, TableShape
from recjax.sharding.planner import make_plan

OFFLOAD_ADVICE = (
    'To keep the large tables in host memory instead, set embeddings.cache_fraction to "auto".'
)

# A user's own rule may read a whole row, so only these are known to allow column pieces.
_ELEMENT_WISE_RULES = (SGD, Adagrad, Adam, EveryRowAdam, FTRL)


def needs_packing(platform: str) -> bool:
    return platform == "tpu"


def table_shapes(
    features: Sequence[FeatureSpec],
    platform: str,
    *,
    offloaded: Collection[str] = (),
    cache_fraction: float = 1.0,
) -> tuple[TableShape, ...]:
    """Returns what sharding knows of each resident static table of `features`, and of each pool."""
    tables = tables_of(features)
    bag_sizes: dict[str, tuple[int, ...]] = dict.fromkeys(tables, ())
    for feature in features:
        bag_sizes[feature.table.name] += feature.bag_sizes(feature.bag_size)
    groups = list(dict.fromkeys((table.optimizer, table.dtype) for table in tables.values()))
    shapes: list[TableShape] = []
    pools: dict[tuple[int, int, bool], list[TableShape]] = {}
    for name, table in tables.items():
        layout = RowLayout(table.embedding_dim, needs_packing(platform), table.dtype)
        layouts = layout, *state_layouts(table.optimizer, layout)
        shape = TableShape(
            name,
            table.vocabulary_size,
            table.embedding_dim,
            bytes_per_row=sum(each.bytes_per_row for each in layouts),
            bag_sizes=bag_sizes[name],
            group=groups.index((table.optimizer, table.dtype)),
            splittable=type(table.optimizer) in _ELEMENT_WISE_RULES,
            dtype=table.dtype,
        )
        if table.kind == "hash" or name in offloaded:
            pools.setdefault((shape.width, shape.group, name in offloaded), []).append(shape)
        else:
            shapes.append(shape)
    for index, ((_, _, is_cache), members) in enumerate(pools.items()):
        fraction = cache_fraction if is_cache else 1.0
        pool = dataclasses.replace(
            members[0],
            name=f"{'cache' if is_cache else 'hash'}:pool{index}",
            num_rows=math.ceil(fraction * sum(member.num_rows for member in members)),
            bag_sizes=tuple(size for member in members for size in member.bag_sizes),
            group=len(groups) + index,
            bytes_per_row=members[0].bytes_per_row + 4 * (members[0].dtype == "bfloat16"),  # A tag.
            splittable=False,
            members=tuple(member.name for member in members),
            cache_fraction=fraction,
        )
        if pool.name in tables:
            raise InputError(f"The table name {pool.name!r} is reserved; rename the table.")
        shapes.append(pool)
    return tuple(shapes)


def check_plan(plan: Plan, features: Sequence[FeatureSpec]) -> None:
    """Raises `InputError` unless `plan` was made for `features`. Its pools may have grown."""
    if not isinstance(plan, Plan):
        raise InputError(f"The plan must come from plan_tables; got {type(plan).__name__}.")
    planned = [placement.table for placement in plan.placements]
    caches = [table for table in planned if table.cache_fraction < 1]
    offloaded = [name for cache in caches for name in cache.members]
    fraction = caches[0].cache_fraction if caches else 1.0
    wanted = table_shapes(
        features, plan.hardware.platform, offloaded=offloaded, cache_fraction=fraction
    )
    first, second = (
        {dataclasses.replace(table, num_rows=0) if table.members else table for table in tables}
        for tables in (planned, wanted)
    )
    if differing := first ^ second:
        raise InputError(
            f"The plan was made for other features: table {min(t.name for t in differing)!r} "
            "differs. Make a new one with plan_tables."
        )
    _check_offload([table for name, table in tables_of(features).items() if name in offloaded])


def device_features(features: Sequence[FeatureSpec], plan: Plan) -> tuple[FeatureSpec, ...]:
    """Returns the features as the devices see them: those of a pool's members look up its slots."""
    tables = tables_of(features)
    pools: dict[str, TableSpec] = {}
    for shape in (placement.table for placement in plan.placements if placement.table.members):
        num_slots = -(-shape.num_rows // plan.model_size) * plan.model_size
        rule = tables[shape.members[0]].optimizer
        pool = TableSpec(shape.name, num_slots, shape.width, optimizer=rule, dtype=shape.dtype)
        pools |= dict.fromkeys(shape.members, pool)
    return tuple(
        dataclasses.replace(f, table=pools[f.table.name], ids_from=f.slots_key)
        if f.table.name in pools
        else f
        for f in features
    )


def plan_tables(
    features: Sequence[FeatureSpec],
    *,
    batch_size: int,
    sharding: ShardingConfig | None = None,
    target: str | Hardware | Sequence[jax.Device] | None = None,
    reserved_bytes: int = 0,
    cache_fraction: float | Literal["auto"] = 1.0,
    microbatches: int = 1,
    clip_norm: float | None = None,
) -> Plan:
    """Places the tables of `features`, without allocating anything.

    Args:
        features: Those of the `EmbeddingCollection` that will take the plan, in the same order.
        batch_size: The global batch to plan for.
        sharding: The strategy and any placements by hand; by default `auto`.
        target: Devices, or a name such as `v5e-256` or `gpu-8`; by default all devices present.
        reserved_bytes: Memory per device to leave to the dense model.
        cache_fraction: Below 1, hash tables and tables with more rows than a batch looks up are
            offloaded to the hosts, and the devices hold this share of their rows. `auto` takes
            the largest of 1, 1/2, 1/4 and so on that fits.
        microbatches: The parts of a batch whose `RowGradients` are added up for one update.
        clip_norm: Any number, if a step clips or otherwise forms `RowGradients`.

    Returns:
        The best plan or, if none fits, the one that comes nearest, which a collection refuses.
    """
    if not isinstance(sharding, ShardingConfig | None):
        raise InputError(f"sharding takes a ShardingConfig(strategy=...), not {sharding!r}.")
    if not isinstance(microbatches, int) or microbatches < 1:
        raise InputError(f"microbatches is {microbatches!r}; give a whole number, 1 or more.")
    batch_size = -(-batch_size // microbatches)
    if isinstance(target, str):
        target = Hardware.named(target)
    elif not isinstance(target, Hardware):
        target = Hardware.of(create_mesh(target))
    hardware, lookups = target, dict.fromkeys(tables_of(features).values(), 0)
    for feature in features:
        lookups[feature.table] += batch_size * feature.bag_size
    large = [t for t, count in lookups.items() if t.kind == "hash" or t.vocabulary_size > count]

    def plan_at(fraction: float) -> Plan:
        offloaded = large if fraction < 1 else []
        _check_offload(offloaded)
        names = {table.name for table in offloaded}
        shapes = table_shapes(features, hardware.platform, offloaded=names, cache_fraction=fraction)
        config = _with_pools(sharding or ShardingConfig(), shapes)
        plan = make_plan(
            shapes,
            hardware,
            config,
            batch_size=batch_size,
            reserved_bytes=reserved_bytes,
            microbatches=microbatches,
            clips=clip_norm is not None,
        )
        return dataclasses.replace(plan, placements=tuple(map(_explained, plan.placements)))

    if cache_fraction != "auto":
        if isinstance(cache_fraction, str) or not 0 < cache_fraction <= 1:
            raise InputError(
                f"cache_fraction is {cache_fraction!r}; give a share above 0, up to 1, or 'auto'."
            )
        if cache_fraction < 1 and not large:
            logging.getLogger(__name__).warning(
                "Nothing is offloaded: no table has more rows than a batch looks up."
            )
        return plan_at(cache_fraction)
    # A cache that is smaller than a batch would only grow again.
    least = sum(min(lookups[table], table.vocabulary_size) for table in large)
    num_rows, fraction, plan = sum(table.vocabulary_size for table in large), 1.0, plan_at(1.0)
    while large and not estimate(plan).fits and fraction / 2 * num_rows >= least:
        fraction /= 2
        plan = plan_at(fraction)
    return plan


def _check_offload(tables: Sequence[TableSpec]) -> None:
    for table in tables:
        if type(table.optimizer).finish_step is not RowRule.finish_step:
            raise InputError(
                f"Table {table.name!r} cannot be offloaded: {type(table.optimizer).__name__} moves "
                "every row at every step, and the device would hold only some. Use Adam, which "
                "moves the rows of the batch, or a cache_fraction of 1."
            )


def _with_pools(config: ShardingConfig, shapes: Sequence[TableShape]) -> ShardingConfig:
    """Splits every pool by row over all positions, whatever the strategy."""
    by_hand = {*config.placements, *(name for row in config.shard_matrix for name in row)}
    for name in (name for shape in shapes for name in shape.members if name in by_hand):
        raise InputError(
            f"Table {name!r} is a hash table or is offloaded, so its keys decide where its rows "
            "are. Do not place it by hand."
        )
    placements = dict(config.placements)
    placements |= {shape.name: "row_wise" for shape in shapes if shape.members}
    return dataclasses.replace(config, placements=placements)


def _explained(placement: Placement) -> Placement:
    table = placement.table
    if not table.members:
        return placement
    names = ", ".join(table.members)
    reason = f"growing slots for the hash table(s) {names}"
    if table.cache_fraction < 1:
        reason = f"caches {100 * table.cache_fraction:.3g}% of the host's table(s) {names}"
    return dataclasses.replace(placement, reason=reason)
