"""The dense model as StableHLO and plain arrays, which run without the model's source.

JAX refuses its own serialized `Exported` after six months. So only the StableHLO inside it is
stored, which lasts far longer, and `load` wraps that in a new `Exported` of the running JAX.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.embeddings.collection import EmbeddingCollection
from recjax.errors import InputError
from recjax.serving.folder import Export, Program
from recjax.storage import Path, commit_file

_PROGRAM = "dense/model.stablehlo"
_PLATFORMS = ("cpu", "cuda", "rocm", "tpu")

Shapes = Mapping[str, tuple[int, ...]]
"""Those of one sample's activations, by feature, in the order that the program takes them."""


class DenseModel(NamedTuple):
    """`function.call(weights, dense, activations)` gives logits. The first and last are lists."""

    function: jax.export.Exported
    weights: dict[str, np.ndarray]


def trace(model: nnx.Module, num_dense: int, shapes: Shapes) -> DenseModel:
    """Returns `model` in evaluation mode, for any batch size. It is not changed."""
    if not isinstance(model, nnx.Module):
        raise InputError(f"The model must be an nnx.Module, not {type(model).__name__}.")
    if any(isinstance(node, EmbeddingCollection) for _, node in nnx.iter_graph(model)):
        raise InputError("The model holds the EmbeddingCollection. Export only its dense part.")
    model = nnx.clone(model)
    model.eval()
    graph, state = nnx.split(model)
    params, others = nnx.split_state(state, nnx.Param, ...)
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

    def score_one(values: list[jax.Array], dense: jax.Array, vectors: list[jax.Array]) -> jax.Array:
        cast = [value.astype(leaf.dtype) for value, (_, leaf) in zip(values, leaves, strict=True)]
        merged = nnx.merge(graph, jax.tree.unflatten(structure, cast), others, copy=True)
        activations = {name: each[None] for name, each in zip(shapes, vectors, strict=True)}
        logits = merged(dense[None], activations)
        if (shape := getattr(logits, "shape", None)) not in ((1,), (1, 1)):
            raise ValueError(f"one sample gave {shape or type(logits).__name__}, not one logit")
        return logits.reshape(()).astype(jnp.float32)

    # Mapped over samples, a model may call `len`, which a symbolic size does not allow, and no
    # score can depend on the padding or on the other rows of a request.
    function = jax.vmap(score_one, in_axes=(None, 0, 0))
    platforms = tuple(dict.fromkeys((*_PLATFORMS, jax.export.default_export_platform())))
    try:
        with _without_source_locations():
            return DenseModel(_export(function, weights, num_dense, shapes, platforms), weights)
    except (TypeError, ValueError, KeyError, NotImplementedError) as error:
        raise InputError(
            f"The model does not export: {error}. model(dense, activations) must return one logit "
            f"per sample for dense float32[batch, {num_dense}], by plain JAX operations."
        ) from error


def write(folder: Path, model: DenseModel, settings: Mapping[str, Any] | None) -> Program:
    """Writes the model's files, and returns its entry in the manifest."""
    function = model.function
    (folder / _PROGRAM).parent.mkdir()
    (folder / _PROGRAM).write_bytes(function.mlir_module_serialized)
    files = {name: f"dense/{index}.npy" for index, name in enumerate(model.weights)}
    for name, weight in model.weights.items():
        with commit_file(folder / files[name]) as file:
            np.save(file, weight, allow_pickle=False)
    return Program(
        tuple(files.items()),
        function.platforms,
        function.calling_convention_version,
        jax.__version__,
        settings,
    )


def load(export: Export) -> DenseModel:
    """Returns what `trace` did."""
    contents, program = export.contents, export.contents.program
    weights = {name: np.array(export.array(file)) for name, file in program.weights}
    same_signature = _export(
        lambda weights, dense, activations: dense.sum(axis=1),
        weights,
        len(contents.dense),
        contents.activation_shapes,
        program.platforms,
    )
    function = dataclasses.replace(
        same_signature,
        mlir_module_serialized=export.file(_PROGRAM).read_bytes(),
        calling_convention_version=program.calling_convention,
    )
    try:
        function.mlir_module()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"JAX {jax.__version__} cannot read the dense model in {export.path}, which JAX "
            f"{program.jax_version} wrote. Serve it with that JAX, or export again with this."
        ) from error
    return DenseModel(function, weights)


def _export(
    function: Callable[..., jax.Array],
    weights: Mapping[str, np.ndarray],
    num_dense: int,
    shapes: Shapes,
    platforms: Sequence[str],
) -> jax.export.Exported:
    (batch,) = jax.export.symbolic_shape("batch")
    return jax.export.export(jax.jit(function, keep_unused=True), platforms=platforms)(
        [jax.ShapeDtypeStruct(weight.shape, weight.dtype) for weight in weights.values()],
        jax.ShapeDtypeStruct((batch, num_dense), jnp.float32),
        [jax.ShapeDtypeStruct((batch, *shape), jnp.float32) for shape in shapes.values()],
    )


@contextlib.contextmanager
def _without_source_locations() -> Iterator[None]:
    """Keeps the paths of the exporting machine out of the program."""
    name = "jax_traceback_in_locations_limit"
    before = getattr(jax.config, name)
    jax.config.update(name, 0)
    try:
        yield
    finally:
        jax.config.update(name, before)
