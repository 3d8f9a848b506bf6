"""The best evaluation of a run so far, and the cuts of the rate that stalls have caused."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from recjax.config.schedule import ScheduleConfig
from recjax.tasks.metrics import Goal


@dataclasses.dataclass(frozen=True)
class Cuts:
    """Follows only the evaluations that `[eval]` schedules.

    So a run that is ended, evaluated and then made longer cuts where an unbroken one does.

    Attributes:
        scale: The product of the factors of all `count` cuts.
        record: The best score so far.
        num_stalled: The evaluations since the record or the latest cut.
    """

    count: int = 0
    scale: float = 1.0
    record: float | None = None
    num_stalled: int = 0
    last_step: int | None = None

    def after(self, step: int, score: float | None, schedule: ScheduleConfig) -> "Cuts":
        """Takes one more evaluation into account, in which a higher `score` is better."""
        if step == self.last_step or score is None or not schedule.cut_factor:
            return self
        if self.record is None or score > self.record:
            return Cuts(self.count, self.scale, score, 0, step)
        is_spent = schedule.max_cuts is not None and self.count >= schedule.max_cuts
        if self.num_stalled + 1 < schedule.cut_patience or is_spent:
            return Cuts(self.count, self.scale, self.record, self.num_stalled + 1, step)
        return Cuts(self.count + 1, self.scale * schedule.cut_factor, self.record, 0, step)


@dataclasses.dataclass(frozen=True)
class Best:
    """Of equal evaluations the first is the best, and an undefined figure never is.

    Attributes:
        num_since: The evaluations after the best one.
        last_step: That of the latest evaluation, which a resumed run may repeat.
        higher_is_better: Version 1 did not store it, and had one metric for which it is false.
        ideal: As in `Goal`.
    """

    metric: str
    step: int | None = None
    value: float | None = None
    num_since: int = 0
    last_step: int | None = None
    higher_is_better: bool | None = None
    ideal: float | None = None
    cuts: Cuts = Cuts()

    def score(self, value: float | None) -> float | None:
        """Returns a number that is higher for a better figure of the metric."""
        higher = (
            self.metric != "logloss" if self.higher_is_better is None else self.higher_is_better
        )
        return Goal(higher, self.ideal).score(value)

    def after(self, step: int, metrics: Mapping[str, Any]) -> Self:
        """Takes one more evaluation into account."""
        value = metrics.get(self.metric)
        score, record = self.score(value), self.score(self.value)
        if step == self.last_step or score is None:
            return self
        if record is None or score > record:
            return dataclasses.replace(self, step=step, value=value, num_since=0, last_step=step)
        return dataclasses.replace(self, num_since=self.num_since + 1, last_step=step)
