"""HSTU (Zhai et al., 2024), the encoder of Meta's generative recommenders."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.layers import check_positive, linear
from recjax.models.sequential.sequences import Dropout, Encoder, Sequences, layer_norm

_TIME_BUCKETS = 129


class HSTUBlock(nnx.Module):
    """Attention by SiLU in place of softmax, with biases for distance and time, and a gate."""

    def __init__(
        self,
        length: int,
        dim: int,
        num_heads: int,
        head_dims: tuple[int, int],
        times: bool,
        *,
        rngs: nnx.Rngs,
    ) -> None:
        init, (key_dim, value_dim) = nnx.initializers.normal(0.02), head_dims
        self.num_heads, self.value_width = num_heads, num_heads * value_dim
        width = 2 * num_heads * (key_dim + value_dim)
        self.uvqk = nnx.Linear(dim, width, use_bias=False, kernel_init=init, rngs=rngs)
        self.output = linear(self.value_width, dim, rngs=rngs)
        self.distance_bias = nnx.Param(init(rngs.params(), (length,)))
        self.time_bias = nnx.Param(init(rngs.params(), (_TIME_BUCKETS,))) if times else None

    def __call__(self, x: jax.Array, sequences: Sequences, drop: Dropout) -> jax.Array:
        length, width = x.shape[1], self.value_width
        u, v, qk = jnp.split(
            jax.nn.silu(self.uvqk(layer_norm(x, 1e-6))), [width, 2 * width], axis=2
        )
        v, q, k = (
            each.reshape(*x.shape[:2], self.num_heads, -1).swapaxes(1, 2)
            for each in (v, *jnp.split(qk, 2, axis=2))
        )

        def attention(places: jax.Array, sees: jax.Array) -> jax.Array:
            bias = self.distance_bias[...][abs(places[:, None] - jnp.arange(length)[None])][None]
            if self.time_bias is not None:
                seconds = sequences.next_times[:, places, None] - sequences.times[:, None]
                buckets = jnp.log(abs(seconds).clip(1).astype(jnp.float32)) / 0.301
                bias += self.time_bias[...][buckets.astype(jnp.int32).clip(0, _TIME_BUCKETS - 1)]
            scores = jnp.einsum("bhid,bhjd->bhij", q[:, :, places], k) + bias[:, None]
            weights = jnp.where(sees[:, None], jax.nn.silu(scores), 0)
            return jnp.einsum("bhij,bhjd->bihd", weights, v) / length

        attended = sequences.attend(attention).reshape(u.shape)
        return x + self.output(drop(u * layer_norm(attended, 1e-6)))


class HSTU(Encoder):
    """Hierarchical sequential transduction units over a history.

    Args:
        length: Of the history.
        times: Whether attention has a bias for the time between two events.
        key_dim: Of each head, like `value_dim`; by default the heads share the items' width.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        length: int,
        times: bool = False,
        num_blocks: int = 2,
        num_heads: int = 1,
        key_dim: int | None = None,
        value_dim: int | None = None,
        dropout: float = 0.2,
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(num_blocks=num_blocks, num_heads=num_heads)
        dim = next(iter(feature_dims.values()))
        dims = key_dim or dim // num_heads, value_dim or dim // num_heads
        check_positive(key_dim=dims[0], value_dim=dims[1])
        super().__init__(length, dim, dropout, rngs)
        self.blocks = nnx.List(
            HSTUBlock(length, dim, num_heads, dims, times, rngs=rngs) for _ in range(num_blocks)
        )
