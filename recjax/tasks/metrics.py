"""Exact metrics over all evaluation rows."""

import dataclasses

import numpy as np
from numpy.typing import ArrayLike

from recjax.display import html_table
from recjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Metrics:
    """How well scores match labels. A label of 0.5 or more counts as a click.

    Attributes:
        auc: The chance that a click outscores a non-click, with a tie as half. It is `None`,
            undefined, unless there are both.
        logloss: The mean binary cross-entropy.
        accuracy: The share of rows where a probability of 0.5 or more coincides with a click.
        calibration: The mean probability over the mean label; `None` if all labels are 0.
    """

    auc: float | None
    logloss: float
    accuracy: float
    calibration: float | None
    eval_rows: int

    def __str__(self) -> str:
        figures = ", ".join(f"{name} {text}" for name, text in self._figures().items())
        return f"{figures} on {self.eval_rows:,} rows"

    def _repr_html_(self) -> str:
        figures = self._figures()
        return html_table(f"On {self.eval_rows:,} rows", list(figures), [list(figures.values())])

    def _figures(self) -> dict[str, str]:
        def show(value: float | None) -> str:
            return "undefined" if value is None else f"{value:.4f}"

        return {
            "AUC": show(self.auc),
            "logloss": show(self.logloss),
            "accuracy": f"{self.accuracy:.2%}",
            "calibration": show(self.calibration),
        }


def compute_metrics(logits: ArrayLike, labels: ArrayLike) -> Metrics:
    """Returns the metrics of `[rows]` logits and labels, computed in `float64` on the host."""
    logits, labels = np.asarray(logits, np.float64), np.asarray(labels, np.float64)
    if logits.ndim != 1 or logits.shape != labels.shape or not logits.size:
        raise InputError(
            f"Metrics need one logit per label, and at least one; got shapes {logits.shape} and "
            f"{labels.shape}."
        )
    if num_bad := np.count_nonzero(~np.isfinite(logits)):
        raise InputError(
            f"{num_bad:,} of {len(logits):,} scores are not finite: the model has diverged, or an "
            "id is outside its table."
        )
    clicks, total = labels >= 0.5, labels.sum()
    softplus = np.logaddexp(0, logits)
    return Metrics(
        auc=auc(logits, clicks),
        logloss=float(np.mean(softplus - labels * logits)),
        accuracy=float(np.mean((logits >= 0) == clicks)),
        calibration=float(np.exp(logits - softplus).sum() / total) if total else None,
        eval_rows=len(labels),
    )


def auc(scores: np.ndarray, clicks: np.ndarray) -> float | None:
    """Returns the exact area under the ROC curve of `scores` for boolean `clicks`."""
    positives, negatives = np.sort(scores[clicks]), np.sort(scores[~clicks])
    if not positives.size or not negatives.size:
        return None
    below = int(np.searchsorted(negatives, positives, side="left").sum())
    not_above = int(np.searchsorted(negatives, positives, side="right").sum())
    return (below + not_above) / (2 * positives.size * negatives.size)
