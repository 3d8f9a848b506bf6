"""What a version takes and gives, as its callers see it."""

import dataclasses
from typing import Literal

from recjax.data.columns.schema import Schema, ValueType
from recjax.data.sources.chunk import WEIGHTS


@dataclasses.dataclass(frozen=True)
class Column:
    """A column that a request must have. Two are equal if they take the same values.

    Attributes:
        is_list: Whether it holds a bag, its weights or a vector.
        size: Of a vector.
        is_dense: Whether only dense values are made of it.
    """

    name: str
    kind: Literal["number", "time"] | ValueType
    is_list: bool = False
    size: int | None = None
    is_dense: bool = dataclasses.field(default=False, compare=False)

    def __str__(self) -> str:
        holder = f"vector of {self.size}, " if self.size else "list, " if self.is_list else ""
        return f"{self.name} ({holder}{self.kind})"


def columns_of(schema: Schema) -> tuple[Column, ...]:
    """Returns the columns of a raw row. One that is read in several ways counts as its key."""
    found = {}
    for dense in schema.dense:
        size = dense.size if dense.vector else None
        found[dense.column] = Column(dense.column, "number", bool(size), size, is_dense=True)
    for c in sorted(schema.sparse, key=lambda column: column.holds_keys):
        kind = "number" if c.boundaries else "time" if c.time_part else c.type
        found[c.column] = Column(c.column, kind, c.feature(None).has_bags)  # type: ignore[arg-type]
        if c.weights:
            found[c.weights] = Column(c.weights, "number", is_list=True)
    names = (name for name in schema.inputs if not name.endswith(WEIGHTS))
    return tuple(found.get(name, Column(name, "text")) for name in names)
