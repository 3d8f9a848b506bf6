"""Traces a task on an imagined batch, so that its mistakes show before any data is read."""

import contextlib
import dataclasses
import traceback
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx

from recjax.data import Batch, Feature
from recjax.embeddings import pooling
from recjax.embeddings.bags import Bags
from recjax.embeddings.route import activation_shape
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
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
    task: Task, data: DataSpec, features: Sequence[FeatureSpec], num_rows: int
) -> tuple[dict[str, jax.ShapeDtypeStruct], Batch]:
    """Describes the looked-up vectors of `num_rows` samples, and their batch."""

    def described(array: Any, leading: tuple[int, ...] = (num_rows,)) -> jax.ShapeDtypeStruct:
        shape = (*leading, *np.shape(array)[len(leading) :])
        return jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(array.dtype))

    zeros = np.zeros(_ROWS, np.float32)
    example = Batch(
        np.zeros((_ROWS, data.num_dense), np.float32),
        {name: _ids(feature) for name, feature in data.features.items()},
        zeros,
        np.ones(_ROWS, bool),
        targets={label.name: zeros for label in data.labels if len(data.labels) > 1},
        weights={name: zeros for name in data.weighted},
        groups=np.zeros(_ROWS, np.int64) if data.has_groups else None,
    )
    example = task.sample(example, Draw(0, 0, range(_ROWS), {f.name: f for f in features}))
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


def _ids(feature: Feature) -> Any:
    ids = np.zeros(
        (_ROWS, feature.bag_size), np.int64 if feature.vocabulary_size is None else np.int32
    )
    if feature.bag_size == 1 and not feature.weighted:
        return ids[:, 0]
    weights = np.ones(ids.shape, np.float32) if feature.weighted else None
    return Bags(ids, np.ones(_ROWS, np.int32), weights)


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

    def trace(state: Any, vectors: Mapping[str, jax.Array], batch: Batch) -> None:
        model, inputs = nnx.merge(graph, state, copy=True), inputs_of(features, batch, vectors)
        mean_losses(task, model, dataclasses.replace(inputs, key=jax.random.key(0)), batch, batch)
        model = nnx.merge(graph, state, copy=True)
        model.eval()
        _check_rows(f"{type(task).__name__}.collect", task.collect(model, inputs, batch))
        for name, signature in signatures_of(task, data, features).items():
            own = Inputs(
                inputs.dense if signature.dense else inputs.dense[:, :0],
                {each: inputs.vectors[each] for each in signature.features or ()},
                {
                    each: x
                    for each, x in inputs.present.items()
                    if each in (signature.features or ())
                },
            )
            _check_rows(f"The signature {name!r}", signature.outputs(model, own))

    jax.eval_shape(trace, state, *abstract_batch(task, data, features, _ROWS))


def _check_rows(what: str, arrays: Any) -> None:
    if not isinstance(arrays, Mapping) or not arrays:
        raise InputError(f"{what} must return a dict of named arrays; got {type(arrays).__name__}.")
    for name, array in arrays.items():
        if (shape := getattr(array, "shape", ()))[:1] != (_ROWS,):
            raise InputError(
                f"{what} gave {name!r} of shape {shape} for {_ROWS} rows. It must have a row for "
                "each sample."
            )
