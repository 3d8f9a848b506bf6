"""The dense model as StableHLO and plain arrays, which run without the model's source.

JAX refuses its own serialized `Exported` after six months. So only the StableHLO inside it is
stored, which lasts far longer, and `load` wraps that in a new `Exported` of the running JAX.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from recjax.errors import InputError
from recjax.serving.folder import Export, Function


def load_weights(export: Export) -> dict[str, np.ndarray]:
    """Returns the dense weights by name, in the order that each signature takes them."""
    return {name: np.array(export.array(file)) for name, file in export.contents.program.weights}


class Stack(NamedTuple):
    """Activations that a program takes as one argument, side by side along its last axis.

    Exporting and loading take time in the square of the number of arguments.

    Attributes:
        shape: Of one sample's part of the argument.
    """

    lookups: tuple[str, ...]
    shape: tuple[int, ...]


def stack(shapes: Mapping[str, tuple[int, ...]]) -> list[Stack]:
    """Returns a stack for each width of the activations, whose shapes are those of one sample."""
    by_width: dict[int, list[str]] = {}
    for name, shape in shapes.items():
        by_width.setdefault(shape[-1], []).append(name)
    return [
        Stack(tuple(names), (1, sum(math.prod(shapes[name]) for name in names)))
        for names in by_width.values()
    ]


def stacks_of(export: Export, signature: Function) -> list[Stack]:
    """Returns the stacks that a signature takes. Format version 1 took each lookup by itself."""
    shapes = export.contents.activation_shapes
    if export.version == 1:
        return [Stack((name,), shapes[name]) for name in signature.lookups]
    return stack({name: shapes[name] for name in signature.lookups})


def load(export: Export, signature: Function, weights: Sequence[Any]) -> jax.export.Exported:
    """Returns a function of the weights, dense values, stacks and presence, as lists."""
    contents, program = export.contents, export.contents.program
    shapes = contents.activation_shapes

    def same_form(weights: Any, dense: jax.Array, *_: Any) -> list[jax.Array]:
        return [jnp.zeros((dense.shape[0], *each.shape), each.dtype) for each in signature.outputs]

    function = dataclasses.replace(
        for_any_batch(
            same_form,
            weights,
            len(signature.dense),
            stacks_of(export, signature),
            [shapes[name][0] for name in signature.present],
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
    stacks: Sequence[Stack],
    bag_sizes: Sequence[int],
    platforms: Sequence[str],
) -> jax.export.Exported:
    """Exports a signature's function, which is told what is present in bags of these sizes."""
    (batch,) = jax.export.symbolic_shape("batch")
    return jax.export.export(jax.jit(function, keep_unused=True), platforms=platforms)(
        [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights],
        jax.ShapeDtypeStruct((batch, num_dense), jnp.float32),
        [jax.ShapeDtypeStruct((batch, *each.shape), jnp.float32) for each in stacks],
        [jax.ShapeDtypeStruct((batch, size), jnp.bool_) for size in bag_sizes],
    )
