"""The ROC curve, the calibration and the spread of the scores of one label."""

import dataclasses

import numpy as np

MAX_ROWS = 2**20
"""More rows would not move a curve by a pixel, but would hold up training."""

_ROC_POINTS = 300
_MAX_BINS = 20
_ROWS_PER_BIN = 100
_SPREAD_BINS = 30


@dataclasses.dataclass(frozen=True)
class Curves:
    """Points to draw, from `num_rows` rows scored at `step`.

    Attributes:
        roc: `float64[points, 2]` of false and true positive rates; empty if there is one class.
        calibration: `float64[bins, 2]` of mean predictions and mean labels. A numeric label has
            nothing else.
        clicks: `float64[bins, 2]` of probabilities and the share of the clicks scored about so.
        others: The same for the other rows.
    """

    step: int
    num_rows: int
    is_sample: bool
    roc: np.ndarray
    calibration: np.ndarray
    clicks: np.ndarray
    others: np.ndarray
    is_numeric: bool = False


def compute_curves(
    step: int,
    scores: np.ndarray,
    labels: np.ndarray,
    weights: np.ndarray | None = None,
    *,
    is_numeric: bool = False,
) -> Curves:
    """Returns the curves of `[rows]` logits or predictions. Rows of one score are never parted."""
    weights = np.broadcast_to(1.0, scores.shape) if weights is None else weights
    if is_sample := len(scores) > MAX_ROWS:
        rows = np.random.default_rng(0).choice(len(scores), MAX_ROWS, replace=False)
        scores, labels, weights = scores[rows], labels[rows], weights[rows]
    order = np.argsort(scores)[::-1]
    scores, labels, weights = (each[order].astype(np.float64) for each in (scores, labels, weights))
    # The numbers of rows that some threshold lets through.
    cuts = np.r_[0, np.flatnonzero(np.diff(scores)) + 1, len(scores)]
    if is_numeric:
        bins, none = _calibration(scores, labels, weights, cuts), np.zeros((0, 2))
        return Curves(step, len(scores), is_sample, none, bins, none, none, is_numeric)
    probabilities, clicks = np.exp(-np.logaddexp(0, -scores)), labels >= 0.5
    return Curves(
        step,
        len(scores),
        is_sample,
        roc=_roc(clicks, weights, cuts),
        calibration=_calibration(probabilities, labels, weights, cuts),
        clicks=_spread(probabilities[clicks], weights[clicks], probabilities.max()),
        others=_spread(probabilities[~clicks], weights[~clicks], probabilities.max()),
    )


def _roc(clicks: np.ndarray, weights: np.ndarray, cuts: np.ndarray) -> np.ndarray:
    if clicks.all() or not clicks.any():
        return np.zeros((0, 2))
    counts = np.stack([np.r_[0, np.cumsum(weights * x)][cuts] for x in (~clicks, clicks)], axis=1)
    points = counts / counts[-1]
    # Evenly along the curve, and both ends of any long stretch of tied scores.
    after = np.searchsorted(points.sum(axis=1), np.linspace(0, 2, _ROC_POINTS // 2))
    return points[np.unique(np.r_[after, np.maximum(after - 1, 0)])]


def _calibration(
    predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray, cuts: np.ndarray
) -> np.ndarray:
    num_bins = min(_MAX_BINS, 1 + len(labels) // _ROWS_PER_BIN)
    edges = np.unique(cuts[np.searchsorted(cuts, np.linspace(0, len(labels), num_bins + 1))])
    rows = np.stack([predictions * weights, labels * weights, weights], axis=1)
    sums = np.add.reduceat(rows, edges[:-1])
    return (sums[:, :2] / sums[:, 2:])[::-1]


def _spread(probabilities: np.ndarray, weights: np.ndarray, top: float) -> np.ndarray:
    if not probabilities.size:
        return np.zeros((0, 2))
    counts, edges = np.histogram(probabilities, _SPREAD_BINS, (0, max(top, 1e-6)), weights=weights)
    return np.stack([(edges[:-1] + edges[1:]) / 2, counts / weights.sum()], axis=1)
