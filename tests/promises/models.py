"""A user's model with a sequence, tied weights and a variable that is not trained."""

import inspect
import pkgutil

import jax.numpy as jnp
from flax import nnx

from recjax.models import MODELS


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


class AllBuiltIn(nnx.Module):
    """The mean of the built-in models without sequences, each tiny but with all its layers."""

    wide_by_default = "all"

    def __init__(self, num_dense, feature_dims, *, wide, num_labels, rngs):
        offered = {"wide": wide, "num_labels": num_labels, "dropout": 0.2, "batch_norm": True}
        offered |= {"bottom": [4], "top": [1], "cross_layers": 1, "cross_rank": 2, "cin": [2]}
        offered |= {"attention_layers": 1, "attention_dim": 4, "context1": ["user"]}
        offered |= {"num_experts": 2, "num_levels": 1, "tower_hidden": [], "gate_hidden": []}
        offered |= {name: [4] for name in ("hidden", "hidden1", "hidden2", "expert_hidden")}
        self.models = nnx.List()
        for kind in (pkgutil.resolve_name(x) for x in MODELS.values() if "sequential" not in x):
            known = offered.keys() & inspect.signature(kind.__init__).parameters.keys()
            self.models.append(
                kind(num_dense, feature_dims, rngs=rngs, **{name: offered[name] for name in known})
            )

    def __call__(self, dense, activations):
        return sum(model(dense, activations) for model in self.models) / len(self.models)
