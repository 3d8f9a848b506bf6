"""Estimates the memory that training a dense model takes, by tracing it and compiling nothing."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jax
from flax import nnx
from jax.extend import core

# How the names of primitives start whose results get a buffer. XLA fuses others into their users.
_STORED = (
    *("dot_general", "conv_general_dilated", "ragged_dot", "scatter", "concatenate"),
    *("reduce", "arg", "cum", "sort", "top_k", "fft", "scan", "while", "cond"),
    *("pallas_call", "ffi_call", "shard_map", "remat", "checkpoint"),
)
# These cannot compute their operands as they go.
_NEED_BUFFERS = "dot_general", "conv_general_dilated", "ragged_dot", "scan", "while", "pallas_call"
_VIEWS = "reshape", "squeeze"


def dense_bytes(
    loss: Callable[..., jax.Array],
    model: nnx.Module,
    optimizer: nnx.Optimizer,
    activations: Any,
    *others: Any,
    microbatches: int = 1,
) -> int:
    """Returns what a device needs for a model, its optimizer, and its forward and backward pass.

    Arrays may be `jax.ShapeDtypeStruct`s, and have the size of one device's part of a microbatch.

    Args:
        loss: Maps `model`, `activations` and `others` to a scalar. It may change the model's state.
        activations: Differentiated, like the model's `nnx.Param`s. They and their gradients are not
            counted, because a plan counts them with the tables.
        others: Not differentiated, such as the batch.
    """
    graph, params, *rest = nnx.split(model, nnx.Param, ...)

    def pure_loss(params: nnx.State, activations: Any, rest: Any, others: Any) -> jax.Array:
        return loss(nnx.merge(graph, params, *rest, copy=True), activations, *others)

    traced = jax.make_jaxpr(jax.grad(pure_loss, (0, 1)))(params, activations, rest, others)
    passes = _peak_bytes(traced.jaxpr, num_kept=len(jax.tree.leaves(params)))
    gradient_sums = params if microbatches > 1 else ()
    held = jax.tree.leaves((params, rest, others, nnx.state(optimizer), gradient_sums))
    return passes + sum(map(_size, held))


def _size(array: Any) -> int:
    return array.size * array.dtype.itemsize if hasattr(array, "dtype") else 0


def _inner(equation: core.JaxprEqn) -> Iterator[core.Jaxpr]:
    """Yields the bodies of a call, a loop or a branch."""
    for value in equation.params.values():
        for each in value if isinstance(value, tuple) else (value,):
            body: Any = getattr(each, "jaxpr", each)
            if hasattr(body, "eqns"):
                yield body


def _is_stored(equation: core.JaxprEqn) -> bool:
    inner = (each for body in _inner(equation) for each in body.eqns)
    return equation.primitive.name.startswith(_STORED) or any(map(_is_stored, inner))


def _peak_bytes(jaxpr: core.Jaxpr, num_kept: int = 0) -> int:
    """Returns the most bytes of buffers that live at once, if the equations run in their order.

    The arguments are not counted, and of the results only the first `num_kept`.
    """
    sources: dict[core.Var, set[core.Var]] = {}  # The buffers that each value is computed from.
    unstored: set[core.Var] = set()
    first: dict[core.Var, int] = {}
    last: dict[core.Var, int] = {}
    bodies: list[int] = []  # For each stored equation, what it takes while it runs.

    def use(value: core.Var) -> None:
        last.update(dict.fromkeys(sources.get(value, ()), len(bodies)))

    def store(value: core.Var) -> None:
        unstored.discard(value)
        sources[value], first[value], last[value] = {value}, len(bodies), len(bodies)

    for equation in jaxpr.eqns:
        name = equation.primitive.name
        operands = [each for each in equation.invars if isinstance(each, core.Var)]
        if not _is_stored(equation):
            used = set().union(*(sources.get(each, ()) for each in operands))
            sources |= dict.fromkeys(equation.outvars, used)
            if name not in _VIEWS or unstored.intersection(operands):
                unstored.update(equation.outvars)
            continue
        for operand in operands:
            use(operand)
            if operand in unstored and name.startswith(_NEED_BUFFERS):
                store(operand)
        for result in equation.outvars:
            store(result)
        bodies.append(max(map(_peak_bytes, _inner(equation)), default=0))
    for kept in jaxpr.outvars[:num_kept]:
        if isinstance(kept, core.Var):
            use(kept)

    changes = [0] * (len(bodies) + 2)
    for value in first:
        changes[first[value]] += _size(value.aval)
        changes[last[value] + 1] -= _size(value.aval)
    return max(map(sum, zip(itertools.accumulate(changes), [*bodies, 0], strict=False)))
