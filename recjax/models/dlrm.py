"""DLRM (Naumov et al., 2019)."""

import functools
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from recjax.errors import InputError
from recjax.models.inputs import as_logits, check_inputs, common_width, concatenate
from recjax.models.layers import MLP, bottom_layers, logit_layers


class DLRM(nnx.Module):
    """A bottom MLP on the dense features, an interaction with the embeddings, and a top MLP.

    Args:
        num_dense: The number of dense features. With none there is no bottom MLP.
        feature_dims: Each feature's embedding width, in the order that they interact in.
        bottom: The bottom layers' widths. For `dot`, the last is that of every embedding.
        top: The top layers' widths, ending in 1.
        num_labels: The last layer has one output for each label.
        interaction: `dot` gives the top MLP the bottom's vector and then the products of all pairs
            of vectors, in the original's order: (1, 0), (2, 0), (2, 1) and so on, where 0 is the
            bottom's. It has reverse-mode derivatives only. `cat` gives all vectors side by side.
        self_interaction: Whether `dot` includes each vector's product with itself.
        dropout: The share of the top MLP's hidden units to drop in a call with a `dropout_key`.
        dtype: What it computes in. Parameters and logits are `float32`.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        bottom: Sequence[int],
        top: Sequence[int],
        num_labels: int = 1,
        interaction: Literal["dot", "cat"] = "dot",
        self_interaction: bool = False,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.feature_names = tuple(feature_dims)
        self._inputs = num_dense, tuple(feature_dims.items())
        self.interaction = interaction
        self.self_interaction = self_interaction
        bottom = bottom_layers(num_dense, bottom)
        self.bottom = MLP(bottom, dtype=dtype, rngs=rngs)
        self._num_vectors = len(feature_dims) + bool(num_dense)
        if interaction == "dot":
            first = ("the last bottom layer", bottom[-1]) if num_dense else None
            common_width("The dot interaction", feature_dims, first, "Match them, or use 'cat'.")
            width = bottom[-1] + len(_pairs(self._num_vectors, self_interaction)[0])
        elif interaction == "cat":
            width = bottom[-1] + sum(feature_dims.values())
        else:
            raise InputError(f"The interaction must be 'dot' or 'cat', not {interaction!r}.")
        self.top = MLP(
            logit_layers(width, top, num_labels), dropout=dropout, dtype=dtype, rngs=rngs
        )

    def __call__(
        self,
        dense: jax.Array,
        activations: Mapping[str, jax.Array],
        *,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """Returns `float32[batch]` logits for `[batch, num_dense]` and `{name: [batch, dim]}`.

        With several labels the logits are `[batch, labels]`. Dropout happens only with a
        `dropout_key`; NNX's `train()` and `eval()` do not switch it.
        """
        check_inputs(dense, activations, *self._inputs)
        bottom = jax.nn.relu(self.bottom(dense))
        x = concatenate(bottom, activations, self.feature_names)
        if self.interaction == "dot":
            vectors = x.reshape(len(x), self._num_vectors, -1)
            x = jnp.concatenate([bottom, pair_products(vectors, self.self_interaction)], axis=1)
        return as_logits(self.top(x, dropout_key))


def _pairs(num_vectors: int, diagonal: bool) -> tuple[np.ndarray, np.ndarray]:
    return np.tril_indices(num_vectors, 0 if diagonal else -1)


@functools.partial(jax.custom_vjp, nondiff_argnums=(1,))
def pair_products(vectors: jax.Array, diagonal: bool) -> jax.Array:
    """Returns the lower triangle of each sample's `[n, dim]` vectors' products, row by row."""
    batch_size, count, _ = vectors.shape
    rows, columns = _pairs(count, diagonal)
    products = jnp.einsum("bid,bjd->bij", vectors, vectors).reshape(batch_size, -1)
    return products[:, rows * count + columns]


def _forward(vectors: jax.Array, diagonal: bool) -> tuple[jax.Array, jax.Array]:
    return pair_products(vectors, diagonal), vectors


def _backward(diagonal: bool, vectors: jax.Array, grads: jax.Array) -> tuple[jax.Array]:
    # One gather and one product, where automatic differentiation has a scatter and two products.
    count = vectors.shape[1]
    rows, columns = _pairs(count, diagonal)
    places = np.zeros((count, count), np.int32)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    factors = np.where(np.eye(count), 2 * diagonal, 1).astype(grads.dtype)
    return (jnp.einsum("bij,bjd->bid", grads[:, places] * factors[None], vectors),)


pair_products.defvjp(_forward, _backward)
