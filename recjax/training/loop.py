"""A whole run: from data and a config to a work folder."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

import jax
import numpy as np
from flax import nnx
from jax.experimental import multihost_utils

from recjax.config.run import RunConfig
from recjax.data import Dataset, Loader, PreparedData, prepare
from recjax.errors import InputError
from recjax.pipeline.pipeline import Pipeline
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.tasks.metrics import best_possible
from recjax.tasks.task import Rows, Task
from recjax.training.evaluation import collect, measure
from recjax.training.interruption import Interruption
from recjax.training.meter import Meter
from recjax.training.observers import Observer
from recjax.training.report import Report
from recjax.training.report.metrics_files import MetricsFiles
from recjax.training.resume import restoring
from recjax.training.resume.best import Best, Cuts
from recjax.training.resume.description import Progress
from recjax.training.resume.saver import Saver
from recjax.training.resume.start import check_model, check_start, start, warn_of_idle_steps
from recjax.training.stall import StallWatch
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps
from recjax.training.workdir import Workdir


def train(
    config: RunConfig,
    data: Any,
    workdir: str | os.PathLike[str],
    *,
    model: type[nnx.Module] | nnx.Module | None = None,
    task: type[Task] | Task | None = None,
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
        model: A class or an instance in place of `model.kind`, such as one from a notebook.
        task: The same for `task.kind`.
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
    if not isinstance(config, RunConfig):
        raise InputError(f"train takes what recjax.load_config returns; got {config!r}.")
    config, folder = config.with_classes(model, task), Workdir(workdir)
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(StallWatch(stall_timeout_s))
        check_lease = stack.enter_context(folder.held())
        check_start(folder, config)
        watch.begin("preparing the data")
        data = _prepared(config, data, folder, watch, show_progress and is_first_host())
        check_agreement(config=repr(config), data=data.fingerprint)
        blueprint = Blueprint(config, data.features, data.num_dense)
        watch.begin("creating or restoring the model")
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
        steps = CompiledSteps(state, config)
        watch.begin("training")
        run = _Run(
            config,
            data,
            folder,
            check_lease,
            loader,
            observers,
            progress,
            steps,
            stack.enter_context(steps.pipeline()),
            watch,
            stack.enter_context(Interruption()),
            stack.enter_context(Saver(folder.checkpoints, blueprint, data.transform))
            if save
            else None,
        )
        result = run.to_end(last_step, eval_steps)
        folder.write_json(folder.result.name, result)
    return result


def _prepared(
    config: RunConfig, data: Any, folder: Workdir, watch: StallWatch, show_progress: bool
) -> PreparedData:
    if not isinstance(data, PreparedData):
        check_model(config)
        data = prepare(
            config.data,
            data,
            folder.data_cache,
            seed=config.seed,
            raw_keys=config.embeddings.raw_keys,
            key_rules=folder.key_rules(),
            show_progress=show_progress,
            on_progress=watch.tick,
        )
    asking = {
        "eval.every": config.eval.every,
        "eval.every_epochs": config.eval.every_epochs,
        "checkpoint.best_metric": config.checkpoint.best_metric,
    }
    if data.eval is None and (key := next(filter(asking.get, asking), None)):
        cure = "data.synthetic.eval_rows" if data.transform is None else "data.eval_fraction"
        raise InputError(f"{key} is set, but no rows are held out. Set {cure}.")
    return data


@dataclasses.dataclass
class _Run:
    """Alternates training and evaluation, and saves checkpoints when they are due.

    When a step has both a checkpoint and an evaluation, the checkpoint is taken first and records
    that the evaluation is still to do. So its writing overlaps the evaluation, and an evaluation
    that fails loses no training.
    """

    config: RunConfig
    data: PreparedData
    folder: Workdir
    check_lease: Callable[[], None]
    loader: Loader
    observers: Sequence[Observer]
    progress: Progress
    steps: CompiledSteps
    pipeline: Pipeline
    watch: StallWatch
    interruption: Interruption
    saver: Saver | None

    def __post_init__(self) -> None:
        self._step, self._meter = self.steps.state.step, Meter(self.progress.totals)
        self._saved_step = max(self.folder.steps(), default=None)
        self._saved_time = time.monotonic()
        metric, self._best = self.config.checkpoint.best_metric, self.progress.best
        if metric is None:
            self._best = None
        elif self._best is None or self._best.metric != metric:
            higher = self.steps.task.metrics()[metric].higher_is_better
            cuts = self._best.cuts if self._best else Cuts()
            self._best = Best(metric, higher_is_better=higher, cuts=Cuts(cuts.count, cuts.scale))
        self.steps.rate_scale = self._best.cuts.scale if self._best else 1.0
        settings = self.config.eval
        self._intervals = settings.every, settings.every_epochs * self.loader.steps_per_epoch

    def to_end(self, last_step: int, eval_steps: Collection[int]) -> dict[str, Any]:
        evaluates = self.progress.owes_evaluation
        while True:
            if evaluates or self._step >= last_step:
                metrics = self._evaluate()
                if self._step >= last_step or self._stops_early():
                    break
                self._cut_if_stalled(metrics)
                if self._best and self._best.step == self._step:
                    self._save(owes_evaluation=False)
            if is_first_host():
                self.folder.result.remove()
            limit = min([last_step, *(each for each in eval_steps if each > self._step)])
            stop = _next_due(self._step, limit, *self._intervals)
            self._train(stop, save_last=stop == last_step)
            evaluates = True
        self._save(owes_evaluation=True, is_final=True)
        if self.saver:
            self.saver.wait()
            self.saver.prune(self._best.step if self._best else None)
        result = {
            "steps": self._step,
            "train_loss": self._meter.totals.last_loss,
            **(metrics if self.data.test is None else self._test() | {"validation": metrics}),
            "samples_per_second": self._meter.samples_per_second,
            "synthetic": self.data.transform is None,
            "stopped_early": self._step < last_step,
        }
        if best := self._best:
            result |= {"best_step": best.step, f"best_{best.metric}": best.value}
            if self.config.schedule.cut_factor:
                result["rate_cuts"] = best.cuts.count
        return result

    def _train(self, stop: int, *, save_last: bool) -> None:
        """Takes the steps up to `stop`, where an evaluation is due, and waits for them."""
        settings, checkpoint = self.config.train, self.config.checkpoint
        # The steps in flight that get a log line, with the tables' statistics as of that step.
        logs: dict[int, dict[str, float]] = {}
        groups, ahead = (self._groups(self._step, stop) for _ in range(2))
        batches = self.pipeline.batches(map(self._read, ahead))
        self.interruption.change_pace()
        self._meter.resume()
        for group, batch in zip(groups, batches, strict=False):
            result = self.steps.train(batch)
            num_rows = {step + 1: self.loader.num_real_rows(step) for step in group}
            self._step = group.stop

            is_last = self._step == stop
            minutes = (time.monotonic() - self._saved_time) / 60
            saves = self.interruption.poll(result, 0 < checkpoint.every_minutes <= minutes)
            saves |= _is_due(self._step, checkpoint.every) or (is_last and save_last)
            waits = saves or is_last or bool(self.interruption.signal)
            if is_last or _is_due(self._step, settings.log_every):
                logs[self._step] = self.pipeline.stats() if self.steps.state.embed.dynamic else {}
            for step in self._meter.add(num_rows, result, wait=waits):
                self._tell(step, logs.pop(step, None))
            self._leave_if_interrupted(owes_evaluation=is_last)
            if saves:
                self._save(owes_evaluation=is_last, is_final=is_last and save_last)
                self._meter.resume()

    def _read(self, group: range) -> Any:
        """Returns this host's rows of a dispatch. The pipeline's thread calls it."""
        rows = self.steps.rows
        batches = [self.steps.sampled(self.loader.batch(step, *rows), step) for step in group]
        return batches if self.steps.group_size > 1 else batches[0]

    def _groups(self, first: int, stop: int) -> Iterator[range]:
        """Yields the batches of each dispatch. One ends wherever a log line or a save is due."""
        intervals = self.config.train.log_every, self.config.checkpoint.every
        size = 1  # The first may compile, and is then left out of the timing.
        while first < stop:
            end = _next_due(first, min(stop, first + size), *intervals)
            yield range(first, end)
            first, size = end, self.steps.group_size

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
        self.saver.save(self.steps.state, progress, is_final=is_final)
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
        task, settings = self.steps.task, self.config.eval
        if (held_out := self.data.eval) is None:
            return vars(measure(task, None))
        held_out = held_out.head(settings.max_rows or held_out.num_rows)
        metrics = measure(task, rows := self._collect(held_out, settings.max_batches))
        self._best = self._best and self._best.after(self._step, vars(metrics))
        for observer in self.observers:
            observer.on_rows(self._step, rows)
            observer.on_eval(self._step, metrics)
        return vars(metrics) | best_possible(self.data.true_probabilities, rows)

    def _cut_if_stalled(self, metrics: dict[str, Any]) -> None:
        if not (best := self._best) or not any(_is_due(self._step, x) for x in self._intervals):
            return
        cuts = best.cuts.after(self._step, best.score(metrics[best.metric]), self.config.schedule)
        self._best, self.steps.rate_scale = dataclasses.replace(best, cuts=cuts), cuts.scale
        for observer in self.observers if cuts.count > best.cuts.count else ():
            observer.on_rate_cut(self._step, cuts.scale)

    def _test(self) -> dict[str, Any]:
        """Scores the test rows at the best step if that was saved, and else at the last."""
        assert self.data.test is not None
        step = self._step
        if self.saver and self._best and self._best.step not in (None, step):
            step = self._best.step or 0
            restoring.restore_into(self.steps.state, self.folder.checkpoint(step))
        metrics = measure(self.steps.task, self._collect(self.data.test))
        for observer in self.observers:
            observer.on_test(step, metrics)
        return vars(metrics) | {"test_step": step}

    def _collect(self, rows: Dataset, max_batches: int | None = None) -> Rows:
        def on_batch(running: Any) -> None:
            self.watch.tick()
            self.interruption.poll(running)
            self._leave_if_interrupted(owes_evaluation=True)

        self.interruption.change_pace()
        return collect(self.steps, self.pipeline, rows, max_batches=max_batches, on_batch=on_batch)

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
