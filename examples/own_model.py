"""A model of your own, which `own_model.toml` names. Run this in the folder of both:

recjax train --config=own_model.toml
"""

import jax.numpy as jnp
from flax import nnx


class Gated(nnx.Module):
    """One hidden layer over all inputs, each of which a learned gate lets through."""

    def __init__(self, num_dense, feature_dims, *, rngs, width: int = 32, dropout: float = 0.0):
        self.names = tuple(feature_dims)
        size = num_dense + sum(feature_dims.values())
        self.gate = nnx.Linear(size, size, rngs=rngs)
        self.hidden = nnx.Linear(size, width, use_bias=False, rngs=rngs)
        self.norm = nnx.BatchNorm(width, momentum=0.9, rngs=rngs)
        self.dropout = nnx.Dropout(dropout, rngs=rngs)
        self.logit = nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, dense, activations):
        x = jnp.concatenate([dense, *(activations[name] for name in self.names)], axis=1)
        x = self.norm(self.hidden(x * nnx.sigmoid(self.gate(x))))
        return self.logit(self.dropout(nnx.relu(x)))
