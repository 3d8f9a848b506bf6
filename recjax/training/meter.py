"""Follows the losses of steps that run ahead of the host, and times them."""

import collections
import dataclasses
import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import pydantic

from recjax.errors import InputError
from recjax.tasks.label_metrics import CURE
from recjax.training.update import StepResult

# Enough to keep the devices busy, and few enough that queued batches take little memory.
_IN_FLIGHT = 2


@dataclasses.dataclass
class Totals:
    """What a meter carries through a checkpoint.

    Attributes:
        timed_samples: Over the whole run, like `seconds`.
        logged_samples: What `timed_samples` was at the last log line; likewise `logged_seconds`.
        num_samples: Since the last log line, like the sums.
        sums: Of what the task logs beside the loss.
    """

    last_loss: float | None = None
    timed_samples: int = 0
    seconds: float = 0.0
    logged_samples: int = 0
    logged_seconds: float = 0.0
    num_samples: int = 0
    loss_sum: float = 0.0
    sums: dict[str, float] = dataclasses.field(default_factory=dict)

    @pydantic.model_validator(mode="before")
    @classmethod
    def _from_version_1(cls, stored: Any) -> Any:
        if isinstance(stored, dict) and "accuracy_sum" in stored:
            return stored | {"sums": {"accuracy": stored["accuracy_sum"]}}
        return stored


@dataclasses.dataclass
class _Dispatch:
    rows: dict[int, int]
    result: StepResult
    finished: float | None = None


class Meter:
    """The clock runs from `resume` to the last finished step, except during a process's first
    step, which compiles. So it counts input and leaves out evaluations and saves."""

    def __init__(self, totals: Totals) -> None:
        self.totals = dataclasses.replace(totals)
        self._in_flight: collections.deque[_Dispatch] = collections.deque()
        self._has_compiled = False
        self.resume()

    @property
    def samples_per_second(self) -> float | None:
        return self.totals.timed_samples / self.totals.seconds if self.totals.seconds else None

    def resume(self) -> None:
        self._since = time.perf_counter()

    def add(self, rows: dict[int, int], result: StepResult, *, wait: bool) -> Iterator[int]:
        """Notes a dispatch, and yields the steps that finish: if `wait`, all.

        Args:
            rows: The number of samples in each of the steps that it started.

        Raises:
            InputError: If a loss is not finite.
        """
        self._in_flight.append(_Dispatch(rows, result))
        # Where the host is not ahead, a result is ready long before it is read. Reading it now
        # would let hosts meet a NaN at different steps, so only its time is noted.
        for dispatch in self._in_flight:
            if dispatch.finished is None:
                if not dispatch.result["loss"].is_ready():  # type: ignore[attr-defined]
                    break
                dispatch.finished = time.perf_counter()
        while len(self._in_flight) > (0 if wait or not self._has_compiled else _IN_FLIGHT):
            dispatch = self._in_flight.popleft()
            means = {name: np.asarray(x).ravel().tolist() for name, x in dispatch.result.items()}
            rows, now = dispatch.rows, dispatch.finished or time.perf_counter()
            if self._has_compiled:
                self.totals.timed_samples += sum(rows.values())
                self.totals.seconds += now - self._since
            self._since, self._has_compiled = now, True
            for index, step in enumerate(rows):
                self._count(step, rows[step], {name: each[index] for name, each in means.items()})
                yield step

    def _count(self, step: int, num_samples: int, means: dict[str, float]) -> None:
        if not math.isfinite(loss := means.pop("loss")):
            raise InputError(
                f"The loss is {loss} at step {step}, so the run stops and saves nothing more. "
                + CURE
            )
        self.totals.last_loss = loss
        self.totals.loss_sum += loss * num_samples
        sums = self.totals.sums  # It is replaced, since a checkpoint may hold the old one.
        self.totals.sums = {name: sums.get(name, 0) + x * num_samples for name, x in means.items()}
        self.totals.num_samples += num_samples

    def take_means(self) -> dict[str, float]:
        """Returns the logged means and, once there is one, the speed since the last call."""
        totals = self.totals
        sums = {"loss": totals.loss_sum, **totals.sums}
        means = {name: total / totals.num_samples for name, total in sums.items()}
        if seconds := totals.seconds - totals.logged_seconds:
            means["samples_per_second"] = (totals.timed_samples - totals.logged_samples) / seconds
        totals.logged_samples, totals.logged_seconds = totals.timed_samples, totals.seconds
        totals.num_samples, totals.loss_sum, totals.sums = 0, 0.0, {}
        return means
