"""The GPU back end: Pallas kernels that use no atomics, so that equal inputs give equal bits.

The update sorts the ids and cuts them into equal chunks, so skew does not unbalance it. A chunk
updates the rows that lie wholly inside it. For an id that goes on in a neighbour, it hands a
partial sum to a much shorter next pass. Each row is written once, by one program.

The kernels are written once, on a `Tile`, which Mosaic GPU or Triton provides.
"""

import functools
import itertools
import re
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl

from recjax.embeddings import rules
from recjax.embeddings.kernels.entries import bag_of_column, mark_absent, sort_entries
from recjax.embeddings.kernels.gpu_mosaic import MosaicTile
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rules import RowRule, State

Ref = Any

_BUILT_IN_RULES = (
    rules.SGD,
    rules.Adagrad,
    rules.RowwiseAdagrad,
    rules.Adam,
    rules.EveryRowAdam,
    rules.FTRL,
)


class Tile(Protocol):
    """The few rows of width `dim` that one program works on side by side.

    A tile chooses the shapes of its values, which are only for element-wise operations. A value
    with one number for each row, such as an id or a mask, combines with one that holds whole rows.
    """

    @property
    def dim(self) -> int: ...

    @property
    def num_rows(self) -> int: ...

    @property
    def elements_per_thread(self) -> int: ...

    def launch(
        self,
        body: Callable[..., None],
        inputs: Sequence[jax.Array],
        arrays: Sequence[jax.Array],
        outputs: Sequence[jax.ShapeDtypeStruct],
        *,
        num_programs: int,
        name: str,
    ) -> tuple[Sequence[jax.Array], Sequence[jax.Array]]:
        """Runs `body(program, inputs, arrays, outputs)` on refs, and returns the last two.

        `arrays` change in place.
        """

    def row_numbers(self) -> jax.Array:
        """Returns 0 to `num_rows - 1`, one for each row."""

    def zeros(self) -> jax.Array:
        """Returns rows of `float32` zeros."""

    def load(self, array: Ref, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        """Returns `rows` of an array of width `dim` or 1, with zeros for those not `wanted`."""

    def store(self, array: Ref, rows: jax.Array, wanted: jax.Array, values: jax.Array) -> None:
        """Sets those `rows` that are `wanted`."""

    def sum_rows(self, values: jax.Array) -> jax.Array:
        """Returns each row's sum. What pads a row must be zero, as it is after `load`."""


def _unroll(tile: Tile, elements: int, at_most: int) -> int:
    """Returns how many entries a program loads before it waits for the first; a power of two."""
    return min(at_most, 1 << (max(1, elements // tile.elements_per_thread).bit_length() - 1))


def _pool_bag(
    tile: Tile,
    program: jax.Array,
    inputs: Sequence[Ref],
    _: Any,
    outputs: Sequence[Ref],
    *,
    unroll: int,
) -> None:
    """Pools one bag for a tile of samples. `starts` has each bag's first column, and the end."""
    (starts, ids, weights, table), (pooled,) = inputs, outputs
    num_bags = starts.shape[0] - 1
    batch_size = pooled.shape[0] // num_bags
    bag = jax.lax.rem(program, num_bags)
    samples = jax.lax.div(program, num_bags) * tile.num_rows + tile.row_numbers()
    real, start, size = samples < batch_size, starts[bag], starts[bag + 1] - starts[bag]
    first = samples * (ids.shape[0] // batch_size) + start

    def add_columns(step: jax.Array, total: jax.Array) -> jax.Array:
        places = [first + step * unroll + index for index in range(unroll)]
        in_bag = [real & (place < first + size) for place in places]
        loaded = [tile.load(ids, *pair) for pair in zip(places, in_bag, strict=True)]
        terms = []
        for place, wanted, rows in zip(places, in_bag, loaded, strict=True):
            present = wanted & (rows >= 0) & (rows < table.shape[0])
            terms.append((tile.load(table, rows, present), tile.load(weights, place, present)))
        return sum((row * weight for row, weight in terms), total)

    num_steps = jax.lax.div(size + unroll - 1, unroll)
    total = jax.lax.fori_loop(0, num_steps, add_columns, tile.zeros())
    tile.store(pooled, samples * num_bags + bag, real, total)


def _lookup(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    *,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
    make_tile: Callable[[int], Tile],
    in_flight: int,
) -> jax.Array:
    tile = make_tile(layout.dim)
    starts = jnp.array([0, *itertools.accumulate(bag_sizes)], jnp.int32)
    _, (pooled,) = tile.launch(
        functools.partial(_pool_bag, tile, unroll=_unroll(tile, in_flight, max(bag_sizes))),
        inputs=[starts, ids.reshape(-1, 1), weights.reshape(-1, 1), table],
        arrays=[],
        outputs=[jax.ShapeDtypeStruct((len(ids) * len(bag_sizes), layout.dim), jnp.float32)],
        num_programs=pl.cdiv(len(ids), tile.num_rows) * len(bag_sizes),
        name="recjax_lookup",
    )
    return pooled.reshape(len(ids), len(bag_sizes), layout.dim)


def _on_tile(rule: RowRule, tile: Tile) -> RowRule:
    """Returns `rule` for a tile's values. Only the tile knows which elements make up a row."""

    class RowwiseAdagrad(rules.RowwiseAdagrad):
        def _squares(self, grads: jax.Array) -> jax.Array:
            return tile.sum_rows(grads * grads) / tile.dim

    return RowwiseAdagrad(**vars(rule)) if type(rule) is rules.RowwiseAdagrad else rule


def _update_chunks(
    tile: Tile,
    program: jax.Array,
    inputs: Sequence[Ref],
    arrays: Sequence[Ref],
    outputs: Sequence[Ref],
    *,
    rule: RowRule,
    chunk_size: int,
    unroll: int,
) -> None:
    """Walks a tile of chunks side by side.

    Each chunk has two rows of the outputs, for an id that it shares with the chunk before and one
    that it shares with the chunk after: the id, or else -1, and its gradients' sum in this chunk.
    """
    (coefficients, ids, grads, *first_pass), (shared_ids, shared_sums) = inputs, outputs
    numbers = [coefficients[index] for index in range(coefficients.shape[0])]
    chunks = program * tile.num_rows + tile.row_numbers()
    start = chunks * chunk_size

    def id_at(place: jax.Array) -> jax.Array:
        real = (place >= 0) & (place < ids.shape[0])
        return jnp.where(real, tile.load(ids, place, real), -1)

    def source_at(place: jax.Array) -> list[Any]:
        """Returns the row of `grads` and the weight. Later passes have a row for each id."""
        real = place < ids.shape[0]
        return [tile.load(each, place, real) for each in first_pass] or [place, 1.0]

    before = id_at(start - 1)

    def add_entries(step: jax.Array, sums: tuple[jax.Array, ...]) -> tuple[jax.Array, ...]:
        head, total = sums
        places = [start + step * unroll + index for index in range(unroll + 1)]
        pairs = list(itertools.pairwise(map(id_at, places)))
        sources = [source_at(place) for place in places[:-1]]
        entries = []
        for (rows, following), (source, weight) in zip(pairs, sources, strict=True):
            ends = rows != following
            whole = ends & (rows >= 0) & (rows != before)
            old = [tile.load(array, rows, whole) for array in arrays]
            entries.append((rows, ends, whole, old, tile.load(grads, source, rows >= 0), weight))
        for rows, ends, whole, old, grad, weight in entries:
            total += grad * weight
            new_rows, new_state = rule.update(old[0], tuple(old[1:]), total, numbers)
            for array, new in zip(arrays, (new_rows, *new_state), strict=True):
                tile.store(array, rows, whole, new)
            head = jnp.where(ends & (rows == before), total, head)
            total = jnp.where(ends, 0.0, total)
        return head, total

    sums = jax.lax.fori_loop(0, chunk_size // unroll, add_entries, (tile.zeros(), tile.zeros()))
    last, real = start + chunk_size - 1, start < ids.shape[0]
    borders = (id_at(start), before), (id_at(last), id_at(last + 1))
    for side, ((own, neighbour), total) in enumerate(zip(borders, sums, strict=True)):
        shared = jnp.where(own == neighbour, own, -1)
        tile.store(shared_ids, 2 * chunks + side, real, shared)
        tile.store(shared_sums, 2 * chunks + side, shared >= 0, total)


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
    make_tile: Callable[[int], Tile],
    chunk_size: int,
    in_flight: int,
) -> tuple[jax.Array, State]:
    # Sorting only a key and one value lets XLA use its radix sort.
    ids, order = sort_entries(mark_absent(ids, table, layout), jnp.arange(ids.size, dtype="int32"))
    samples, columns = jnp.divmod(order, sum(bag_sizes))
    sources = samples * len(bag_sizes) + jnp.asarray(bag_of_column(bag_sizes))[columns]
    weights = jnp.where(ids >= 0, weights.ravel()[order], 0)
    entries: Sequence[jax.Array]
    entries = ids[:, None], grads.reshape(-1, layout.dim), sources[:, None], weights[:, None]

    tile, arrays = make_tile(layout.dim), [table, *state]
    rule, unroll = _on_tile(rule, tile), _unroll(tile, in_flight, chunk_size)
    body = functools.partial(_update_chunks, tile, rule=rule, chunk_size=chunk_size, unroll=unroll)
    while True:
        num_chunks = pl.cdiv(len(entries[0]), chunk_size)
        (*arrays,), entries = tile.launch(
            body,
            inputs=[coefficients, *entries],
            arrays=arrays,
            outputs=[
                jax.ShapeDtypeStruct((2 * num_chunks, 1), jnp.int32),
                jax.ShapeDtypeStruct((2 * num_chunks, layout.dim), jnp.float32),
            ],
            num_programs=pl.cdiv(num_chunks, tile.num_rows),
            name="recjax_update",
        )
        if num_chunks == 1:
            return arrays[0], tuple(arrays[1:])


def make_kernel(
    make_tile: Callable[[int], Tile], *, chunk_size: int = 16, in_flight: int = 16
) -> Kernel:
    """Returns the back end.

    Args:
        make_tile: Returns the tile for a width.
        chunk_size: The sorted ids in one chunk of the update; a power of two, at least 4.
        in_flight: How many elements of an array a thread loads before it waits for the first.
    """
    assert chunk_size >= 4 and chunk_size.bit_count() == 1

    def objection(platform: str, layout: RowLayout, rule: RowRule) -> str | None:
        if platform != "gpu":
            return f"it needs a GPU, and the devices are {platform}"
        if layout.dtype != "float32":
            return f"it has no {layout.dtype} tables"
        if layout.packed:
            return "it needs plain rows, not packed ones"
        if layout.dim != pl.next_power_of_2(layout.dim) and type(rule) not in _BUILT_IN_RULES:
            return (
                f"it pads rows of width {layout.dim} to a power of two, which could change the "
                f"result of {type(rule).__name__}"
            )
        return None

    options: dict[str, Any] = {"make_tile": make_tile, "in_flight": in_flight}
    lookup = functools.partial(_lookup, **options)
    update = functools.partial(_update, chunk_size=chunk_size, **options)
    return Kernel("pallas_gpu", lookup, update, objection)


def mosaic_objection(device: jax.Device, rule: RowRule) -> str | None:
    """Returns why `KERNEL` cannot serve a GPU and a rule, which leaves `TRITON_KERNEL`."""
    if jax.__version_info__ < (0, 11, 2):  # Before, it lacks the square root or older GPUs.
        return "Mosaic GPU needs JAX 0.11.2 or later"
    if not re.fullmatch(r"\d+\.\d+", getattr(device, "compute_capability", "")):
        return f"Mosaic GPU needs an NVIDIA GPU, which {device.device_kind} is not"
    if type(rule) not in _BUILT_IN_RULES:  # It might reduce over a row, or use any operation.
        return f"Mosaic GPU runs only the built-in optimizers, not {type(rule).__name__}"
    return None


KERNEL = make_kernel(MosaicTile)
TRITON_KERNEL: Kernel | None
try:
    from recjax.embeddings.kernels.gpu_triton import TritonTile

    TRITON_KERNEL = make_kernel(TritonTile)
except ImportError:
    TRITON_KERNEL = None
