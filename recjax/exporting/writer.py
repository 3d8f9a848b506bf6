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
from recjax.exporting import programs
from recjax.serving import folder, key_index, records
from recjax.serving.folder import Contents, Input, Lookup, Table
from recjax.serving.records import DType
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path, check_free, commit_folder
from recjax.tasks.rehearsal import signatures_of
from recjax.tasks.task import Signature
from recjax.training.resume.trained_run import load_run
from recjax.training.workdir import Step

_PARTS = (folder.MANIFEST, "dense", "tables", "index", folder.TRANSFORM)


def export(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: DType = "float32",
    step: Step = None,
    model: Any = None,
    task: Any = None,
) -> Contents | None:
    """Exports a checkpoint of a work folder, as `export_model` does. Call it on every host.

    Args:
        step: A number or `"best"`; by default the latest.
        model: What `train` was given in another process, if that cannot be imported; like `task`.

    Returns:
        On the first host, what the export's manifest holds.
    """
    path = _check_request(output, dtype)
    run = load_run(workdir, step=step, model=model, task=task)
    blueprint, config, embed = run.blueprint, run.blueprint.config, run.state.embed
    schema = run.transform.schema if run.transform else config.data.schema()
    return _write(
        path,
        embed,
        run.state.model,
        signatures_of(blueprint.task, blueprint.data, embed.features),
        [column.name for column in schema.dense],
        [feature.name for feature in blueprint.features if feature.weighted],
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
    signatures: Mapping[str, Signature] = programs.ONE_LOGIT,
    dtype: DType = "float32",
) -> None:
    """Writes tables and a dense model for `Predictor`, a chunk at a time.

    Call it on every host; the first one writes.

    Args:
        output: A folder that is empty or does not exist.
        embed: The tables.
        model: Any module. It is exported in evaluation mode, and serves without its source.
        transform: The encoder of the training rows. Without it, requests are encoded already.
        dense_columns: Without a transform, a name for each dense value.
        weighted: Without a transform, the ids that come with weights.
        signatures: What is served. By default `model(dense, activations)` gives `[batch]` or
            `[batch, 1]` logits, which are served as probabilities.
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
    _write(path, embed, model, signatures, dense_columns, weighted, transform, dtype, None)


def _write(
    path: Path,
    embed: EmbeddingCollection,
    model: nnx.Module,
    signatures: Mapping[str, Signature],
    dense_columns: Sequence[str],
    weighted: Collection[str],
    transform: Transform | None,
    dtype: DType,
    settings: Mapping[str, Any] | None,
) -> Contents | None:
    features = _read_by(signatures, embed.features)
    inputs = _inputs(features, transform, weighted)
    specs = sorted(tables_of(features).values(), key=lambda spec: spec.embedding_dim)
    tables = tuple(
        Table(s.name, f"tables/{i}", embed.num_rows(s.name), s.embedding_dim, s.kind == "hash")
        for i, s in enumerate(specs)
    )
    lookups = tuple(Lookup(f.name, f.ids_key, f.table.name, f.combiner) for f in features)
    shapes = folder.activation_shapes(lookups, inputs, tables)
    traced = programs.trace(model, signatures, len(dense_columns), shapes)
    with commit_folder(path, _PARTS) if is_first_host() else contextlib.nullcontext():
        # Every host reads the rows, and from this one line: a program records its callers, and
        # hosts whose programs differ wait for each other for ever.
        for table in tables:
            with _table_writer(path / table.folder, table, dtype) as write:
                for keys, rows in embed.stream_rows(table.name):
                    write(keys, rows)
        if not is_first_host():
            return None
        program = traced.write(path, settings)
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
        entries = tuple(entry for entry, _ in traced.functions)
        contents = Contents(
            dtype,
            tuple(dense_columns),
            inputs,
            tables,
            lookups,
            program,
            fingerprint,
            files,
            entries,
        )
        folder.FORMAT.write(path / folder.MANIFEST, dataclasses.asdict(contents))
    return contents


def _read_by(
    signatures: Mapping[str, Signature], features: Sequence[FeatureSpec]
) -> list[FeatureSpec]:
    """Returns the features that some signature reads. The tables of the others are left out."""
    names, read = [feature.name for feature in features], set()
    if not signatures:
        raise InputError("Give at least one signature.")
    for name, signature in signatures.items():
        for feature in names if signature.features is None else signature.features:
            if feature not in names:
                raise InputError(
                    f"The signature {name!r} reads {feature!r}, which is not a feature. "
                    + suggest(feature, names)
                )
            read.add(feature)
    return [feature for feature in features if feature.name in read]


def _check_request(output: str | os.PathLike[str], dtype: str) -> Path:
    if dtype not in get_args(DType):
        raise InputError(f"There is no dtype {dtype!r}. {suggest(str(dtype), get_args(DType))}")
    path = Path(output)
    if is_first_host():
        check_free(path, _PARTS)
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
