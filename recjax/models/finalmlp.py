"""FinalMLP (Mao et al., 2023)."""

from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError, suggest
from recjax.models.inputs import as_logits, check_inputs, concatenate
from recjax.models.layers import DType, Tower, check_positive, linear


class Fusion(nnx.Module):
    """`x1 @ w1 + x2 @ w2 + b`, plus `x1[h] @ W[h] @ x2[h]` for each head's slice `h` of the two."""

    def __init__(
        self, width1: int, width2: int, num_labels: int, *, num_heads: int, rngs: nnx.Rngs
    ) -> None:
        check_positive(num_heads=num_heads)
        if width1 % num_heads or width2 % num_heads:
            raise InputError(
                f"num_heads, {num_heads}, must divide both streams' last widths, {width1} and "
                f"{width2}."
            )
        self.first = linear(width1, num_labels, rngs=rngs)
        self.second = linear(width2, num_labels, use_bias=False, rngs=rngs)
        shape = num_heads, width1 // num_heads, width2 // num_heads, num_labels
        scale = (2 * num_heads / (width1 * width2)) ** 0.5
        self.bilinear = nnx.Param(scale * jax.random.normal(rngs.params(), shape))

    def __call__(self, x1: jax.Array, x2: jax.Array) -> jax.Array:
        """Maps `[batch, width1]` and `[batch, width2]` to `[batch, labels]`."""
        heads1, heads2 = (x.reshape(len(x), len(self.bilinear), -1) for x in (x1, x2))
        products = jnp.einsum("bhi,hijl,bhj->bl", heads1, self.bilinear[...], heads2)
        return self.first(x1) + self.second(x2) + products


class Gate(nnx.Module):
    """Scales each input by `2 * sigmoid(MLP(context))`. With no context it learns the scales."""

    def __init__(
        self, num_in: int, hidden: Sequence[int], width: int, *, dtype: DType, rngs: nnx.Rngs
    ) -> None:
        self.tower = Tower(num_in or 1, hidden if num_in else (), width, dtype=dtype, rngs=rngs)

    def __call__(self, x: jax.Array, context: Sequence[jax.Array]) -> jax.Array:
        logits = self.tower(jnp.concatenate(context, axis=1) if context else jnp.ones((1, 1)))
        return x * 2 * jax.nn.sigmoid(logits)


class FinalMLP(nnx.Module):
    """Two MLPs, each on its own gated copy of the inputs, fused by a bilinear form.

    Args:
        hidden1, hidden2: The widths of each stream's layers.
        context1, context2: The features that each stream's gate reads.
        context_dim: With 0, the gates read those features' embeddings. Otherwise they read their
            last so many columns, which the streams do not get: the paper's separate tables.
        gate_hidden: The widths of the gates' hidden layers.
        num_heads: The fusion pairs this many slices of the two streams' results.

    The other arguments and the call are as in `DeepFM`; embeddings may have any widths.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        hidden1: Sequence[int] = (256,),
        hidden2: Sequence[int] = (128,),
        context1: Sequence[str] = (),
        context2: Sequence[str] = (),
        context_dim: int = 0,
        gate_hidden: Sequence[int] = (256,),
        num_heads: int = 1,
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        self._inputs = num_dense, tuple(feature_dims.items())
        self.contexts, self.context_dim = (tuple(context1), tuple(context2)), context_dim
        dims = dict(feature_dims)
        for name in dict.fromkeys([*context1, *context2]):
            if name not in dims:
                raise InputError(f"The context {name!r} is no feature. {suggest(name, dims)}")
            if not 0 <= context_dim <= dims[name]:
                raise InputError(
                    f"context_dim must be from 0 to the width of {name!r}, {dims[name]}; got "
                    f"{context_dim}."
                )
            dims[name] -= context_dim
        self.stream_dims = tuple(dims.items())
        width = num_dense + sum(dims.values())
        sizes = [sum(context_dim or dims[name] for name in names) for names in self.contexts]
        self.gates = nnx.List(
            Gate(size, gate_hidden, width, dtype=dtype, rngs=rngs) for size in sizes
        )
        self.streams = nnx.List(
            Tower(width, hidden, dropout=dropout, batch_norm=batch_norm, dtype=dtype, rngs=rngs)
            for hidden in (hidden1, hidden2)
        )
        width1, width2 = (stream.width for stream in self.streams)
        self.fusion = Fusion(width1, width2, num_labels, num_heads=num_heads, rngs=rngs)

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        check_inputs(dense, activations, *self._inputs)
        own = {name: activations[name][:, :dim] for name, dim in self.stream_dims}
        x = concatenate(jnp.asarray(dense, jnp.float32), own, list(own))
        x1, x2 = (
            stream(gate(x, [activations[name][:, -self.context_dim :] for name in names]))
            for stream, gate, names in zip(self.streams, self.gates, self.contexts, strict=True)
        )
        return as_logits(self.fusion(x1, x2))
