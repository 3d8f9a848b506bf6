"""A user's model with a sequence, tied weights and a variable that is not trained."""

import jax.numpy as jnp
from flax import nnx


class LastSeen(nnx.Module):
    def __init__(self, num_dense, feature_dims, *, rngs):
        dim = feature_dims["item"]
        self.of_item = self.of_history = nnx.Linear(dim, dim, rngs=rngs)
        self.decay = nnx.Variable(jnp.array([[0.25, 0.5, 1.0]]))
        self.logit = nnx.Linear(num_dense + 2 * dim + 1, 1, rngs=rngs)

    def __call__(self, dense, activations, present):
        weights = jnp.where(present["history"], self.decay[...], 0)
        history = jnp.einsum(
            "bp,bpd->bd", weights, nnx.tanh(self.of_history(activations["history"]))
        )
        match = history * self.of_item(activations["item"])
        count = weights.sum(axis=1, keepdims=True)
        return self.logit(jnp.concatenate([dense, activations["user"], match, count], axis=1))
