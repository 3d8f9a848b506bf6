"""Starts tables from files of keys and vectors, which are read like any of a run's data."""

import dataclasses
import logging
from collections.abc import Collection, Iterator, Mapping, Sequence

import numpy as np

from recjax.config.tables import EmbeddingsConfig, TableConfig
from recjax.data import Categorical, DataConfig, Dense, Transform
from recjax.data.columns.schema import Schema, SparseColumn
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.specs import FeatureSpec, TableSpec
from recjax.errors import InputError

_MISSING = float(np.finfo(np.float32).max)


def check_files(config: EmbeddingsConfig, features: Sequence[FeatureSpec], schema: Schema) -> None:
    """Reads the first rows of each `init_from` file, to find its faults before any data is read."""
    for settings, table, column in _sources(config, features, schema):
        raw = dataclasses.replace(column, encoding="raw")
        next(_read(settings, table, raw, schema.key_rules), None)


def load_vectors(
    config: EmbeddingsConfig,
    embed: EmbeddingCollection,
    transform: Transform | None,
    skip: Collection[str] = (),
    trained: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Writes each `init_from` file's vectors to the rows of their keys. Call it on every host.

    A key that a vocabulary lacks is passed over, and a hash table admits all. Of two vectors for
    one row, the later counts.

    Args:
        skip: Tables that have their rows from elsewhere.
        trained: By table, in a continued run, the ids that keep their rows; by default all.
    """
    if transform is None:
        if any(settings.init_from for settings in config.tables.values()):
            raise InputError("Synthetic data has no keys, so no table can have an init_from.")
        return
    for settings, table, column in _sources(config, embed.features, transform.schema):
        if table.name in skip:
            continue
        has_vocabulary = column.encoding == "vocabulary"
        known = transform.keys(column.name) if has_vocabulary else np.zeros(0, np.int64)
        order, is_set, total = known.argsort(), np.zeros(len(known), bool), 0
        kept = np.zeros(0, np.int64)
        if trained is not None:
            kept = trained[table.name] if table.name in trained else embed.keys(table.name)
            is_set = np.isin(np.arange(1, len(known) + 1), kept)
        for ids, vectors in _read(settings, table, column, transform.schema.key_rules):
            if has_vocabulary:  # Key `i` has id `i + 1`.
                places = known.searchsorted(ids, sorter=order)
                found = places < len(known)
                found[found] = known[order[places[found]]] == ids[found]
                ids, vectors = order[places[found]] + 1, vectors[found]
                is_set[ids - 1] = True
            ids, last = np.unique(ids[::-1], return_index=True)
            if (is_new := np.isin(ids, kept, invert=True)).any():
                embed.write_rows(table.name, vectors[::-1][last][is_new], ids[is_new])
            total += len(ids)
        if not total:
            raise InputError(
                f"{settings.init_from} has none of the keys of table {table.name!r}. Its column "
                f"{settings.init_columns[0]!r} must hold values of the data's {column.column!r}."
            )
        if lacking := np.count_nonzero(~is_set):
            logging.getLogger(__name__).warning(
                "%s has no vector for %s of the %s keys of table %r; those start as usual.",
                *(settings.init_from, f"{lacking:,}", f"{len(known):,}", table.name),
            )


def _sources(
    config: EmbeddingsConfig, features: Sequence[FeatureSpec], schema: Schema
) -> Iterator[tuple[TableConfig, TableSpec, SparseColumn]]:
    """Yields each table that has a file, with a column of the data that its keys are values of."""
    plain = {c.name: c for c in schema.sparse if c.column and not (c.boundaries or c.time_part)}
    for name, settings in config.tables.items():
        if settings.init_from:
            own = [each for each in features if each.table.name == name and each.ids_key in plain]
            if not own:
                raise InputError(
                    f"Table {name!r} cannot have an init_from: its keys are made by recjax, as a "
                    "cross's or a bucket's are, and are no column's values."
                )
            yield settings, own[0].table, plain[own[0].ids_key]


def _read(
    settings: TableConfig, table: TableSpec, column: SparseColumn, key_rules: int
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Yields ids, or keys if the column has a vocabulary, and their `float32[n, dim]` vectors."""
    key, vector = settings.init_columns
    has_keys = column.encoding in ("vocabulary", "raw")
    try:
        keys = Categorical(
            columns=(key,),
            type=column.type,
            encoding="raw" if has_keys else column.encoding,
            vocabulary_size=None if has_keys else table.vocabulary_size,
            fill=column.fill,
        )
        numbers = Dense(columns=(vector,), fill=_MISSING, size=table.embedding_dim)
        schema = DataConfig(dense=(numbers,), categorical=(keys,)).schema()
        reader = Transform.of_schema(dataclasses.replace(schema, key_rules=key_rules))
        for batch in reader.encode_chunks(settings.init_from):
            if np.any(batch.dense == _MISSING):
                raise InputError(f"A vector in {settings.init_from} is empty or lacks a number.")
            yield np.asarray(batch.ids[key]), np.asarray(batch.dense)
    except InputError as error:
        raise InputError(
            f"Table {table.name!r} cannot start from its init_from, which needs a key in {key!r} "
            f"and {table.embedding_dim} numbers in {vector!r}, as init_columns and dim say: {error}"
        ) from error
