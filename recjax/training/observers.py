"""What a run tells about itself as it goes, and the files that record it."""

import json
import time
from collections.abc import Iterable, Mapping

import numpy as np
import tensorboardX

from recjax.data import PreparedData
from recjax.paths import is_bucket
from recjax.training.checkpoints.warm_start import WarmStart
from recjax.training.files import make_durable, replace_text
from recjax.training.metrics import Metrics
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir

_SECONDS_BETWEEN_UPLOADS = 30


class Observer:
    """Hears of a run's progress, on the first host only. Override what you need."""

    def eval_steps(self, last_step: int) -> Iterable[int]:
        """Returns further steps to evaluate after. It alone is asked on every host."""
        return ()

    def on_warm_start(self, warm_start: WarmStart) -> None:
        """The run has taken weights from another; `on_start` follows."""

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        """Training is about to go from `step`, which is above 0 on resuming, to `last_step`."""

    def on_step(self, step: int, loss: float, samples_per_second: float | None) -> None:
        """Update `step`, counted from 1, is done."""

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        """Every `train.log_every` steps, before an evaluation and at the end.

        `values` has the `loss`, `accuracy` and `samples_per_second` since the previous call, and
        with hash or offloaded tables what `Pipeline.stats` returns.
        """

    def on_scores(self, step: int, logits: np.ndarray, labels: np.ndarray) -> None:
        """The held-out rows have been scored; `on_eval` follows."""

    def on_eval(self, step: int, metrics: Metrics) -> None:
        """An evaluation is done. A resumed run may repeat that of the step it starts from."""

    def should_stop(self) -> bool:
        """Asked after each evaluation. If true, the run is saved and ends there."""
        return False

    def on_save(self, step: int) -> None:
        """A checkpoint is about to be taken."""

    def on_interrupt(self, step: int) -> None:
        """After SIGTERM or Ctrl-C, the run has been saved and is about to end."""

    def close(self) -> None:
        """The run has ended, well or not."""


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
        else:
            make_durable(self._path)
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
            with self._path.open("a") as file:
                file.write(line)
        elif before or time.monotonic() - self._rewritten > _SECONDS_BETWEEN_UPLOADS:
            self._rewrite()
        for name, value in values.items():
            if self._events and value is not None:
                self._events.add_scalar(f"{split}/{name}", value, step)

    def _rewrite(self) -> None:
        replace_text(self._path, "".join(self._lines.values()))
        self._rewritten = time.monotonic()
