"""Scores a new day's rows with the parent's model, before any of them is trained on."""

import collections
from collections.abc import Callable

import numpy as np

from recjax.data import Dataset, PreparedData
from recjax.training.evaluation.scoring import collect, measure
from recjax.training.resume.chain import Change, Figures
from recjax.training.resume.kept_ids import KeptIds
from recjax.training.step import CompiledSteps

_MAX_ROWS = 2**22
_COUNTED_ROWS = 2**18


def rows_to_score(steps: CompiledSteps, data: PreparedData) -> list[Dataset]:
    """Returns the first rows of each part of the data, as far as `[eval]` allows.

    Training rows are left out where they are not like those that a model is asked about.
    """
    settings = steps.config.data
    is_unlike = settings.keep_negatives < 1 or (settings.history and settings.history.packed)
    parts = None if is_unlike else data.train, data.eval, data.test
    return [rows.head(steps.config.eval.max_rows or _MAX_ROWS) for rows in parts if rows]


def score(steps: CompiledSteps, parts: list[Dataset], tick: Callable[[], None]) -> Figures:
    """Returns the task's metrics over all parts together. Call it on every host."""
    limit = steps.config.eval.max_batches
    with steps.pipeline() as pipeline:
        found = [
            collect(steps, pipeline, rows, max_batches=limit, on_batch=lambda _: tick())
            for rows in parts
        ]
    rows = (
        {name: np.concatenate([each[name] for each in found]) for name in found[0]}
        if found
        else None
    )
    return vars(measure(steps.config.metrics(), rows))


def changes(kept: KeptIds, parts: list[Dataset]) -> tuple[Change | None, dict[str, Change]]:
    """Returns what has become of all vocabularies, and of each feature's."""
    if not (kept.old and kept.new and (tables := kept.old.schema.vocabularies)):
        return None, {}
    counts: dict[str, np.ndarray] = collections.defaultdict(lambda: np.zeros(2, np.int64))
    for rows in parts:
        for number in range(-(-min(rows.num_rows, _COUNTED_ROWS) // rows.layout.block_rows)):
            ids = rows.layout.to_batch(rows.read_block(number)).ids
            for name, pair in kept.old.count_unseen(ids).items():
                counts[name] += pair

    def share(pair: np.ndarray) -> float | None:
        return float(pair[0] / pair[1]) if pair[1] else None

    moved = {table: kept.changes(column.name, table) for table, column in tables.items()}
    features = {
        c.name: Change(*moved[c.table_name], share(counts[c.name]))
        for c in kept.old.schema.sparse
        if c.encoding == "vocabulary"
    }
    gained, expired = map(sum, zip(*moved.values(), strict=True))
    return Change(gained, expired, share(np.sum([*counts.values()], axis=0))), features
