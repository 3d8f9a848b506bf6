"""Checkpoints for a training loop of one's own."""

import os
from typing import Any

from recjax.checkpoints import folder, manifest
from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.restoring import Checkpoint, read_latest
from recjax.checkpoints.saving import Snapshot
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.errors import InputError
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.storage import Path


def save_checkpoint(
    path: str | os.PathLike[str],
    embed: EmbeddingCollection,
    row_optimizer: RowOptimizer,
    dense: Any,
    *,
    keep: int | None = None,
) -> int:
    """Saves tables of every kind, their optimizer state and `dense`. Call it on every host.

    The checkpoint is `path/<step>`, where the step is the number of the row optimizer's updates.
    It appears whole or not at all, before the call returns.

    Args:
        path: A folder on a disk or in a bucket, which all hosts share.
        dense: An NNX object, or a tuple, list or dict of them, such as `(model, optimizer)`.
        keep: Removes all but this many of the latest checkpoints afterwards. By default all stay.

    Returns:
        The step.

    Raises:
        InputError: If `path` already has this step or a later one, if a weight is not finite, or
            if the storage refuses.
        TransientError: If the storage has failed in a way that may pass.
    """
    _check_arguments(embed, row_optimizer)
    if keep is not None and keep < 1:
        raise InputError(f"keep is {keep}; use 1 or more, or None to keep every checkpoint.")
    snapshot = Snapshot(embed, row_optimizer, dense, is_final=True)
    snapshot.write(Path(path))
    if keep and is_first_host():
        folder.prune(Path(path), keep)
    return snapshot.step


def restore_checkpoint(
    path: str | os.PathLike[str],
    embed: EmbeddingCollection,
    row_optimizer: RowOptimizer,
    dense: Any,
) -> int:
    """Sets the objects, in place, to what `save_checkpoint` saved. Call it on every host.

    Mesh, plan, hosts and offloading may differ from the saved ones. The objects may be new, trained
    or abstract. They are left alone if they do not match, but damage to the rows is found midway.

    Args:
        path: The folder that was saved to, for its latest step; or `path/<step>`.
        dense: Objects of the same structure as the saved ones.

    Returns:
        The step.

    Raises:
        InputError: If there is no checkpoint, or it is damaged or of another model.
        TransientError: If the storage has failed in a way that may pass.
    """
    _check_arguments(embed, row_optimizer)
    path, arrays = Path(path), DenseState(dense, embed, row_optimizer)

    def restore(source: Path) -> int:
        check_agreement(checkpoint=source.name)
        checkpoint = Checkpoint(source)
        for mismatch in checkpoint.mismatches(embed, arrays):
            raise InputError(f"{mismatch.describe(source)} Build the model as it was saved.")
        checkpoint.restore(embed, row_optimizer, arrays)
        return checkpoint.manifest.step

    def latest() -> Path:
        if not (steps := folder.steps_in(path)):
            raise InputError(
                f"{path} holds no checkpoint. Give a folder that save_checkpoint wrote to, or one "
                "of the steps in it."
            )
        return path / str(steps[-1])

    if (path / manifest.FILE).exists() and folder.is_committed(path):
        return restore(path)
    return read_latest(lambda: restore(latest()))


def _check_arguments(embed: object, row_optimizer: object) -> None:
    if not (isinstance(embed, EmbeddingCollection) and isinstance(row_optimizer, RowOptimizer)):
        raise InputError(
            "After the path come an EmbeddingCollection and its RowOptimizer; got "
            f"{type(embed).__name__} and {type(row_optimizer).__name__}."
        )
    row_optimizer._check_owner(embed)
    if embed.dynamic and embed.dynamic.embed is not embed:
        raise InputError(
            "A collection with hash or offloaded tables cannot be copied. Give the original."
        )
