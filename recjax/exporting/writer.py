"""Writes a trained model to a folder that serves by itself."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from typing import Any, get_args

import numpy as np
from flax import nnx

from recjax.config.loading import config_to_dict
from recjax.data import Transform
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.specs import FeatureSpec, tables_of
from recjax.errors import InputError, suggest
from recjax.serving import dense, folder, key_index, records
from recjax.serving.folder import Contents, Input, Lookup, Table
from recjax.serving.records import DType
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path
from recjax.training.resume.trained_run import load_run
from recjax.training.workdir import Step


def export(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: DType = "float32",
    step: Step = None,
) -> None:
    """Exports a checkpoint of a work folder, as `export_model` does. Call it on every host.

    Args:
        step: A number or `"best"`; by default the latest.
    """
    path = _check_request(output, dtype)
    run = load_run(workdir, step=step)
    config, embed = run.blueprint.config, run.state.embed
    weighted = [feature.name for feature in run.blueprint.features if feature.weighted]
    _write(
        path,
        embed,
        run.state.model,
        [column.name for column in config.data.schema().dense],
        _inputs(embed.features, run.transform, weighted),
        run.transform,
        dtype,
        config_to_dict(config)["model"],
    )


def export_model(
    output: str | os.PathLike[str],
    embed: EmbeddingCollection,
    model: nnx.Module,
    *,
    transform: Transform | None = None,
    dense_columns: Sequence[str] = (),
    weighted: Collection[str] = (),
    dtype: DType = "float32",
) -> None:
    """Writes tables and a dense model for `Predictor`, a chunk at a time.

    Call it on every host; the first one writes.

    Args:
        output: A folder that is empty or does not exist.
        embed: The tables.
        model: Any module for which `model(dense, activations)` gives `[batch]` or `[batch, 1]`
            logits. It is exported in evaluation mode, and serves without its source.
        transform: The encoder of the training rows. Without it, requests are encoded already.
        dense_columns: Without a transform, a name for each dense value.
        weighted: Without a transform, the ids that come with weights.
        dtype: Of the tables: `float32`, `float16`, or `int8` with a scale per row.
    """
    path = _check_request(output, dtype)
    if transform and (dense_columns or weighted):
        raise InputError("The transform says what the inputs are; drop dense_columns and weighted.")
    if transform:
        dense_columns = [column.name for column in transform.schema.dense]
    elif isinstance(dense_columns, str) or len(set(dense_columns)) < len(dense_columns):
        raise InputError(f"dense_columns must be a list of distinct names; got {dense_columns!r}.")
    names = [feature.ids_key for feature in embed.features]
    for name in weighted:
        if name not in names:
            raise InputError(
                f"weighted names {name!r}, which no feature reads. {suggest(name, names)}"
            )
    inputs = _inputs(embed.features, transform, weighted)
    _write(path, embed, model, dense_columns, inputs, transform, dtype, None)


def _write(
    path: Path,
    embed: EmbeddingCollection,
    model: nnx.Module,
    dense_columns: Sequence[str],
    inputs: tuple[Input, ...],
    transform: Transform | None,
    dtype: DType,
    settings: Mapping[str, Any] | None,
) -> None:
    specs = sorted(tables_of(embed.features).values(), key=lambda spec: spec.embedding_dim)
    tables = tuple(
        Table(s.name, f"tables/{i}", embed.num_rows(s.name), s.embedding_dim, s.kind == "hash")
        for i, s in enumerate(specs)
    )
    lookups = tuple(Lookup(f.name, f.ids_key, f.table.name, f.combiner) for f in embed.features)
    shapes = folder.activation_shapes(lookups, inputs, tables)
    traced = dense.trace(model, len(dense_columns), shapes)
    with _all_or_nothing(path) if is_first_host() else contextlib.nullcontext():
        # Every host reads the rows, and from this one line: a program records its callers, and
        # hosts whose programs differ wait for each other for ever.
        for table in tables:
            with _table_writer(path / table.folder, table, dtype) as write:
                for keys, rows in embed.stream_rows(table.name):
                    write(keys, rows)
        if not is_first_host():
            return
        program = dense.write(path, traced, settings)
        if hashed := [table for table in tables if table.hashed]:
            key_index.write(path, hashed)
        files = {
            f"{part}/{file.name}": folder.checksum(file)
            for part in ("dense", *(table.folder for table in tables), *["index"] * bool(hashed))
            for file in sorted((path / part).iterdir())
        }
        if transform:
            transform.save(path / folder.TRANSFORM)
        fingerprint = transform.fingerprint if transform else None
        contents = Contents(
            dtype, tuple(dense_columns), inputs, tables, lookups, program, fingerprint, files
        )
        folder.FORMAT.write(path / folder.MANIFEST, dataclasses.asdict(contents))


def _check_request(output: str | os.PathLike[str], dtype: str) -> Path:
    if dtype not in get_args(DType):
        raise InputError(f"There is no dtype {dtype!r}. {suggest(str(dtype), get_args(DType))}")
    path = Path(output)
    if is_first_host() and path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise InputError(
            f"{path} exists and is not an empty folder. Choose another: a predictor may be "
            "reading it, so an export is never written over."
        )
    return path


def _inputs(
    features: Sequence[FeatureSpec], transform: Transform | None, weighted: Collection[str]
) -> tuple[Input, ...]:
    """Returns the entries of a batch's ids that `features` read."""
    inputs: dict[str, Input] = {}
    encoded = {feature.name: feature for feature in transform.features} if transform else {}
    for feature in features:
        name, table = feature.ids_key, feature.table
        if transform is None:
            size = max(feature.bag_size, inputs[name].bag_size if name in inputs else 1)
            inputs[name] = Input(name, size, name in weighted)
            continue
        if name not in encoded:
            raise InputError(f"The transform makes no ids for {name!r}. {suggest(name, encoded)}")
        limit = encoded[name].vocabulary_size
        if table.kind == "static" and (limit is None or limit > table.vocabulary_size):
            raise InputError(
                f"The transform makes {'raw keys' if limit is None else f'{limit} ids'} for "
                f"{name!r}, but table {table.name!r} has {table.vocabulary_size} rows. Give the "
                "transform that the model was trained with."
            )
        inputs[name] = Input(name, encoded[name].bag_size, encoded[name].weighted)
    return tuple(inputs.values())


