"""Warns of a run that goes on, and has stopped learning anything of use."""

import logging
from collections.abc import Mapping

from recjax.tasks.label_metrics import CURE, troubles
from recjax.tasks.task import Rows
from recjax.training.observers import Observer


class Health(Observer):
    """Logs each kind of trouble once."""

    def __init__(self) -> None:
        self._first_loss: float | None = None
        self._told: set[str] = set()

    def on_step(self, step: int, loss: float, samples_per_second: float | None) -> None:
        if self._first_loss is None:
            self._first_loss = loss

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        first, loss = self._first_loss or 0.0, values["loss"]
        if loss > 10 * max(abs(first), 1):
            message = f"The training loss has blown up, from {first:,.4g} to {loss:,.1f}. {CURE}"
            self._warn(step, "loss", message)

    def on_rows(self, step: int, rows: Rows) -> None:
        for kind, message in troubles(rows).items() if step else ():
            self._warn(step, kind, message)

    def _warn(self, step: int, kind: str, message: str) -> None:
        if kind not in self._told:
            self._told.add(kind)
            logging.getLogger(__name__).warning("Warning at step %s: %s", f"{step:,}", message)
