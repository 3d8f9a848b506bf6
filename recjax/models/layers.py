"""What the models share."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from recjax.errors import InputError, suggest


class MLP(nnx.Module):
    """Linear layers with a ReLU, and then dropout, between them. The last layer has neither.

    Weights start as in DLRM: normal with variance `2 / (in + out)`, and biases with `1 / out`.

    Args:
        sizes: The input's width and then each layer's; `[0]` has no input and no layers.
        dtype: What it computes in; parameters stay `float32`.
    """

    def __init__(
        self,
        sizes: Sequence[int],
        *,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if list(sizes) != [0] and (len(sizes) < 2 or min(sizes) < 1):
            raise InputError(f"An MLP needs an input and layers of width 1 or more; got {sizes}.")
        if not 0 <= dropout < 1:
            raise InputError(f"dropout must be at least 0 and below 1; got {dropout}.")
        self.dropout = dropout
        self.dtype = jnp.dtype(dtype)
        self.layers = nnx.List(
            nnx.Linear(
                num_in,
                num_out,
                kernel_init=nnx.initializers.normal((2 / (num_in + num_out)) ** 0.5),
                bias_init=nnx.initializers.normal(num_out**-0.5),
                dtype=self.dtype,
                rngs=rngs,
            )
            for num_in, num_out in itertools.pairwise(sizes)
        )

    def __call__(self, x: jax.Array, dropout_key: jax.Array | None = None) -> jax.Array:
        """Maps `[batch, sizes[0]]` to `[batch, sizes[-1]]`; without a key nothing is dropped."""
        if not self.layers:
            return jnp.asarray(x, self.dtype)
        *hidden, last = self.layers
        for index, layer in enumerate(hidden):
            x = jax.nn.relu(layer(x))
            if self.dropout and dropout_key is not None:
                key = jax.random.fold_in(dropout_key, index)
                kept = jax.random.bernoulli(key, 1 - self.dropout, x.shape)
                x = jnp.where(kept, x / (1 - self.dropout), 0)
        return last(x)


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


def bottom_layers(num_dense: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns the sizes of an MLP on the dense features."""
    return (num_dense, *sizes) if num_dense else (0,)


def logit_layers(num_inputs: int, sizes: Sequence[int], num_labels: int) -> tuple[int, ...]:
    """Returns the sizes of an MLP that gives one logit for each label."""
    if not sizes or sizes[-1] != 1:
        raise InputError(f"The top layers must end in a width of 1, the logit; got {list(sizes)}.")
    return num_inputs, *sizes[:-1], num_labels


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
