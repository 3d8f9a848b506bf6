"""DLRM's log lines: the TPU fork's with `--use-tpu`, and otherwise the original's."""

import collections
import datetime
import time
from collections.abc import Iterable, Mapping

import jax
import numpy as np

from recjax.compat.dlrm.flags import Flags
from recjax.compat.dlrm.settings import Epoch
from recjax.data import PreparedData
from recjax.tasks.loss import LossConfig, sample_losses
from recjax.tasks.metrics import auc
from recjax.training.observers import Observer
from recjax.training.state import TrainState


class DLRMLog(Observer):
    """Prints to standard output, and has the run test and stop where DLRM would."""

    def __init__(self, flags: Flags, epoch: Epoch, loss: LossConfig) -> None:
        self._threshold_reached = False
        self._flags, self._epoch, self._loss = flags, epoch, loss
        self._best_accuracy = self._best_auc = 0.0
        self._sums: dict[str, float] = collections.defaultdict(float)
        self._compile_seconds: list[float] = []

    def eval_steps(self, last_step: int) -> Iterable[int]:
        every, length = self._flags.test_freq, self._epoch.steps
        within = [*range(every, length, every), length] if every > 0 else []
        return (start + step for start in range(0, last_step, length) for step in within)

    def should_stop(self) -> bool:
        return self._threshold_reached

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        self._logged = self._printed = step
        self._since = time.perf_counter()
        if step:
            _say(f"Resuming from step {step} of {last_step} in {self._flags.save_model}")
        if not self._flags.inference_only:
            _say("time/loss/accuracy (if enabled):")

    def on_duration(self, event: str, duration_secs: float, **details: str | int) -> None:
        """A listener for `jax.monitoring`."""
        if event == "/jax/core/compile/backend_compile_duration":
            self._compile_seconds.append(duration_secs)

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        flags, epoch = self._flags, self._epoch
        new_rows = epoch.rows_until(step) - epoch.rows_until(self._logged)
        for name in ("loss", "accuracy"):
            self._sums[name] += values[name] * new_rows
        self._logged = step
        if not (epoch.is_due(step, flags.print_freq) or epoch.is_due(step, flags.test_freq)):
            return
        num_rows = epoch.rows_until(step) - epoch.rows_until(self._printed)
        step_ms = 1000 * (time.perf_counter() - self._since) / (step - self._printed)
        line = (
            f"Finished training it {self._place(step)} {step_ms if flags.print_time else -1:.2f} "
            f"ms/it, loss {self._sums['loss'] / num_rows:.6f}"
        )
        if flags.use_tpu:
            accuracy = 100 * self._sums["accuracy"] / num_rows
            line += f", accuracy {accuracy:.3f} %, {num_rows} samples, @ {datetime.datetime.now()}"
        _say(line + (time.strftime(" (%H:%M)") if flags.print_wall_time else ""))
        if flags.tpu_metrics_debug:
            count, seconds = len(self._compile_seconds), sum(self._compile_seconds)
            _say(f"XLA: {count} compilation(s) so far, in {seconds:.1f} s")
        self._sums.clear()
        self._printed, self._since = step, time.perf_counter()

    def on_scores(self, step: int, logits: np.ndarray, labels: np.ndarray) -> None:
        flags, clicks, guesses = self._flags, labels >= 0.5, logits >= 0
        accuracy = float(np.mean(clicks == guesses))
        self._best_accuracy = max(self._best_accuracy, accuracy)
        now, best = f"{100 * accuracy:.3f} %", f"{100 * self._best_accuracy:.3f} %"
        inference = flags.inference_only
        head = "Testing for inference only" if inference else f"Testing at - {self._place(step)}"
        if flags.mlperf_logging:
            ranking = self._ranking(logits, clicks, guesses)
            _say(f"{head}\n{ranking}, accuracy {now}, best accuracy {best}")
            self._check_thresholds()
        elif flags.use_tpu and not inference:
            losses = sample_losses(self._loss, *jax.device_put((logits, labels)))
            _say(f"{head} loss {np.asarray(losses, float).mean():.6f}, accuracy {now}, best {best}")
        else:
            _say(f"{head}\n accuracy {now}, best {best}")
        self._since = time.perf_counter()

    def _place(self, step: int) -> str:
        epoch, within = self._epoch.locate(step)
        return f"{within}/{self._epoch.steps} of epoch {epoch},"

    def _ranking(self, logits: np.ndarray, clicks: np.ndarray, guesses: np.ndarray) -> str:
        hits, num_clicks, num_guesses = (clicks & guesses).sum(), clicks.sum(), guesses.sum()
        area = auc(logits, clicks)
        self._best_auc = max(self._best_auc, area or 0)
        figures = {
            "recall": hits / max(num_clicks, 1),
            "precision": hits / max(num_guesses, 1),
            "f1": 2 * hits / max(num_clicks + num_guesses, 1),
            "ap": _average_precision(logits, clicks),
            "auc": np.nan if area is None else area,
            "best auc": self._best_auc,
        }
        return ", ".join(f"{name} {value:.4f}" for name, value in figures.items())

    def _check_thresholds(self) -> None:
        for name, best, threshold in (
            ("accuracy", self._best_accuracy, self._flags.mlperf_acc_threshold),
            ("auc", self._best_auc, self._flags.mlperf_auc_threshold),
        ):
            if 0 < threshold < best and not self._threshold_reached:
                _say(f"MLPerf testing {name} threshold {threshold} reached, stop training")
                self._threshold_reached = True


def _average_precision(scores: np.ndarray, clicks: np.ndarray) -> float:
    """Returns the mean, over clicks, of the share of clicks among rows that score as high."""
    positives = np.sort(scores[clicks])
    hits = len(positives) - positives.searchsorted(positives)
    taken = len(scores) - np.sort(scores).searchsorted(positives)
    return float(np.sum(hits / taken) / max(len(positives), 1))


def _say(text: str) -> None:
    print(text, flush=True)
