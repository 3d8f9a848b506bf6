"""Keeps `report.html` up to date while a run goes."""

import dataclasses
import time
from collections.abc import Mapping, Sequence

from recjax.config.loading import config_to_dict
from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.storage import BackgroundFile
from recjax.tasks.label_metrics import scored_labels, troubles
from recjax.tasks.metrics import Metrics, best_possible
from recjax.tasks.task import Rows
from recjax.training.observers import Observer
from recjax.training.report.curves import compute_curves
from recjax.training.report.history import History
from recjax.training.report.page import RunSummary, render
from recjax.training.resume.best import Best
from recjax.training.resume.chain import Link
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir

_SECONDS_BETWEEN_WRITES = 60


class Report(Observer):
    """Writes the page at the start, about once a minute, and at the end."""

    def __init__(self, workdir: Workdir, config: RunConfig) -> None:
        self._workdir, self._config = workdir, config
        self._has_started = False
        self._chain: Sequence[Link] = ()

    def on_continue(self, chain: Sequence[Link]) -> None:
        self._chain = chain

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        self._embed, self._truth = state.embed, data.true_probabilities
        self._best = None
        if metric := self._config.checkpoint.best_metric:
            self._best = Best(metric, **dataclasses.asdict(self._config.goal(metric)))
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
            history=History(),
            metrics=tuple(self._config.metrics()),
            test_rows=data.test.num_rows if data.test else 0,
            profile=data.profile,
            chain=self._chain,
        )
        for (earlier, split), values in self._workdir.read_metrics(step).items():
            if split == "eval":
                self.on_eval(earlier, Metrics.of_line(values))
            else:
                self._run.history.add(split, earlier, values)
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
        self._run.history.add("eval", step, vars(metrics.overall))
        self._run.latest = step, metrics
        self._best = self._best and self._best.after(step, vars(metrics))
        if self._best and self._best.step == step:
            self._run.best = step, metrics

    def on_test(self, step: int, metrics: Metrics) -> None:
        self._run.test = step, metrics

    def on_rows(self, step: int, rows: Rows) -> None:
        run = self._run
        if not run.curves:
            run.best_possible_auc = best_possible(self._truth, rows).get("best_possible_auc")
        run.curves = {
            prefix: compute_curves(step, *scores[:3], is_numeric=not has_logits)
            for prefix, has_logits, scores in scored_labels(rows)
        }
        run.warnings = list(troubles(rows).values()) if step else []

    def close(self) -> None:
        if self._has_started:
            self._run.has_ended = True
            self._write()
            self._file.close()

    def _write(self) -> None:
        self._run.plan = self._embed.plan  # It changes when a pool of slots grows.
        stats = [device.memory_stats() or {} for device in self._embed.mesh.local_devices]
        self._run.peak_bytes = max(each.get("peak_bytes_in_use", 0) for each in stats)
        self._file.replace(render(self._run).encode())
        self._file.flush(wait=False)
        self._written = time.monotonic()
