"""Exact metrics over all evaluation rows."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from recjax.display import html_table
from recjax.errors import InputError


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Metrics:
    """The figures of one evaluation. `metrics[name]` gives any of them, and `vars(metrics)` all.

    The attributes are those of one binary label, where a label of 0.5 or more counts as a click.
    They are `None` for a task that has other metrics.

    Attributes:
        auc: The chance that a click outscores a non-click, with a tie as half. It is `None`,
            undefined, unless there are both.
        logloss: The mean binary cross-entropy.
        accuracy: The share of rows where a probability of 0.5 or more coincides with a click.
        calibration: The mean probability over the mean label; `None` if all labels are 0.
    """

    auc: float | None = None
    logloss: float | None = None
    accuracy: float | None = None
    calibration: float | None = None
    eval_rows: int = 0

    @classmethod
    def of(cls, figures: Mapping[str, float | None], eval_rows: int) -> Self:
        """Returns metrics that hold exactly these figures."""
        metrics = object.__new__(cls)
        vars(metrics).update(figures, eval_rows=eval_rows)
        return metrics

    def __getitem__(self, name: str) -> Any:
        return vars(self)[name]

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Metrics) and vars(self) == vars(other)

    def __hash__(self) -> int:
        return hash(frozenset(vars(self).items()))

    def __repr__(self) -> str:
        return f"Metrics({', '.join(f'{name}={value!r}' for name, value in vars(self).items())})"

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {text}" for name, text in self._figures().items())
        return f"{figures or 'no metrics'} on {self.eval_rows:,} rows"

    def _repr_html_(self) -> str:
        figures = self._figures()
        return html_table(f"On {self.eval_rows:,} rows", list(figures), [list(figures.values())])

    def _figures(self) -> dict[str, str]:
        return {
            "AUC" if name == "auc" else name: show_metric(name, value)
            for name, value in vars(self).items()
            if name != "eval_rows"
        }


def show_metric(name: str, value: float | None) -> str:
    if value is None:
        return "undefined"
    return format(value, ".2%" if name.rpartition("/")[2] == "accuracy" else ".4f")


class Scores(NamedTuple):
    """The rows that count for one label, as `float64[rows]`. `values` are logits or predictions."""

    values: np.ndarray
    labels: np.ndarray
    weights: np.ndarray

    @classmethod
    def of(cls, values: Any, labels: Any, weights: Any = None) -> Self:
        """Leaves out the rows that weigh nothing."""
        values, labels = np.asarray(values, np.float64), np.asarray(labels, np.float64)
        if weights is None:
            return cls(values, labels, np.broadcast_to(1.0, values.shape))
        counts = np.asarray(weights) > 0
        return cls(values[counts], labels[counts], np.asarray(weights, np.float64)[counts])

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


def _logloss(rows: Scores) -> float:
    return rows.mean(np.logaddexp(0, rows.values) - rows.labels * rows.values)


def _calibration(rows: Scores) -> float | None:
    probabilities = np.exp(rows.values - np.logaddexp(0, rows.values))
    total = (rows.labels * rows.weights).sum()
    return float((probabilities * rows.weights).sum() / total) if total else None


class LabelMetric(NamedTuple):
    compute: Callable[[Scores], float | None]
    higher_is_better: bool


_OF_PROBABILITIES = {
    "auc": LabelMetric(lambda rows: auc(rows.values, rows.clicks, rows.weights), True),
    "logloss": LabelMetric(_logloss, False),
    "accuracy": LabelMetric(lambda rows: rows.mean((rows.values >= 0) == rows.clicks), True),
    "calibration": LabelMetric(_calibration, True),
}
LABEL_METRICS = {
    "binary": _OF_PROBABILITIES,
    "soft": _OF_PROBABILITIES,
    "numeric": {
        "rmse": LabelMetric(lambda rows: rows.mean((rows.values - rows.labels) ** 2) ** 0.5, False)
    },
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
    figures = {name: each.compute(rows) for name, each in _OF_PROBABILITIES.items()}
    return Metrics.of(figures, len(rows.labels))
