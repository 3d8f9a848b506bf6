"""Saves a run's checkpoints in the background, and removes its older ones."""

from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import jax

from recjax.checkpoints import folder
from recjax.checkpoints.saving import Snapshot
from recjax.config.loading import config_to_dict
from recjax.data import Transform
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path
from recjax.training.resume.description import Description, Progress, dense_of, describe_devices
from recjax.training.state import Blueprint, TrainState


class Saver:
    """Writes checkpoints to a folder, one at a time. All hosts must make the same calls.

    By default training waits only while the state is copied to host memory. Older checkpoints are
    removed once the new one is committed, and leaving the `with` block waits for both.
    """

    def __init__(self, path: Path, blueprint: Blueprint, transform: Transform | None) -> None:
        self._path, self._blueprint, self._transform = path, blueprint, transform
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="recjax-checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        with self._writer:
            self.wait()

    def save(self, state: TrainState, progress: Progress, *, is_final: bool = False) -> None:
        """Waits for the previous save, copies `state`, and starts to write it.

        Args:
            is_final: Skips the copy on a CPU. No step may then be taken before `wait`.
        """
        self.wait()
        description = Description(
            step=state.step,
            config=config_to_dict(self._blueprint.config),
            features=self._blueprint.features,
            num_dense=self._blueprint.num_dense,
            transform=self._transform.fingerprint if self._transform else None,
            devices=describe_devices(),
            progress=progress,
        )
        objects = state.embed, state.row_optimizer, dense_of(state)
        waits = not self._blueprint.config.checkpoint.background
        snapshot = Snapshot(*objects, run=description.to_run(), is_final=is_final or waits)
        best_step = progress.best.step if progress.best else None
        self._pending = self._writer.submit(self._write, snapshot, best_step)
        if waits:
            self.wait()

    def check(self) -> None:
        """Raises the error of a save that has failed, and does not wait.

        Several hosts leave that to `wait`, since one that stopped alone would strand the others.
        """
        if self._pending and self._pending.done() and jax.process_count() == 1:
            self.wait()

    def wait(self) -> None:
        """Returns when the last checkpoint is committed, or raises as `Snapshot.write` does."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def prune(self, best_step: int | None) -> None:
        """Removes the checkpoints that the config does not keep. A failure is only a warning."""
        if is_first_host():
            folder.prune(self._path, self._blueprint.config.checkpoint.keep, best_step)

    def _write(self, snapshot: Snapshot, best_step: int | None) -> None:
        snapshot.write(self._path)
        self.prune(best_step)
