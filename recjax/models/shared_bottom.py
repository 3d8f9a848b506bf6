"""The shared-bottom model for several labels (Caruana, 1997)."""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.inputs import Concatenation, as_logits
from recjax.models.layers import DType, Tower


class SharedBottom(nnx.Module):
    """One MLP on the inputs, and then a tower for each label.

    Args:
        hidden: The widths of the shared MLP's layers.
        tower_hidden: The widths of each tower's hidden layers.

    The other arguments and the call are as in `DeepFM`; embeddings may have any widths.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        hidden: Sequence[int] = (256,),
        tower_hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        tower = functools.partial(
            Tower, dropout=dropout, batch_norm=batch_norm, dtype=dtype, rngs=rngs
        )
        self.inputs = Concatenation(num_dense, feature_dims)
        self.bottom = tower(self.inputs.width, hidden)
        self.towers = nnx.List(tower(self.bottom.width, tower_hidden, 1) for _ in range(num_labels))

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        x = self.bottom(self.inputs(dense, activations))
        return as_logits(jnp.concatenate([tower(x) for tower in self.towers], axis=1))
