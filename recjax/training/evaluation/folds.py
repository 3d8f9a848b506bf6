"""Sampling error, from the spread of a metric over disjoint parts of the rows.

Two models are compared fold by fold, so what the rows do to both cancels.
"""

import dataclasses
import zlib
from collections.abc import Mapping, Sequence
from typing import Self

import numpy as np
import pydantic

from recjax.data.conversion import hashing
from recjax.deferred import special
from recjax.storage import Format, Path
from recjax.tasks.metrics import Goal
from recjax.tasks.task import Metric, Rows
from recjax.training.evaluation.scoring import count, measure_part

FILE = "folds.json"
_FORMAT = Format("a run with an evaluation")
_NUM_FOLDS = 20
_MIN_FOLDS = 5


@dataclasses.dataclass(frozen=True)
class Folds:
    """One evaluation's metrics in each fold. A row's fold follows from its group or its place.

    Attributes:
        rows: A checksum of the labels and groups, which tells other rows apart.
    """

    step: int
    rows: int
    goals: dict[str, Goal]
    figures: dict[str, list[float | None]]

    @classmethod
    def of(cls, step: int, metrics: Mapping[str, Metric], rows: Rows) -> Self:
        keys = rows.get("groups", np.arange(count(rows)))
        folds = (hashing.mix(keys) % np.uint64(_NUM_FOLDS)).astype(np.uint8)
        parts = [measure_part(metrics, rows, np.flatnonzero(folds == i)) for i in range(_NUM_FOLDS)]
        figures = {name: [part[name] for part in parts] for name in metrics}
        checksum = count(rows) % 2**32
        for name in sorted(name for name in rows if name.endswith(("labels", "groups"))):
            checksum = zlib.crc32(np.ascontiguousarray(rows[name]).data, checksum)
        return cls(step, checksum, {name: Goal.of(each) for name, each in metrics.items()}, figures)

    @classmethod
    def read(cls, folder: Path) -> Self | None:
        if not (folder / FILE).exists():
            return None
        return pydantic.TypeAdapter(cls).validate_python(_FORMAT.read(folder / FILE).content)

    def write(self, folder: Path) -> None:
        _FORMAT.write(folder / FILE, dataclasses.asdict(self))


def margin(first: Sequence[float | None], second: Sequence[float | None]) -> float | None:
    """Returns half the 95% interval of the difference of two metrics, by Student's paired t."""
    differences = np.array(second, float) - np.array(first, float)
    differences = differences[np.isfinite(differences)]
    if (size := len(differences)) < _MIN_FOLDS:
        return None
    return float(special.stdtrit(size - 1, 0.975) * differences.std(ddof=1) / np.sqrt(size))
