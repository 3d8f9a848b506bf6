"""The best evaluation of a run so far."""

import dataclasses
from typing import Self


@dataclasses.dataclass(frozen=True)
class Best:
    """Of equal evaluations the first is the best, and an undefined figure never is.

    Attributes:
        num_since: The evaluations after the best one.
        last_step: That of the latest evaluation, which a resumed run may repeat.
    """

    metric: str
    step: int | None = None
    value: float | None = None
    num_since: int = 0
    last_step: int | None = None

    def after(self, step: int, value: float | None, *, higher_is_better: bool) -> Self:
        """Takes one more evaluation into account."""
        sign = 1 if higher_is_better else -1
        if step == self.last_step or value is None:
            return self
        if self.value is None or sign * value > sign * self.value:
            return type(self)(self.metric, step, value, 0, step)
        return dataclasses.replace(self, num_since=self.num_since + 1, last_step=step)
