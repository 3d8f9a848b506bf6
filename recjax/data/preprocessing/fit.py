"""Step 3: fits vocabularies and moments on the training rows."""

import dataclasses
from collections.abc import Sequence

from recjax.data import vocabulary
from recjax.data.catalogue import Catalogue
from recjax.data.parser.layout import ParsedLayout
from recjax.data.parser.side_tables import SideTables
from recjax.data.preprocessing import counting, moments
from recjax.data.preprocessing.split import TRAIN, Placed
from recjax.data.preprocessing.workers import Workers
from recjax.data.schema import MAX_VOCABULARY_SIZE, Schema, SparseColumn
from recjax.data.transform import Transform, checksum_of, open_vocabularies
from recjax.errors import InputError
from recjax.storage import Path


def fit(
    schema: Schema,
    side_tables: SideTables | None,
    rows: Sequence[Placed],
    workers: Workers,
    folder: Path,
    catalogue: Catalogue | None = None,
) -> tuple[Transform, dict[str, int]]:
    """Returns the transform, saved in `folder`, and the distinct keys of each vocabulary."""
    slots = dict(zip(schema.sparse, ParsedLayout(schema).slots, strict=True))
    training = [placed for placed in rows if placed.counts[TRAIN]]
    counted = {column: slot for column, slot in slots.items() if column.encoding == "vocabulary"}
    parts = counting.count(counted, training, workers)
    sizes: dict[SparseColumn, int | None] = {}
    for column in slots:
        if column in counted:
            size = 1 + sum(sum(part.histogram.values()) for part in parts[column.table_name])
            sizes[column] = size = min(size, column.max_vocabulary_size or size)
            if size > MAX_VOCABULARY_SIZE:
                raise InputError(
                    f"Feature {column.name!r} has {size} values, more than int32 ids can number. "
                    "Set data.frequency_threshold or data.max_vocabulary_size."
                )
        elif column.encoding == "identity" and column.vocabulary_size is None:
            lines = [slot.values for c, slot in slots.items() if c.table_name == column.table_name]
            sizes[column] = 1 + max(int(r.spill.largest[at].max()) for r in rows for at in lines)
        else:
            sizes[column] = None if column.encoding == "raw" else column.vocabulary_size
    kept = {table: sizes[column] or 1 for table, column in schema.vocabularies.items()}
    hashes = ((size, counting.most_frequent(parts[t], size - 1)) for t, size in kept.items())
    vocabulary.write(folder, hashes)
    dense, measured = moments.measure(schema, training, workers)
    sparse = tuple(dataclasses.replace(c, vocabulary_size=size) for c, size in sizes.items())
    schema = dataclasses.replace(schema, dense=dense, sparse=sparse)
    vocabularies = open_vocabularies(folder, schema)
    checksum = checksum_of(vocabularies, side_tables)
    if catalogue:
        catalogue.save(folder)
    Transform(schema, measured, vocabularies, checksum, side_tables, catalogue).write_manifest(
        folder
    )
    distinct = {table: sum(part.num_distinct for part in found) for table, found in parts.items()}
    return Transform.load(folder, verify=False), distinct
