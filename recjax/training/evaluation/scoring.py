"""Scores a model on every row of a data set."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from recjax.data import Dataset, Loader
from recjax.errors import InputError
from recjax.pipeline.pipeline import Pipeline
from recjax.pipeline.transfer import host_rows
from recjax.tasks.metrics import Metrics, check_finite
from recjax.tasks.rehearsal import explained
from recjax.tasks.task import Metric, Rows
from recjax.training.evaluation.items import item_vectors
from recjax.training.step import CompiledSteps


def collect(
    steps: CompiledSteps,
    pipeline: Pipeline,
    dataset: Dataset,
    *,
    max_batches: int | None = None,
    on_batch: Callable[[Any], None] = lambda running: None,
) -> Rows:
    """Returns what the task collects of each row, in order, on every host."""
    config = steps.config
    batch_size = min(config.eval.batch_size or config.train.batch_size, dataset.num_rows)
    start, stop = host_rows(batch_size, steps.state.embed.mesh)
    results: list[Any] = []
    items = item_vectors(steps, pipeline)
    with Loader(dataset, batch_size) as loader:
        num_batches = min(loader.steps_per_epoch, max_batches or loader.steps_per_epoch)
        for index, batch in enumerate(loader.batches(0, num_batches, start, stop)):
            batch = steps.sampled(batch, None, index * batch_size + start)
            if jax.process_count() > 1:  # One program's collectives at a time.
                jax.block_until_ready(results[-1:])
            results.append(steps.eval(pipeline.put(batch), items))
            # The batch before is fetched while this one runs.
            results[-2:-1] = jax.device_get(results[-2:-1])
            on_batch(results[-1])
    padded, mask = jax.tree.map(lambda *parts: np.concatenate(parts), *results)
    rows = {name: each[mask] for name, each in padded.items()}
    for name, each in rows.items():
        check_finite("scores" if name == "logits" else f"rows of {name!r}", each)
    if "groups" in rows and rows["groups"].shape[1:] == (2,):
        rows["groups"] = rows["groups"].view(np.int64)[:, 0]
    return rows


def measure(
    metrics: Mapping[str, Metric],
    rows: Rows | None,
    slices: Iterable[tuple[str, np.ndarray]] = (),
) -> Metrics:
    """Returns the metrics of the collected rows. Without rows, all are undefined.

    Args:
        slices: Names, each with a mask over the rows, which may be longer than they are.
    """
    if rows is None:
        return Metrics.of(dict.fromkeys(metrics), 0)
    figures = {name: figure_of(metric, rows) for name, metric in metrics.items()}
    for prefix, mask in slices:
        places = np.flatnonzero(mask[: count(rows)])
        own = measure_part(metrics, rows, places) | {"eval_rows": len(places)}
        figures |= {f"{prefix}/{name}": value for name, value in own.items()}
    return Metrics.of(figures, count(rows))


def measure_part(
    metrics: Mapping[str, Metric], rows: Rows, places: np.ndarray
) -> dict[str, float | None]:
    """Returns the metrics of some rows. A task's own that fails on so few is undefined."""
    own, figures = {name: each[places] for name, each in rows.items()}, dict.fromkeys(metrics)
    with warnings.catch_warnings(action="ignore"):
        for name, metric in metrics.items():
            with contextlib.suppress(InputError):
                figures[name] = figure_of(metric, own)
    return figures


def figure_of(metric: Metric, rows: Rows) -> float | None:
    with explained():
        value = metric.compute(rows) if count(rows) else None
        return float(value) if value is not None and math.isfinite(value) else None


def count(rows: Rows) -> int:
    return len(next(iter(rows.values())))
