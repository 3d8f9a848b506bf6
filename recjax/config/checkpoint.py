"""The `[checkpoint]` table."""

import dataclasses
from typing import Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt

from recjax.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class CheckpointConfig:
    """A run is always saved at its end, and when it is interrupted.

    Attributes:
        every: Steps between checkpoints; 0 means none by steps.
        every_minutes: The longest time between checkpoints; 0 means no limit.
        background: Trains on while a copy of the state is written. Without it training waits, and
            on a CPU static tables are written from where they lie, with no copy in memory.
        keep: How many of the latest to keep.
        best_metric: One of the task's. The evaluation that is best by it is saved and kept too.
        patience: Ends the run after this many evaluations in a row that are not the best.
        allow_changes: Keys or tables that may differ from the checkpoint's on resuming.
        warm_start: The work folder whose weights a new run starts from.
        warm_start_step: Its checkpoint; by default the latest.
        warm_start_skip: Tables that start from their initial values all the same.
        continue_from_step: The parent's checkpoint in a continued run; by default the latest.
    """

    every: NonNegativeInt = 0
    every_minutes: NonNegativeFloat = 10.0
    background: bool = True
    keep: PositiveInt = 3
    best_metric: str | None = None
    patience: PositiveInt | None = None
    allow_changes: tuple[str, ...] = ()
    warm_start: str | None = None
    warm_start_step: NonNegativeInt | Literal["best"] | None = None
    warm_start_skip: tuple[str, ...] = ()
    continue_from_step: NonNegativeInt | Literal["best"] | None = None

    def __post_init__(self) -> None:
        if self.patience and self.best_metric is None:
            raise InputError('checkpoint.patience needs a checkpoint.best_metric, such as "auc".')
        if not self.warm_start and (self.warm_start_step is not None or self.warm_start_skip):
            raise InputError("Name the work folder to start from in checkpoint.warm_start.")
