"""Scores a whole source into a CSV file, for `recjax predict`."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import polars as pl

from recjax.data import Transform
from recjax.data.sources import discovery
from recjax.embeddings.bags import Bags
from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving.csv_output import write_outputs
from recjax.serving.folder import Export
from recjax.serving.key_index import UNKNOWN, KeyIndex
from recjax.serving.version import Version


def score_to_csv(
    version: Version,
    source: str,
    output: str,
    *,
    encoded: bool,
    signature: str | None,
    keep: Sequence[str],
) -> str:
    """Writes the columns `keep` and the model's outputs, and returns a summary to print."""
    chosen = version.export.contents.signature(signature)
    transform = version.encoder.transform_for(chosen, encoded)
    if keep and discovery.is_preprocessed(source):
        raise InputError(f"--keep copies raw columns, and {source} is preprocessed. Name raw rows.")
    kept = map(pl.DataFrame, discovery.kept_columns(source, transform.schema, keep))
    unseen = _Unseen(version.export, transform)
    samples = unseen.count(version.encoder.samples(source, encoded, chosen))
    num_rows = write_outputs(output, version.score(samples, chosen), kept if keep else None)
    what = "probabilities" if [each.name for each in chosen.outputs] == ["probability"] else "rows"
    lines = [f"Wrote {num_rows:,} {what} to {output}; {version.cache.stats}", *unseen.describe()]
    return "\n".join(lines)


class _Unseen:
    """Counts each feature's values that its vocabulary or its hash table does not have."""

    def __init__(self, export: Export, transform: Transform) -> None:
        hashed = [table.name for table in export.contents.tables if table.hashed]
        lookups = (each for each in export.contents.lookups if each.table in hashed)
        self._tables = {each.input: np.array([hashed.index(each.table)]) for each in lookups}
        self._index = KeyIndex(export) if hashed else None
        self._transform = transform
        self._unseen: collections.Counter[str] = collections.Counter()
        self._totals: collections.Counter[str] = collections.Counter()

    def count(self, samples: Iterable[tuple[Any, Ids]]) -> Iterator[tuple[Any, Ids]]:
        for dense, ids in samples:
            counts: dict[str, tuple[int, int]] = dict(self._transform.count_unseen(ids))
            for name, table in self._tables.items():
                if self._index and name in ids:
                    rows = self._index.find(table, _present(ids[name]).astype(np.int64)[None])
                    counts[name] = int(np.count_nonzero(rows == UNKNOWN)), rows.size
            for name, (unseen, total) in counts.items():
                self._unseen[name] += unseen
                self._totals[name] += total
            yield dense, ids

    def describe(self) -> list[str]:
        unseen, totals = self._unseen, self._totals
        if not totals.total():
            return []
        names = sorted(+unseen, key=lambda name: -unseen[name] / totals[name])
        return [
            f"{unseen.total():,} of {totals.total():,} values were unseen in training, or too rare"
            + (":" if names else "."),
            *(f"  {name}: {unseen[name]:,} of {totals[name]:,}" for name in names),
        ]


def _present(ids: Any) -> np.ndarray:
    if not isinstance(ids, Bags):
        return np.ravel(ids)
    return np.asarray(ids.ids)[np.arange(ids.ids.shape[1]) < np.asarray(ids.lengths)[:, None]]
