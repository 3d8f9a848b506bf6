"""Builds modules without compiling their initial values."""

import jax
import numpy as np
from flax import nnx


def build(kind, *arguments, **options):
    """Returns the module in evaluation mode, with random NumPy weights and positive statistics."""
    module = nnx.eval_shape(lambda: kind(*arguments, **options, rngs=nnx.Rngs(0)))
    rng = np.random.default_rng(0)
    for variable in jax.tree.leaves(module, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        shape = variable.get_value().shape
        if isinstance(variable, nnx.RngState):
            variable.set_value(np.uint32(0) if variable.dtype == np.uint32 else jax.random.key(0))
        else:
            low = 0.5 if isinstance(variable, nnx.BatchStat) else -0.5
            variable.set_value(rng.uniform(low, low + 1, shape).astype(np.float32))
    module.eval()
    return module
