"""Saves in the background. Training waits only while the state is copied to host memory."""

import contextlib
import dataclasses
import logging
import os
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any, Self

import jax
import numpy as np
import orbax.checkpoint as ocp

from recjax.checkpoints import dense, folder, table_files
from recjax.config.loading import config_to_dict
from recjax.data import Transform
from recjax.embeddings.dynamic import saving as dynamic
from recjax.embeddings.specs import tables_of
from recjax.errors import InputError
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path, is_bucket
from recjax.training.resume.description import (
    Description,
    Progress,
    TableForm,
    describe_devices,
)
from recjax.training.state import Blueprint, TrainState

# Among several hosts the stall watch sets the limit. One host may take as long as it needs.
_TIMEOUT_S = 24 * 3600


class Saver:
    """Writes checkpoints to a folder, one at a time. All hosts must make the same calls.

    Orbax commits a checkpoint once every host has written its part, and only then are older ones
    removed. Leaving the `with` block waits for that.
    """

    def __init__(self, path: Path, blueprint: Blueprint, transform: Transform | None) -> None:
        self._path, self._blueprint, self._transform = path, blueprint, transform
        self._handler = _Handler()
        options = ocp.AsyncOptions(timeout_secs=_TIMEOUT_S, create_directories_asynchronously=False)
        self._checkpointer = ocp.AsyncCheckpointer(self._handler, async_options=options)
        self._finisher = ThreadPoolExecutor(1, thread_name_prefix="recjax-checkpoint")
        self._pending: Future[None] | None = None

    def __enter__(self) -> Self:
        logging.getLogger("absl").addFilter(_is_no_orbax_traceback)
        return self

    def __exit__(self, *error: object) -> None:
        try:
            self.wait()
        finally:
            self._finisher.shutdown()
            self._checkpointer.close()
            logging.getLogger("absl").removeFilter(_is_no_orbax_traceback)

    def save(self, state: TrainState, progress: Progress, *, is_final: bool = False) -> None:
        """Waits for the previous save, copies `state`, and starts to write it.

        Args:
            is_final: Promises that no step is taken before `wait`.
        """
        self.wait()
        blueprint, step, arrays = self._blueprint, state.step, dense.snapshot(state)
        # This also renews the listing that Orbax checks, which may show a removed partial save.
        if step in folder.steps_in(self._path):
            raise InputError(
                f"Another run has saved step {step} in {self._path}, so this one ends."
            )
        for name, array in arrays.items():
            if not np.isfinite(array).all():
                raise self._failure(step, FloatingPointError(name))
        description = Description(
            step=step,
            config=config_to_dict(blueprint.config),
            features=blueprint.features,
            num_dense=blueprint.num_dense,
            transform=self._transform.fingerprint if self._transform else None,
            devices=describe_devices(),
            num_hosts=jax.process_count(),
            tables={name: TableForm.of(t) for name, t in tables_of(state.embed.features).items()},
            dynamic_tables=tuple(sorted(state.embed.dynamic_tables)),
            dense_crc32=dense.checksums(arrays),
            progress=progress,
        )
        tables = table_files.Snapshot(state, is_final=is_final), dynamic.snapshot(state.embed)
        try:
            self._checkpointer.save(
                str(self._path / str(step)), _Contents(description, arrays, *tables)
            )
        except OSError as error:
            raise self._failure(step, error) from error
        best_step = progress.best.step if progress.best else None
        self._pending = self._finisher.submit(self._finish, step, best_step)

    def check(self) -> None:
        """Raises `InputError` if a save has failed, and does not wait."""
        if self._pending and self._pending.done():
            self.wait()

    def wait(self) -> None:
        """Returns when the last checkpoint is committed, or raises `InputError`."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def prune(self, best_step: int | None) -> None:
        """Removes the checkpoints that the config does not keep."""
        if is_first_host():
            folder.prune(self._path, self._blueprint.config.checkpoint.keep, best_step)

    def _finish(self, step: int, best_step: int | None) -> None:
        try:
            self._checkpointer.wait_until_finished()
        except Exception as error:  # TensorStore reports a full disk as a `ValueError`.
            wait([self._handler.writing])
            with contextlib.suppress(OSError):
                folder.remove_partial(self._path)
            raise self._failure(step, error) from error
        self.prune(best_step)

    def _failure(self, step: int, error: Exception) -> InputError:
        steps = folder.steps_in(self._path)
        kept = f"The checkpoint of step {steps[-1]} is intact." if steps else "No other exists."
        if isinstance(error, FloatingPointError):
            return InputError(
                f"Step {step} is not saved, because {str(error)!r} holds NaN or infinity. {kept} "
                "Lower optimizer.learning_rate, or set schedule.warmup_steps or train.clip_norm."
            )
        return InputError(
            f"Cannot save step {step} in {self._path}: {str(error).partition(' [')[0]}. {kept} "
            "Make room or mend the storage, and run the same command again."
        )


def _is_no_orbax_traceback(record: logging.LogRecord) -> bool:
    # Orbax logs the errors that it also raises, and `Saver` explains those.
    return not (record.exc_info and "orbax" in record.pathname)


class _Handler(ocp.AsyncCheckpointHandler):
    """Makes a checkpoint Orbax's tree of dense arrays, with the other files beside it."""

    writing: Future[None]

    def __init__(self) -> None:
        self._dense = ocp.PyTreeCheckpointHandler()
        self._writer = ThreadPoolExecutor(1, thread_name_prefix="recjax-checkpoint")

    async def async_save(self, directory: Path, args: "_Contents") -> list[Any]:
        futures = await self._dense.async_save(directory, args=ocp.args.PyTreeSave(args.dense))
        self.writing = self._writer.submit(args.write, Path(directory))
        return [*(futures or ()), self.writing]

    def finalize(self, directory: Path) -> None:
        self._dense.finalize(directory)
        _make_all_durable(directory)

    def close(self) -> None:
        self._writer.shutdown()
        self._dense.close()

    def save(self, directory: Path, *args: Any, **kwargs: Any) -> None:
        raise NotImplementedError("Use an AsyncCheckpointer.")

    def restore(self, directory: Path, *args: Any, **kwargs: Any) -> Any:
        return self._dense.restore(directory, *args, **kwargs)


@ocp.args.register_with_handler(_Handler, for_save=True, for_restore=True)
@dataclasses.dataclass
class _Contents(ocp.args.CheckpointArgs):
    description: Description
    dense: dict[str, np.ndarray]
    tables: table_files.Snapshot
    dynamic_tables: dynamic.Snapshot

    def write(self, directory: Path) -> None:
        self.tables.write(directory / "tables")
        self.dynamic_tables.write(directory / "dynamic")
        if is_first_host():
            self.description.write(directory)


def _make_all_durable(directory: Path) -> None:
    """Covers every host's files: a network file system has taken them when they were closed."""
    for parent, _, names in () if is_bucket(directory) else os.walk(directory):
        for name in names:
            with open(os.path.join(parent, name), "rb") as file:
                os.fsync(file.fileno())
