"""Traces a task on an imagined batch, so that its mistakes show before any data is read."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.data import Batch
from recjax.embeddings import pooling
from recjax.embeddings.route import activation_shape
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
from recjax.tasks.catalogue import ItemVectors, imagined_ids
from recjax.tasks.draw import Draw
from recjax.tasks.objective import inputs_of, mean_losses
from recjax.tasks.task import DataSpec, Inputs, Signature, Task

_ROWS = 7  # Unlike most widths, so that an axis in the wrong place does not go unnoticed.
_LIBRARIES = ("recjax", "jax", "jaxlib", "flax", "optax", "numpy")


@contextlib.contextmanager
def explained() -> Iterator[None]:
    """Turns an error in a user's model or task into a message with its file and line."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        places = [
            f"{frame.f_code.co_qualname} ({frame.f_code.co_filename}, line {line})"
            for frame, line in traceback.walk_tb(error.__traceback__)
            if (name := frame.f_globals.get("__name__", "").partition(".")[0]) not in _LIBRARIES
            and name not in ("contextlib", "functools")
        ]
        where = places[-1] if places else "The model or the task"
        raise InputError(f"{where} fails: {type(error).__name__}: {error}") from error


def check_module(task: Task, model: Any) -> None:
    """Raises `InputError` unless `model` is a module whose arrays can all be saved."""
    if not isinstance(model, nnx.Module):
        raise InputError(f"{type(task).__name__}.build must return an nnx.Module; got {model!r}.")
    for _, module in nnx.iter_modules(model):
        for name, value in vars(module).items():
            if isinstance(value, jax.Array | np.ndarray):
                raise InputError(
                    f"{type(module).__name__}.{name} is a bare array. Wrap it in nnx.Param to "
                    "train it, or in nnx.Variable to keep it as it is."
                )


def abstract_batch(
    task: Task, data: DataSpec, features: Sequence[FeatureSpec], num_rows: int, step: int | None = 0
) -> tuple[dict[str, jax.ShapeDtypeStruct], Batch]:
    """Describes the looked-up vectors of `num_rows` samples, and their batch."""

    def described(array: Any, leading: tuple[int, ...] = (num_rows,)) -> jax.ShapeDtypeStruct:
        shape = (*leading, *np.shape(array)[len(leading) :])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    zeros = np.zeros(_ROWS, np.float32)
    example = Batch(
        np.zeros((_ROWS, data.num_dense), np.float32),
        {name: imagined_ids(feature, _ROWS) for name, feature in data.features.items()},
        zeros,
        np.ones(_ROWS, bool),
        targets={label.name: zeros for label in data.labels if len(data.labels) > 1},
        weights={name: zeros for name in data.weighted},
        groups=np.zeros(_ROWS, np.int64) if data.has_groups else None,
    )
    example = task.sample(
        example, Draw(0, step, range(_ROWS), {f.name: f for f in features}, data.catalogue)
    )
    if not isinstance(example, Batch):
        raise InputError(f"{type(task).__name__}.sample must return a recjax.Batch.")
    bags = pooling.feature_bags(features, example.ids)
    vectors = {
        each.name: jax.ShapeDtypeStruct(
            activation_shape(each, (num_rows, bags[each.name].ids.shape[1])), np.float32
        )
        for each in features
    }
    groups = np.zeros((_ROWS, 2), np.int32) if data.has_groups else None
    batch = jax.tree.map(described, dataclasses.replace(example, groups=groups, shared={}))
    shared = jax.tree.map(lambda array: described(array, ()), example.shared)
    return vectors, dataclasses.replace(batch, shared=shared)


def signatures_of(
    task: Task, data: DataSpec, features: Sequence[FeatureSpec]
) -> dict[str, Signature]:
    """Returns the task's signatures, each with the list of its features."""
    signatures = task.signatures()
    if not signatures or not all(isinstance(each, Signature) for each in signatures.values()):
        raise InputError(f"{type(task).__name__}.signatures must give a recjax.Signature by name.")
    served = [each.name for each in features if each.ids_key in data.features]
    for name, signature in signatures.items():
        for feature in signature.features or ():
            if feature not in served:
                raise InputError(
                    f"The signature {name!r} reads {feature!r}, which is not a feature whose ids "
                    f"come from the data. {suggest(feature, served)}"
                )
    return {
        name: dataclasses.replace(each, features=served) if each.features is None else each
        for name, each in signatures.items()
    }


def rehearse(
    task: Task, data: DataSpec, features: Sequence[FeatureSpec], abstract_model: nnx.Module
) -> None:
    """Traces the losses, what is collected for the metrics, and each signature."""
    graph, state = nnx.split(abstract_model)

    def train(state: Any, vectors: Mapping[str, jax.Array], batch: Batch) -> None:
        inputs = inputs_of(features, batch, vectors, jax.random.key(0))
        mean_losses(task, nnx.merge(graph, state, copy=True), inputs, batch, batch)

    def evaluate(state: Any, vectors: Mapping[str, jax.Array], batch: Batch) -> None:
        model, inputs = nnx.merge(graph, state, copy=True), inputs_of(features, batch, vectors)
        model.eval()
        for name, signature in signatures_of(task, data, features).items():
            read = signature.features or ()
            own = Inputs(
                inputs.dense[:, np.array(data.dense_places(signature.dense), int)],
                {each: inputs.vectors[each] for each in read},
                {each: x for each, x in inputs.present.items() if each in read},
            )
            _check_rows(f"The signature {name!r}", outputs := signature.outputs(model, own))
            if name == "item" and data.catalogue:
                items = ItemVectors(outputs["vector"][None], jnp.ones((1, _ROWS, 1)), _ROWS)
                inputs = dataclasses.replace(inputs, catalogue=items)
        _check_rows(f"{type(task).__name__}.collect", task.collect(model, inputs, batch))

    jax.eval_shape(train, state, *abstract_batch(task, data, features, _ROWS))
    jax.eval_shape(evaluate, state, *abstract_batch(task, data, features, _ROWS, None))


def _check_rows(what: str, arrays: Any) -> None:
    if not isinstance(arrays, Mapping) or not arrays:
        raise InputError(f"{what} must return a dict of named arrays; got {type(arrays).__name__}.")
    for name, array in arrays.items():
        if (shape := getattr(array, "shape", ()))[:1] != (_ROWS,):
            raise InputError(
                f"{what} gave {name!r} of shape {shape} for {_ROWS} rows. It must have a row for "
                "each sample."
            )
