"""Exact search for the items whose vectors have the largest dot products with queries."""

import jax
import jax.numpy as jnp

NO_ITEM = -1
CHUNK_ITEMS = 4096
"""The most items in a chunk."""

_SCORES_AT_ONCE = 2**24
_CHUNKS_AT_ONCE = 16
_BLOCK_ITEMS = 16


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
    # Several chunks at once spare merges. For a few queries, copying them would cost more.
    count = min(_SCORES_AT_ONCE // (len(queries) * size), len(queries) // 4, _CHUNKS_AT_ONCE)
    count = min(max(count, 1), len(chunks))

    def merge(best: tuple, due: jax.Array) -> tuple:
        start = jnp.minimum(due, len(chunks) - count)  # The last group overlaps the one before.
        vectors = jax.lax.dynamic_slice_in_dim(chunks, start, count).reshape(count * size, -1)
        scores = jnp.einsum("qd,nd->qn", queries, vectors, precision="highest")
        first = start * size
        numbers = first + jnp.arange(count * size)[None]
        is_new = (numbers >= due * size) & (numbers < num_items)
        # Selecting is much quicker among scores that are mostly equal.
        scores = jnp.where(is_new & (scores > best[0][:, -1:]), scores, -jnp.inf)
        places = jnp.where(exclude >= first, exclude - first, count * size)
        scores, places = _best_blocks(scores.at[rows, places].set(-jnp.inf, mode="drop"), k)
        scores, order = jax.lax.top_k(jnp.concatenate([best[0], scores], axis=1), k)
        items = jnp.concatenate([best[1], first + places], axis=1)
        return (scores, jnp.take_along_axis(items, order, axis=1)), None

    none = jnp.full((len(queries), k), -jnp.inf), jnp.full((len(queries), k), NO_ITEM)
    return jax.lax.scan(merge, none, jnp.arange(0, len(chunks), count))[0]


def _best_blocks(scores: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    """Returns a part of each row that has its `k` best scores, and their ascending places.

    Those scores lie in the `k` blocks with the best maxima, and a maximum costs a tenth of what
    `top_k` spends on the same scores.
    """
    num_rows, size = scores.shape
    if size % _BLOCK_ITEMS or size < 2 * k * _BLOCK_ITEMS:
        return scores, jnp.broadcast_to(jnp.arange(size), scores.shape)
    blocks = scores.reshape(num_rows, -1, _BLOCK_ITEMS)
    chosen = jnp.sort(jax.lax.top_k(blocks.max(axis=2), k)[1], axis=1)[:, :, None]
    places = chosen * _BLOCK_ITEMS + jnp.arange(_BLOCK_ITEMS)[None, None]
    kept = jnp.take_along_axis(blocks, chosen, axis=1)
    return kept.reshape(num_rows, -1), places.reshape(num_rows, -1)
