"""The dense model as StableHLO and plain arrays, which run without the model's source.

JAX refuses its own serialized `Exported` after six months. So only the StableHLO inside it is
stored, which lasts far longer, and `load` wraps that in a new `Exported` of the running JAX.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from recjax.errors import InputError
from recjax.serving.folder import Export, Function


def load_weights(export: Export) -> dict[str, np.ndarray]:
    """Returns the dense weights by name, in the order that each signature takes them."""
    return {name: np.array(export.array(file)) for name, file in export.contents.program.weights}


def load(export: Export, signature: Function, weights: Sequence[Any]) -> jax.export.Exported:
    """Returns a function of the weights, dense values, activations and presence, as lists."""
    contents, program = export.contents, export.contents.program
    shapes = contents.activation_shapes

    def same_form(weights: Any, dense: jax.Array, *_: Any) -> list[jax.Array]:
        return [jnp.zeros((dense.shape[0], *each.shape), each.dtype) for each in signature.outputs]

    function = dataclasses.replace(
        for_any_batch(
            same_form,
            weights,
            len(signature.dense),
            {name: shapes[name] for name in signature.lookups},
            signature.present,
            program.platforms,
        ),
        mlir_module_serialized=export.file(signature.file).read_bytes(),
        calling_convention_version=program.calling_convention,
    )
    try:
        function.mlir_module()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"JAX {jax.__version__} cannot read the dense model in {export.path}, which JAX "
            f"{program.jax_version} wrote. Serve it with that JAX, or export again with this."
        ) from error
    return function


def for_any_batch(
    function: Callable[..., Any],
    weights: Sequence[Any],
    num_dense: int,
    shapes: Mapping[str, tuple[int, ...]],
    present: Sequence[str],
    platforms: Sequence[str],
) -> jax.export.Exported:
    """Exports a signature's function, given the shapes of one sample's activations."""
    (batch,) = jax.export.symbolic_shape("batch")
    return jax.export.export(jax.jit(function, keep_unused=True), platforms=platforms)(
        [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights],
        jax.ShapeDtypeStruct((batch, num_dense), jnp.float32),
        [jax.ShapeDtypeStruct((batch, *shape), jnp.float32) for shape in shapes.values()],
        [jax.ShapeDtypeStruct((batch, shapes[name][0]), jnp.bool_) for name in present],
    )
