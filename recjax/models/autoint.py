"""AutoInt (Song et al., 2019)."""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError
from recjax.models.inputs import Fields, as_logits
from recjax.models.layers import DType, Tower, check_positive, linear


class FieldAttention(nnx.Module):
    """`relu(softmax(Q @ K.T) @ V + x @ R)` across fields, with the heads side by side.

    `R` exists only where it must change the width. The arguments are as in `AutoInt`.
    """

    def __init__(
        self,
        num_in: int,
        width: int,
        *,
        num_heads: int,
        scaled: bool = False,
        layer_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        def projection() -> nnx.Linear:
            return linear(num_in, width, use_bias=False, dtype=dtype, rngs=rngs)

        if width % num_heads:
            raise InputError(f"num_heads, {num_heads}, must divide attention_dim, {width}.")
        self.num_heads = num_heads
        self.scale = (width // num_heads) ** -0.5 if scaled else 1.0
        self.query, self.key, self.value = projection(), projection(), projection()
        self.residual = projection() if num_in != width else None
        self.norm = nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) if layer_norm else None

    def __call__(self, x: jax.Array) -> jax.Array:
        """Maps `float32[batch, fields, num_in]` to `float32[batch, fields, width]`."""
        query, key, value = (
            layer(x).reshape(*x.shape[:2], self.num_heads, -1)
            for layer in (self.query, self.key, self.value)
        )
        scores = jnp.einsum("bihd,bjhd->bhij", query, key).astype(jnp.float32)
        weights = jax.nn.softmax(self.scale * scores).astype(value.dtype)
        mixed = jnp.einsum("bhij,bjhd->bihd", weights, value).reshape(*x.shape[:2], -1)
        x = mixed.astype(jnp.float32) + (self.residual(x) if self.residual else x).astype(x.dtype)
        return jax.nn.relu(self.norm(x) if self.norm else x)


class AutoInt(nnx.Module):
    """Self-attention across the fields, then a linear layer on all their vectors.

    Args:
        attention_layers: Their number.
        attention_dim: Their width, over all heads.
        scaled: Whether scores are divided by the root of a head's width.
        layer_norm: Whether each has layer norm before its ReLU.
        hidden: With any hidden layers, an MLP adds its logit, which the paper calls AutoInt+.

    The other arguments and the call are as in `DeepFM`.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        attention_layers: int = 3,
        attention_dim: int = 64,
        num_heads: int = 2,
        scaled: bool = False,
        layer_norm: bool = False,
        hidden: Sequence[int] = (),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(attention_layers=attention_layers, num_heads=num_heads)
        if (dropout or batch_norm) and not hidden:
            raise InputError("AutoInt's dropout and batch_norm are its MLP's, so they need hidden.")
        self.fields = Fields(num_dense, feature_dims, rngs=rngs)
        count, dim = self.fields.count, self.fields.dim
        self.layers = nnx.List(
            FieldAttention(
                attention_dim if index else dim,
                attention_dim,
                num_heads=num_heads,
                scaled=scaled,
                layer_norm=layer_norm,
                dtype=dtype,
                rngs=rngs,
            )
            for index in range(attention_layers)
        )
        self.output = linear(count * attention_dim, num_labels, rngs=rngs)
        options: dict[str, Any] = {"dropout": dropout, "batch_norm": batch_norm, "dtype": dtype}
        self.deep = Tower(count * dim, hidden, num_labels, **options, rngs=rngs) if hidden else None

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        x = fields = self.fields(dense, activations)
        for layer in self.layers:
            x = layer(x)
        outputs = self.output(x.reshape(len(x), -1))
        if self.deep:
            outputs += self.deep(fields.reshape(len(x), -1))
        return as_logits(outputs)
