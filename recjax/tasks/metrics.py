"""Exact metrics over all evaluation rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from recjax.display import html_table
from recjax.errors import InputError
from recjax.tasks.task import Metric

_ROWS = "/eval_rows"


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """The figures of one evaluation. `metrics[name]` gives any of them, and `vars(metrics)` all.

    The attributes are those of one binary label, where a label of 0.5 or more counts as a click.
    They are `None` for a task that has other metrics. A slice's are named `<slice>/<metric>`.

    Attributes:
        auc: The chance that a click outscores a non-click, with a tie as half. It is `None`,
            undefined, unless there are both.
        logloss: The mean binary cross-entropy.
        accuracy: The share of rows where a probability of 0.5 or more coincides with a click.
        calibration: The mean probability over the mean label; `None` if all labels are 0.
        pr_auc: The average precision: its mean over the clicks, each taken as the threshold.
        ne: Normalised entropy: `logloss` over that of always predicting the mean label.
        gauc: The mean AUC within the groups that have both classes, weighted by their rows.
    """

    auc: float | None = None
    logloss: float | None = None
    accuracy: float | None = None
    calibration: float | None = None
    eval_rows: int = 0
    pr_auc: float | None = None
    ne: float | None = None
    gauc: float | None = None

    @classmethod
    def of(cls, figures: Mapping[str, float | None], eval_rows: int) -> Self:
        """Returns metrics that hold exactly these figures."""
        metrics = object.__new__(cls)
        vars(metrics).update(figures, eval_rows=eval_rows)
        return metrics

    @classmethod
    def of_line(cls, line: Mapping[str, Any]) -> Self:
        """Returns the metrics in a line of `metrics.jsonl`."""
        figures = {name: x for name, x in line.items() if name not in ("step", "split")}
        return cls.of(figures, line.get("eval_rows", 0))

    @property
    def overall(self) -> Self:
        """These metrics without those of slices."""
        prefixes = tuple(key.removesuffix("eval_rows") for key in vars(self) if key.endswith(_ROWS))
        figures = {key: value for key, value in vars(self).items() if not key.startswith(prefixes)}
        return self.of(figures, self.eval_rows)

    @property
    def slices(self) -> dict[str, Self]:
        """The metrics of each slice, by a name such as `country=US`."""
        figures, names = vars(self), vars(self.overall)
        prefixes = [key.removesuffix(_ROWS) for key in figures if key.endswith(_ROWS)]
        return {
            each: self.of({x: figures.get(f"{each}/{x}") for x in names}, figures[each + _ROWS])
            for each in prefixes
        }

    def slice_table(self) -> tuple[list[str], list[list[str]]]:
        """Returns a header, and a row of texts for each slice."""
        rows = [[x, f"{m.eval_rows:,}", *m._figures().values()] for x, m in self.slices.items()]
        return ["Slice", "Rows", *self._figures()], rows

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metrics) and self._defined() == other._defined()

    def __hash__(self) -> int:
        return hash(self._defined())

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {text}" for name, text in self._figures().items())
        return f"{figures or 'no metrics'} on {self.eval_rows:,} rows"

    def _repr_html_(self) -> str:
        figures = self._figures()
        whole = html_table(f"On {self.eval_rows:,} rows", list(figures), [list(figures.values())])
        return whole + html_table("By slice", *self.slice_table()) if self.slices else whole

    def _defined(self) -> frozenset:
        return frozenset(item for item in vars(self).items() if item[1] is not None)

    def _figures(self) -> dict[str, str]:
        return {
            "AUC" if name == "auc" else name: show_metric(name, value)
            for name, value in vars(self.overall).items()
            if name != "eval_rows"
        }


def show_metric(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return format(value, ".2%" if name.rpartition("/")[2] == "accuracy" else ".4f")


@dataclasses.dataclass(frozen=True)
class LabelMetric(Metric):
    """A built-in metric of one label.

    Attributes:
        ideal: The best figure, for a metric that can be too high as well as too low.
        needs_groups: Leaves it out of a run without a `data.group`.
    """

    ideal: float | None = None
    needs_groups: bool = False


@dataclasses.dataclass(frozen=True)
class Goal:
    """Which figures of a metric are the better ones, as `LabelMetric` says it."""

    higher_is_better: bool = True
    ideal: float | None = None

    @classmethod
    def of(cls, metric: Metric) -> Self:
        return cls(bool(metric.higher_is_better), getattr(metric, "ideal", None))

    def score(self, value: float | None) -> float | None:
        """Returns a number that is higher for a better figure."""
        if value is not None and self.ideal is not None:
            return -abs(value - self.ideal)
        return value if self.higher_is_better or value is None else -value


class Scores(NamedTuple):
    """The rows that count for one label, as `float64[rows]`. `values` are logits or predictions."""

    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray
    groups: np.ndarray | None = None

    @classmethod
    def of(cls, values: Any, labels: Any, weights: Any = None, groups: Any = None) -> Self:
        """Leaves out the rows that weigh nothing."""
        values, labels = np.asarray(values, np.float64), np.asarray(labels, np.float64)
        if weights is None:
            return cls(values, labels, np.broadcast_to(1.0, values.shape), groups)
        counts = np.asarray(weights) > 0
        weights, groups = (
            np.asarray(weights, np.float64),
            None if groups is None else groups[counts],
        )
        return cls(values[counts], labels[counts], weights[counts], groups)

    @property
    def clicks(self) -> np.ndarray:
        return self.labels >= 0.5

    def mean(self, values: np.ndarray) -> float:
        return float((values * self.weights).sum() / self.weights.sum())


def auc(scores: np.ndarray, clicks: np.ndarray, weights: np.ndarray | None = None) -> float | None:
    """Returns the exact area under the ROC curve of `scores` for boolean `clicks`."""
    if clicks.all() or not clicks.any():
        return None
    if weights is None or (weights == weights[0]).all():
        positives, negatives = np.sort(scores[clicks]), np.sort(scores[~clicks])
        below = int(np.searchsorted(negatives, positives, side="left").sum())
        not_above = int(np.searchsorted(negatives, positives, side="right").sum())
        return (below + not_above) / (2 * positives.size * negatives.size)
    _, ranks = np.unique(scores, return_inverse=True)
    hits, others = np.bincount(ranks, weights * clicks), np.bincount(ranks, weights * ~clicks)
    return float(hits @ (others.cumsum() - others / 2) / (hits.sum() * others.sum()))


def _pr_auc(rows: Scores) -> float | None:
    if not (clicks := rows.clicks).any():
        return None
    if (rows.weights == rows.weights[0]).all():  # Sorting alone is much faster than ranking.
        positives, everything = np.sort(rows.values[clicks]), np.sort(rows.values)
        hits, taken = (len(x) - np.searchsorted(x, positives) for x in (positives, everything))
        return float((hits / taken).mean())
    _, ranks = np.unique(-rows.values, return_inverse=True)
    hits, taken = np.bincount(ranks, rows.weights * clicks), np.bincount(ranks, rows.weights)
    return float(hits @ (hits.cumsum() / taken.cumsum()) / hits.sum())


def _gauc(rows: Scores) -> float | None:
    if rows.groups is None:
        return None
    order = np.lexsort((rows.values, rows.groups))
    values, groups, weights = rows.values[order], rows.groups[order], rows.weights[order]
    opens_group = np.r_[True, groups[1:] != groups[:-1]]
    # Each run of rows that share a group and a score counts as one.
    ties = np.flatnonzero(opens_group | np.r_[True, values[1:] != values[:-1]])
    clicks, firsts = rows.clicks[order], np.flatnonzero(opens_group[ties])
    hits, others = (np.add.reduceat(weights * x, ties) for x in (clicks, ~clicks))
    before = others.cumsum() - others
    below = before - before[firsts][opens_group[ties].cumsum() - 1] + others / 2
    area, hits, others = (np.add.reduceat(x, firsts) for x in (hits * below, hits, others))
    if not (both := (hits > 0) & (others > 0)).any():
        return None
    return float(np.average(area[both] / (hits * others)[both], weights=(hits + others)[both]))


def _ne(rows: Scores) -> float | None:
    if not 0 < (rate := rows.mean(rows.labels)) < 1:
        return None
    return float(_logloss(rows) / -(rate * np.log(rate) + (1 - rate) * np.log1p(-rate)))


def _rmse(rows: Scores) -> float:
    return rows.mean((rows.values - rows.labels) ** 2) ** 0.5


def _logloss(rows: Scores) -> float:
    return rows.mean(np.logaddexp(0, rows.values) - rows.labels * rows.values)


def _calibration(rows: Scores) -> float | None:
    probabilities = np.exp(rows.values - np.logaddexp(0, rows.values))
    total = (rows.labels * rows.weights).sum()
    return float((probabilities * rows.weights).sum() / total) if total else None


class Formula(NamedTuple):
    """A `LabelMetric` that computes from one label's rows."""

    compute: Callable[[Scores], float | None]
    higher_is_better: bool = True
    ideal: float | None = None
    needs_groups: bool = False


