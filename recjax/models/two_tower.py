"""Two towers (Yi et al., 2019): one turns a query into a vector, and the other an item."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.layers import Tower


class Side(nnx.Module):
    """The sum of a bias, of the embeddings that are `dim` wide, and of an MLP over all inputs.

    There is no MLP unless there are hidden layers, dense values or embeddings of another width.

    Attributes:
        dense_places: Where its dense values are among all of a batch.
    """

    def __init__(
        self,
        dense_places: Sequence[int],
        feature_dims: Mapping[str, int],
        dim: int,
        *,
        hidden: Sequence[int],
        dropout: float,
        rngs: nnx.Rngs,
    ) -> None:
        self.dense_places, self.names = tuple(dense_places), tuple(feature_dims)
        self.summed = tuple(name for name, width in feature_dims.items() if width == dim)
        self.bias = nnx.Param(jnp.zeros((1, dim)))
        size = len(dense_places) + sum(feature_dims.values())
        has_mlp = hidden or dense_places or self.summed != self.names
        self.mlp = Tower(size, hidden, dim, dropout=dropout, rngs=rngs) if has_mlp else None

    def __call__(self, dense: jax.Array, vectors: Mapping[str, jax.Array]) -> jax.Array:
        """Returns `[batch, dim]` for this side's own dense values and features."""
        result = sum((vectors[name] for name in self.summed), self.bias[...])
        if self.mlp:
            result += self.mlp(jnp.concatenate([dense, *(vectors[n] for n in self.names)], axis=1))
        return result


class Towers(nnx.Module):
    def __init__(self, query: Side, item: Side) -> None:
        self.query, self.item = query, item
