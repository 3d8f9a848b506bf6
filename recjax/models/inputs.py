"""Checks what goes into a model, arranges it, and shapes the logits that come out."""

import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError, suggest


class Concatenation(nnx.Module):
    """Checks a model's inputs, and puts the dense features and the embeddings side by side.

    Attributes:
        width: That of its result.
    """

    def __init__(self, num_dense: int, feature_dims: Mapping[str, int]) -> None:
        self.names = tuple(feature_dims)
        self.width = num_dense + sum(feature_dims.values())
        self._inputs = num_dense, tuple(feature_dims.items())

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        """Returns `float32[batch, width]`."""
        check_inputs(dense, activations, *self._inputs)
        return concatenate(jnp.asarray(dense, jnp.float32), activations, self.names)


class Fields(nnx.Module):
    """Checks a model's inputs, and gives each a vector of the embeddings' one width.

    A dense feature's vector is its value times a learned one, which starts small.

    Attributes:
        count, dim: The number of vectors and their width.
    """

    def __init__(self, num_dense: int, feature_dims: Mapping[str, int], *, rngs: nnx.Rngs) -> None:
        self.inputs = Concatenation(num_dense, feature_dims)
        self.count = num_dense + len(feature_dims)
        self.dim = common_width("This model", feature_dims)
        vectors = 0.01 * jax.random.normal(rngs.params(), (num_dense, self.dim))
        self.vectors = nnx.Param(vectors) if num_dense else None

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        """Returns `float32[batch, count, dim]`, the dense features' first."""
        dense, sparse = jnp.split(self.inputs(dense, activations), [dense.shape[-1]], axis=1)
        fields = sparse.reshape(len(dense), -1, self.dim)
        if self.vectors is None:
            return fields
        return jnp.concatenate([dense[:, :, None] * self.vectors[...][None], fields], axis=1)


class FirstOrder(nnx.Module):
    """Logistic regression's term: a weight for each dense feature and each wide feature's id."""

    def __init__(self, num_dense: int, wide: Sequence[str], num_labels: int) -> None:
        self.wide_names = tuple(wide)
        self.weights = nnx.Param(jnp.zeros((num_dense, num_labels))) if num_dense else None

    def __call__(
        self, outputs: jax.Array, dense: jax.Array, activations: Mapping[str, jax.Array]
    ) -> jax.Array:
        """Adds the term to `float32[batch, labels]` outputs, and returns the logits."""
        check_inputs(dense, activations, dense.shape[-1], dict.fromkeys(self.wide_names).items())
        if self.weights is not None:
            outputs += jnp.asarray(dense, jnp.float32) @ self.weights[...]
        return add_wide(outputs, activations, self.wide_names)


def check_inputs(
    dense: jax.Array,
    activations: Mapping[str, jax.Array],
    num_dense: int,
    dims: Iterable[tuple[str, int | None]],
) -> None:
    """Raises `InputError` unless each feature has `dim` numbers a sample; `None` is any number."""
    if dense.ndim != 2 or dense.shape[1] != num_dense:
        raise InputError(f"The dense features must be [batch, {num_dense}]; got {dense.shape}.")
    if not isinstance(activations, Mapping):
        raise InputError(
            f"The activations must be a dict, not {type(activations).__name__}. A lookup "
            "returns two things: activations, route = embed(ids)."
        )
    for name, dim in dims:
        if name not in activations:
            raise InputError(f"There are no activations of {name!r}. {suggest(name, activations)}")
        shape = activations[name].shape
        if shape[0] != len(dense) or dim not in (None, math.prod(shape[1:])):
            raise InputError(
                f"The activations of {name!r} have shape {shape}, but the model needs "
                f"{(len(dense), dim or 1)}."
            )


def concatenate(
    dense: jax.Array, activations: Mapping[str, jax.Array], names: Sequence[str]
) -> jax.Array:
    """Returns `dense` and then the activations of `names` side by side, in the dtype of `dense`."""
    vectors = [activations[name].reshape(len(dense), -1).astype(dense.dtype) for name in names]
    return jnp.concatenate([dense, *vectors], axis=1)


def common_width(
    user: str,
    feature_dims: Mapping[str, int],
    first: tuple[str, int] | None = None,
    advice: str = "Give their tables the same dim.",
) -> int:
    """Returns the width of all features and of `first`, a name and a width, if they have one."""
    widths = [(f"feature {name!r}", dim) for name, dim in feature_dims.items()]
    if not widths and not first:
        raise InputError(f"{user} needs at least one sparse feature.")
    other, width = first or widths[0]
    for name, dim in widths:
        if dim != width:
            raise InputError(
                f"{user} needs vectors of one width, but {name} has {dim} and {other} {width}. "
                + advice
            )
    return width


def as_logits(outputs: jax.Array) -> jax.Array:
    """Returns `[batch, labels]` outputs as `float32`, and as `[batch]` if there is one label."""
    return (outputs[:, 0] if outputs.shape[1] == 1 else outputs).astype(jnp.float32)


def add_wide(
    outputs: jax.Array, activations: Mapping[str, jax.Array], names: Sequence[str]
) -> jax.Array:
    """Adds the wide features' weights to `[batch, labels]` outputs, and returns the logits.

    With several labels, a feature has one weight for each label, or one for all.
    """
    outputs, num_labels = outputs.astype(jnp.float32), outputs.shape[1]
    if num_labels == 1:
        return concatenate(outputs, activations, names).sum(axis=1)
    for name in names:
        if (shape := activations[name].shape)[1:] not in ((1,), (num_labels,)):
            raise InputError(
                f"The wide feature {name!r} has activations of shape {shape}. Give its table a "
                f"width of {num_labels}, one weight for each label, or of 1."
            )
        outputs += activations[name].astype(jnp.float32)
    return outputs
