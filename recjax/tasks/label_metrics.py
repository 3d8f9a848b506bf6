"""What a task that scores labels collects of held-out rows, and its metrics for each label."""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from recjax.data import Batch
from recjax.data.columns.schema import LabelColumn
from recjax.embeddings.bags import Array
from recjax.tasks.metrics import LABEL_METRICS, LabelMetric, Scores
from recjax.tasks.task import Metric, Rows

CURE = (
    "Lower optimizer.learning_rate, set schedule.warmup_steps or train.clip_norm, or scale the "
    "dense columns."
)
_MAX_LOGLOSS = 2.0  # Three times that of a coin.
_MAX_CHECKED_ROWS = 2**20


def collect(
    labels: Sequence[LabelColumn], scores: Sequence[Array], batch: Batch
) -> dict[str, Array]:
    """Returns the rows for `metrics`, from each label's logits or numeric predictions."""
    rows = {}
    for label, values in zip(labels, scores, strict=True):
        prefix = _prefix(label, labels)
        rows[prefix + ("predictions" if label.kind == "numeric" else "logits")] = values
        rows[prefix + "labels"] = batch.targets.get(label.name, batch.labels)
        if label.name in batch.weights:
            rows[prefix + "weights"] = batch.weights[label.name]
    return rows


def metrics(labels: Sequence[LabelColumn]) -> dict[str, Metric]:
    """Returns the metrics of each label. With several labels, a name is `<label>/<metric>`."""
    return {
        _prefix(label, labels) + name: LabelMetric(
            functools.partial(_of_label, formula.compute, _prefix(label, labels)),
            formula.higher_is_better,
            formula.ideal,
            formula.needs_groups,
        )
        for label in labels
        for name, formula in LABEL_METRICS[label.kind].items()
    }


def scored_labels(rows: Rows) -> Iterator[tuple[str, bool, Scores]]:
    """Yields the prefix of each label that `collect` put in `rows`, if it has logits, and them."""
    for prefix in (name.removesuffix("labels") for name in rows if name.endswith("labels")):
        has_logits = f"{prefix}logits" in rows
        values = rows.get(f"{prefix}logits", rows.get(f"{prefix}predictions"))
        is_label = values is not None and values.ndim == rows[f"{prefix}labels"].ndim == 1
        if is_label and (scores := _scores(prefix, rows)).weights.size:
            yield prefix, has_logits, scores


def troubles(rows: Rows) -> dict[str, str]:
    """Returns warnings by their kind, for scores that are constant or far off the labels."""
    found = {}
    sample = {name: each[:: 1 + len(each) // _MAX_CHECKED_ROWS] for name, each in rows.items()}
    for prefix, has_logits, scores in scored_labels(sample):
        of = f" of {prefix[:-1]!r}" if prefix else ""
        if has_logits:
            name, error, limit = "logloss", LABEL_METRICS["binary"]["logloss"], _MAX_LOGLOSS
        else:
            name, error = "rmse", LABEL_METRICS["numeric"]["rmse"]
            limit = 10 * max(np.abs(scores.labels).max(), 1)
        if (value := error.compute(scores) or 0) > limit:
            found[f"{prefix}blown"] = f"The {name}{of} has blown up to {value:,.2f}. {CURE}"
        elif len(scores.values) > 1 and np.ptp(scores.values) < 1e-6:
            found[f"{prefix}constant"] = (
                f"Every row gets the same score{of}, so the model tells none apart. Its units may "
                "have died of too high a rate, or these rows have only values that it never saw."
            )
    return found


def _prefix(label: LabelColumn, labels: Sequence[LabelColumn]) -> str:
    return f"{label.name}/" if len(labels) > 1 else ""


def _scores(prefix: str, rows: Rows) -> Scores:
    values = rows.get(f"{prefix}logits", rows.get(f"{prefix}predictions"))
    weights, groups = rows.get(f"{prefix}weights"), rows.get("groups")
    return Scores.of(values, rows[f"{prefix}labels"], weights, groups)


def _of_label(compute: Callable[[Scores], float | None], prefix: str, rows: Rows) -> float | None:
    scores = _scores(prefix, rows)
    return compute(scores) if scores.weights.size else None
