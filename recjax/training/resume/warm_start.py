"""Starts a new model from the weights of another."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Iterator

import numpy as np

from recjax.checkpoints import table_files
from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.manifest import TableMetadata
from recjax.checkpoints.restoring import Checkpoint
from recjax.checkpoints.row_writer import RowWriter
from recjax.data import Transform
from recjax.data.columns.schema import SparseColumn
from recjax.embeddings.dynamic import saving as dynamic
from recjax.errors import InputError, suggest
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.storage import Path
from recjax.training.resume import restoring
from recjax.training.state import Blueprint, TrainState
from recjax.training.workdir import Workdir

_NO_ROW = -1


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """The tables and dense arrays that came from `checkpoint`, and those that start anew."""

    checkpoint: str
    taken: list[str]
    new: list[str]


def start_warm(blueprint: Blueprint, transform: Transform | None) -> tuple[TrainState, WarmStart]:
    """Creates a state with the weights that `checkpoint.warm_start` names. Call it on all hosts."""
    settings = blueprint.config.checkpoint
    assert settings.warm_start
    source = Workdir(settings.warm_start)

    def take(path: Path) -> tuple[TrainState, WarmStart]:
        check_agreement(warm_start=path.name)
        state, old = blueprint.create_state(), source.transform_of(restoring.describe(path))
        return state, warm_start(state, path, old=old, new=transform, skip=settings.warm_start_skip)

    return source.read(settings.warm_start_step, take)


def warm_start(
    state: TrainState,
    checkpoint: Path,
    *,
    old: Transform | None,
    new: Transform | None,
    skip: Collection[str] = (),
) -> WarmStart:
    """Copies tables by name, and dense arrays by name and shape, into a new state.

    Batch statistics are copied. Optimizer state, PRNG state and the step are not. Call
    it on every host.

    Args:
        old: The checkpoint's transform.
        new: The state's. Where the two have different vocabularies, rows follow their values.
        skip: Tables to leave alone.
    """
    source, embed = Checkpoint(checkpoint), state.embed
    saved = source.manifest
    features: dict[str, list[str]] = {}
    for feature in embed.features:
        features.setdefault(feature.table.name, []).append(feature.ids_key)
    for name in skip:
        if name not in features:
            raise InputError(
                f"checkpoint.warm_start_skip names {name!r}, which is no table. "
                + suggest(name, features)
            )
    remaps = {
        name: _remap(
            name, saved.tables[name], TableMetadata.of(embed.table_spec(name)), keys, old, new
        )
        for name, keys in features.items()
        if name in saved.tables and name not in skip
    }
    dense = DenseState({"model": state.model}, embed, state.row_optimizer)
    forms = {name: leaf.shape_dtype for name, leaf in dense.leaves.items() if not leaf.is_rng}
    arrays = {
        name: source.dense[name].astype(form.dtype)
        for name, form in forms.items()
        if name in source.dense and source.dense[name].shape == form.shape
    }
    dense.assign(arrays)
    taken, parts, chunks = [*remaps, *arrays], source.parts, source.chunks
    losses = []
    with source.reading():
        by_key = [name for name in saved.dynamic_tables if name in remaps and not remaps[name]]
        if by_key:
            arguments = checkpoint / "dynamic", parts, embed, state.row_optimizer
            dynamic.restore(*arguments, tables=by_key, optimizer_state=False)
        with RowWriter(embed, state.row_optimizer) as writer:
            for name, remap in remaps.items():
                own = [each for each in chunks if (each.table, each.state) == (name, None)]
                if name not in by_key:
                    own = [each for each in own if remap or writer.wants(each)]
                    new_ids = remap() if remap else None
                    losses.append(0 if new_ids is None else np.count_nonzero(new_ids == _NO_ROW))
                    _copy_rows(writer, name, _saved_rows(source, name, own), new_ids)
    if not taken:
        raise InputError(f"{checkpoint} has no table or dense array in common with this model.")
    if is_first_host() and (dropped := sum(losses)):
        logging.getLogger(__name__).warning(
            "The warm start drops %s trained row(s), whose values the new vocabularies lack. To "
            "keep them and the optimizer's state, give --continue_from=%s instead.",
            *(f"{dropped:,}", checkpoint.parent.parent),
        )
    return WarmStart(str(checkpoint), taken, [k for k in (*features, *forms) if k not in taken])


Rows = Iterator[tuple[np.ndarray, int, np.ndarray]]
"""Ids, the first column that they have values for, and those values."""


def _saved_rows(source: Checkpoint, table: str, chunks: list[table_files.Chunk]) -> Rows:
    for chunk, values in table_files.read_chunks(source.path / "tables", chunks):
        yield chunk.ids(), chunk.column, values
    for part in source.parts:
        if saved := part.tables.get(table):
            if part.owner == 0:  # An offloaded table saves only the rows that were looked up.
                yield from ((ids, 0, rows) for ids, rows in saved.initial_chunks(table))
            for records in part.read(source.path / "dynamic", saved.rows, saved.record):
                yield records["key"].copy(), 0, saved.values(records)[:, : saved.embedding_dim]


def _copy_rows(writer: RowWriter, table: str, rows: Rows, new_ids: np.ndarray | None) -> None:
    for ids, column, values in rows:
        if new_ids is not None:
            stays = new_ids[ids] != _NO_ROW
            ids, values = new_ids[ids][stays], values[stays]
        if len(ids):
            writer.write(table, None, ids, column, values)


def _remap(
    table: str,
    saved: TableMetadata,
    form: TableMetadata,
    features: list[str],
    old: Transform | None,
    new: Transform | None,
) -> Callable[[], np.ndarray] | None:
    """Checks that a saved table's rows mean something here.

    Args:
        features: Those that look the table up now. They share one vocabulary.

    Returns:
        A function that gives the new id of each old one, if they differ.
    """

    def check(what: str, then: object, now: object) -> None:
        if then != now:
            raise InputError(
                f"Table {table!r} cannot start warm: it had {what} {then!r}, and now has {now!r}. "
                "Use the earlier setting, or name the table in checkpoint.warm_start_skip."
            )

    check("kind", saved.kind, form.kind)
    check("embedding_dim", saved.embedding_dim, form.embedding_dim)
    then, now = (_column(each, features) for each in (old, new))
    if old and new and then and now:
        for key in "encoding", "type", "crossed", "boundaries":
            check(key, getattr(then, key), getattr(now, key))
        if now.encoding == "vocabulary":
            is_same = np.array_equal(old.keys(then.name), new.keys(now.name))
            return None if is_same else lambda: _new_ids(old.keys(then.name), new.keys(now.name))
        if now.encoding in ("hash", "modulo"):
            check(f"a {now.encoding} of", saved.vocabulary_size, form.vocabulary_size)
    if (form.vocabulary_size or 0) < (saved.vocabulary_size or 0):
        check("vocabulary_size", saved.vocabulary_size, form.vocabulary_size)
    return None


def _column(transform: Transform | None, features: list[str]) -> SparseColumn | None:
    """Returns a column that feeds one of the features. A task may add some that have none."""
    columns = transform.schema.sparse if transform else ()
    return next((column for column in columns if column.name in features), None)


def _new_ids(old_keys: np.ndarray, new_keys: np.ndarray) -> np.ndarray:
    """Key `i` has id `i + 1`, and id 0 is for all other values."""
    _, old_places, new_places = np.intersect1d(old_keys, new_keys, True, return_indices=True)
    ids = np.full(1 + len(old_keys), _NO_ROW, np.int64)
    ids[0], ids[1 + old_places] = 0, 1 + new_places
    return ids
