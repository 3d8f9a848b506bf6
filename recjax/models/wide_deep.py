"""Wide&Deep (Cheng et al., 2016)."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from recjax.models.inputs import add_wide, check_inputs, concatenate
from recjax.models.layers import MLP, logit_layers


class WideDeep(nnx.Module):
    """An MLP over the dense features and embeddings, plus the sum of the wide features' weights.

    Args:
        num_dense: The number of dense features; it may be 0.
        feature_dims: Each deep feature's embedding width, in the order that the MLP takes them in.
        wide: The features whose activations, of width 1, are added to the logit. With several
            labels they may have one weight for each.
        top: The MLP's widths, ending in 1.
        num_labels: The last layer has one output for each label.
        dropout: The share of its hidden units to drop in a call with a `dropout_key`.
        dtype: What it computes in. Parameters, the wide sum and logits are `float32`.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        wide: Sequence[str],
        top: Sequence[int],
        num_labels: int = 1,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        self.feature_names = tuple(feature_dims)
        self.wide_names = tuple(wide)
        self._inputs = num_dense, (*feature_dims.items(), *((name, None) for name in wide))
        sizes = logit_layers(num_dense + sum(feature_dims.values()), top, num_labels)
        self.top = MLP(sizes, dropout=dropout, dtype=dtype, rngs=rngs)

    def __call__(
        self,
        dense: jax.Array,
        activations: Mapping[str, jax.Array],
        *,
        dropout_key: jax.Array | None = None,
    ) -> jax.Array:
        """See `DLRM.__call__`."""
        check_inputs(dense, activations, *self._inputs)
        dense = jnp.asarray(dense, jnp.float32)  # The activations are about to take its dtype.
        deep = self.top(concatenate(dense, activations, self.feature_names), dropout_key)
        return add_wide(deep, activations, self.wide_names)
