"""The best evaluation of a run so far."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self


@dataclasses.dataclass(frozen=True)
class Best:
    """Of equal evaluations the first is the best, and an undefined figure never is.

    Attributes:
        num_since: The evaluations after the best one.
        last_step: That of the latest evaluation, which a resumed run may repeat.
        higher_is_better: Version 1 did not store it, and had one metric for which it is false.
    """

    metric: str
    step: int | None = None
    value: float | None = None
    num_since: int = 0
    last_step: int | None = None
    higher_is_better: bool | None = None

    def after(self, step: int, metrics: Mapping[str, Any]) -> Self:
        """Takes one more evaluation into account."""
        higher = (
            self.metric != "logloss" if self.higher_is_better is None else self.higher_is_better
        )
        value, sign = metrics[self.metric], 1 if higher else -1
        if step == self.last_step or value is None:
            return self
        if self.value is None or sign * value > sign * self.value:
            return dataclasses.replace(self, step=step, value=value, num_since=0, last_step=step)
        return dataclasses.replace(self, num_since=self.num_since + 1, last_step=step)
