"""Stochastic rounding to `bfloat16`, with noise that is the same on any mesh and kernel.

Rounding to the nearest would lose every change below 1/512 of a value. So 16 bits of noise are
added to the lower half of the `float32` before that is cut off, and the mean result is exact. With
`mix`, `a`, `low` and `high` as in `initial_values.py`, and `step` the number of earlier steps:

    tag = (a + low + mix(high)) % 2**24
    noise = mix(tag ^ mix(2 * step + 1)) * (mix(column + 1) | 1) >> 16

A rule's `finish_step` rounds with `2 * step + 2`.
"""

import dataclasses
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np

from recjax.embeddings.initial_values import mix, table_words

_TAG_MASK = np.uint32(2**24 - 1)  # So a `float32` holds a tag exactly.


def key_tags(seed: int, table_name: str, keys: np.ndarray) -> np.ndarray:
    """Returns the `uint32[n]` tags of ids or `int64` keys."""
    low, high = np.ascontiguousarray(keys, "<i8").view("<u4").reshape(-1, 2).T
    return (table_words(seed, table_name)[0] + low + mix(high)) & _TAG_MASK


def column_multipliers(columns: np.ndarray) -> np.ndarray:
    return mix(columns.astype(np.uint32) + 1) | 1


def step_salt(step: jax.Array, *, finishing: bool = False) -> jax.Array:
    return mix(2 * step.astype(jnp.uint32) + (2 if finishing else 1))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rounding:
    """The noise for one shard in one step. The `cpu` kernel takes the fields in this order.

    Attributes:
        salt: `uint32[]`, from `step_salt`.
        pieces: `uint32[3, pieces]`. For each: its first row, and the base and the stride that give
            row `r` the tag `base + r * stride`.
        multipliers: `uint32[pieces, dim]`, from `column_multipliers`.
        tags: For a pool, whose rows have no fixed place, `float32[rows, 1]` in stored form.
    """

    salt: jax.Array
    pieces: jax.Array
    multipliers: jax.Array
    tags: jax.Array | None = None

    @classmethod
    def of_one_table(cls, step: int, dim: int) -> Self:
        """Returns one for a shard whose rows are their own tags."""
        pieces = jnp.array([[0], [0], [1]], jnp.uint32)
        multipliers = jnp.asarray(column_multipliers(np.arange(dim)[None]))
        return cls(step_salt(jnp.int32(step)), pieces, multipliers)

    def round(self, values: jax.Array, rows: jax.Array) -> jax.Array:
        """Returns the `float32[n, dim]` values of the shard's `int32[n]` rows as `bfloat16`."""
        first_rows, bases, strides = self.pieces
        rows = rows.astype(jnp.uint32)
        piece = jnp.searchsorted(first_rows, rows, side="right") - 1
        if self.tags is None:
            tags = (bases[piece] + rows * strides[piece]) & _TAG_MASK
        else:
            tags = self.tags.ravel()[rows].astype(jnp.uint32)
        noise = mix(tags ^ self.salt)[:, None] * self.multipliers[piece] >> 16
        # Noise could carry a NaN's bits over into those of a zero.
        bits = values.view(jnp.uint32) + jnp.where(jnp.isnan(values), 0, noise)
        return (bits >> 16).astype(jnp.uint16).view(jnp.bfloat16)
