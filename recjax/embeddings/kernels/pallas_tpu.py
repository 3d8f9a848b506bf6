"""The TPU back end: Pallas kernels for the TensorCore that leave the table in HBM.

Each grid step starts one DMA for every id of a tile, so hundreds are in flight, and then computes
on the whole tile at once. Absent ids start none.
"""

import functools

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from recjax.embeddings.kernels import tpu_lines
from recjax.embeddings.kernels.entries import bag_of_column, mark_absent, sort_entries
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.kernels.tpu_lines import Ref, as_column, line_of, own_lanes, running_sums
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rules import RowRule, State, state_layouts

_IN_HBM = pl.BlockSpec(memory_space=pl.ANY)


def _lookup_tile(
    bags: Ref,
    lines: Ref,
    ids: Ref,
    weights: Ref,
    table: Ref,
    pooled: Ref,
    buffer: Ref,
    total: Ref,
    semaphore: Ref,
    *,
    layout: RowLayout,
) -> None:
    """Adds one column of ids to the bags of a tile of samples. `bags` has a -1 at either end."""
    column = pl.program_id(1) + 1
    wait = tpu_lines.start_reads(lines, table, buffer, semaphore)

    @pl.when(bags[column - 1] != bags[column])
    def _() -> None:
        total[...] = jnp.zeros(total.shape, jnp.float32)

    own, factors = own_lanes(as_column(ids), layout), as_column(weights)
    wait()
    total[...] += jnp.where(own, buffer[...] * factors, 0)

    @pl.when(bags[column + 1] != bags[column])
    def _() -> None:
        pooled[...] = tpu_lines.to_rows(total[...], layout)


def _lookup(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    *,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
    max_tile: int,
    interpret: pltpu.InterpretParams | None,
) -> jax.Array:
    batch_size = len(ids)
    size = tpu_lines.tile_size(batch_size, layout, max_tile)
    num_tiles = pl.cdiv(batch_size, size)
    ids = tpu_lines.tiles(mark_absent(ids, table, layout).T, size, -1)
    tile = functools.partial(
        pl.BlockSpec, (None, 1, size), lambda i, column, _: (column * num_tiles + i, 0, 0)
    )
    buffer = pltpu.VMEM((size, table.shape[1]), jnp.float32)
    pooled = pl.pallas_call(
        functools.partial(_lookup_tile, layout=layout),
        jax.ShapeDtypeStruct((len(bag_sizes), num_tiles * size, layout.dim), jnp.float32),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(num_tiles, sum(bag_sizes)),
            in_specs=[tile(memory_space=pltpu.SMEM), tile(), tile(), _IN_HBM],
            out_specs=pl.BlockSpec(
                (None, size, layout.dim), lambda i, column, bags: (bags[column + 1], i, 0)
            ),
            scratch_shapes=[buffer, buffer, pltpu.SemaphoreType.DMA],
        ),
        compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
        interpret=interpret or False,
        name="recjax_lookup",
    )(
        jnp.pad(bag_of_column(bag_sizes), 1, constant_values=-1),
        line_of(ids, layout),
        ids,
        tpu_lines.tiles(weights.T, size, 0),
        table,
    )
    return pooled[:, :batch_size].swapaxes(0, 1)


def _merge(
    lines: jax.Array, rows: jax.Array, own: jax.Array, ids: jax.Array, layout: RowLayout
) -> jax.Array:
    """Puts each new row into its `own` lanes, in its slot and in later slots of the same line."""
    new = tpu_lines.to_lines(rows, layout)
    if layout.rows_per_line > 1:
        keys = line_of(ids, layout)
        new = running_sums(jnp.where(own, new, 0), keys)
        own = running_sums(own.astype(jnp.float32), keys) > 0
    return jnp.where(own, new, lines)


def _update_tile(
    coefficients: Ref,
    sources: Ref,
    reads: list[Ref],
    writes: list[Ref],
    entries: list[Ref],
    grads: Ref,
    _aliased: list[Ref],
    arrays: list[Ref],
    buffers: list[Ref],
    grad_buffer: Ref,
    carry: Ref,
    semaphores: Ref,
    *,
    layouts: tuple[RowLayout, ...],
    rule: RowRule,
) -> None:
    """Sums the gradients of a tile of sorted ids, and updates the rows whose last entry is here.

    `carry` hands the sum of an unfinished id to the next tile. A tile's writes land before the
    next tile reads, so the rows of one line may be spread over several tiles.
    """

    @pl.when(pl.program_id(0) == 0)
    def _() -> None:
        carry[...] = jnp.zeros(carry.shape, jnp.float32)

    @pl.when(sources[0, 0] >= 0)  # Absent ids come last, and may fill whole tiles.
    def _() -> None:
        ends = [
            (*pair, semaphores.at[i]) for i, pair in enumerate(zip(arrays, buffers, strict=True))
        ]
        wait_for_grads = tpu_lines.start_reads(
            sources, grads, grad_buffer, semaphores.at[len(ends)]
        )
        waits = [tpu_lines.start_reads(lines, *end) for lines, end in zip(reads, ends, strict=True)]
        ids, finished, weights = map(as_column, entries)

        wait_for_grads()
        slots = jax.lax.broadcasted_iota(jnp.int32, grad_buffer.shape, 0)
        sums = running_sums(grad_buffer[...] * weights + jnp.where(slots == 0, carry[...], 0), ids)
        carry[...] = jnp.where(finished < 0, sums, 0)[-1:]

        for wait in waits:
            wait()
        owns = [own_lanes(finished, layout) for layout in layouts]
        rows, *state = (
            tpu_lines.to_rows(jnp.where(own, buffer[...], 0), layout)
            for own, buffer, layout in zip(owns, buffers, layouts, strict=True)
        )
        numbers = [coefficients[i] for i in range(coefficients.shape[0])]
        rows, new_state = rule.update(rows, tuple(state), sums[:, : layouts[0].dim], numbers)
        for new, own, buffer, layout in zip(
            (rows, *new_state), owns, buffers, layouts, strict=True
        ):
            buffer[...] = _merge(buffer[...], new, own, ids, layout)

        waits = [
            tpu_lines.start_writes(lines, *end) for lines, end in zip(writes, ends, strict=True)
        ]
        for wait in waits:
            wait()


