"""The device's part of a request: pooling cached rows as training does, and the dense model."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from recjax.embeddings import pooling
from recjax.embeddings.bags import NO_ID, Bags
from recjax.embeddings.kernels import cpu, xla
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rules import SGD
from recjax.embeddings.specs import FeatureSpec, TableSpec
from recjax.serving.addresses import Group
from recjax.serving.dense import Stack
from recjax.serving.slots import ABSENT_SLOT

_FROZEN = SGD(0.0)


class CachedGroup(NamedTuple):
    """A group, and the form of the array that holds its cache."""

    group: Group
    layout: RowLayout
    num_slots: int


def activations(
    groups: Sequence[CachedGroup],
    stacks: Sequence[Stack],
    platform: str,
    arrays: Sequence[jax.Array],
    slots: jax.Array,
    weights: jax.Array | None,
) -> tuple[list[jax.Array], dict[str, jax.Array]]:
    """Returns each stack of activations, and which places of each sequence hold an id.

    The slots and the weights are `[lines, batch]`.
    """
    pooled, columns, present = {}, {}, {}
    ids = jnp.where(slots == ABSENT_SLOT, NO_ID, slots).T
    weights = None if weights is None else weights.T
    for (group, layout, num_slots), array in zip(groups, arrays, strict=True):
        table = TableSpec("cache", num_slots, group.dim, optimizer=_FROZEN)
        features = [
            FeatureSpec(lookup.name, table, combiner=lookup.combiner, bag_size=size)
            for lookup, size in group.lookups
        ]
        sizes = [feature.bag_sizes(feature.bag_size) for feature in features]
        bag_sizes = tuple(itertools.chain(*sizes))
        kernel: Kernel = cpu.KERNEL
        if max(bag_sizes) == 1 or kernel.objection(platform, layout, _FROZEN):
            kernel = xla.KERNEL
        weighed = _weighed(features, group.lines.start, ids, weights)
        vectors = kernel.lookup(array, *weighed, bag_sizes=bag_sizes, layout=layout)
        # The model sees each sample as a batch of one. Cut from that shape, the vectors that it
        # joins again are never parted by the compiler.
        vectors, column = vectors.reshape(len(vectors), 1, -1), 0
        line = group.lines.start
        for feature, own in zip(features, sizes, strict=True):
            if feature.combiner == "none":
                present[feature.name] = ids[:, line : line + feature.bag_size] != NO_ID
            line += feature.bag_size
            pooled[feature.name] = vectors
            columns[feature.name] = (column, column := column + len(own) * group.dim)
    return [
        _joined(pooled[names[0]], [columns[name] for name in names]).reshape(len(ids), *shape)
        for names, shape in stacks
    ], present


def _joined(vectors: jax.Array, spans: Sequence[tuple[int, int]]) -> jax.Array:
    """Returns spans of the last axis side by side. Neighbours are cut out as one."""
    runs: list[slice] = []
    for start, stop in spans:
        runs.append(slice(runs.pop().start if runs and runs[-1].stop == start else start, stop))
    return jnp.concatenate([vectors[:, :, run] for run in runs], axis=2)


def _weighed(
    features: Sequence[FeatureSpec], line: int, ids: jax.Array, weights: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    """Returns `pooling.side_by_side` for features whose ids start at column `line`.

    Neighbours whose weights are not normalized go as one, since each piece is an operation.
    """
    runs, bags = [], {}
    for _, run in itertools.groupby(features, lambda f: f.combiner in ("sum", "none") or f.name):
        first, *others = run
        lines = slice(line, line := line + first.bag_size + sum(f.bag_size for f in others))
        runs.append(first)
        bags[first.name] = Bags(ids[:, lines], None, None if weights is None else weights[:, lines])
    return pooling.side_by_side(runs, bags)
