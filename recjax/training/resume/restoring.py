"""Reads a run's description and state from one of its checkpoints."""

from typing import Any

from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.restoring import Checkpoint, Mismatch
from recjax.errors import InputError
from recjax.sharding.estimate import check_fit
from recjax.storage import Path
from recjax.training.resume.description import Description, dense_of
from recjax.training.state import Blueprint, TrainState

_WARM_START = "train in a new work folder with checkpoint.warm_start."


def describe(checkpoint: Path) -> Description:
    """Returns the settings and the progress of the run that saved `checkpoint`."""
    return Description.of(Checkpoint(checkpoint))


def restore(checkpoint: Path, blueprint: Blueprint, **placement: Any) -> TrainState:
    """Returns the saved state as `blueprint` places it. Call it on every host.

    Args:
        placement: For `Blueprint.create_state`: `devices`, `plan`, `kernel` or `packed`.

    Raises:
        InputError: If the checkpoint is damaged, is of another model, or does not fit.
    """
    saved, state = Checkpoint(checkpoint), blueprint.create_state(**placement, abstract=True)
    check_fit(state.embed.plan)
    dense = DenseState(dense_of(state), state.embed, state.row_optimizer)
    for mismatch in saved.mismatches(state.embed, dense):
        raise InputError(_explain(mismatch, saved, blueprint))
    saved.restore(state.embed, state.row_optimizer, dense)
    return state


def restore_into(state: TrainState, checkpoint: Path) -> None:
    """Takes a state back to one of its own checkpoints. Call it on every host."""
    dense = DenseState(dense_of(state), state.embed, state.row_optimizer)
    Checkpoint(checkpoint).restore(state.embed, state.row_optimizer, dense)


def _explain(mismatch: Mismatch, saved: Checkpoint, blueprint: Blueprint) -> str:
    run = Description.of(saved)
    if mismatch.what == "optimizer of table":
        part, old, new = f"Table {mismatch.name!r}", mismatch.saved, mismatch.here
    elif mismatch.what == "array" and mismatch.name.startswith("optimizer."):
        part = "The dense model"
        old, new = run.config["optimizer"]["kind"], blueprint.config.optimizer.kind
    else:
        return f"{mismatch.describe(saved.path)} To carry weights into another model, {_WARM_START}"
    again = "import the weights again with this config, or " if run.progress.data is None else ""
    return (
        f"{part} was saved for the optimizer {old} in {saved.path}, but this run has {new}, which "
        f"keeps other state. To change it, {again}{_WARM_START}"
    )
