"""Opens the checkpoint of a work folder outside training, and writes a new folder."""

import dataclasses
import os
import tempfile
from typing import Any

from recjax.data import Transform
from recjax.errors import InputError
from recjax.sharding.config import ShardingConfig
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.storage import Path
from recjax.training.resume import restoring
from recjax.training.resume.description import Description, Progress, describe_devices
from recjax.training.resume.saver import Saver
from recjax.training.state import Blueprint, TrainState
from recjax.training.workdir import Step, Workdir


@dataclasses.dataclass(frozen=True)
class TrainedRun:
    """A checkpoint, opened. `transform` is `None` for a run on synthetic data."""

    blueprint: Blueprint
    state: TrainState
    transform: Transform | None


def load_run(
    workdir: str | os.PathLike[str], *, step: Step = None, model: Any = None, task: Any = None
) -> TrainedRun:
    """Opens a checkpoint of a work folder on all devices. Call it on every host.

    Args:
        step: A number or `"best"`; by default the latest.
        model: Like `task`, a class or an instance that the run's config names but cannot import.
    """
    source = Workdir(workdir)

    def load(path: Path) -> TrainedRun:
        check_agreement(checkpoint=path.name)
        saved = restoring.describe(path)
        saved.blueprint.config.with_classes(model, task)  # From here on, their names find them.
        blueprint, transform = _for_this_machine(saved), source.transform_of(saved)
        return TrainedRun(blueprint, restoring.restore(path, blueprint), transform)

    return source.read(step, load)


def _for_this_machine(saved: Description) -> Blueprint:
    """Replaces the settings that were chosen for other hardware, which no caller can override."""
    blueprint = saved.blueprint
    embeddings, sharding = blueprint.config.embeddings, blueprint.config.sharding
    if embeddings.offload_dir and not os.path.isdir(os.path.expanduser(embeddings.offload_dir)):
        embeddings = dataclasses.replace(embeddings, offload_dir=tempfile.gettempdir())
    if saved.devices != describe_devices():
        sharding = ShardingConfig(wire_dtype=sharding.wire_dtype)
        if embeddings.kernel != "xla":
            embeddings = dataclasses.replace(embeddings, kernel="auto")
        if embeddings.cache_fraction == 1:
            embeddings = dataclasses.replace(embeddings, cache_fraction="auto")
    config = dataclasses.replace(blueprint.config, embeddings=embeddings, sharding=sharding)
    return dataclasses.replace(blueprint, config=config)


def save_run(workdir: str | os.PathLike[str], run: TrainedRun) -> None:
    """Writes a work folder that `load_run` opens and `train` continues."""
    target = Workdir(workdir)
    with target.held():
        if (steps := target.steps()) and steps[-1] >= run.state.step:
            raise InputError(
                f"{target.path} already has a checkpoint of step {steps[-1]}. Choose a new folder."
            )
        target.describe(run.blueprint, run.transform)
        with Saver(target.checkpoints, run.blueprint, run.transform) as saver:
            saver.save(run.state, Progress())
        if is_first_host():
            target.result.remove()
