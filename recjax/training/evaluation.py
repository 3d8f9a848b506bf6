"""Scores a model on every row of a data set."""

import contextlib
import logging
import os
import tempfile
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from recjax.config.run import RunConfig
from recjax.data import Dataset, Loader, encode_dataset, prepare
from recjax.errors import InputError
from recjax.pipeline.transfer import host_rows
from recjax.tasks.metrics import Metrics, compute_metrics
from recjax.training.resume.trained_run import load_run
from recjax.training.run_pipeline import RunPipeline
from recjax.training.workdir import Step


def score(
    pipeline: RunPipeline,
    dataset: Dataset,
    config: RunConfig,
    *,
    max_batches: int | None = None,
    on_batch: Callable[[Any], None] = lambda running: None,
) -> tuple[np.ndarray, np.ndarray]:
    """Returns the logit and the label of each row, in order, on every host."""
    batch_size = min(config.eval.batch_size or config.train.batch_size, dataset.num_rows)
    start, stop = host_rows(batch_size, pipeline.state.embed.mesh)
    results: list[Any] = []
    with Loader(dataset, batch_size) as loader:
        num_batches = min(loader.steps_per_epoch, max_batches or loader.steps_per_epoch)
        for batch in loader.batches(0, num_batches, start, stop):
            if jax.process_count() > 1:  # One program's collectives at a time.
                jax.block_until_ready(results[-1:])
            results.append(pipeline.predict(batch))
            # The batch before is fetched while this one runs.
            results[-2:-1] = jax.device_get(results[-2:-1])
            on_batch(results[-1])
    logits, labels, mask = (np.concatenate(parts) for parts in zip(*results, strict=True))
    return logits[mask], labels[mask]


def evaluate(workdir: str | os.PathLike[str], data: Any, *, step: Step = None) -> Metrics:
    """Returns the metrics of a trained model on every row of `data`.

    Args:
        workdir: The work folder of a run.
        data: Raw files or a data frame, of which all rows count, even those that were trained on;
            the output of `preprocess`, whose held-out rows are taken; or `synthetic`, for the
            held-out rows of a run on generated data.
        step: The checkpoint: a number or `"best"`; by default the latest.
    """
    run = load_run(workdir, step=step)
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
        with contextlib.closing(RunPipeline(run.state, config)) as pipeline:
            return compute_metrics(*score(pipeline, dataset, config))
