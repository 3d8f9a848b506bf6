"""What a run tells about itself as it goes."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from recjax.data import PreparedData
from recjax.tasks.metrics import Metrics
from recjax.tasks.task import Rows
from recjax.training.resume.chain import Link
from recjax.training.resume.warm_start import WarmStart
from recjax.training.state import TrainState


class Observer:
    """Hears of a run's progress, on the first host only. Override what you need."""

    def eval_steps(self, last_step: int) -> Iterable[int]:
        """Returns further steps to evaluate after. It alone is asked on every host."""
        return ()

    def on_warm_start(self, warm_start: WarmStart) -> None:
        """The run has taken weights from another; `on_start` follows."""

    def on_continue(self, chain: Sequence[Link]) -> None:
        """The run continues another, as the last link says; `on_start` follows."""

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        """Training is about to go from `step`, which is above 0 on resuming, to `last_step`."""

    def on_step(self, step: int, loss: float, samples_per_second: float | None) -> None:
        """Update `step`, counted from 1, is done."""

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        """Every `train.log_every` steps, before an evaluation and at the end.

        `values` has the `loss`, what the task logs (for one label the `accuracy`) and the
        `samples_per_second` since the previous call, and with hash or offloaded tables what
        `Pipeline.stats` returns.
        """

    def on_rows(self, step: int, rows: Rows) -> None:
        """The task has collected the held-out rows for its metrics; `on_eval` follows.

        By default this passes their `logits` and `labels`, if there are such, to `on_scores`.
        """
        if "logits" in rows and "labels" in rows:
            self.on_scores(step, rows["logits"], rows["labels"])

    def on_scores(self, step: int, logits: np.ndarray, labels: np.ndarray) -> None:
        """The held-out rows have been scored for their one label; `on_eval` follows."""

    def on_eval(self, step: int, metrics: Metrics) -> None:
        """An evaluation is done. A resumed run may repeat that of the step it starts from."""

    def on_rate_cut(self, step: int, rate_scale: float) -> None:
        """Validation has stalled, so from here on every rate is `rate_scale` times the config's."""

    def on_test(self, step: int, metrics: Metrics) -> None:
        """The run has ended, and the test rows have been scored with the weights of `step`."""

    def should_stop(self) -> bool:
        """Asked after each evaluation. If true, the run is saved and ends there."""
        return False

    def on_save(self, step: int) -> None:
        """A checkpoint is about to be taken."""

    def on_interrupt(self, step: int) -> None:
        """After SIGTERM or Ctrl-C, the run has been saved and is about to end."""

    def close(self) -> None:
        """The run has ended, well or not."""
