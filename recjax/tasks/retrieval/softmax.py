"""Softmax cross-entropy of each query's item against the candidates that are other items."""

import jax
import jax.numpy as jnp

from recjax.embeddings.search import NO_ITEM

_MASKED = -1e30  # Not minus infinity, whose gradient is NaN where a query has no candidate.
_LOGITS_PER_CHUNK = 2**23


def against_own(
    queries: jax.Array,
    positives: jax.Array,
    targets: jax.Array,
    candidates: jax.Array,
    numbers: jax.Array,
) -> jax.Array:
    """Returns `[batch, places]` losses, where each row has candidates of its own.

    Args:
        queries: `[batch, places, dim]`, divided by the temperature.
        positives: `[batch, places]`, the logit of each query's item.
        targets: `[batch, places]`, that item's number in the catalogue.
        candidates: `[batch, count, dim]`.
        numbers: `[batch, count]`, theirs in the catalogue, or `NO_ITEM` for none.
    """
    logits = jnp.einsum("bpd,bcd->bpc", queries, candidates)
    return _loss(positives, _log_sum(logits, numbers[:, None], targets))


def against_all(
    queries: jax.Array,
    positives: jax.Array,
    targets: jax.Array,
    candidates: jax.Array,
    numbers: jax.Array,
    corrections: jax.Array | None = None,
    chosen: jax.Array | None = None,
) -> jax.Array:
    """Does what `against_own` does with the candidates of all rows together.

    It scores some columns of `candidates` at a time, and does so again going backward.

    Args:
        corrections: `[batch, count]`, subtracted from the candidates' logits.
        chosen: `[batch, places, any]`, the only candidates of each query. Their numbers must be
            their places in `candidates`, counted row by row.
    """
    batch_size, count, _ = candidates.shape
    width = min(count, max(_LOGITS_PER_CHUNK // (positives.size * batch_size), 1))

    def cut(array: jax.Array, fill: float) -> jax.Array:
        """Returns `[chunks, batch * width, ...]`."""
        padding = [(0, 0), (0, -count % width), *[(0, 0)] * (array.ndim - 2)]
        array = jnp.pad(array, padding, constant_values=fill)
        array = array.reshape(batch_size, -1, width, *array.shape[2:]).swapaxes(0, 1)
        return array.reshape(len(array), -1, *array.shape[3:])

    def add(total: jax.Array, chunk: tuple) -> tuple[jax.Array, None]:
        index, vectors, own, correction = chunk
        logits = jnp.einsum("bpd,nd->bpn", queries, vectors) - correction[None, None]
        own = own[None, None]
        if chosen is not None:
            row, column = chosen // count, chosen % count - index * width
            logits = jnp.take_along_axis(logits, row * width + column, axis=2, mode="clip")
            own = jnp.where((column >= 0) & (column < width), chosen, NO_ITEM)
        return jnp.logaddexp(total, _log_sum(logits, own, targets)), None

    corrections = jnp.zeros(numbers.shape) if corrections is None else corrections
    chunks = cut(candidates, 0), cut(numbers, NO_ITEM), cut(corrections, 0)
    indices, none = jnp.arange(len(chunks[0])), jnp.full(positives.shape, _MASKED)
    step = jax.checkpoint(add) if len(indices) > 1 else add
    return _loss(positives, jax.lax.scan(step, none, (indices, *chunks))[0])


def _log_sum(logits: jax.Array, numbers: jax.Array, targets: jax.Array) -> jax.Array:
    counts = (numbers != NO_ITEM) & (numbers != targets[..., None])
    return jax.nn.logsumexp(jnp.where(counts, logits, _MASKED), axis=-1)


def _loss(positives: jax.Array, others: jax.Array) -> jax.Array:
    return jax.nn.softplus(others - positives)
