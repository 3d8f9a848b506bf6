"""What `[data.history]` and `data.catalogue` add to a schema, and what they need of it."""

import dataclasses
from typing import Any

from recjax.data.columns.schema import GAPS, HISTORY, DenseColumn, Schema, SparseColumn
from recjax.errors import InputError, suggest


def with_histories(schema: Schema) -> Schema:
    """Adds a bag for each feature of the history, in that feature's table, and the gaps."""
    if (history := schema.history) is None:
        return schema
    if not (schema.group and schema.time):
        raise InputError(
            "data.history needs data.group, the user's column, and data.time, which may also be "
            "a position."
        )
    sources = [_single("data.history.features", name, schema) for name in history.features]
    item = sources[0]
    is_derived = any(table.log_column == item.column for table in schema.side_tables)
    is_derived |= any(item.name in c.crossed for c in schema.sparse)
    if history.negative and (is_derived or sources[1:] or schema.catalogue[1:]):
        raise InputError(
            f"data.history.negative replaces only {item.name!r} in a row, so no side table, cross "
            "or further feature of the history or the catalogue can describe that item. Give the "
            "negatives rows of their own, with the label 0."
        )
    sparse = [
        dataclasses.replace(c, table=c.table_name) if c in sources else c for c in schema.sparse
    ]
    for source in sources:
        name = source.name + HISTORY
        bag: dict[str, Any] = {"bag_size": history.length, "separator": "|", "keep": "last"}
        sparse.append(
            dataclasses.replace(source, name=name, column=name, table=source.table_name, **bag)
        )
    gaps = DenseColumn(GAPS, 0.0, None, None, False, False, separator="|", padded=True)
    dense = (*schema.dense, *(gaps.elements(history.length) if history.packed else ()))
    return dataclasses.replace(schema, sparse=tuple(sparse), dense=dense)


def check_catalogue(schema: Schema) -> None:
    if not schema.catalogue:
        return
    item = _single("data.catalogue", schema.catalogue[0], schema)
    if item.encoding in ("hash", "modulo") or not item.holds_keys:
        raise InputError(
            f"data.catalogue begins with {item.name!r}, whose encoding gives several items one id. "
            'Give it a vocabulary, or the encoding "identity" or "raw".'
        )
    for name in schema.catalogue:
        if name not in schema.of_log.inputs:
            raise InputError(
                f"data.catalogue names {name!r}, which is no column of the log that is in use. "
                f"Those of side tables need no naming. {suggest(name, schema.of_log.inputs)}"
            )


def _single(key: str, name: str, schema: Schema) -> SparseColumn:
    single = {c.name: c for c in schema.sparse if c.column and not c.feature(None).has_bags}
    if name not in single:
        raise InputError(
            f"{key} needs {name!r} to be a categorical feature with one id a row. "
            + suggest(name, single)
        )
    return single[name]


def of_items(schema: Schema) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Returns the features and the dense columns that the catalogue's columns decide."""
    known = set(schema.catalogue)
    known |= {name for t in schema.side_tables if t.log_column in known for name in t.columns}
    features = [c.name for c in schema.sparse if c.column in known]
    features += [c.name for c in schema.sparse if c.crossed and set(c.crossed) <= set(features)]
    return tuple(features), tuple(
        dict.fromkeys(c.column for c in schema.dense if c.column in known)
    )
