"""Keeps `report.html` up to date while a run goes."""

import time
from collections.abc import Mapping

import numpy as np

from recjax.config.loading import config_to_dict
from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.storage import BackgroundFile
from recjax.tasks.metrics import Metrics, auc
from recjax.training.observers import Observer
from recjax.training.report.curves import compute_curves
from recjax.training.report.history import History
from recjax.training.report.page import RunSummary, render
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir

_SECONDS_BETWEEN_WRITES = 60


class Report(Observer):
    """Writes the page at the start, about once a minute, and at the end."""

    def __init__(self, workdir: Workdir, config: RunConfig) -> None:
        self._workdir, self._config = workdir, config
        self._has_started = False

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        self._embed, self._truth = state.embed, data.true_probabilities
        history = History()
        for (earlier, split), values in self._workdir.read_metrics(step).items():
            history.add(split, earlier, values)
        self._run = RunSummary(
            name=self._workdir.path.name,
            model=type(state.model).__name__,
            settings=config_to_dict(self._config),
            features=state.embed.features,
            plan=state.embed.plan,
            is_synthetic=data.transform is None,
            train_rows=data.train.num_rows,
            eval_rows=data.eval.num_rows if data.eval else 0,
            step=step,
            last_step=last_step,
            history=history,
            metrics=tuple(self._config.create_task().metrics()),
        )
        self._file = BackgroundFile(self._workdir.path / "report.html")
        self._has_started = True
        self._write()

    def on_step(self, step: int, loss: float, samples_per_second: float | None) -> None:
        self._run.step = step

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        self._run.history.add("train", step, values)
        if time.monotonic() - self._written > _SECONDS_BETWEEN_WRITES:
            self._write()

    def on_eval(self, step: int, metrics: Metrics) -> None:
        self._run.history.add("eval", step, vars(metrics))

    def on_scores(self, step: int, logits: np.ndarray, labels: np.ndarray) -> None:
        if self._truth is not None and self._run.curves is None:
            self._run.best_possible_auc = auc(self._truth[: len(labels)], labels >= 0.5)
        self._run.curves = compute_curves(step, logits, labels)

    def close(self) -> None:
        if self._has_started:
            self._run.has_ended = True
            self._write()
            self._file.close()

    def _write(self) -> None:
        self._run.plan = self._embed.plan  # It changes when a pool of slots grows.
        stats = [device.memory_stats() or {} for device in self._embed.mesh.local_devices]
        self._run.peak_bytes = max(each.get("peak_bytes_in_use", 0) for each in stats)
        # In ASCII, because a folder's name need not be valid Unicode.
        self._file.replace(render(self._run).encode("ascii", "xmlcharrefreplace"))
        self._file.flush(wait=False)
        self._written = time.monotonic()
