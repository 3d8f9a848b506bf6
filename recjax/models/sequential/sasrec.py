"""SASRec (Kang and McAuley, 2018), with the block of Meta's research code."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError
from recjax.models.layers import check_positive, linear
from recjax.models.sequential.sequences import Dropout, Encoder, Sequences, layer_norm


class SASRecBlock(nnx.Module):
    """Causal self-attention and a feed-forward layer. Only the queries are normalised."""

    def __init__(self, dim: int, num_heads: int, hidden: int, *, rngs: nnx.Rngs) -> None:
        self.num_heads = num_heads
        self.query, self.key, self.value, self.output = (
            linear(dim, dim, rngs=rngs) for _ in range(4)
        )
        self.hidden, self.last = linear(dim, hidden, rngs=rngs), linear(hidden, dim, rngs=rngs)

    def __call__(self, x: jax.Array, sequences: Sequences, drop: Dropout) -> jax.Array:
        normed = layer_norm(x, 1e-8)
        q, k, v = (
            each.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
            for each in (self.query(normed), self.key(x), self.value(x))
        )

        def attention(places: jax.Array, sees: jax.Array) -> jax.Array:
            scores = jnp.einsum("bhid,bhjd->bhij", q[:, :, places] / q.shape[3] ** 0.5, k)
            weights = jax.nn.softmax(jnp.where(sees[:, None], scores, -1e30))
            return jnp.einsum("bhij,bhjd->bihd", weights, v)

        attended = self.output(sequences.attend(attention).reshape(x.shape))
        x = layer_norm(normed + drop(attended), 1e-8)
        return x + drop(self.last(drop(jax.nn.relu(self.hidden(x)))))


class SASRec(Encoder):
    """A causal transformer over a history.

    Args:
        length: Of the history.
        num_heads: They share the width of the items' vectors.
        hidden: The width of the feed-forward layer; by default that of the vectors.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        length: int,
        num_blocks: int = 2,
        num_heads: int = 1,
        hidden: int | None = None,
        dropout: float = 0.2,
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(num_blocks=num_blocks, num_heads=num_heads, hidden=hidden or 1)
        dim = next(iter(feature_dims.values()))
        if dim % num_heads:
            raise InputError(f"{num_heads} heads cannot share the items' width of {dim}.")
        super().__init__(length, dim, dropout, rngs)
        self.blocks = nnx.List(
            SASRecBlock(dim, num_heads, hidden or dim, rngs=rngs) for _ in range(num_blocks)
        )
