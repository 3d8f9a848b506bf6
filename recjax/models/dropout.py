"""Dropout by a hash of each number's place, which on a CPU is far faster than JAX's own bits."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.embeddings.initial_values import mix
from recjax.errors import InputError


class Dropout(nnx.Dropout):
    """`nnx.Dropout` with those masks. It needs `rngs`, and drops each number by itself."""

    def __call__(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        return x if self.deterministic else dropped(x, self.rate, self.rngs())  # type: ignore[misc]


def dropped(x: jax.Array, rate: float, key: jax.Array) -> jax.Array:
    """Zeroes a share of `x`, and scales the rest up to the same mean."""
    return jnp.where(random_words(key, x.shape) >= np.uint32(rate * 2**32), x / (1 - rate), 0)


def random_words(key: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    """Returns `uint32` noise. A row's does not depend on the number of rows."""
    a, b = jax.random.bits(key, (2,), jnp.uint32)
    places = jnp.arange(np.prod(shape), dtype=jnp.uint32).reshape(shape)
    return mix(mix(places ^ a) + b)


def check_dropout(dropout: float) -> None:
    if not 0 <= dropout < 1:
        raise InputError(f"dropout must be at least 0 and below 1; got {dropout}.")
