"""What the sequence encoders share: packed rows, their input layer, and causal attention."""

from collections.abc import Callable
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.models.dropout import check_dropout, dropped

QUERIES_AT_ONCE = 256
"""Attention takes so many places at a time, so its memory grows in step with the length."""


class Sequences(NamedTuple):
    """How sequences lie end to end in rows. Each array is `[batch, length]`.

    Attributes:
        present: Whether a place holds an event.
        firsts: The place at which its sequence starts.
        times: `int32` seconds since the row's first event.
        next_times: The same for the event that follows.
    """

    present: jax.Array
    firsts: jax.Array
    times: jax.Array
    next_times: jax.Array

    @classmethod
    def of(cls, present: jax.Array, gaps: jax.Array | None = None) -> Self:
        """Takes the seconds from each event to the next, which are negative at a sequence's end."""
        gaps = jnp.zeros(present.shape) if gaps is None else gaps
        places = jnp.arange(present.shape[1])[None]
        starts = jnp.pad(gaps[:, :-1] < 0, ((0, 0), (1, 0)))
        seconds = gaps.clip(0, 2**30).round().astype(jnp.int32)
        next_times = seconds.cumsum(
            axis=1
        )  # It may wrap around, and differences are right even so.
        firsts = jax.lax.cummax(jnp.where(starts, places, 0), axis=1)
        return cls(present, firsts, next_times - seconds, next_times)

    def masked(self, x: jax.Array) -> jax.Array:
        return jnp.where(self.present[..., None], x, 0)

    def attend(self, of_places: Callable[[jax.Array, jax.Array], jax.Array]) -> jax.Array:
        """Joins `[batch, some, ...]` results for all places along their second axis.

        Args:
            of_places: Takes `int32[some]` places of queries, and `bool[batch, some, length]` of
                the keys that each may see: those of its own sequence, up to itself.
        """
        length = self.present.shape[1]
        keys = jnp.arange(length)[None, None]

        def of_block(places: jax.Array) -> jax.Array:
            is_earlier = (keys >= self.firsts[:, places, None]) & (keys <= places[None, :, None])
            return of_places(places, is_earlier & self.present[:, None])

        if length <= QUERIES_AT_ONCE:
            return of_block(np.arange(length))  # type: ignore[arg-type]
        blocks = np.resize(np.arange(length), (-(-length // QUERIES_AT_ONCE), QUERIES_AT_ONCE))
        results = jnp.moveaxis(jax.lax.map(jax.checkpoint(of_block), blocks), 0, 1)
        return results.reshape(len(results), -1, *results.shape[3:])[:, :length]


class Encoder(nnx.Module):
    """Scales the events' vectors, adds their positions' own, and applies `blocks` in turn."""

    blocks: nnx.List

    def __init__(self, length: int, dim: int, dropout: float, rngs: nnx.Rngs) -> None:
        check_dropout(dropout)
        self.dropout = dropout
        self.positions = nnx.Param(nnx.initializers.xavier_normal()(rngs.params(), (length, dim)))

    def __call__(
        self, x: jax.Array, sequences: Sequences, key: jax.Array | None = None
    ) -> jax.Array:
        """Maps `[batch, length, dim]` to the same, causally. `key` is that of dropout."""
        drop = Dropout(self.dropout, key)
        positions = jnp.arange(x.shape[1])[None] - sequences.firsts
        x = sequences.masked(drop(x * x.shape[2] ** 0.5 + self.positions[...][positions]))
        for block in self.blocks:
            x = sequences.masked(block(x, sequences, drop))
        return x


class Dropout:
    """Drops with a new mask at each call, or without a key not at all."""

    def __init__(self, rate: float, key: jax.Array | None) -> None:
        self._rate, self._key, self._num_calls = rate, key, 0

    def __call__(self, x: jax.Array) -> jax.Array:
        if not self._rate or self._key is None:
            return x
        self._num_calls += 1
        return dropped(x, self._rate, jax.random.fold_in(self._key, self._num_calls))


def layer_norm(x: jax.Array, epsilon: float) -> jax.Array:
    """Has no scale and no shift."""
    x = x - x.mean(axis=-1, keepdims=True)
    return x * jax.lax.rsqrt((x * x).mean(axis=-1, keepdims=True) + epsilon)
