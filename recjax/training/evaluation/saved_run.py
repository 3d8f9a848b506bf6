"""Evaluates a checkpoint on any rows."""

import contextlib
import dataclasses
import functools
import logging
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

from recjax.data import Dataset, PreparedData, encode_dataset, load_preprocessed, prepare
from recjax.data.sources import discovery
from recjax.errors import InputError
from recjax.sharding.hosts import is_first_host
from recjax.tasks.label_metrics import troubles
from recjax.tasks.metrics import Metrics
from recjax.tasks.task import Rows
from recjax.training.evaluation import slices
from recjax.training.evaluation.importance import importances
from recjax.training.evaluation.overlap import trained_share
from recjax.training.evaluation.scoring import collect, measure
from recjax.training.resume.trained_run import TrainedRun, load_run
from recjax.training.step import CompiledSteps
from recjax.training.workdir import Step, Workdir

_LOG = logging.getLogger(__name__)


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
    with open_scorer(workdir, data, step=step, model=model, task=task) as scorer:
        return scorer.metrics()


def feature_importance(
    workdir: str | os.PathLike[str],
    data: Any,
    *,
    step: Step = None,
    model: Any = None,
    task: Any = None,
) -> dict[str, dict[str, float | None]]:
    """Returns, by feature or dense column, how much worse each metric is with that one shuffled.

    The most important come first. The arguments are those of `evaluate`.
    """
    with open_scorer(workdir, data, step=step, model=model, task=task) as scorer:
        return scorer.importance()


@dataclasses.dataclass(frozen=True)
class Scorer:
    """A checkpoint with its compiled step, and the encoded rows of `source`."""

    run: TrainedRun
    source: Any
    dataset: Dataset
    collect: Callable[[Dataset], Rows]

    def metrics(self) -> Metrics:
        config, rows = self.run.blueprint.config, self.collect(self.dataset)
        for trouble in troubles(rows).values() if is_first_host() else ():
            _LOG.warning("%s", trouble)
        chosen = slices.choose(config.eval.slices, self.dataset, self.run.transform, self.source)
        return measure(config.metrics(), rows, slices.members(chosen, self.dataset))

    def importance(self) -> dict[str, dict[str, float | None]]:
        config, transform = self.run.blueprint.config, self.run.transform
        if not (metrics := config.metrics()):
            raise InputError("The task has no metrics, so no feature's worth can be measured.")
        schema = transform.schema if transform else config.data.schema()
        found = importances(self.collect, metrics, self.dataset, schema)
        best = config.checkpoint.best_metric
        first = best if best in metrics else next(iter(metrics))
        ranked = sorted(found.items(), key=lambda item: -(item[1][first] or 0))
        return {name: {first: losses[first]} | losses for name, losses in ranked}


@contextlib.contextmanager
def open_scorer(workdir: str | os.PathLike[str], data: Any, **checkpoint: Any) -> Iterator[Scorer]:
    """Opens a checkpoint and encodes `data`, as `evaluate` describes."""
    run = load_run(workdir, **checkpoint)
    config = run.blueprint.config
    with tempfile.TemporaryDirectory() as cache_dir:
        if (run.transform is None) != (isinstance(data, str) and data == "synthetic"):
            kind, cure = "real", "a file of such rows"
            if run.transform is None:
                kind, cure = "synthetic", "--data=synthetic"
            raise InputError(f"The run in {workdir} was trained on {kind} data, so give {cure}.")
        prepared: PreparedData | None
        if run.transform is None:
            raw_keys = config.embeddings.raw_keys
            prepared = prepare(config.data, data, cache_dir, seed=config.seed, raw_keys=raw_keys)
            dataset = prepared.eval or prepared.train
        else:
            dataset = encode_dataset(
                run.transform, data, cache_dir, skip_bad_rows=config.data.skip_bad_rows
            )
            if not dataset.num_rows:
                raise InputError(
                    "No row has the earlier events that data.history asks for. Give a log that "
                    "has each user's earlier events too."
                )
            if dataset.num_skipped:
                _LOG.warning("Skipped %d bad row(s).", dataset.num_skipped)
            prepared = load_preprocessed(data) if discovery.is_preprocessed(data) else None
        if is_first_host() and prepared is None:
            _warn_of_trained_rows(Workdir(workdir), dataset)
        elif is_first_host() and prepared and not (prepared.eval or prepared.test):
            _LOG.warning("No rows are held out, so this scores the rows that were trained on.")
        steps = CompiledSteps(run.state, config, run.transform)
        with steps.pipeline() as pipeline:
            yield Scorer(run, data, dataset, functools.partial(collect, steps, pipeline))


def _warn_of_trained_rows(folder: Workdir, dataset: Dataset) -> None:
    try:
        share = trained_share(dataset, load_preprocessed(folder.data_cache))
    except (InputError, FileNotFoundError):  # The run's rows are kept elsewhere, or are gone.
        share = None
    cure = "The run's result.json has the figures of its held-out rows."
    if share is None:
        _LOG.warning("Every row counts here, also any that the model was trained on. %s", cure)
    elif share >= 0.1:
        message = "About %.0f%% of these rows were trained on, so the figures flatter the model. %s"
        _LOG.warning(message, 100 * share, cure)
