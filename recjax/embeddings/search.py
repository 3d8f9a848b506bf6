"""Exact search for the items whose vectors have the largest dot products with queries."""

import jax
import jax.numpy as jnp

NO_ITEM = -1
CHUNK_ITEMS = 4096
"""The most items that are scored at once."""


def top_k(
    queries: jax.Array, chunks: jax.Array, num_items: int | jax.Array, k: int, exclude: jax.Array
) -> tuple[jax.Array, jax.Array]:
    """Returns the `[queries, k]` best scores and their items' numbers; a tie goes to the lower.

    Where fewer than `k` items are left, the rest are `NO_ITEM`, with a score of minus infinity.

    Args:
        queries: `float32[queries, dim]`.
        chunks: `float32[chunks, size, dim]`, the vectors of `num_items` items and then padding.
        exclude: `int32[queries, any]`, each query's items to leave out, padded with `NO_ITEM`.
    """
    size, rows = chunks.shape[1], jnp.arange(len(queries))[:, None]

    def merge(best: tuple, chunk: tuple) -> tuple:
        vectors, first = chunk
        scores = jnp.einsum("qd,nd->qn", queries, vectors, precision="highest")
        scores = jnp.where(first + jnp.arange(size)[None] < num_items, scores, -jnp.inf)
        places = jnp.where(exclude >= first, exclude - first, size)
        scores = scores.at[rows, places].set(-jnp.inf, mode="drop")
        scores, places = jax.lax.top_k(scores, min(k, size))
        scores, order = jax.lax.top_k(jnp.concatenate([best[0], scores], axis=1), k)
        items = jnp.concatenate([best[1], first + places], axis=1)
        return (scores, jnp.take_along_axis(items, order, axis=1)), None

    none = jnp.full((len(queries), k), -jnp.inf), jnp.full((len(queries), k), NO_ITEM)
    return jax.lax.scan(merge, none, (chunks, size * jnp.arange(len(chunks))))[0]