@contextlib.contextmanager
def _table_writer(
    path: Path, table: Table, dtype: DType
) -> Iterator[Callable[[np.ndarray, np.ndarray], None]]:
    """Yields a function that appends keys and their rows, on the first host."""
    if not is_first_host():
        yield lambda keys, rows: None
        return
    path.mkdir()
    kind, counts = records.record_type(dtype, table.dim), []
    with contextlib.ExitStack() as stack:
        fields = {"keys": np.dtype("<i8")} | {name: kind[name] for name in kind.names or ()}
        files = {
            name: stack.enter_context(
                folder.start_array(path / f"{name}.npy", each.base, (table.num_rows, *each.shape))
            )
            for name, each in fields.items()
        }

        def write(keys: np.ndarray, rows: np.ndarray) -> None:
            encoded = records.encode(rows, dtype, table.name)
            for name, file in files.items():
                file.write((keys.astype("<i8") if name == "keys" else encoded[name]).tobytes())
            counts.append(len(keys))

        yield write
    assert sum(counts) == table.num_rows


@contextlib.contextmanager
def _all_or_nothing(path: Path) -> Iterator[None]:
    """Empties the folder again after an error. After a kill, it lacks the manifest."""
    path.mkdir()
    try:
        yield
    except BaseException:
        (path / folder.MANIFEST).remove()
        for part in ("dense", "tables", "index", folder.TRANSFORM):
            (path / part).remove()
        raise
