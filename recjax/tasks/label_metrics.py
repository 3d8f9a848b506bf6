"""What a task that scores labels collects of held-out rows, and its metrics for each label."""

import functools
from collections.abc import Callable, Sequence

from recjax.data import Batch
from recjax.data.schema import LabelColumn
from recjax.embeddings.bags import Array
from recjax.tasks.metrics import LABEL_METRICS, Scores
from recjax.tasks.task import Metric, Rows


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
        _prefix(label, labels) + name: Metric(
            functools.partial(_of_label, figure.compute, _prefix(label, labels)),
            figure.higher_is_better,
        )
        for label in labels
        for name, figure in LABEL_METRICS[label.kind].items()
    }


def _prefix(label: LabelColumn, labels: Sequence[LabelColumn]) -> str:
    return f"{label.name}/" if len(labels) > 1 else ""


def _of_label(compute: Callable[[Scores], float | None], prefix: str, rows: Rows) -> float | None:
    scores = rows.get(f"{prefix}logits", rows.get(f"{prefix}predictions"))
    scored = Scores.of(scores, rows[f"{prefix}labels"], rows.get(f"{prefix}weights"))
    return compute(scored) if scored.weights.size else None
