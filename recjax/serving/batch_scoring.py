"""Scores a whole source into a file, for `recjax predict`."""

import collections
import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from recjax.data import Transform
from recjax.data.columns.schema import Schema
from recjax.data.parser.cells import Cells
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.embeddings.bags import without_padding
from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving.folder import Export
from recjax.serving.key_index import UNKNOWN, KeyIndex
from recjax.serving.output_files import write_outputs
from recjax.serving.retrieval import ItemIndex
from recjax.serving.version import Version


class Search(NamedTuple):
    """The arguments of `Predictor.top_k`. `exclude` is the column that lists each row's items."""

    k: int
    exclude: str | None
    nprobe: int | None


def score_to_file(
    version: Version,
    source: str,
    output: str,
    *,
    encoded: bool,
    signature: str | None,
    keep: Sequence[str],
    search: Search | None = None,
) -> str:
    """Writes the columns `keep` and the model's outputs, and returns a summary to print.

    With `search`, the outputs are each row's best items and their scores.
    """
    items = version.items if search else None
    chosen = version.export.contents.signature("query" if search else signature)
    transform = version.encoder.transform_for(chosen, encoded)
    if (keep or (search and search.exclude)) and discovery.is_preprocessed(source):
        flag = "--keep copies" if keep else "--exclude reads"
        raise InputError(f"{flag} raw columns, and {source} is preprocessed. Name raw rows.")
    kept = map(pl.DataFrame, discovery.kept_columns(source, transform.schema, keep))
    unseen = _Unseen(version.export, transform)
    samples = unseen.count(version.encoder.samples(source, encoded, chosen))
    chunks = version.score(samples, chosen)
    if search and items:
        chunks = _found(items, chunks, search, _lists(source, transform.schema, search.exclude))
    catalogue = version.encoder.transform and version.encoder.transform.catalogue
    id_type = catalogue.rows.column(0).type if catalogue else None
    num_rows = write_outputs(output, chunks, kept if keep else None, id_type)
    what = "probabilities" if [each.name for each in chosen.outputs] == ["probability"] else "rows"
    lines = [f"Wrote {num_rows:,} {what} to {output}; {version.cache.stats}", *unseen.describe()]
    return "\n".join(lines)


def _found(
    items: ItemIndex,
    queries: Iterable[dict[str, np.ndarray]],
    search: Search,
    excluded: Iterator[list[Any]],
) -> Iterator[dict[str, np.ndarray]]:
    for vectors in (chunk["vector"] for chunk in queries):
        exclude = list(itertools.islice(excluded, len(vectors)))
        found = items.top_k(vectors, search.k, exclude, search.nprobe)
        yield {"item": found.items, "score": found.scores}


def _lists(source: str, schema: Schema, column: str | None) -> Iterator[list[Any]]:
    """Yields each row's list in a column, whose items a text parts with `|`."""
    if column is None:
        yield from itertools.repeat([])
        return
    request = Request(schema, labelled=False, keep=(column,))
    separator = next((c.separator for c in schema.sparse if c.column == column), None) or "|"
    for piece in discovery.find(source, request).pieces():
        for chunk in piece(request):
            items, lengths = Cells(chunk, schema).items(column, separator)
            flat = iter(items.to_pylist())
            yield from (list(itertools.islice(flat, length)) for length in lengths.tolist())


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
                    keys = without_padding(ids[name]).astype(np.int64)
                    rows = self._index.find(table, keys[None])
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
