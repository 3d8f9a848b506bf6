"""The multi-gate mixture of experts, MMoE (Ma et al., 2018)."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.inputs import Concatenation, as_logits
from recjax.models.layers import DType, Tower, check_positive, linear


def mix(gate_logits: jax.Array, experts: Sequence[jax.Array]) -> jax.Array:
    """Returns the mean of `[batch, width]` results, weighted by a softmax of `[batch, experts]`."""
    return (jax.nn.softmax(gate_logits)[:, :, None] * jnp.stack(experts, axis=1)).sum(axis=1)


class MMoE(nnx.Module):
    """Experts that all labels share. Each label's gate mixes them for that label's tower.

    Args:
        num_experts: Their number.
        expert_hidden: The widths of each expert's layers.
        tower_hidden: The widths of each tower's hidden layers.

    The other arguments and the call are as in `DeepFM`; embeddings may have any widths.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        num_experts: int = 4,
        expert_hidden: Sequence[int] = (128,),
        tower_hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(num_experts=num_experts)
        tower = functools.partial(
            Tower, dropout=dropout, batch_norm=batch_norm, dtype=dtype, rngs=rngs
        )
        self.inputs = Concatenation(num_dense, feature_dims)
        width, labels = self.inputs.width, range(num_labels)
        self.experts = nnx.List(tower(width, expert_hidden) for _ in range(num_experts))
        self.gates = nnx.List(linear(width, num_experts, rngs=rngs) for _ in labels)
        self.towers = nnx.List(tower(self.experts[0].width, tower_hidden, 1) for _ in labels)

    def mixtures(self, x: jax.Array) -> list[jax.Array]:
        """Returns each tower's input."""
        experts = [expert(x) for expert in self.experts]
        return [mix(gate(x), experts) for gate in self.gates]

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        pairs = zip(self.towers, self.mixtures(self.inputs(dense, activations)), strict=True)
        return as_logits(jnp.concatenate([tower(x) for tower, x in pairs], axis=1))
