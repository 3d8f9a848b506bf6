"""Step 3: fits vocabularies and moments on the training rows."""

import dataclasses
from collections.abc import Mapping, Sequence

from recjax.data.columns.schema import Schema, SparseColumn
from recjax.data.fitted import vocabulary
from recjax.data.fitted.catalogue import Catalogue
from recjax.data.fitted.counts import Counts
from recjax.data.fitted.transform import Transform, checksum_of, open_vocabularies
from recjax.data.parser.layout import ParsedLayout
from recjax.data.parser.side_tables import FOLDER, SideTables
from recjax.data.preprocessing import counting, moments
from recjax.data.preprocessing.growing import Growth
from recjax.data.preprocessing.split import TRAIN, Placed
from recjax.data.preprocessing.workers import Workers
from recjax.storage import Path


def fit(
    schema: Schema,
    side_tables: SideTables | None,
    rows: Sequence[Placed],
    workers: Workers,
    folder: Path,
    catalogue: Catalogue | None = None,
    growth: Growth | None = None,
) -> dict[str, int]:
    """Saves the transform in `folder`, and returns the distinct keys of each vocabulary."""
    slots = dict(zip(schema.sparse, ParsedLayout(schema).slots, strict=True))
    training = [placed for placed in rows if placed.counts[TRAIN]]
    counted = {column: slot for column, slot in slots.items() if column.encoding == "vocabulary"}
    parts = counting.count(counted, training, workers)
    if growth:
        sizes, has_ids = growth.write(schema, parts, workers, folder)
        dense, measured = schema.dense, growth.earlier.moments
    else:
        sizes, has_ids = _write_vocabularies(schema, parts, folder), False
        dense, measured = moments.measure(schema, training, workers)
    before = {c.name: c.vocabulary_size for c in (growth.earlier.schema.sparse if growth else ())}

    def size_of(column: SparseColumn) -> int | None:
        if column in counted:
            return sizes[column.table_name]
        if column.encoding == "identity" and column.vocabulary_size is None:
            lines = [slot.values for c, slot in slots.items() if c.table_name == column.table_name]
            largest = max(int(r.spill.largest[at].max()) for r in rows for at in lines)
            return max(1 + largest, before.get(column.name) or 0)
        return None if column.encoding == "raw" else column.vocabulary_size

    sparse = tuple(dataclasses.replace(c, vocabulary_size=size_of(c)) for c in slots)
    schema = dataclasses.replace(schema, dense=dense, sparse=sparse)
    vocabularies = open_vocabularies(folder, schema, has_ids)
    if catalogue:
        if growth:
            catalogue = growth.catalogue(catalogue, schema, vocabularies)
        catalogue.save(folder)
    if side_tables:
        side_tables.save(folder / FOLDER)
    checksum = checksum_of(vocabularies, side_tables)
    transform = Transform(schema, measured, vocabularies, checksum, side_tables, catalogue)
    transform.write_manifest(folder)
    return {table: sum(part.num_distinct for part in found) for table, found in parts.items()}


def _write_vocabularies(
    schema: Schema, parts: Mapping[str, list[counting.Part]], folder: Path
) -> dict[str, int]:
    """Returns their sizes. One that leaves values out has its counts kept for a later day."""
    sizes, partial = {}, {}
    for table, column in schema.vocabularies.items():
        size = 1 + sum(sum(part.histogram.values()) for part in parts[table])
        sizes[table] = counting.checked_size(column, min(size, column.max_vocabulary_size or size))
        if sum(part.num_distinct for part in parts[table]) >= sizes[table]:
            partial[table] = counting.records(parts[table])
    Counts.write(folder, partial)
    hashes = ((size, counting.most_frequent(parts[t], size - 1)) for t, size in sizes.items())
    vocabulary.write(folder, hashes)
    return sizes
