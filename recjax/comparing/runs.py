"""What a comparison reads of a work folder. It needs neither checkpoints nor a model's class."""

import dataclasses
import json
import os
import sys
from typing import Any, Self

from recjax.config.loading import config_to_dict, load_config
from recjax.errors import InputError
from recjax.tasks.metrics import LABEL_METRICS, Goal, Metrics
from recjax.training.evaluation.folds import Folds
from recjax.training.report.document import flatten
from recjax.training.report.history import History
from recjax.training.resume.best import Best
from recjax.training.workdir import Workdir

_BUILT_IN = {
    name: Goal(each.higher_is_better, each.ideal)
    for formulas in LABEL_METRICS.values()
    for name, each in formulas.items()
}


@dataclasses.dataclass(frozen=True)
class Run:
    """One run, at its best step if it keeps one, and else at its last evaluation.

    Attributes:
        settings: By dotted key, as JSON.
        figures: Of the validation rows at `step`.
        test: The same names for the test rows, if the run has scored any.
        folds: Of that evaluation, if they were recorded.
    """

    name: str
    settings: dict[str, str]
    best_metric: str | None
    history: History
    step: int | None
    figures: Metrics
    test: dict[str, Any]
    goals: dict[str, Goal]
    folds: Folds | None
    is_finished: bool
    is_synthetic: bool

    @classmethod
    def read(cls, workdir: str | os.PathLike[str], name: str) -> Self:
        folder = Workdir(workdir)
        if not folder.config.exists():
            trials = folder.path / "trials"
            cure = f" For a search, give {trials}/*." if trials.exists() else ""
            raise InputError(f"{workdir} is not the folder of a run: it has no config.json.{cure}")
        config, folds = load_config(folder.config), Folds.read(folder.path)
        try:
            result = json.loads(folder.result.read_bytes()) if folder.result.exists() else {}
        except ValueError as error:
            raise InputError(f"Cannot read {folder.result}: {error}") from error
        history, evaluations = History(), {}
        for (step, split), line in sorted(folder.read_metrics(sys.maxsize).items()):
            history.add(split, step, line)
            if split == "eval":
                evaluations[step] = Metrics.of_line(line)
        goals, chosen = folds.goals if folds else {}, max(evaluations, default=None)
        if (metric := config.checkpoint.best_metric) and (goal := goal_of(metric, goals)):
            best = Best(metric, **dataclasses.asdict(goal))
            for step, metrics in evaluations.items():
                best = best.after(step, vars(metrics))
            chosen = chosen if best.step is None else best.step
        if result.get("best_step") in evaluations:
            chosen = result["best_step"]
        return cls(
            name,
            dict(flatten(config_to_dict(config))),
            metric,
            history,
            chosen,
            Metrics.of({}, 0) if chosen is None else evaluations[chosen],
            result if "test_step" in result else {},
            goals,
            folds if folds and folds.step == chosen else None,
            is_finished=bool(result),
            is_synthetic=not folder.transform.exists(),
        )

    @property
    def names(self) -> list[str]:
        """Those of its metrics, without the slices'."""
        return [name for name in vars(self.figures.overall) if name != "eval_rows"]


def goal_of(metric: str, recorded: dict[str, Goal]) -> Goal | None:
    """Returns which way a metric gets better, by its name's last parts, if that is known."""
    known = _BUILT_IN | recorded
    names = [name for name in known if f"/{metric}".endswith(f"/{name}")]
    return known[max(names, key=len)] if names else None
