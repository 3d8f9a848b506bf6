"""The best evaluation of a run so far."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

from recjax.config.checkpoint import MetricName


@dataclasses.dataclass(frozen=True)
class Best:
    """Of equal evaluations the first is the best, and an undefined AUC never is.

    Attributes:
        num_since: The evaluations after the best one.
        last_step: That of the latest evaluation, which a resumed run may repeat.
    """

    metric: MetricName
    step: int | None = None
    value: float | None = None
    num_since: int = 0
    last_step: int | None = None

    def after(self, step: int, metrics: Mapping[str, Any]) -> Self:
        """Takes one more evaluation into account."""
        value, sign = metrics[self.metric], -1 if self.metric == "logloss" else 1
        if step == self.last_step or value is None:
            return self
        if self.value is None or sign * value > sign * self.value:
            return type(self)(self.metric, step, value, 0, step)
        return dataclasses.replace(self, num_since=self.num_since + 1, last_step=step)
