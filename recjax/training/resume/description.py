"""What a run keeps in a checkpoint: its dense objects, its settings and its progress."""

import dataclasses
from typing import Any, Self

import jax
import pydantic

from recjax.checkpoints.restoring import Checkpoint
from recjax.config.loading import config_from_dict
from recjax.data import Feature
from recjax.errors import InputError
from recjax.training.meter import Totals
from recjax.training.resume.best import Best
from recjax.training.resume.chain import Link
from recjax.training.state import Blueprint, TrainState


def dense_of(state: TrainState) -> dict[str, Any]:
    """Returns what is saved beside the tables. The keys begin the names of the saved arrays."""
    return {"model": state.model, "optimizer": state.optimizer}


def describe_devices() -> str:
    return f"{jax.device_count()} x {jax.devices()[0].device_kind}"


@dataclasses.dataclass(frozen=True)
class Progress:
    """What the loop needs to carry on. The next batch and dropout follow from seed and step.

    Attributes:
        data: The fingerprint of the rows; `None` for weights that did not come from the loop.
        owes_evaluation: Whether the run evaluates before its next step.
        chain: In a continued run, how it and the runs before it began, oldest first.
    """

    data: str | None = None
    totals: Totals = dataclasses.field(default_factory=Totals)
    best: Best | None = None
    owes_evaluation: bool = False
    chain: tuple[Link, ...] = ()

    @property
    def first_step(self) -> int:
        """The step that took the first batch of the run's own rows."""
        return self.chain[-1].step if self.chain else 0


@dataclasses.dataclass(frozen=True)
class Description:
    """A run at one step, as `Manifest.run` holds it.

    Attributes:
        transform: The fingerprint of the work folder's transform, if the data had one.
        devices: Those that the config's sharding and kernel were meant for.
    """

    step: int
    config: dict[str, Any]
    features: tuple[Feature, ...]
    num_dense: int
    transform: str | None
    devices: str
    progress: Progress

    @property
    def blueprint(self) -> Blueprint:
        config = config_from_dict(self.config, source="the checkpoint's config")
        return Blueprint(config, self.features, self.num_dense)

    def to_run(self) -> dict[str, Any]:
        return {key: value for key, value in dataclasses.asdict(self).items() if key != "step"}

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        if (run := checkpoint.manifest.run) is None:
            raise InputError(
                f"{checkpoint.path} was written by recjax.save_checkpoint, so it has no config. "
                "Open it with recjax.restore_checkpoint."
            )
        return pydantic.TypeAdapter(cls).validate_python(run | {"step": checkpoint.manifest.step})
