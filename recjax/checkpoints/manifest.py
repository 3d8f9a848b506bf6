"""`checkpoint.json`, which says what a checkpoint holds."""

import dataclasses
import json
from typing import Any, Self

import pydantic

from recjax.embeddings.dynamic.pool import state_widths
from recjax.embeddings.specs import TableSpec
from recjax.storage import Format, Path

FILE = "checkpoint.json"


def _nest_run_fields(content: dict[str, Any]) -> dict[str, Any]:
    """Upgrades version 1, which had a run's fields at the top level, by moving them to `run`."""
    keys = "config", "features", "num_dense", "transform", "devices", "progress"
    run = {key: content.pop(key) for key in keys}
    return content | {"run": run}


FORMAT = Format("a whole checkpoint", [_nest_run_fields])


@dataclasses.dataclass(frozen=True)
class TableMetadata:
    """What a table must have in common with a saved one, whatever their placements.

    Attributes:
        vocabulary_size: `None` for a hash table.
        states: The width of each optimizer state.
        optimizer: The name of its rule, for messages. Version 1 did not keep it.
    """

    kind: str
    vocabulary_size: int | None
    embedding_dim: int
    states: dict[str, int]
    optimizer: str | None = dataclasses.field(default=None, compare=False)

    @classmethod
    def of(cls, table: TableSpec) -> Self:
        size = None if table.kind == "hash" else int(table.vocabulary_size)
        rule = type(table.optimizer).__name__
        return cls(table.kind, size, int(table.embedding_dim), state_widths(table), rule)

    def __str__(self) -> str:
        if self.vocabulary_size is None:
            return f"a hash table of width {self.embedding_dim}"
        return f"{self.vocabulary_size:,} rows of width {self.embedding_dim}"


@dataclasses.dataclass(frozen=True)
class Manifest:
    """The contents of `checkpoint.json`.

    Attributes:
        step: The row optimizer's.
        num_hosts: Each of them wrote an index to `tables/`.
        dynamic_tables: The tables that are in `dynamic/` instead.
        dense_crc32: Of each array that Orbax holds.
        run: What `recjax.train` needs to carry on; `None` for a user's own loop.
    """

    step: int
    num_hosts: int
    tables: dict[str, TableMetadata]
    dynamic_tables: tuple[str, ...]
    dense_crc32: dict[str, int]
    run: dict[str, Any] | None

    def write(self, checkpoint: Path) -> None:
        # JSON turns integer keys into text, which sorts differently in the checksum.
        FORMAT.write(checkpoint / FILE, json.loads(json.dumps(dataclasses.asdict(self))))

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        return pydantic.TypeAdapter(cls).validate_python(FORMAT.read(checkpoint / FILE).content)
