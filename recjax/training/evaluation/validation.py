"""A run's evaluations, and what follows from them: the best step, cuts of the rate, and the end."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.config.run import RunConfig
from recjax.data import Dataset, PreparedData
from recjax.errors import InputError, suggest
from recjax.sharding.hosts import is_first_host
from recjax.tasks.metrics import Metrics, best_possible
from recjax.tasks.task import Rows
from recjax.training.evaluation import slices
from recjax.training.evaluation.folds import Folds
from recjax.training.evaluation.scoring import measure
from recjax.training.observers import Observer
from recjax.training.resume.best import Best, Cuts
from recjax.training.workdir import Workdir

Collect = Callable[[Dataset, int | None], Rows]
"""Scores a data set, or so many of its batches, with the weights as they are."""


def check_held_out(config: RunConfig, data: PreparedData) -> None:
    """Raises `InputError` if a setting needs validation rows, and there are none."""
    asking = {
        "eval.every": config.eval.every,
        "eval.every_epochs": config.eval.every_epochs,
        "checkpoint.best_metric": config.checkpoint.best_metric,
    }
    if data.eval is None and (key := next(filter(asking.get, asking), None)):
        cure = "data.synthetic.eval_rows" if data.transform is None else "data.eval_fraction"
        raise InputError(f"{key} is set, but no rows are held out. Set {cure}.")


class Validation:
    """Every host keeps one, and comes to the same decisions.

    Args:
        source: The raw data, in which the values of slices are looked up.
        best: As the checkpoint has it that the run resumes from.

    Attributes:
        best: `None` without a `checkpoint.best_metric`.
    """

    def __init__(
        self, config: RunConfig, data: PreparedData, source: Any, folder: Workdir, best: Best | None
    ) -> None:
        self._config, self._data, self._folder = config, data, folder
        self._metrics = config.metrics()
        self._rows = data.eval and data.eval.head(config.eval.max_rows or data.eval.num_rows)
        self._slices = []
        if rows := self._rows or data.test:
            self._slices = slices.choose(config.eval.slices, rows, data.transform, source)
        self.best = None
        if metric := config.checkpoint.best_metric:
            self._check_slice(metric)
            if best is None or best.metric != metric:
                cuts = Cuts(best.cuts.count, best.cuts.scale) if best else Cuts()
                goal = dataclasses.asdict(config.goal(metric))
                best = Best(metric, **goal, cuts=cuts)
            self.best = best

    @property
    def rate_scale(self) -> float:
        return self.best.cuts.scale if self.best else 1.0

    def evaluate(
        self,
        step: int,
        collect: Collect,
        observers: Sequence[Observer],
        *,
        is_last: bool,
        is_scheduled: bool,
    ) -> tuple[dict[str, Any], bool]:
        """Returns the figures of the validation rows, and whether the run ends with them.

        Args:
            is_scheduled: Whether `[eval]` asks for this evaluation. Only those can cut the rate.
        """
        if self._rows is None:
            return vars(measure(self._metrics, None)), is_last or self._stops_early(observers)
        metrics, rows = self._measure(self._rows, collect, self._config.eval.max_batches)
        self.best = self.best and self.best.after(step, vars(metrics))
        for observer in observers:
            observer.on_rows(step, rows)
            observer.on_eval(step, metrics)
        ends = is_last or self._stops_early(observers)
        if is_scheduled and not ends:
            self._cut_if_stalled(step, metrics, observers)
        best_step = self.best.step if self.best else None
        if is_first_host() and (ends if best_step is None else step == best_step):
            Folds.of(step, self._metrics, rows).write(self._folder.path)
        return vars(metrics) | best_possible(self._data.true_probabilities, rows), ends

    def again(self, collect: Collect) -> dict[str, Any]:
        """Returns the figures of the validation rows, and tells nobody."""
        assert self._rows is not None
        return vars(self._measure(self._rows, collect, self._config.eval.max_batches)[0])

    def test(self, step: int, collect: Collect, observers: Sequence[Observer]) -> dict[str, Any]:
        """Returns the figures of the test rows, for the weights of `step`."""
        assert self._data.test is not None
        metrics, _ = self._measure(self._data.test, collect, None)
        for observer in observers:
            observer.on_test(step, metrics)
        return vars(metrics) | {"test_step": step}

    def outcome(self) -> dict[str, Any]:
        """Returns what `result.json` says of the best step and of the cuts."""
        if not (best := self.best):
            return {}
        cuts = {"rate_cuts": best.cuts.count} if self._config.schedule.cut_factor else {}
        return {"best_step": best.step, f"best_{best.metric}": best.value} | cuts

    def _cut_if_stalled(self, step: int, metrics: Metrics, observers: Sequence[Observer]) -> None:
        if best := self.best:
            cuts = best.cuts.after(step, best.score(metrics[best.metric]), self._config.schedule)
            self.best = dataclasses.replace(best, cuts=cuts)
            for observer in observers if cuts.count > best.cuts.count else ():
                observer.on_rate_cut(step, cuts.scale)

    def _stops_early(self, observers: Sequence[Observer]) -> bool:
        patience = self._config.checkpoint.patience
        if self.best and patience and self.best.num_since >= patience:
            return True
        wish = any(observer.should_stop() for observer in observers)
        if jax.process_count() == 1:
            return wish
        return bool(multihost_utils.broadcast_one_to_all(np.int32(wish)))

    def _measure(
        self, dataset: Dataset, collect: Collect, max_batches: int | None
    ) -> tuple[Metrics, Rows]:
        rows = collect(dataset, max_batches)
        return measure(self._metrics, rows, slices.members(self._slices, dataset)), rows

    def _check_slice(self, metric: str) -> None:
        known = [f"{each.name}/{name}" for each in self._slices for name in self._metrics]
        if metric not in self._metrics and metric not in known:
            raise InputError(
                f"checkpoint.best_metric is {metric!r}, but there is no such slice. "
                + suggest(metric, known)
            )
