"""Trains one trial, and stops it if it falls behind the others."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import optuna

from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.errors import InputError
from recjax.storage import Path
from recjax.tasks.metrics import Metrics
from recjax.training.loop import train
from recjax.training.observers import Observer
from recjax.training.state import TrainState
from recjax.training.workdir import Workdir

_LOOKS = 4


def run_trial(
    trial: optuna.Trial, config: RunConfig, metric: str, data: Any, folder: Path, cache: Path
) -> tuple[float, bool]:
    """Returns the metric of the validation rows, and whether the trial was pruned.

    That is the figure that training the same config alone would give: at its best step if it
    keeps one, and else at its last.
    """
    is_scheduled = bool(config.eval.every or config.eval.every_epochs)
    if not is_scheduled:  # The looks for pruning must not choose a step.
        checkpoint = dataclasses.replace(config.checkpoint, best_metric=None)
        config = dataclasses.replace(config, checkpoint=checkpoint)
    pruning = _Pruning(trial, config, metric, Workdir(folder), adds_looks=not is_scheduled)
    result = train(config, data, folder, observers=[pruning], data_cache=cache)
    value = result.get(f"best_{metric}", result.get("validation", result).get(metric))
    if value is None:
        raise InputError(f"{metric} is undefined on the validation rows.")
    return value, pruning.has_pruned


class _Pruning(Observer):
    """Trials are compared at their first evaluation, their second, and so on."""

    def __init__(
        self,
        trial: optuna.Trial,
        config: RunConfig,
        metric: str,
        folder: Workdir,
        *,
        adds_looks: bool,
    ) -> None:
        self._trial, self._metric, self._goal = trial, metric, config.goal(metric)
        self._folder, self._adds_looks = folder, adds_looks
        self.has_pruned = False

    def eval_steps(self, last_step: int) -> Iterable[int]:
        return [last_step * look // _LOOKS for look in range(1, _LOOKS) if self._adds_looks]

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        self._steps = {each for each, split in self._folder.read_metrics(step) if split == "eval"}

    def on_eval(self, step: int, metrics: Metrics) -> None:
        self._steps.add(step)
        score = self._goal.score(vars(metrics).get(self._metric))
        reported = self._trial.study.get_trials(deepcopy=False)[self._trial.number]
        if score is not None and len(self._steps) not in reported.intermediate_values:
            self._trial.report(score, len(self._steps))

    def should_stop(self) -> bool:
        self.has_pruned = self._trial.should_prune()
        return self.has_pruned
