"""Traces a dense model's signatures to StableHLO, and writes them with its weights."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.embeddings.collection import EmbeddingCollection
from recjax.errors import InputError
from recjax.serving import dense as dense_model
from recjax.serving.folder import Function, Output, Program
from recjax.storage import Path, commit_file
from recjax.tasks.task import Inputs, Signature

_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")


def _probability(model: nnx.Module, inputs: Inputs) -> Mapping[str, jax.Array]:
    logits = model(inputs.dense, inputs.vectors)  # type: ignore[operator]
    if (shape := getattr(logits, "shape", None)) not in ((1,), (1, 1)):
        raise ValueError(
            f"one sample gave {shape or type(logits).__name__}, not one logit. Without "
            "signatures, model(dense, activations) must return one logit per sample"
        )
    return {"probability": jax.nn.sigmoid(logits.reshape(1).astype(jnp.float32))}


ONE_LOGIT = {"score": Signature(_probability)}
"""The signatures of a model that is called as `model(dense, activations)` and gives a logit."""


@dataclasses.dataclass(frozen=True)
class Traced:
    """A model's weights by name, and each of its signatures with its program."""

    weights: dict[str, np.ndarray]
    functions: list[tuple[Function, jax.export.Exported]]

    def write(self, folder: Path, settings: Mapping[str, Any] | None) -> Program:
        """Writes the files in `dense/`, and returns their entry in the manifest."""
        (folder / "dense").mkdir()
        for entry, function in self.functions:
            (folder / entry.file).write_bytes(function.mlir_module_serialized)
        files = {name: f"dense/{index}.npy" for index, name in enumerate(self.weights)}
        for name, weight in self.weights.items():
            with commit_file(folder / files[name]) as file:
                np.save(file, weight, allow_pickle=False)
        convention = function.calling_convention_version
        return Program(
            tuple(files.items()), function.platforms, convention, jax.__version__, settings
        )


def trace(
    model: nnx.Module,
    signatures: Mapping[str, Signature],
    dense_names: Sequence[str],
    shapes: Mapping[str, tuple[int, ...]],
) -> Traced:
    """Returns `model` in evaluation mode, for any batch size. It is not changed.

    Args:
        shapes: Those of one sample's activations, by feature.
    """
    if not isinstance(model, nnx.Module):
        raise InputError(f"The model must be an nnx.Module, not {type(model).__name__}.")
    if any(isinstance(node, EmbeddingCollection) for _, node in nnx.iter_graph(model)):
        raise InputError("The model holds the EmbeddingCollection. Export only its dense part.")
    model = nnx.clone(model)
    model.eval()
    # Batch statistics count as weights, so that a later checkpoint has the same program.
    graph, state = nnx.split(model)
    params, others = nnx.split_state(state, nnx.Not(nnx.RngState), ...)
    leaves, structure = jax.tree_util.tree_flatten_with_path(jax.device_get(params))
    others = jax.device_get(others)
    weights = {
        # NumPy files cannot hold bfloat16.
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): np.asarray(
            leaf, np.float32 if leaf.dtype == jnp.bfloat16 else None
        )
        for path, leaf in leaves
    }
    if not all(np.isfinite(weight).all() for weight in weights.values()):
        raise InputError("The dense model holds NaN or infinity. Export an earlier checkpoint.")
    platforms = tuple(dict.fromkeys((*_PLATFORMS, jax.export.default_export_platform())))

    def trace_one(name: str, signature: Signature, file: str) -> tuple[Function, Any]:
        read = shapes if signature.features is None else signature.features
        own = {feature: shapes[feature] for feature in read}
        sequences = tuple(feature for feature, shape in own.items() if len(shape) == 2)
        stacks = dense_model.stack(own)
        outputs: list[Output] = []

        def of_one(values: list, dense: jax.Array, stacked: list, present: list) -> list:
            cast = [x.astype(leaf.dtype) for x, (_, leaf) in zip(values, leaves, strict=True)]
            merged = nnx.merge(graph, jax.tree.unflatten(structure, cast), others, copy=True)
            vectors: dict[str, jax.Array] = {}
            for (names, _), x in zip(stacks, stacked, strict=True):
                parts = jax.lax.split(x, [math.prod(own[feature]) for feature in names], axis=1)
                vectors.update(zip(names, parts, strict=True))
            inputs = Inputs(
                dense[None],
                {feature: vectors[feature].reshape(1, *shape) for feature, shape in own.items()},
                {feature: x[None] for feature, x in zip(sequences, present, strict=True)},
            )
            results = {k: _served(k, x) for k, x in signature.outputs(merged, inputs).items()}
            outputs[:] = [Output(k, x.shape, x.dtype.name) for k, x in results.items()]
            return list(results.values())

        # Mapped over samples, a model may call `len`, which a symbolic size does not allow, and no
        # score can depend on the padding or on the other rows of a request.
        function = jax.vmap(of_one, in_axes=(None, 0, 0, 0))
        dense = tuple(
            name
            for name in dense_names
            if signature.dense is True
            or {name, name.rpartition("[")[0]} & set(signature.dense or ())
        )
        width = len(dense)
        bag_sizes = [own[feature][0] for feature in sequences]
        try:
            with without_source_locations():
                exported = dense_model.for_any_batch(
                    function, list(weights.values()), width, stacks, bag_sizes, platforms
                )
        except (TypeError, ValueError, KeyError, NotImplementedError, AttributeError) as error:
            raise InputError(
                f"The model does not export: {error}. The signature {name!r} gets dense "
                f"float32[batch, {width}], and must use plain JAX operations."
            ) from error
        entry = Function(name, file, tuple(own), sequences, dense, tuple(outputs))
        return entry, exported

    named = enumerate(signatures.items())
    return Traced(weights, [trace_one(*each, f"dense/{index}.stablehlo") for index, each in named])


def _served(name: str, output: jax.Array) -> jax.Array:
    """Returns the one row of an output, with floating-point numbers as `float32`."""
    if output.shape[:1] != (1,):
        raise ValueError(f"one sample gave {name!r} of shape {output.shape}, not one row")
    is_float = jnp.issubdtype(output.dtype, jnp.floating)
    return output[0].astype(jnp.float32) if is_float else output[0]


@contextlib.contextmanager
def without_source_locations() -> Iterator[None]:
    """Keeps the files and lines of their callers out of the programs that are traced."""
    name = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, name)
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, before)
