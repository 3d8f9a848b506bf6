"""Computes the vectors of all items of the catalogue, for an evaluation."""

import jax
import jax.numpy as jnp
import numpy as np

from recjax.data import Batch
from recjax.embeddings.bags import NO_ID
from recjax.embeddings.search import CHUNK_ITEMS
from recjax.pipeline.pipeline import Pipeline
from recjax.pipeline.transfer import host_rows, padded_size
from recjax.tasks.catalogue import ItemVectors
from recjax.training.step import CompiledSteps


def item_vectors(steps: CompiledSteps, pipeline: Pipeline) -> ItemVectors | None:
    """Returns them if the data has a catalogue and the task the signature `item`.

    The items go through the pipeline as any rows do, so their tables may be of any kind.
    """
    if (catalogue := steps.catalogue) is None or "item" not in steps.task.signatures():
        return None
    embed = steps.state.embed
    chunks: list[tuple[jax.Array, jax.Array]] = []
    size = padded_size(min(len(catalogue), CHUNK_ITEMS), embed.mesh)
    own = np.arange(*host_rows(size, embed.mesh))
    unread = dict.fromkeys((f.ids_key for f in embed.features), np.full(len(own), NO_ID, np.int32))
    for first in range(0, len(catalogue), size):
        numbers = (first + own).clip(max=len(catalogue) - 1)
        items, counts = catalogue.take(numbers), catalogue.counts[numbers].astype(np.float32)
        if jax.process_count() > 1:  # One program's collectives at a time.
            jax.block_until_ready(chunks[-1:])
        batch = Batch(items.dense, unread | items.ids, counts, items.mask)
        chunks.append(steps.embed_items(pipeline.put(batch)))
    jax.block_until_ready(chunks)
    vectors, item_counts = (_stack(each) for each in zip(*chunks, strict=True))
    return ItemVectors(vectors, item_counts, len(catalogue))


def _stack(arrays: tuple[jax.Array, ...]) -> jax.Array:
    """Stacks a few at a time, since compiling one operation for thousands is slow."""
    parts = [jnp.stack(arrays[start : start + 16]) for start in range(0, len(arrays), 16)]
    return jnp.concatenate(parts)
