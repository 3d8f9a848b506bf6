"""Starts a new model from the weights of another."""

import dataclasses
from collections.abc import Callable, Collection, Iterator

import numpy as np

from recjax.checkpoints import dense, restoring, table_files
from recjax.checkpoints.row_writer import RowWriter
from recjax.data import Transform
from recjax.embeddings.dynamic import saving as dynamic
from recjax.embeddings.dynamic.saved_format import read_parts
from recjax.errors import InputError, suggest
from recjax.storage import Path
from recjax.training.resume.description import TableForm
from recjax.training.state import TrainState

_NO_ROW = -1


@dataclasses.dataclass(frozen=True)
class WarmStart:
    """The tables and dense arrays that came from `checkpoint`, and those that start anew."""

    checkpoint: str
    taken: list[str]
    new: list[str]


def warm_start(
    state: TrainState,
    checkpoint: Path,
    *,
    old: Transform | None,
    new: Transform | None,
    skip: Collection[str] = (),
) -> WarmStart:
    """Copies tables by name, and dense arrays by name and shape, into a new state.

    Optimizer state and the step stay as they are. Call it on every host.

    Args:
        old: The checkpoint's transform.
        new: The state's. Where the two have different vocabularies, rows follow their values.
        skip: Tables to leave alone.
    """
    saved, embed = restoring.describe(checkpoint), state.embed
    features = {feature.table.name: feature.ids_key for feature in embed.features}
    for name in skip:
        if name not in features:
            raise InputError(
                f"checkpoint.warm_start_skip names {name!r}, which is no table. "
                + suggest(name, features)
            )
    # For each table to take, a function that returns the new id of each old one, if they differ.
    remaps = {
        name: _remap(name, saved.tables[name], TableForm.of(embed.table_spec(name)), key, old, new)
        for name, key in features.items()
        if name in saved.tables and name not in skip
    }
    variables = {k: v for k, v in dense.variables(state).items() if k.startswith("model.")}
    taken = list(remaps)
    with restoring.explained_damage(checkpoint):
        for name, array in dense.read(checkpoint, saved.dense_crc32).items():
            if name in variables and variables[name].get_value().shape == array.shape:
                dense.assign(variables[name], array)
                taken.append(name)
        restoring.check_dynamic_tables(checkpoint, saved)
        by_key = [name for name in saved.dynamic_tables if name in remaps and not remaps[name]]
        if by_key:
            arguments = checkpoint / "dynamic", embed, state.row_optimizer
            dynamic.restore(*arguments, tables=by_key, optimizer_state=False)
        chunks = table_files.read_index(checkpoint / "tables", saved.num_hosts)
        with RowWriter(state) as writer:
            for name, remap in remaps.items():
                own = [each for each in chunks if (each.table, each.state) == (name, None)]
                if name not in by_key:
                    own = [each for each in own if remap or writer.wants(each)]
                    _copy_rows(writer, name, _saved_rows(checkpoint, name, own), remap)
    if not taken:
        raise InputError(f"{checkpoint} has no table or dense array in common with this model.")
    return WarmStart(str(checkpoint), taken, [k for k in (*features, *variables) if k not in taken])


Rows = Iterator[tuple[np.ndarray, int, np.ndarray]]
"""Ids, the first column that they have values for, and those values."""


def _saved_rows(checkpoint: Path, table: str, chunks: list[table_files.Chunk]) -> Rows:
    for chunk, values in table_files.read_chunks(checkpoint / "tables", chunks):
        yield chunk.ids(), chunk.column, values
    for part in read_parts(checkpoint / "dynamic"):
        if saved := part.tables.get(table):
            if part.owner == 0:  # An offloaded table saves only the rows that were looked up.
                yield from ((ids, 0, rows) for ids, rows in saved.initial_chunks(table))
            for records in part.read(checkpoint / "dynamic", saved.rows, saved.record):
                yield records["key"].copy(), 0, records["values"][:, : saved.embedding_dim]


def _copy_rows(
    writer: RowWriter, table: str, rows: Rows, remap: Callable[[], np.ndarray] | None
) -> None:
    new_ids = remap() if remap else None
    for ids, column, values in rows:
        if new_ids is not None:
            stays = new_ids[ids] != _NO_ROW
            ids, values = new_ids[ids][stays], values[stays]
        if len(ids):
            writer.write(table, None, ids, column, values)


def _remap(
    table: str,
    saved: TableForm,
    form: TableForm,
    feature: str,
    old: Transform | None,
    new: Transform | None,
) -> Callable[[], np.ndarray] | None:
    """Checks that a saved table's rows mean something here."""

    def check(what: str, then: object, now: object) -> None:
        if then != now:
            raise InputError(
                f"Table {table!r} cannot start warm: it had {what} {then!r}, and now has {now!r}. "
                "Use the earlier setting, or name the table in checkpoint.warm_start_skip."
            )

    check("kind", saved.kind, form.kind)
    check("embedding_dim", saved.embedding_dim, form.embedding_dim)
    if old and new:
        then, now = (next(c for c in t.schema.sparse if c.name == feature) for t in (old, new))
        for key in "encoding", "type", "crossed", "boundaries":
            check(key, getattr(then, key), getattr(now, key))
        if now.encoding == "vocabulary":
            is_same = np.array_equal(old.keys(feature), new.keys(feature))
            return None if is_same else lambda: _new_ids(old.keys(feature), new.keys(feature))
        if now.encoding in ("hash", "modulo"):
            check(f"a {now.encoding} of", saved.vocabulary_size, form.vocabulary_size)
    if (form.vocabulary_size or 0) < (saved.vocabulary_size or 0):
        check("vocabulary_size", saved.vocabulary_size, form.vocabulary_size)
    return None


def _new_ids(old_keys: np.ndarray, new_keys: np.ndarray) -> np.ndarray:
    """Key `i` has id `i + 1`, and id 0 is for all other values."""
    _, old_places, new_places = np.intersect1d(old_keys, new_keys, True, return_indices=True)
    ids = np.full(1 + len(old_keys), _NO_ROW, np.int64)
    ids[0], ids[1 + old_places] = 0, 1 + new_places
    return ids
