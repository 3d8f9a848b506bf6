"""Writes a trained model to a folder that serves by itself."""

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple, Self, get_args

from flax import nnx

from recjax.data import Transform
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.specs import FeatureSpec, tables_of
from recjax.errors import InputError, suggest
from recjax.exporting import programs
from recjax.exporting.tables import StoredTable, write_changes, write_whole
from recjax.serving import folder, key_index, records
from recjax.serving.folder import Contents, Export, Input, Lookup, Parent, Table
from recjax.serving.records import DType
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path, check_free, commit_folder
from recjax.tasks.task import Signature

_PARTS = (folder.MANIFEST, "dense", "tables", "index", folder.TRANSFORM)


class Target(NamedTuple):
    """Where an export goes, and for a delta the export that it stands on."""

    path: Path
    dtype: DType
    parent: Export | None

    @classmethod
    def check(
        cls,
        output: str | os.PathLike[str],
        dtype: DType,
        since: str | os.PathLike[str] | None,
    ) -> Self:
        """Raises what can be known before the model is loaded."""
        if dtype not in get_args(DType):
            raise InputError(f"There is no dtype {dtype!r}. {suggest(str(dtype), get_args(DType))}")
        if is_first_host():
            check_free(Path(output), _PARTS)
        if since is None:
            return cls(Path(output), dtype, None)
        parent = Export.open(since).chain[-1]
        if dtype != parent.contents.dtype:
            raise InputError(
                f"{since} holds {parent.contents.dtype} rows, so a delta cannot hold {dtype}. "
                "Give that dtype, or export the model in full."
            )
        return cls(Path(output), dtype, parent)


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
    since: str | os.PathLike[str] | None = None,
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
        since: An earlier export. The new one is then a delta, which stands on it, needs its dtype,
            and holds only the rows that changed or came and the keys that went.
    """
    target = Target.check(output, dtype, since)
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
    write(target, embed, model, signatures, dense_columns, weighted, transform)


def write(
    target: Target,
    embed: EmbeddingCollection,
    model: nnx.Module,
    signatures: Mapping[str, Signature],
    dense_columns: Sequence[str],
    weighted: Collection[str],
    transform: Transform | None,
    *,
    settings: Mapping[str, Any] | None = None,
    step: int | None = None,
    metrics: Mapping[str, float | None] | None = None,
) -> Contents | None:
    """Writes an export, and on the first host returns what its manifest holds."""
    path, dtype, parent = target
    features = _read_by(signatures, embed.features)
    inputs = _inputs(features, transform, weighted)
    specs = sorted(tables_of(features).values(), key=lambda spec: spec.embedding_dim)
    tables = [
        Table(s.name, f"tables/{i}", embed.num_rows(s.name), s.embedding_dim, s.kind == "hash")
        for i, s in enumerate(specs)
    ]
    if parent:
        _check_same_tables(parent, tables)
        _check_same_key_rules(parent, transform)
    lookups = tuple(Lookup(f.name, f.ids_key, f.table.name, f.combiner) for f in features)
    shapes = folder.activation_shapes(lookups, inputs, tables)
    traced = programs.trace(model, signatures, dense_columns, shapes)

    def write_table(index: int, table: Table) -> Table:
        chunks = (
            (keys, records.encode(rows, dtype, table.name))
            for keys, rows in embed.stream_rows(table.name)
        )
        if not is_first_host():  # Every host takes part in reading the rows.
            for _ in chunks:
                pass
            return table
        if parent:
            return write_changes(path, table, dtype, chunks, StoredTable(parent, index))
        return write_whole(path, table, dtype, chunks)

    with commit_folder(path, _PARTS) if is_first_host() else contextlib.nullcontext():
        # Hosts whose programs differ, if only in their callers, wait for each other for ever.
        with programs.without_source_locations():
            written = tuple(write_table(*each) for each in enumerate(tables))
        if not is_first_host():
            return None
        contents = Contents(
            dtype,
            tuple(dense_columns),
            inputs,
            written,
            lookups,
            traced.write(path, settings),
            transform.fingerprint if transform else None,
            files={},
            signatures=tuple(entry for entry, _ in traced.functions),
            step=step,
            metrics=metrics or {},
            parent=Parent.of(parent, path) if parent else None,
        )
        is_inherited = parent and parent.contents.transform == contents.transform
        return _finish(path, contents, None if is_inherited else transform)


def fold_export(model: str | os.PathLike[str], output: str | os.PathLike[str]) -> Contents:
    """Writes a delta and the exports that it stands on as one full export, which needs none."""
    source, path = Export.open(model), Path(output)
    if source.parent is None:
        raise InputError(f"{source.path} is a full export already. Copy its folder instead.")
    contents, tables = source.contents, []
    with commit_folder(path, _PARTS):
        for index, table in enumerate(contents.tables):
            whole = Table(table.name, table.folder, table.size, table.dim, table.hashed)
            chunks = StoredTable(source, index).chunks()
            tables.append(write_whole(path, whole, contents.dtype, chunks))
        (path / "dense").mkdir()
        for name in (name for name in contents.files if name.startswith("dense/")):
            (path / name).write_bytes(source.file(name).read_bytes())
        folded = dataclasses.replace(contents, tables=tuple(tables), parent=None)
        return _finish(path, folded, source.load_transform())


def _finish(path: Path, contents: Contents, transform: Transform | None) -> Contents:
    """Adds the index, the transform and the manifest to the tables and the dense model."""
    hashed = [table for table in contents.tables if table.hashed and not contents.parent]
    if hashed:
        key_index.write(path, hashed)
    files = {
        f"{part}/{file.name}": folder.checksum(file)
        for part in ("dense", *(t.folder for t in contents.tables), *["index"] * bool(hashed))
        for file in sorted((path / part).iterdir())
    }
    if transform:
        transform.save(path / folder.TRANSFORM)
    contents = dataclasses.replace(contents, files=files)
    folder.FORMAT.write(path / folder.MANIFEST, dataclasses.asdict(contents))
    return contents


def _check_same_tables(parent: Export, tables: Sequence[Table]) -> None:
    def show(table: Table | None) -> str:
        if table is None:
            return "no table"
        return f"the {'hash ' * table.hashed}table {table.name!r} of width {table.dim}"

    for then, now in itertools.zip_longest(parent.contents.tables, tables):
        if show(then) != show(now):
            raise InputError(
                f"{parent.path} has {show(then)} where this model has {show(now)}, so there is no "
                "delta between them. Export the model in full."
            )


def _check_same_key_rules(parent: Export, transform: Transform | None) -> None:
    """A chain shares transforms by their fingerprint, which leaves the rules for keys out."""
    then = transform and parent.load_transform()
    if transform and then and then.schema.key_rules != transform.schema.key_rules:
        raise InputError(
            f"{parent.path} turns values into keys by the rules of another release than this "
            "model does, so there is no delta between them. Export the model in full."
        )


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
