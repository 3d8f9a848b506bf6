"""A folder of checkpoints, each named by its step: listing, committing and removing them.

On a disk a checkpoint is written under another name, and committed by renaming. A bucket cannot
rename, so there it is committed by writing one last file. Both are Orbax's conventions.
"""

import re

from recjax.errors import InputError
from recjax.storage import Path, is_bucket

COMMIT_FILE = "commit_success.txt"
_PARTIAL_SUFFIX = ".orbax-checkpoint-tmp"
_CONTENTS = re.compile(r"tables|dynamic|checkpoint\.json|d|.*ocdbt.*|_[A-Z_]+|array_metadatas")


def steps_in(folder: Path) -> list[int]:
    """Returns the steps that have a committed checkpoint in `folder`, ascending."""
    attempts = _attempts(folder)
    while not (steps := [int(path.name) for path in attempts if is_committed(path)]):
        # A run may have replaced all of them since they were listed.
        listed, attempts = attempts, attempts and _attempts(folder)
        if attempts == listed:
            break
    return steps


def is_committed(checkpoint: Path) -> bool:
    if checkpoint.name.endswith(_PARTIAL_SUFFIX):
        return False
    return (checkpoint / COMMIT_FILE if is_bucket(checkpoint) else checkpoint).exists()


def partial_path(checkpoint: Path) -> Path:
    """Returns where a checkpoint's files lie until it is committed."""
    if is_bucket(checkpoint):
        return checkpoint
    return checkpoint.parent / (checkpoint.name + _PARTIAL_SUFFIX)


def discard(checkpoint: Path) -> None:
    """Removes what has been written for a checkpoint that is not committed."""
    if not (paths := (partial := partial_path(checkpoint)).iterdir()):
        return
    if is_bucket(checkpoint) and not all(_CONTENTS.fullmatch(each.name) for each in paths):
        raise InputError(f"{checkpoint} holds other files. Move them, or choose another folder.")
    partial.remove()


def commit(checkpoint: Path) -> None:
    """Makes the files at `partial_path` a checkpoint, at once."""
    (partial_path(checkpoint) / COMMIT_FILE).write_text("This checkpoint is whole.\n")
    if not is_bucket(checkpoint):
        partial_path(checkpoint).rename(checkpoint)


def remove_partial(folder: Path) -> None:
    """Removes what a save or a removal left when it was cut short. No save may be under way."""
    for path in _attempts(folder):
        if not is_committed(path):
            path.remove()


def prune(folder: Path, keep: int, best_step: int | None) -> None:
    """Removes all but the `keep` latest and the best. Each stops being a checkpoint at once."""
    for step in steps_in(folder)[:-keep]:
        if step == best_step:
            continue
        path = folder / str(step)
        if is_bucket(path):
            (path / COMMIT_FILE).remove()
        else:
            path.rename(partial_path(path))
        partial_path(path).remove()


def _attempts(folder: Path) -> list[Path]:
    """Returns the checkpoints, committed or not, in the order of their steps."""
    numbered = [(path.name.removesuffix(_PARTIAL_SUFFIX), path) for path in folder.iterdir()]
    return [path for _, path in sorted((int(n), path) for n, path in numbered if n.isdecimal())]
