"""The files that record a run's losses and evaluations."""

import json
import time
from collections.abc import Mapping

import tensorboardX

from recjax.data import PreparedData
from recjax.storage import is_bucket
from recjax.tasks.metrics import Metrics
from recjax.training.observers import Observer
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir

_SECONDS_BETWEEN_UPLOADS = 30


class MetricsFiles(Observer):
    """Writes `metrics.jsonl` and TensorBoard events.

    The lines up to a checkpoint are on disk before it is, and resuming drops those after it.
    """

    def __init__(self, workdir: Workdir) -> None:
        self._workdir, self._path = workdir, workdir.metrics
        self._events: tensorboardX.SummaryWriter | None = None

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        earlier = self._workdir.read_metrics(step)
        self._lines = {key: json.dumps(values) + "\n" for key, values in earlier.items()}
        self._rewrite()
        self._events = tensorboardX.SummaryWriter(
            str(self._workdir.tensorboard), purge_step=step + 1, filename_suffix=f".{step}"
        )

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self._write("train", step, values)

    def on_eval(self, step: int, metrics: Metrics) -> None:
        self._write("eval", step, vars(metrics))

    def on_save(self, step: int) -> None:
        if is_bucket(self._path):
            self._rewrite()
        if self._events:
            self._events.flush()

    def close(self) -> None:
        if self._events:
            if is_bucket(self._path):
                self._rewrite()
            self._events.close()

    def _write(self, split: str, step: int, values: Mapping[str, float | None]) -> None:
        line = json.dumps({"step": step, "split": split, **values}) + "\n"
        before, self._lines[step, split] = self._lines.get((step, split)), line
        if line == before:  # The evaluation that a checkpoint owed had been written after all.
            return
        if not before and not is_bucket(self._path):
            self._path.append(line.encode())
        elif before or time.monotonic() - self._rewritten > _SECONDS_BETWEEN_UPLOADS:
            self._rewrite()
        for name, value in values.items():
            if self._events and value is not None:
                self._events.add_scalar(f"{split}/{name}", value, step)

    def _rewrite(self) -> None:
        (self._path).write_text("".join(self._lines.values()))
        self._rewritten = time.monotonic()