def _last_in_tile(keys: jax.Array) -> jax.Array:
    """Returns whether each of the sorted `[tiles, 1, size]` keys is the last of its run there."""
    return keys != jnp.pad(keys[..., 1:], ((0, 0), (0, 0), (0, 1)), constant_values=-1)


def _update(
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
    max_tile: int,
    interpret: pltpu.InterpretParams | None,
) -> tuple[jax.Array, State]:
    arrays, layouts = [table, *state], (layout, *state_layouts(rule, layout))
    size = tpu_lines.tile_size(ids.size, layout, max_tile)
    # Every bag's gradient gets a line to itself, which a DMA can fetch.
    grads = grads.swapaxes(0, 1).reshape(-1, layout.dim)
    grads = jnp.pad(grads, ((0, 0), (0, table.shape[1] - layout.dim)))
    samples = jnp.arange(len(ids), dtype=jnp.int32)
    sources = jnp.asarray(bag_of_column(bag_sizes))[:, None] * len(ids) + samples[None, :]
    ids, sources, weights = sort_entries(mark_absent(ids, table, layout).T, sources, weights.T)
    finished = jnp.where(ids != jnp.pad(ids[1:], (0, 1), constant_values=-1), ids, -1)
    ids, finished, sources, weights = (
        tpu_lines.tiles(values, size, -1) for values in (ids, finished, sources, weights)
    )
    lines = [line_of(ids, form) for form in layouts]
    reads = [jnp.where(_last_in_tile(ids), line, -1) for line in lines]
    # Of two DMAs to one line only one would count, so a line's last slot writes for all of them.
    writes = [jnp.where(_last_in_tile(line), line, -1) for line in lines]

    tile = functools.partial(pl.BlockSpec, (None, 1, size), lambda i: (i, 0, 0))
    scalars, count = tile(memory_space=pltpu.SMEM), len(arrays)
    inputs, in_specs = zip(
        (coefficients, pl.BlockSpec(memory_space=pltpu.SMEM)),
        (jnp.where(ids < 0, -1, sources), scalars),
        (reads, [scalars] * count),
        (writes, [scalars] * count),
        ([ids, finished, weights], [tile()] * 3),
        (grads, _IN_HBM),
        (arrays, [_IN_HBM] * count),
        strict=True,
    )
    first_array = len(jax.tree.leaves(inputs)) - count
    ((table, *new_state),) = pl.pallas_call(
        functools.partial(_update_tile, layouts=layouts, rule=rule),
        ([jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays],),
        grid=(len(ids),),
        in_specs=in_specs,
        out_specs=([_IN_HBM] * count,),
        scratch_shapes=[
            [pltpu.VMEM((size, array.shape[1]), jnp.float32) for array in arrays],
            pltpu.VMEM((size, table.shape[1]), jnp.float32),
            pltpu.VMEM((1, table.shape[1]), jnp.float32),
            pltpu.SemaphoreType.DMA((count + 1,)),
        ],
        input_output_aliases={first_array + i: i for i in range(count)},
        compiler_params=pltpu.CompilerParams(dimension_semantics=("arbitrary",)),
        interpret=interpret or False,
        name="recjax_update",
    )(*inputs)
    return table, tuple(new_state)


def make_kernel(*, interpret: pltpu.InterpretParams | None = None, max_tile: int = 256) -> Kernel:
    """Returns the back end.

    Args:
        interpret: Simulates a TPU on the CPU, at milliseconds a row. It is for tests.
        max_tile: The most ids in a tile, for lines of 128 lanes.
    """

    def objection(platform: str, layout: RowLayout, rule: RowRule) -> str | None:
        if platform != "tpu" and not interpret:
            return f"it needs a TPU, and the devices are {platform}"
        if layout.dtype != "float32":
            return f"it has no {layout.dtype} tables"
        return None if layout.packed else "it needs rows packed into lines of 128 lanes"

    return Kernel(
        "pallas_tpu",
        functools.partial(_lookup, max_tile=max_tile, interpret=interpret),
        functools.partial(_update, max_tile=max_tile, interpret=interpret),
        objection,
    )


KERNEL = make_kernel()
