"""`checkpoint.json`: all that a checkpoint holds apart from arrays."""

import dataclasses
from typing import Any, Self

import jax
import pydantic

from recjax.config.loading import config_from_dict
from recjax.data import Feature
from recjax.embeddings.dynamic.pool import state_widths
from recjax.embeddings.specs import TableSpec
from recjax.storage import Path, manifest
from recjax.training.meter import Totals
from recjax.training.resume.best import Best
from recjax.training.state import Blueprint

FORMAT = manifest.Format("a whole checkpoint")
_FILE = "checkpoint.json"


def describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


@dataclasses.dataclass(frozen=True)
class Progress:
    """What the loop needs to carry on. The next batch and dropout follow from seed and step.

    Attributes:
        data: The fingerprint of the rows; `None` for weights that did not come from the loop.
        owes_evaluation: Whether the run evaluates before its next step.
    """

    data: str | None = None
    totals: Totals = dataclasses.field(default_factory=Totals)
    best: Best | None = None
    owes_evaluation: bool = False


@dataclasses.dataclass(frozen=True)
class TableForm:
    """What a table must have in common with a saved one, whatever their placements.

    Attributes:
        vocabulary_size: `None` for a hash table.
        states: The width of each optimizer state.
    """

    kind: str
    vocabulary_size: int | None
    embedding_dim: int
    states: dict[str, int]

    @classmethod
    def of(cls, table: TableSpec) -> Self:
        size = None if table.kind == "hash" else int(table.vocabulary_size)
        return cls(table.kind, size, int(table.embedding_dim), state_widths(table))

    def __str__(self) -> str:
        if self.vocabulary_size is None:
            return f"a hash table of width {self.embedding_dim}"
        return f"{self.vocabulary_size:,} rows of width {self.embedding_dim}"


@dataclasses.dataclass(frozen=True)
class Description:
    """The contents of `checkpoint.json`.

    Attributes:
        transform: The fingerprint of the work folder's transform, if the data had one.
        devices: Those that the config's sharding and kernel were meant for.
        num_hosts: Each of them wrote an index to `tables/`.
        dynamic_tables: The tables that are in `dynamic/` instead.
        dense_crc32: Of each array that Orbax holds.
    """

    step: int
    config: dict[str, Any]
    features: tuple[Feature, ...]
    num_dense: int
    transform: str | None
    devices: str
    num_hosts: int
    tables: dict[str, TableForm]
    dynamic_tables: tuple[str, ...]
    dense_crc32: dict[str, int]
    progress: Progress

    @property
    def blueprint(self) -> Blueprint:
        config = config_from_dict(self.config, source="the checkpoint's config")
        return Blueprint(config, self.features, self.num_dense)

    def write(self, checkpoint: Path) -> None:
        FORMAT.write(checkpoint / _FILE, dataclasses.asdict(self))

    @classmethod
    def read(cls, checkpoint: Path) -> Self:
        content = FORMAT.read(checkpoint / _FILE).content
        return pydantic.TypeAdapter(cls).validate_python(content)
