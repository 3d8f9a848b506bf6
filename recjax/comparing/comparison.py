"""Sets each run against the first, and lays the result out as tables of text."""

import dataclasses
import os
from collections.abc import Sequence
from typing import NamedTuple

from recjax.comparing.runs import Run, goal_of
from recjax.display import html_table
from recjax.errors import InputError, suggest
from recjax.storage import Path
from recjax.tasks.metrics import show_metric
from recjax.training.evaluation.folds import margin


class Difference(NamedTuple):
    """A run's figure less the first run's.

    Attributes:
        margin: Half its 95% interval, if that is known.
        verdict: `better` or `worse` if it is beyond the margin, `within sampling error`, or why
            there is none.
    """

    value: float | None
    margin: float | None
    verdict: str


class Table(NamedTuple):
    title: str
    header: list[str]
    rows: list[list[str]]


@dataclasses.dataclass(frozen=True)
class Comparison:
    """Runs on their validation rows. `metric` is the one that heads the tables."""

    runs: tuple[Run, ...]
    metric: str

    @property
    def metrics(self) -> list[str]:
        """The names that any of the runs has."""
        return list(dict.fromkeys([self.metric, *(x for run in self.runs for x in run.names)]))

    def difference(self, index: int, metric: str | None = None) -> Difference:
        """Sets `runs[index]` against the first, by `metric` or else by the heading one."""
        first, run, metric = self.runs[0], self.runs[index], metric or self.metric
        before, after = (vars(each.figures).get(metric) for each in (first, run))
        if before is None or after is None:
            return Difference(None, None, "not measured in both")
        folds = [each.folds for each in (first, run) if each.folds]
        is_same = first.figures.eval_rows == run.figures.eval_rows
        if not is_same or len({each.rows for each in folds}) > 1:
            return Difference(after - before, None, "scored on other rows")
        figures = [each.figures[metric] for each in folds if metric in each.figures]
        error = margin(*figures) if len(figures) == 2 else None
        if error is None or (goal := goal_of(metric, first.goals)) is None:
            return Difference(after - before, None, "sampling error unknown")
        verdict = "better" if (goal.score(after) or 0) > (goal.score(before) or 0) else "worse"
        is_beyond = abs(after - before) > error
        return Difference(after - before, error, verdict if is_beyond else "within sampling error")

    def tables(self) -> list[Table]:
        """Returns the verdicts, all metrics, and the settings that differ."""
        names = [run.name for run in self.runs]
        keys = dict.fromkeys(key for run in self.runs for key in run.settings)
        settings = [[key, *(run.settings.get(key, "unset") for run in self.runs)] for key in keys]
        tables = [
            self._verdicts(),
            Table("Validation rows", ["Metric", *names], [*map(self._row, self.metrics)]),
            Table("Test rows", ["Metric", *names], self._test_rows()),
            Table(
                "Slices, with no test of error",
                ["Metric", *names],
                [*map(self._row, self._slice_metrics())],
            ),
            Table(
                "Settings that differ", ["Key", *names], [x for x in settings if len({*x[1:]}) > 1]
            ),
        ]
        return [table for table in tables if table.rows]

    def notes(self) -> list[str]:
        notes = [
            "Each run counts at its best step if it keeps one, and else at its last evaluation. "
            "A * marks a difference from the first run that is beyond sampling error, at 95%. That "
            "error comes from the choice of validation rows; another seed moves a figure too."
        ]
        if synthetic := [run.name for run in self.runs if run.is_synthetic]:
            notes.append(f"Trained on synthetic data: {', '.join(synthetic)}.")
        return notes

    def __repr__(self) -> str:
        return f"Comparison of {', '.join(run.name for run in self.runs)} by {self.metric}"

    def _repr_html_(self) -> str:
        return "".join(html_table(*table) for table in self.tables())

    def _verdicts(self) -> Table:
        rows = []
        for index, run in enumerate(self.runs):
            value, error, verdict = self.difference(index) if index else (None, None, "")
            change = "" if value is None else f"{value:+.4f}"
            change += "" if error is None else f" +/- {error:.4f}"
            step = "none" if run.step is None else f"{run.step:,}"
            step += "" if run.is_finished else " (unfinished)"
            figure = _show(self.metric, vars(run.figures))
            rows.append([run.name, step, figure, change, verdict])
        header = ["Run", "Step", self.metric, "Difference", "Verdict"]
        return Table("Against the first run", header, rows)

    def _row(self, metric: str) -> list[str]:
        return [metric] + [
            _show(metric, vars(run.figures))
            + " *" * (self.difference(index, metric).verdict in ("better", "worse"))
            for index, run in enumerate(self.runs)
        ]

    def _test_rows(self) -> list[list[str]]:
        tested = [name for name in self.metrics if any(name in run.test for run in self.runs)]
        return [[name, *(_show(name, run.test) for run in self.runs)] for name in tested]

    def _slice_metrics(self) -> list[str]:
        slices = dict.fromkeys(name for run in self.runs for name in run.figures.slices)
        is_overall = any(self.metric in run.names for run in self.runs)
        return [f"{name}/{self.metric}" for name in slices if is_overall]


def compare(workdirs: Sequence[str | os.PathLike[str]], *, metric: str | None = None) -> Comparison:
    """Reads the work folders of two or more runs, which may still be training.

    Args:
        metric: The one to head the tables; by default the first run's `checkpoint.best_metric`, or
            else the first metric.
    """
    if isinstance(workdirs, str | os.PathLike) or len(workdirs) < 2:
        raise InputError("Give the work folders of two or more runs.")
    paths = [str(Path(each)).split("/") for each in workdirs]
    # A run is named by what follows the folders that all of them are in.
    shared = next((i for i, parts in enumerate(zip(*paths, strict=False)) if len({*parts}) > 1), -1)
    if shared > 0 and all(parts[shared].isdecimal() for parts in paths):
        shared -= 1  # A number alone, such as a trial's, would read as a figure.
    runs = tuple(
        Run.read(each, "/".join(parts[shared:]))
        for each, parts in zip(workdirs, paths, strict=True)
    )
    known = [name for run in runs for name in vars(run.figures) if not name.endswith("eval_rows")]
    if not known:
        raise InputError("None of these runs has been evaluated on validation rows.")
    if metric and metric not in known:
        raise InputError(f"No run has a metric {metric!r}. {suggest(metric, dict.fromkeys(known))}")
    return Comparison(runs, metric or runs[0].best_metric or known[0])


def _show(metric: str, figures: dict) -> str:
    return show_metric(metric, figures[metric]) if metric in figures else ""