_OF_PROBABILITIES = {
    "auc": Formula(lambda rows: auc(rows.values, rows.clicks, rows.weights)),
    "logloss": Formula(_logloss, higher_is_better=False),
    "accuracy": Formula(lambda rows: rows.mean((rows.values >= 0) == rows.clicks)),
    "calibration": Formula(_calibration, ideal=1.0),
    "pr_auc": Formula(_pr_auc),
    "ne": Formula(_ne, higher_is_better=False),
    "gauc": Formula(_gauc, needs_groups=True),
}
LABEL_METRICS = {
    "binary": _OF_PROBABILITIES,
    "soft": _OF_PROBABILITIES,
    "numeric": {"rmse": Formula(_rmse, higher_is_better=False)},
}
"""The metrics of each kind of label."""


def best_possible(truth: np.ndarray | None, rows: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Returns the AUC of the true probabilities behind planted clicks, where there are such."""
    if truth is None or "logits" not in rows or (labels := rows.get("labels")) is None:
        return {}
    return {"best_possible_auc": auc(truth[: len(labels)], labels >= 0.5)}


def check_finite(what: str, values: np.ndarray) -> None:
    """Raises `InputError` if a row of `values` holds NaN or infinity."""
    if num_bad := np.count_nonzero(~np.isfinite(values).reshape(len(values), -1).all(axis=1)):
        raise InputError(
            f"{num_bad:,} of {len(values):,} {what} are not finite: the model has diverged, or an "
            "id is outside its table."
        )


def compute_metrics(logits: ArrayLike, labels: ArrayLike) -> Metrics:
    """Returns the metrics of `[rows]` logits and labels, computed in `float64` on the host."""
    rows = Scores.of(logits, labels)
    if rows.values.ndim != 1 or rows.values.shape != rows.labels.shape or not rows.values.size:
        raise InputError(
            "Metrics need one logit per label, and at least one; got shapes "
            f"{rows.values.shape} and {rows.labels.shape}."
        )
    check_finite("scores", rows.values)
    figures = {name: x.compute(rows) for name, x in _OF_PROBABILITIES.items() if name != "gauc"}
    return Metrics.of(figures, len(rows.labels))
