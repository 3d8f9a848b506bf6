"""DLRM with DCN V2's low-rank cross layers (Wang et al., 2021), the MLPerf model."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from recjax.errors import InputError
from recjax.models.layers import (
    MLP,
    as_logits,
    bottom_layers,
    check_inputs,
    concatenate,
    logit_layers,
)


class CrossLayer(nnx.Module):
    """`x0 * up(down(x)) + x`, with Xavier-normal weights and a bias that starts at 0."""

    def __init__(self, width: int, rank: int, *, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        init, dtype = nnx.initializers.normal((2 / (width + rank)) ** 0.5), jnp.dtype(dtype)
        self.down = nnx.Linear(
            width, rank, use_bias=False, kernel_init=init, dtype=dtype, rngs=rngs
        )
        self.up = nnx.Linear(rank, width, kernel_init=init, dtype=dtype, rngs=rngs)

    def __call__(self, x0: jax.Array, x: jax.Array) -> jax.Array:
        return x0 * self.up(self.down(x)) + x


class DLRMDCNv2(nnx.Module):
    """A `DLRM` whose interaction is cross layers over all vectors, the bottom MLP's first.

    Args:
        cross_layers: The number of cross layers.
        cross_rank: The width of each one's bottleneck.

    The other arguments and the call are as in `DLRM`; embeddings may have any widths.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        bottom: Sequence[int],
        top: Sequence[int],
        cross_layers: int,
        cross_rank: int,
        num_labels: int = 1,
        dropout: float = 0.0,
        dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs,
    ) -> None:
        if min(cross_layers, cross_rank) < 1:
            raise InputError(
                f"cross_layers and cross_rank must be positive; got {cross_layers}, {cross_rank}."
            )
        self.feature_names = tuple(feature_dims)
        self._inputs = num_dense, tuple(feature_dims.items())
        bottom = bottom_layers(num_dense, bottom)
        self.bottom = MLP(bottom, dtype=dtype, rngs=rngs)
        width = bottom[-1] + sum(feature_dims.values())
        self.crosses = nnx.List(
            CrossLayer(width, cross_rank, dtype=dtype, rngs=rngs) for _ in range(cross_layers)
        )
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
        """See `DLRM.__call__`."""
        check_inputs(dense, activations, *self._inputs)
        x = x0 = concatenate(jax.nn.relu(self.bottom(dense)), activations, self.feature_names)
        for cross in self.crosses:
            x = cross(x0, x)
        return as_logits(self.top(x, dropout_key))
