"""DeepFM (Guo et al., 2017)."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.inputs import Fields, FirstOrder
from recjax.models.layers import DType, Tower


def pair_sums(fields: jax.Array) -> jax.Array:
    """Returns `[batch, dim]`, the sum of `e[i] * e[j]` over all pairs of `[batch, fields, dim]`."""
    return 0.5 * (fields.sum(axis=1) ** 2 - (fields**2).sum(axis=1))


class DeepFM(nnx.Module):
    """A factorization machine and an MLP on the same embeddings, whose logits are added.

    Args:
        num_dense: The number of dense features; it may be 0.
        feature_dims: Each feature's embedding width. All must be equal.
        wide: The features whose activations are the first-order weights.
        num_labels: With several, each label weighs the columns of the pairs' products for itself.
        hidden: The widths of the MLP's hidden layers.
        dropout: The share of their units to drop in training.
        batch_norm: Whether each has batch norm before its ReLU.
        dtype: What the MLP computes in. Parameters and logits are `float32`.
    """

    wide_by_default = "all"

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        wide: Sequence[str] = (),
        num_labels: int = 1,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self.fields = Fields(num_dense, feature_dims, rngs=rngs)
        self.first_order = FirstOrder(num_dense, wide, num_labels)
        dim, width = self.fields.dim, self.fields.count * self.fields.dim
        self.pair_weights = nnx.Param(jnp.ones((dim, num_labels))) if num_labels > 1 else None
        self.deep = Tower(
            width,
            hidden,
            num_labels,
            dropout=dropout,
            batch_norm=batch_norm,
            dtype=dtype,
            rngs=rngs,
        )

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        """Returns `float32[batch]` logits for `[batch, num_dense]` and `{name: [batch, dim]}`.

        With several labels they are `[batch, labels]`.
        """
        fields = self.fields(dense, activations)
        if self.pair_weights is None:
            second_order = pair_sums(fields).sum(axis=1, keepdims=True)
        else:
            second_order = pair_sums(fields) @ self.pair_weights[...]
        deep = self.deep(fields.reshape(len(fields), -1))
        return self.first_order(second_order + deep, dense, activations)
