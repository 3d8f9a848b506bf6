"""Tiles of rows for `pallas_gpu`, on Pallas's Triton back end, which JAX has up to 0.12.1.

A value is `[rows, width]`, with the width rounded up to a power of two, or `[rows, 1]`.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pltriton

Ref = Any

# A program is one warp, whose threads read a row before any of them writes it, with no barrier.
_ONE_WARP = pltriton.CompilerParams(num_warps=1, num_stages=1)
_WARP = 32
_TILE_ELEMENTS = 128


@dataclasses.dataclass(frozen=True)
class TritonTile:
    """See `pallas_gpu.Tile`."""

    dim: int
    interpret: bool = False

    @property
    def num_rows(self) -> int:
        return min(_WARP, max(1, _TILE_ELEMENTS // pl.next_power_of_2(self.dim)))

    @property
    def elements_per_thread(self) -> int:
        return self.num_rows * pl.next_power_of_2(self.dim) // _WARP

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
        return pl.pallas_call(
            lambda _, inputs, arrays, outputs: body(pl.program_id(0), inputs, arrays, outputs),
            ([jax.ShapeDtypeStruct(each.shape, each.dtype) for each in arrays], outputs),
            grid=(num_programs,),
            input_output_aliases={index: index for index in range(len(arrays))},
            compiler_params=_ONE_WARP,
            interpret=self.interpret,
            name=name,
        )(arrays, inputs)

    def row_numbers(self) -> jax.Array:
        return jnp.arange(self.num_rows, dtype=jnp.int32)[:, None]

    def zeros(self) -> jax.Array:
        return jnp.zeros((self.num_rows, pl.next_power_of_2(self.dim)), jnp.float32)

    def load(self, array: Ref, rows: jax.Array, wanted: jax.Array) -> jax.Array:
        view, mask = _view(array, rows, wanted)
        return pltriton.load(view, mask=mask, other=jnp.zeros((), array.dtype))

    def store(self, array: Ref, rows: jax.Array, wanted: jax.Array, values: jax.Array) -> None:
        view, mask = _view(array, rows, wanted)
        pltriton.store(view, values, mask=mask)

    def sum_rows(self, values: jax.Array) -> jax.Array:
        return values.sum(axis=1, keepdims=True)


def _view(array: Ref, rows: jax.Array, wanted: jax.Array) -> tuple[Ref, jax.Array]:
    """Returns a view of `rows`, as wide as a power of two, and the mask of what it may touch."""
    num_rows, width = array.shape
    columns = jnp.arange(pl.next_power_of_2(width), dtype=jnp.int32)[None, :]
    # The interpreter writes masked elements back unchanged, so they must not alias wanted ones.
    return array.at[jnp.where(wanted, rows, num_rows), columns], wanted & (columns < width)
