"""Where a run begins: at its latest checkpoint, from another run, or from nothing."""

import logging
from collections.abc import Callable

from recjax.config.loading import load_config
from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.errors import InputError
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.training.resume import changes, initial_vectors, restoring
from recjax.training.resume.continuing import Parent
from recjax.training.resume.description import Progress
from recjax.training.resume.warm_start import WarmStart, start_warm
from recjax.training.state import Blueprint, TrainState
from recjax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)


def check_start(folder: Workdir, config: RunConfig, *, is_continued: bool = False) -> None:
    """Raises what can be known without the data, which may take hours to prepare."""
    if folder.steps():
        saved = restoring.describe(path := folder.checkpoint())
        if str(saved.step) != path.name:
            raise InputError(f"{path} holds step {saved.step}. Name it so, or move it away.")
        changes.check_config(path, saved, config)
        return
    if folder.config.exists():
        try:
            load_config(folder.config)
        except InputError as error:
            raise InputError(
                f"{folder.config} is not a config of recjax, and the run would write over it. "
                "Choose another work folder."
            ) from error
    if config.checkpoint.warm_start and not is_continued:
        Workdir(config.checkpoint.warm_start).checkpoint(config.checkpoint.warm_start_step)
    if any(table.init_from for table in config.embeddings.tables.values()):
        initial_vectors.check_files(config.embeddings, _unsized(config).specs, config.data.schema())


def check_model(config: RunConfig) -> None:
    """Raises the mistakes in the task, tables and layers, which no table's size affects."""
    _unsized(config).check()


def _unsized(config: RunConfig) -> Blueprint:
    columns = config.data.schema(raw_keys=config.embeddings.raw_keys).sparse
    features = tuple(column.feature(None if column.encoding == "raw" else 1) for column in columns)
    return Blueprint(config, features, config.data.num_dense)


def last_step_of(
    folder: Workdir,
    config: RunConfig,
    data: PreparedData,
    progress: Progress,
    step: int,
    steps_per_epoch: int,
) -> int:
    """Returns where a run that is at `step` ends, and warns of idle steps and of skipped rows."""
    first, count = progress.first_step, config.train.steps
    count = config.train.epochs * steps_per_epoch if count is None else count
    last_step = first + count
    if not is_first_host():
        return last_step
    if progress.data not in (None, data.fingerprint):
        changes.warn_of_skipped_rows(folder.path, step - first, count, steps_per_epoch)
    elif progress.chain and count < steps_per_epoch:
        _LOG.warning(
            "train.steps is %s, and the new rows fill %s batches. Unset it to train on them all.",
            *(f"{count:,}", f"{steps_per_epoch:,}"),
        )
    if (zero_from := config.schedule.zero_from) and last_step > max(step, zero_from):
        _LOG.warning(
            "The learning rate is 0 from step %d on, so later steps learn nothing. Raise "
            "schedule.decay_steps, or set schedule.end_rate.",
            zero_from,
        )
    return last_step


def start(
    folder: Workdir,
    blueprint: Blueprint,
    data: PreparedData,
    parent: Parent | None,
    tick: Callable[[], None],
) -> tuple[TrainState, Progress, WarmStart | None]:
    """Returns the state to go on from, and changes no file. Call it on every host."""
    settings, steps = blueprint.config.checkpoint, folder.steps()
    check_agreement(checkpoints=str(steps))
    if steps:
        saved = restoring.describe(path := folder.checkpoint())
        changes.check_data(path, saved, data, blueprint.config)
        return restoring.restore(path, blueprint), saved.progress, None
    if parent:
        return *parent.start(blueprint, data, tick), None
    if settings.warm_start:
        state, taken = start_warm(blueprint, data.transform)
    else:
        state, taken = blueprint.create_state(), None
    tables, skip = blueprint.config.embeddings, taken.taken if taken else ()
    initial_vectors.load_vectors(tables, state.embed, data.transform, skip)
    return state, Progress(), taken
