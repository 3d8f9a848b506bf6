"""The files that record a run's losses and evaluations."""

import json
from collections.abc import Mapping

from recjax.data import PreparedData
from recjax.storage import BackgroundFile
from recjax.tasks.metrics import Metrics
from recjax.training.observers import Observer
from recjax.training.report import events
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir


class MetricsFiles(Observer):
    """Writes `metrics.jsonl` and TensorBoard events, in the background.

    The lines up to a checkpoint are stored before it is, unless that fails or takes too long.
    Resuming drops those after it.
    """

    def __init__(self, workdir: Workdir) -> None:
        self._workdir = workdir
        self._has_started = False

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        earlier = self._workdir.read_metrics(step)
        self._lines = {key: json.dumps(values) + "\n" for key, values in earlier.items()}
        self._jsonl = BackgroundFile(self._workdir.metrics)
        self._events = BackgroundFile(self._workdir.tensorboard / events.file_name(step))
        self._has_started = True
        self._rewrite()
        self._events.append(events.start(step + 1))

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self._write("train", step, values)

    def on_eval(self, step: int, metrics: Metrics) -> None:
        self._write("eval", step, vars(metrics))

    def on_save(self, step: int) -> None:
        self._events.flush(wait=False)
        self._jsonl.flush()

    def close(self) -> None:
        if self._has_started:
            self._events.flush(wait=False)
            self._jsonl.close()
            self._events.close()

    def _write(self, split: str, step: int, values: Mapping[str, float | None]) -> None:
        line = json.dumps({"step": step, "split": split, **values}) + "\n"
        before, self._lines[step, split] = self._lines.get((step, split)), line
        if line == before:  # The evaluation that a checkpoint owed had been written after all.
            return
        if before:
            self._rewrite()
        else:
            self._jsonl.append(line.encode())
        known = {f"{split}/{name}": value for name, value in values.items() if value is not None}
        self._events.append(events.scalars(step, known))

    def _rewrite(self) -> None:
        self._jsonl.replace("".join(self._lines.values()).encode())
