"""Where a batch's ids went, so that their gradients can follow."""

import dataclasses
import math
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp

from recjax.embeddings.specs import FeatureSpec
from recjax.embeddings.stacked import StackedTables
from recjax.errors import InputError
from recjax.sharding.exchange import Exchange, Residuals


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Route:
    """The second result of a lookup. Pass it on to the update; its fields are not public."""

    residuals: tuple[Residuals, ...]
    exchanges: tuple[Exchange, ...] = dataclasses.field(metadata={"static": True})
    shapes: tuple[tuple[str, tuple[int, ...]], ...] = dataclasses.field(metadata={"static": True})


def activation_shape(feature: FeatureSpec, ids_shape: tuple[int, ...]) -> tuple[int, ...]:
    leading = ids_shape if feature.combiner == "none" else ids_shape[:1]
    return (*leading, feature.table.embedding_dim)


def split_by_feature(
    route: Route, stacks: Sequence[StackedTables], vectors: Sequence[jax.Array]
) -> dict[str, jax.Array]:
    """Cuts the stacks' lookups into features, and joins the column pieces of each."""
    shapes = dict(route.shapes)
    parts: dict[str, dict[int, jax.Array]] = {name: {} for name in shapes}
    for stacked, stack_vectors in zip(stacks, vectors, strict=True):
        stack, column = stacked.storage.stack, 0
        for feature, piece in stacked.uses:
            shape = (*shapes[feature.name][:-1], stack.width)
            size = math.prod(shape[1:])
            part = stack_vectors[:, column : column + size].reshape(shape)
            parts[feature.name][stack.pieces[piece].start] = part
            column += size
    return {
        name: jnp.concatenate([by_start[start] for start in sorted(by_start)], axis=-1)
        for name, by_start in parts.items()
    }


def join_by_stack(
    route: Route, stacks: Sequence[StackedTables], activation_grads: Mapping[str, jax.Array]
) -> list[jax.Array]:
    """Undoes `split_by_feature` for the gradients of its result."""
    if not isinstance(route, Route) or not isinstance(activation_grads, Mapping):
        raise InputError(
            "Give the route from a lookup and then a dict of its activations' gradients; got "
            f"{type(route).__name__} and {type(activation_grads).__name__}."
        )
    if [e.stack for e in route.exchanges] != [stacked.storage.stack for stacked in stacks]:
        raise InputError("This route comes from another EmbeddingCollection.")
    for name, shape in route.shapes:
        found = activation_grads[name].shape if name in activation_grads else "none"
        if found != shape:
            raise InputError(
                f"Feature {name!r} needs a gradient of its activations' shape, {shape}; got "
                f"{found}. Differentiate the loss with respect to all the activations."
            )
    joined = []
    for stacked in stacks:
        pieces = stacked.storage.stack.pieces
        parts = [
            activation_grads[feature.name][..., pieces[piece].start : pieces[piece].stop]
            for feature, piece in stacked.uses
        ]
        flat = [part.reshape(len(part), -1).astype(jnp.float32) for part in parts]
        joined.append(jnp.concatenate(flat, axis=1))
    return joined
