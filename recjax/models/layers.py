"""The stacks of linear layers that the models share."""

import itertools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from recjax.errors import InputError
from recjax.models.dropout import Dropout, check_dropout

DType = Literal["float32", "bfloat16"]
"""What a model's matrix products compute in. Its parameters and logits are always `float32`."""


def linear(
    num_in: int, num_out: int, *, use_bias: bool = True, dtype: DType = "float32", rngs: nnx.Rngs
) -> nnx.Linear:
    """Returns a layer with Xavier-normal weights and a bias that starts at 0."""
    if min(num_in, num_out) < 1:
        raise InputError(f"A layer needs 1 or more inputs and outputs; got {num_in} and {num_out}.")
    init = nnx.initializers.normal((2 / (num_in + num_out)) ** 0.5)
    return nnx.Linear(
        num_in, num_out, use_bias=use_bias, kernel_init=init, dtype=jnp.dtype(dtype), rngs=rngs
    )


class Tower(nnx.Module):
    """Hidden layers, each linear, then batch norm, ReLU and dropout; and perhaps an output layer.

    NNX's `train()` and `eval()` switch its dropout and its batch norm.

    Args:
        hidden: The hidden layers' widths; there may be none.
        num_out: The width of a last layer that is only linear. By default there is none.

    Attributes:
        width: That of its result.
    """

    def __init__(
        self,
        num_in: int,
        hidden: Sequence[int],
        num_out: int | None = None,
        *,
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        check_dropout(dropout)
        sizes = num_in, *hidden
        self.width = num_out or sizes[-1]
        # Batch norm would cancel a bias, and Adam would then move it by rounding errors alone.
        self.layers = nnx.List(
            linear(*pair, use_bias=not batch_norm, dtype=dtype, rngs=rngs)
            for pair in itertools.pairwise(sizes)
        )
        self.norms = nnx.List(
            nnx.BatchNorm(size, momentum=0.9, dtype=jnp.dtype(dtype), rngs=rngs)
            for size in (hidden if batch_norm else ())
        )
        self.dropout = Dropout(dropout, rngs=rngs) if dropout and hidden else None
        self.output = linear(sizes[-1], num_out, dtype=dtype, rngs=rngs) if num_out else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `[batch, num_in]` to `float32[batch, width]`."""
        for index, layer in enumerate(self.layers):
            x = layer(x)
            x = jax.nn.relu(self.norms[index](x) if self.norms else x)
            x = self.dropout(x) if self.dropout else x
        return (self.output(x) if self.output else x).astype(jnp.float32)


class MLP(nnx.Module):
    """DLRM's linear layers, with a ReLU and then dropout between them; the last has neither.

    Weights start normal with variance `2 / (in + out)`, and biases with `1 / out`.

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
        check_dropout(dropout)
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


def check_positive(**counts: int) -> None:
    """Raises `InputError` for a setting below 1."""
    for name, count in counts.items():
        if count < 1:
            raise InputError(f"{name} must be 1 or more; got {count}.")


def bottom_layers(num_dense: int, sizes: Sequence[int]) -> tuple[int, ...]:
    """Returns the sizes of an MLP on the dense features."""
    return (num_dense, *sizes) if num_dense else (0,)


def logit_layers(num_inputs: int, sizes: Sequence[int], num_labels: int) -> tuple[int, ...]:
    """Returns the sizes of an MLP that gives one logit for each label."""
    if not sizes or sizes[-1] != 1:
        raise InputError(f"The top layers must end in a width of 1, the logit; got {list(sizes)}.")
    return num_inputs, *sizes[:-1], num_labels
