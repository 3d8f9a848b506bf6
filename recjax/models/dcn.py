"""DCN V2 (Wang et al., 2021): cross layers under an MLP, as in MLPerf, or beside one."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from recjax.models.inputs import Concatenation, as_logits, check_inputs, concatenate
from recjax.models.layers import (
    MLP,
    DType,
    Tower,
    bottom_layers,
    check_positive,
    linear,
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
        check_positive(cross_layers=cross_layers, cross_rank=cross_rank)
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


class FullCrossLayer(nnx.Module):
    """`x0 * (x @ W + b) + x`."""

    def __init__(self, width: int, *, dtype: DType, rngs: nnx.Rngs) -> None:
        self.linear = linear(width, width, dtype=dtype, rngs=rngs)

    def __call__(self, x0: jax.Array, x: jax.Array) -> jax.Array:
        return x0 * self.linear(x) + x


class ParallelDCNv2(nnx.Module):
    """Cross layers and an MLP read the same inputs, and one linear layer reads both results.

    Args:
        cross_layers: The number of cross layers.
        cross_rank: The width of each one's bottleneck; by default they have none.

    The other arguments and the call are as in `DeepFM`; embeddings may have any widths.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        cross_layers: int = 3,
        cross_rank: int | None = None,
        hidden: Sequence[int] = (256, 256),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(
            cross_layers=cross_layers, cross_rank=1 if cross_rank is None else cross_rank
        )
        self.inputs = Concatenation(num_dense, feature_dims)
        self.dtype, width = dtype, self.inputs.width
        self.crosses = nnx.List(
            CrossLayer(width, cross_rank, dtype=dtype, rngs=rngs)
            if cross_rank
            else FullCrossLayer(width, dtype=dtype, rngs=rngs)
            for _ in range(cross_layers)
        )
        self.deep = Tower(
            width, hidden, dropout=dropout, batch_norm=batch_norm, dtype=dtype, rngs=rngs
        )
        self.output = linear(width + self.deep.width, num_labels, rngs=rngs)

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        x = x0 = self.inputs(dense, activations).astype(self.dtype)
        for cross in self.crosses:
            x = cross(x0, x)
        both = jnp.concatenate([x.astype(jnp.float32), self.deep(x0)], axis=1)
        return as_logits(self.output(both))
