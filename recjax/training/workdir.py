"""The work folder of a run, and where its files are."""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, Literal, TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.checkpoints import folder
from recjax.checkpoints.restoring import read_latest
from recjax.config.loading import config_to_dict
from recjax.data import Transform
from recjax.errors import InputError
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path, lease
from recjax.training.resume import restoring
from recjax.training.resume.description import Description
from recjax.training.state import Blueprint

Result = TypeVar("Result")
Step = int | Literal["best"] | None
"""One of a run's checkpoints. `None` is the latest."""


class Workdir:
    """The paths in a work folder."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path)
        self.config = self.path / "config.json"
        self.checkpoints = self.path / "checkpoints"
        self.data_cache = self.path / "data"
        self.transform = self.path / "transform"
        self.parent_transform = self.path / "parent_transform"
        self.metrics = self.path / "metrics.jsonl"
        self.result = self.path / "result.json"
        self.tensorboard = self.path / "tensorboard"

    @contextlib.contextmanager
    def held(self) -> Iterator[Callable[[], None]]:
        """Keeps other runs out of the folder. Call it on every host.

        It yields a function that raises `InputError` if another run has taken the folder since.
        """
        own = lease.Lease(self.path / "running.json")
        with own if is_first_host() else contextlib.nullcontext():
            if jax.process_count() > 1:
                _check_shared(own)
            yield own.check if is_first_host() else lambda: None

    def steps(self) -> list[int]:
        """Returns the steps that have a checkpoint, ascending."""
        return folder.steps_in(self.checkpoints)

    def checkpoint(self, step: Step = None) -> Path:
        """Returns the folder of a checkpoint, or raises `InputError`."""
        if step == "best":
            step = self._best_step()
        if not (steps := self.steps()):
            raise InputError(
                f"{self.path} holds no checkpoint. Give the work folder of a trained run, which "
                "has checkpoints/ in it."
            )
        if step is not None and step not in steps:
            raise InputError(
                f"{self.path} has no checkpoint of step {step!r}; it has {steps}. Those beyond "
                "checkpoint.keep are pruned."
            )
        return self.checkpoints / str(steps[-1] if step is None else step)

    def read(self, step: Step, read: Callable[[Path], Result]) -> Result:
        """Returns `read` of a checkpoint's folder, while the run may still be training.

        If the latest or the best is pruned meanwhile, the one that replaced it is read instead.
        """
        if step is None or step == "best":
            return read_latest(lambda: read(self.checkpoint(step)))
        return read(self.checkpoint(step))

    def transform_of(self, saved: Description) -> Transform | None:
        """Returns the transform that a checkpoint was trained with; synthetic data has none."""
        if saved.transform is None:
            return None
        transform = Transform.load(self.transform)
        if transform.fingerprint != saved.transform:
            raise InputError(
                f"{self.transform} is not the transform that step {saved.step} was trained with. "
                "Copy that run's own back."
            )
        return transform

    def key_rules(self) -> int | None:
        """Returns the version of the rules for keys that the checkpoints were trained with."""
        if not self.steps() or not self.transform.exists():
            return None
        return Transform.load(self.transform, verify=False).schema.key_rules

    def read_metrics(self, last_step: int) -> dict[tuple[int, str], dict[str, Any]]:
        """Returns the lines of `metrics.jsonl` up to `last_step`, by step and split."""
        lines = {}
        for line in self.metrics.read_bytes().splitlines() if self.metrics.exists() else ():
            with contextlib.suppress(ValueError, KeyError, TypeError):  # A crash tore it.
                if (values := json.loads(line))["step"] <= last_step:
                    lines[values["step"], values["split"]] = values
        return lines

    def write_json(self, name: str, value: Any) -> None:
        if is_first_host():
            (self.path / name).write_text(json.dumps(value, indent=2, allow_nan=False) + "\n")

    def describe(
        self, blueprint: Blueprint, transform: Transform | None, earlier: Transform | None = None
    ) -> None:
        """Readies the folder for a checkpoint, and writes what opening it needs. Hold the lease.

        Args:
            earlier: The transform that `transform` continues. Resuming preprocesses with it again.
        """
        if not is_first_host():
            return
        folder.remove_partial(self.checkpoints)
        self.write_json(self.config.name, config_to_dict(blueprint.config))
        for each, path in (transform, self.transform), (earlier, self.parent_transform):
            if each and not self.steps():
                _replace(each, path)
            elif each:
                each.save(path)

    def _best_step(self) -> int:
        with contextlib.suppress(FileNotFoundError, ValueError, KeyError, TypeError):
            return int(json.loads(self.result.read_text())["best_step"])
        saved = self.read(None, restoring.describe)
        best = saved.progress.best
        # A step is evaluated after it is saved.
        if best and (line := self.read_metrics(saved.step).get((saved.step, "eval"))):
            best = best.after(saved.step, line)
        if best is None or best.step is None:
            raise InputError(f"{self.path} has no best checkpoint. Set checkpoint.best_metric.")
        return best.step


def _replace(transform: Transform, path: Path) -> None:
    """Writes over the transform of a run that ended before its first checkpoint, if any."""
    try:
        transform.save(path)
    except InputError:
        (path / "transform.json").remove()  # Other files may be the user's.
        transform.save(path)
    transform.counts.save(path)


def _check_shared(own: lease.Lease) -> None:
    """Raises `InputError` on a host that does not see the first host's lease."""
    codes = np.frombuffer(own.token.encode(), np.uint8).astype(np.int32)
    token = bytes(multihost_utils.broadcast_one_to_all(codes).tolist()).decode()
    deadline = time.monotonic() + 2 * lease.SILENCE_S  # NFS may cache a folder for a minute.
    while lease.read_token(own.path) != token:
        if time.monotonic() > deadline:
            raise InputError(
                f"Host {jax.process_index()} does not see what host 0 wrote to {own.path.parent}. "
                "Give a work folder that all hosts share: a bucket or a network file system."
            )
        time.sleep(1)
