"""Scores a model on every row of a data set."""

import logging
import math
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from recjax.data import Dataset, Loader, encode_dataset, prepare
from recjax.errors import InputError
from recjax.pipeline.pipeline import Pipeline
from recjax.pipeline.transfer import host_rows
from recjax.tasks.metrics import Metrics, check_finite
from recjax.tasks.rehearsal import explained
from recjax.tasks.task import Rows, Task
from recjax.training.resume.trained_run import load_run
from recjax.training.step import CompiledSteps
from recjax.training.workdir import Step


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
    with Loader(dataset, batch_size) as loader:
        num_batches = min(loader.steps_per_epoch, max_batches or loader.steps_per_epoch)
        for index, batch in enumerate(loader.batches(0, num_batches, start, stop)):
            batch = steps.sampled(batch, None, index * batch_size + start)
            if jax.process_count() > 1:  # One program's collectives at a time.
                jax.block_until_ready(results[-1:])
            results.append(steps.eval(pipeline.put(batch)))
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


def measure(task: Task, rows: Rows | None) -> Metrics:
    """Returns the task's metrics of the collected rows. Without rows, all are undefined."""
    figures = {}
    for name, metric in task.metrics().items():
        with explained():
            value = None if rows is None else metric.compute(rows)
            figures[name] = None if value is None or math.isnan(value) else float(value)
    return Metrics.of(figures, 0 if rows is None else len(next(iter(rows.values()))))


def evaluate(
    workdir: str | os.PathLike[str],
    data: Any,
    *,
    step: Step = None,
    model: Any = None,
    task: Any = None,
) -> Metrics:
    """Returns the metrics of a trained model on every row of `data`.

    Args:
        workdir: The work folder of a run.
        data: Raw files or a data frame, of which all rows count, even those that were trained on;
            the output of `preprocess`, whose held-out rows are taken; or `synthetic`, for the
            held-out rows of a run on generated data.
        step: The checkpoint: a number or `"best"`; by default the latest.
        model: What `train` was given in another process, if that cannot be imported; like `task`.
    """
    run = load_run(workdir, step=step, model=model, task=task)
    config = run.blueprint.config
    with tempfile.TemporaryDirectory() as cache_dir:
        if (run.transform is None) != (isinstance(data, str) and data == "synthetic"):
            kind, cure = "real", "a file of such rows"
            if run.transform is None:
                kind, cure = "synthetic", "--data=synthetic"
            raise InputError(f"The run in {workdir} was trained on {kind} data, so give {cure}.")
        if run.transform is None:
            raw_keys = config.embeddings.raw_keys
            prepared = prepare(config.data, data, cache_dir, seed=config.seed, raw_keys=raw_keys)
            dataset = prepared.eval or prepared.train
        else:
            dataset = encode_dataset(
                run.transform, data, cache_dir, skip_bad_rows=config.data.skip_bad_rows
            )
            if dataset.num_skipped:
                logging.getLogger(__name__).warning("Skipped %d bad row(s).", dataset.num_skipped)
        steps = CompiledSteps(run.state, config)
        with steps.pipeline() as pipeline:
            return measure(steps.task, collect(steps, pipeline, dataset))
