"""Puts the profile together from what the steps have counted, and from the first rows."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

import numpy as np

from recjax.data.block import Slot
from recjax.data.columns.schema import Schema
from recjax.data.fitted.profile import ColumnProfile, Profile
from recjax.data.parser.cells import Tally
from recjax.data.parser.layout import ParsedLayout
from recjax.data.preprocessing import counting
from recjax.data.preprocessing.spill import Spill
from recjax.data.preprocessing.split import EVAL, TEST, TRAIN, Placed
from recjax.data.preprocessing.workers import Workers

SAMPLE_VALUES = 2**17
"""How many values are counted of a column that has no vocabulary."""

Sampled = tuple[int | None, bool, float | None]
"""The last three fields of a `ColumnProfile`."""

_Rows = list[tuple[Spill, np.ndarray]]


def sample(schema: Schema, rows: Sequence[Placed], workers: Workers) -> list[Sampled | None]:
    """Looks at each dense column, and each feature but those with a vocabulary."""
    needed, counts = [], np.zeros(2, int)
    for placed in rows:
        own = np.array([placed.counts[TRAIN], placed.counts[EVAL] + placed.counts[TEST]])
        if own[counts <= SAMPLE_VALUES].any():
            needed.append(placed)
        counts += own
    [result] = workers.map("", _sample, [(schema, needed, int(counts[0]))])
    return result


def assemble(
    schema: Schema,
    sampled: Sequence[Sampled | None],
    distinct: Mapping[str, int],
    unseen: Mapping[str, float],
    tally: Tally,
    side_tallies: Sequence[Tally],
) -> Profile:
    """Returns the profile. `distinct` is by vocabulary, and `unseen` by feature."""
    tables = zip(schema.side_tables, side_tallies, strict=True)
    tallies = {name: own for table, own in tables for name in table.columns}

    def missing(name: str) -> float:
        own = tallies.get(name, tally)
        return own.missing[name] / own.num_rows

    names = [(c.column, c.column, "") for c in schema.dense if not c.index]
    names += [(c.name, c.column, c.table_name) for c in schema.sparse]
    columns = tuple(
        ColumnProfile(name, missing(column), *(found or (distinct[table], True, unseen.get(name))))
        for (name, column, table), found in zip(names, sampled, strict=True)
    )
    return Profile(columns, {t.data: tally.unmatched[t.data] for t in schema.side_tables})


def _sample(schema: Schema, rows: list[Placed], num_train: int) -> list[Sampled | None]:
    def first_rows(*parts: int) -> _Rows:
        own = (placed for placed in rows if any(placed.counts[part] for part in parts))
        found = ((p.spill, np.flatnonzero(np.isin(p.rule.parts(p.spill), parts))) for p in own)
        return list(_first(found, SAMPLE_VALUES))

    layout, training, held_out = ParsedLayout(schema), first_rows(TRAIN), first_rows(EVAL, TEST)
    result: list[Sampled | None] = []
    for i, dense in enumerate(schema.dense):
        if dense.vector:
            result += [] if dense.index else [(None, False, None)]
            continue
        line = layout.exact.get(dense.name)
        values = [
            (spill.float_line(1 + i) if line is None else spill.key_line(line).view(float))[at]
            for spill, at in training
        ]
        ordered = np.sort(np.concatenate(values))
        ordered = ordered[~np.isnan(ordered)]
        result.append((len(counting.firsts(ordered)), num_train <= SAMPLE_VALUES, None))
    for column, slot in zip(schema.sparse, layout.slots, strict=True):
        if column.encoding == "vocabulary":
            result.append(None)
            continue
        limit = SAMPLE_VALUES // column.bag_size
        seen = np.sort(_keys(slot, training, limit))
        seen, unseen = seen[counting.firsts(seen)], None
        if num_train <= limit and len(keys := _keys(slot, held_out, limit)):
            unseen = float(np.isin(keys, seen, invert=True).mean())
        result.append((len(seen), num_train <= limit, unseen))
    return result


def _first(
    rows: Iterable[tuple[Spill, np.ndarray]], limit: int
) -> Iterator[tuple[Spill, np.ndarray]]:
    for spill, at in rows:
        yield spill, at[:limit]
        if (limit := limit - len(at)) <= 0:
            return


def _keys(slot: Slot, rows: _Rows, limit: int) -> np.ndarray:
    found = [counting.keys_of(spill, slot, at) for spill, at in _first(rows, limit)]
    return np.concatenate([np.zeros(0, np.int64), *found])
