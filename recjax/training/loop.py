"""A whole run: from data and a config to a work folder."""

import contextlib
import dataclasses
import os
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import Any

from flax import nnx

from recjax.config.run import RunConfig
from recjax.data import Dataset, Loader, PreparedData, Transform, prepare
from recjax.errors import InputError
from recjax.pipeline.pipeline import Pipeline
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.storage import Path
from recjax.tasks.task import Rows, Task
from recjax.training.evaluation.health import Health
from recjax.training.evaluation.scoring import collect
from recjax.training.evaluation.validation import Validation, check_held_out
from recjax.training.interruption import Interruption
from recjax.training.meter import Meter
from recjax.training.observers import Observer
from recjax.training.report import Report
from recjax.training.report.metrics_files import MetricsFiles
from recjax.training.resume import chain, continuing, restoring
from recjax.training.resume.description import Progress
from recjax.training.resume.saver import Saver
from recjax.training.resume.start import check_model, check_start, last_step_of, start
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
    data_cache: str | os.PathLike[str] | None = None,
    continue_from: str | os.PathLike[str] | None = None,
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
        data_cache: Where raw data is preprocessed to, in place of the work folder's `data/`. Runs
            that name the same folder preprocess once.
        continue_from: The work folder of an earlier run, which stays as it is. This run takes over
            its whole state, and trains on all of `data`.

    Returns:
        What it writes to `result.json`.

    Raises:
        KeyboardInterrupt: After Ctrl-C, once the run is saved.
        SystemExit: With status 143 after SIGTERM, likewise.
    """
    if not isinstance(config, RunConfig):
        raise InputError(f"train takes what recjax.load_config returns; got {config!r}.")
    config, folder = config.with_classes(model, task), Workdir(workdir)
    parent = continuing.find_parent(folder, config, continue_from)
    with contextlib.ExitStack() as stack:
        watch = stack.enter_context(StallWatch(stall_timeout_s))
        check_lease = stack.enter_context(folder.held())
        check_start(folder, config, is_continued=parent is not None)
        earlier = continuing.earlier_transform(folder, parent)
        watch.begin("preparing the data")
        source = None if isinstance(data, PreparedData) else data
        cache = Path(data_cache or folder.data_cache)
        show_progress = show_progress and is_first_host()
        data = _prepared(config, data, folder, cache, watch, show_progress, earlier)
        check_agreement(config=repr(config), data=data.fingerprint)
        blueprint = Blueprint(config, data.features, data.num_dense)
        watch.begin("creating or restoring the model")
        state, progress, warm_start = start(folder, blueprint, data, parent, watch.tick)
        validation = Validation(config, data, source, folder, progress.best)
        check_lease()
        folder.describe(blueprint, data.transform, earlier)

        seed = config.seed if config.data.shuffle else None
        loader = stack.enter_context(Loader(data.train, config.train.batch_size, seed=seed))
        last_step = last_step_of(folder, config, data, progress, state.step, loader.steps_per_epoch)
        eval_steps = {step for each in observers for step in each.eval_steps(last_step)}
        if is_first_host():
            observers = [*observers, MetricsFiles(folder), Report(folder, config), Health()]
        else:
            observers = []
        for observer in observers:
            stack.callback(observer.close)
            if warm_start:
                observer.on_warm_start(warm_start)
            if progress.chain:
                observer.on_continue(progress.chain)
            observer.on_start(state, data, state.step, last_step)
        steps = CompiledSteps(state, config, data.transform)
        watch.begin("training")
        run = _Run(
            config,
            data,
            folder,
            check_lease,
            loader,
            observers,
            progress,
            validation,
            steps,
            stack.enter_context(steps.pipeline()),
            watch,
            stack.enter_context(Interruption()),
            stack.enter_context(Saver(folder.checkpoints, blueprint, data.transform))
            if save
            else None,
        )
        result = run.to_end(last_step, eval_steps) | chain.outcome(progress.chain)
        folder.write_json(folder.result.name, result)
    return result


def _prepared(
    config: RunConfig,
    data: Any,
    folder: Workdir,
    cache: Path,
    watch: StallWatch,
    show_progress: bool,
    earlier: Transform | None,
) -> PreparedData:
    if not isinstance(data, PreparedData):
        check_model(config)
        data = prepare(
            config.data,
            data,
            cache,
            seed=config.seed,
            raw_keys=config.embeddings.raw_keys,
            key_rules=folder.key_rules(),
            show_progress=show_progress,
            on_progress=watch.tick,
            continue_from=earlier,
        )
    check_held_out(config, data)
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
    validation: Validation
    steps: CompiledSteps
    pipeline: Pipeline
    watch: StallWatch
    interruption: Interruption
    saver: Saver | None

    def __post_init__(self) -> None:
        self._step, self._meter = self.steps.state.step, Meter(self.progress.totals)
        self._saved_step = max(self.folder.steps(), default=None)
        self._saved_time = time.monotonic()
        settings, self._first_step = self.config.eval, self.progress.first_step
        # Steps between evaluations, each with the step from which they are counted.
        epochs = settings.every_epochs * self.loader.steps_per_epoch
        self._intervals = (settings.every, 0), (epochs, self._first_step)

    def to_end(self, last_step: int, eval_steps: Collection[int]) -> dict[str, Any]:
        validation, evaluates = self.validation, self.progress.owes_evaluation
        while True:
            if evaluates or self._step >= last_step:
                figures, ends = validation.evaluate(
                    self._step,
                    self._collect,
                    self.observers,
                    is_last=self._step >= last_step,
                    is_scheduled=any(
                        _is_due(self._step - at, each) for each, at in self._intervals
                    ),
                )
                if ends:
                    break
                if validation.best and validation.best.step == self._step:
                    self._save(owes_evaluation=False)
            if is_first_host():
                self.folder.result.remove()
            limit = min([last_step, *(each for each in eval_steps if each > self._step)])
            stop = min(at + _next_due(self._step - at, limit - at, n) for n, at in self._intervals)
            self.steps.rate_scale = validation.rate_scale
            self._train(stop, save_last=stop == last_step)
            evaluates = True
        self._save(owes_evaluation=True, is_final=True)
        if self.saver:
            self.saver.wait()
            self.saver.prune(validation.best.step if validation.best else None)
        return {
            "steps": self._step,
            "train_loss": self._meter.totals.last_loss,
            **(figures if self.data.test is None else self._test(figures)),
            "samples_per_second": self._meter.samples_per_second,
            "synthetic": self.data.transform is None,
            "stopped_early": self._step < last_step,
            **validation.outcome(),
        }

    def _train(self, stop: int, *, save_last: bool) -> None:
        """Takes the steps up to `stop`, where an evaluation is due, and waits for them."""
        settings, checkpoint, first = self.config.train, self.config.checkpoint, self._first_step
        # The steps in flight that get a log line, with the tables' statistics as of that step.
        logs: dict[int, dict[str, float]] = {}
        groups, ahead = (self._groups(self._step, stop) for _ in range(2))
        batches = self.pipeline.batches(map(self._read, ahead))
        self.interruption.change_pace()
        self._meter.resume()
        for group, batch in zip(groups, batches, strict=False):
            result = self.steps.train(batch)
            num_rows = {step + 1: self.loader.num_real_rows(step - first) for step in group}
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
        rows, first = self.steps.rows, self._first_step
        batches = [self.steps.sampled(self.loader.batch(at - first, *rows), at) for at in group]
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
        best, links = self.validation.best, self.progress.chain
        progress = Progress(self.data.fingerprint, totals, best, owes_evaluation, links)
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

    def _test(self, figures: dict[str, Any]) -> dict[str, Any]:
        """Scores the test rows at the best step if that was saved, and else at the last."""
        step, best = self._step, self.validation.best
        if self.saver and best and best.step is not None and best.step != step:
            step = best.step
            restoring.restore_into(self.steps.state, self.folder.checkpoint(step))
            figures = self.validation.again(self._collect)
        return self.validation.test(step, self._collect, self.observers) | {"validation": figures}

    def _collect(self, rows: Dataset, max_batches: int | None) -> Rows:
        def on_batch(running: Any) -> None:
            self.watch.tick()
            self.interruption.poll(running)
            self._leave_if_interrupted(owes_evaluation=True)

        self.interruption.change_pace()
        return collect(self.steps, self.pipeline, rows, max_batches=max_batches, on_batch=on_batch)


def _is_due(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _next_due(step: int, limit: int, *intervals: int) -> int:
    """Returns the first step after `step` at which an interval is due, or `limit` if sooner."""
    return min([limit, *(step + every - step % every for every in intervals if every)])
