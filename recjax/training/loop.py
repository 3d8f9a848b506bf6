"""A whole run: from data and a config to a work folder."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.config.run import RunConfig
from recjax.data import Loader, PreparedData, prepare
from recjax.errors import InputError
from recjax.pipeline.transfer import host_rows
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.tasks.metrics import Metrics, auc, compute_metrics
from recjax.training.evaluation import score
from recjax.training.interruption import Interruption
from recjax.training.meter import Meter
from recjax.training.observers import Observer
from recjax.training.report import Report
from recjax.training.report.metrics_files import MetricsFiles
from recjax.training.resume.best import Best
from recjax.training.resume.description import Progress
from recjax.training.resume.saver import Saver
from recjax.training.resume.start import check_model, check_start, start, warn_of_idle_steps
from recjax.training.run_pipeline import RunPipeline
from recjax.training.stall import StallWatch
from recjax.training.state import Blueprint
from recjax.training.workdir import Workdir


def train(
    config: RunConfig,
    data: Any,
    workdir: str | os.PathLike[str],
    *,
    observers: Sequence[Observer] = (),
    stall_timeout_s: float = 900,
    show_progress: bool = False,
    save: bool = True,
) -> dict[str, Any]:
    """Trains, evaluates and saves a model on all devices. Call it on every host.

    Args:
        config: From `load_config`.
        data: A raw file, folder or glob, the output of `preprocess`, a data frame, `synthetic`,
            or data that is already prepared.
        workdir: The folder for the run's files. If it holds a checkpoint, the run resumes.
        observers: They hear of the run's progress.
        stall_timeout_s: With several hosts, the process ends after this long without progress.
        show_progress: Shows the bars of preprocessing on standard error.
        save: If false, no checkpoint is written.

    Returns:
        What it writes to `result.json`.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
        SystemExit: With status 143 after SIGTERM, likewise.
    """
    folder = Workdir(workdir)
    with contextlib.ExitStack() as stack:
        check_lease = stack.enter_context(folder.held())
        check_start(folder, config)
        data = _prepared(config, data, folder, show_progress and is_first_host())
        check_agreement(config=repr(config), data=data.fingerprint)
        blueprint = Blueprint(config, data.features, data.num_dense)
        state, progress, warm_start = start(folder, blueprint, data)
        check_lease()
        folder.describe(blueprint, data.transform)

        seed = config.seed if config.data.shuffle else None
        loader = stack.enter_context(Loader(data.train, config.train.batch_size, seed=seed))
        last_step = config.train.steps
        if last_step is None:
            last_step = config.train.epochs * loader.steps_per_epoch
        eval_steps = {step for each in observers for step in each.eval_steps(last_step)}
        if is_first_host():
            warn_of_idle_steps(config, state.step, last_step)
            observers = [*observers, MetricsFiles(folder), Report(folder, config)]
        else:
            observers = []
        for observer in observers:
            stack.callback(observer.close)
            if warm_start:
                observer.on_warm_start(warm_start)
            observer.on_start(state, data, state.step, last_step)
        run = _Run(
            config,
            data,
            folder,
            check_lease,
            loader,
            observers,
            progress,
            stack.enter_context(contextlib.closing(RunPipeline(state, config))),
            stack.enter_context(StallWatch(stall_timeout_s)),
            stack.enter_context(Interruption()),
            stack.enter_context(Saver(folder.checkpoints, blueprint, data.transform))
            if save
            else None,
        )
        result = run.to_end(last_step, eval_steps)
        folder.write_json(folder.result.name, result)
    return result


def _prepared(config: RunConfig, data: Any, folder: Workdir, show_progress: bool) -> PreparedData:
    if not isinstance(data, PreparedData):
        check_model(config)
        data = prepare(
            config.data,
            data,
            folder.data_cache,
            seed=config.seed,
            raw_keys=config.embeddings.raw_keys,
            show_progress=show_progress,
        )
    if data.eval is None and (config.eval.every or config.checkpoint.best_metric):
        key = "eval.every" if config.eval.every else "checkpoint.best_metric"
        cure = "data.synthetic.eval_rows" if data.transform is None else "data.eval_fraction"
        raise InputError(f"{key} is set, but no rows are held out. Set {cure}.")
    return data


@dataclasses.dataclass
class _Run:
    """A checkpoint that is due comes before its step's evaluation, which it then owes.

    So its writing overlaps the evaluation, and an evaluation that fails loses no training.
    """

    config: RunConfig
    data: PreparedData
    folder: Workdir
    check_lease: Callable[[], None]
    loader: Loader
    observers: Sequence[Observer]
    progress: Progress
    pipeline: RunPipeline
    watch: StallWatch
    interruption: Interruption
    saver: Saver | None

    def __post_init__(self) -> None:
        self._step, self._meter = self.pipeline.state.step, Meter(self.progress.totals)
        self._saved_step = max(self.folder.steps(), default=None)
        self._saved_time = time.monotonic()
        metric, self._best = self.config.checkpoint.best_metric, self.progress.best
        if self._best is None or self._best.metric != metric:
            self._best = Best(metric) if metric else None

    def to_end(self, last_step: int, eval_steps: Collection[int]) -> dict[str, Any]:
        every, evaluates = self.config.eval.every, self.progress.owes_evaluation
        while True:
            if evaluates or self._step >= last_step:
                metrics = self._evaluate()
                if self._step >= last_step or self._stops_early():
                    break
                if self._best and self._best.step == self._step:
                    self._save(owes_evaluation=False)
            if is_first_host():
                self.folder.result.remove()
            limit = min([last_step, *(each for each in eval_steps if each > self._step)])
            stop = _next_due(self._step, limit, every)
            self._train(stop, save_last=stop == last_step)
            evaluates = True
        self._save(owes_evaluation=True, is_final=True)
        if self.saver:
            self.saver.wait()
            self.saver.prune(self._best.step if self._best else None)
        result = {
            "steps": self._step,
            "train_loss": self._meter.totals.last_loss,
            **metrics,
            "samples_per_second": self._meter.samples_per_second,
            "synthetic": self.data.transform is None,
            "stopped_early": self._step < last_step,
        }
        if best := self._best:
            result |= {"best_step": best.step, f"best_{best.metric}": best.value}
        return result

    def _train(self, stop: int, *, save_last: bool) -> None:
        """Takes the steps up to `stop`, where an evaluation is due, and waits for them."""
        settings, checkpoint = self.config.train, self.config.checkpoint
        embed = self.pipeline.state.embed
        # The steps in flight that get a log line, with the tables' statistics as of that step.
        logs: dict[int, dict[str, float]] = {}
        rows = host_rows(settings.batch_size, embed.mesh, settings.microbatches)
        batches: Iterator[Any] = self.loader.batches(self._step, stop, *rows)
        groups, ahead = (self._groups(self._step, stop) for _ in range(2))
        if self.pipeline.group_size > 1:
            batches = ([self.loader.batch(step, *rows) for step in group] for group in ahead)
        self.interruption.change_pace()
        self._meter.resume()
        for group in groups:
            result = self.pipeline.progress(batches)
            num_rows = {step + 1: self.loader.num_real_rows(step) for step in group}
            self._step = group.stop

            is_last = self._step == stop
            minutes = (time.monotonic() - self._saved_time) / 60
            saves = self.interruption.poll(result, 0 < checkpoint.every_minutes <= minutes)
            saves |= _is_due(self._step, checkpoint.every) or (is_last and save_last)
            waits = saves or is_last or bool(self.interruption.signal)
            if is_last or _is_due(self._step, settings.log_every):
                logs[self._step] = self.pipeline.stats() if embed.dynamic else {}
            for step in self._meter.add(num_rows, result, wait=waits):
                self._tell(step, logs.pop(step, None))
            self._leave_if_interrupted(owes_evaluation=is_last)
            if saves:
                self._save(owes_evaluation=is_last, is_final=is_last and save_last)
                self._meter.resume()

    def _groups(self, first: int, stop: int) -> Iterator[range]:
        """Yields the batches of each dispatch. One ends wherever a log line or a save is due."""
        intervals = self.config.train.log_every, self.config.checkpoint.every
        size = 1  # The first may compile, and is then left out of the timing.
        while first < stop:
            end = _next_due(first, min(stop, first + size), *intervals)
            yield range(first, end)
            first, size = end, self.pipeline.group_size

    def _tell(self, step: int, stats: dict[str, float] | None) -> None:
        self.watch.tick()
        if self.saver:
            self.saver.check()
        meter = self._meter
        means = None if stats is None else meter.take_means() | stats
        for observer in self.observers:
            observer.on_step(step, meter.totals.last_loss or 0.0, meter.samples_per_second)
            if means:
                observer.on_log(step, means)

    def _save(self, *, owes_evaluation: bool, is_final: bool = False) -> None:
        self._saved_time = time.monotonic()
        if self.saver is None or self._saved_step == self._step:
            return
        self.saver.wait()
        self.watch.tick()
        self.check_lease()
        for observer in self.observers:
            observer.on_save(self._step)
        totals = dataclasses.replace(self._meter.totals)
        progress = Progress(self.data.fingerprint, totals, self._best, owes_evaluation)
        self.saver.save(self.pipeline.state, progress, is_final=is_final)
        self._saved_step = self._step
        self.watch.tick()

    def _leave_if_interrupted(self, *, owes_evaluation: bool) -> None:
        if not self.interruption.signal:
            return
        self._save(owes_evaluation=owes_evaluation, is_final=True)
        if self.saver:
            self.saver.wait()
            for observer in self.observers:
                observer.on_interrupt(self._step)
        self.interruption.exit()

    def _evaluate(self) -> dict[str, Any]:
        if self.data.eval is None:
            return {field.name: None for field in dataclasses.fields(Metrics)} | {"eval_rows": 0}

        def on_batch(running: Any) -> None:
            self.watch.tick()
            self.interruption.poll(running)
            self._leave_if_interrupted(owes_evaluation=True)

        settings = self.config.eval
        rows = self.data.eval.head(settings.max_rows or self.data.eval.num_rows)
        self.interruption.change_pace()
        logits, labels = score(
            self.pipeline, rows, self.config, max_batches=settings.max_batches, on_batch=on_batch
        )
        metrics = compute_metrics(logits, labels)
        self._best = self._best and self._best.after(self._step, vars(metrics))
        for observer in self.observers:
            observer.on_scores(self._step, logits, labels)
            observer.on_eval(self._step, metrics)
        if (truth := self.data.true_probabilities) is None:
            return vars(metrics)
        return vars(metrics) | {"best_possible_auc": auc(truth[: len(labels)], labels >= 0.5)}

    def _stops_early(self) -> bool:
        patience = self.config.checkpoint.patience
        if self._best and patience and self._best.num_since >= patience:
            return True
        wish = any(observer.should_stop() for observer in self.observers)
        if jax.process_count() == 1:
            return wish
        return bool(multihost_utils.broadcast_one_to_all(np.int32(wish)))


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _next_due(step: int, limit: int, *intervals: int) -> int:
    """Returns the first step after `step` at which an interval is due, or `limit` if sooner."""
    return min([limit, *(step + every - step % every for every in intervals if every)])
