"""A folder of checkpoints, each named by its step: listing, committing and removing them.

On a disk a checkpoint is written under another name, and committed by renaming. A bucket cannot
rename, so there it is committed by writing one last file. Both are Orbax's conventions.
"""

import logging
import re

from recjax.checkpoints import manifest
from recjax.errors import InputError, TransientError
from recjax.storage import Path, is_bucket

COMMIT_FILE = "commit_success.txt"
_PARTIAL_SUFFIX = ".orbax-checkpoint-tmp"
# The names of all that a checkpoint holds before it is committed.
_CONTENTS = re.compile(r"tables|dynamic|checkpoint\.json|d|.*ocdbt.*|_[A-Z_]+|array_metadatas")


def steps_in(folder: Path) -> list[int]:
    """Returns the steps that have a committed checkpoint in `folder`, ascending."""
    paths = _step_folders(folder)
    while not (steps := [int(path.name) for path in paths if is_committed(path)]) and paths:
        # A run may have replaced all of them since they were listed.
        listed, paths = paths, _step_folders(folder)
        if paths == listed:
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


def prepare(checkpoint: Path) -> None:
    """Clears the way for a new checkpoint. No other save to its parent may be under way."""
    remove_partial(checkpoint.parent)
    if partial_path(checkpoint).iterdir():
        raise InputError(f"{checkpoint} holds other files. Move them, or choose another folder.")


def commit(checkpoint: Path) -> None:
    """Makes the files at `partial_path` a checkpoint, at once."""
    try:
        (partial_path(checkpoint) / COMMIT_FILE).write_text("This checkpoint is whole.\n")
        if not is_bucket(checkpoint):
            partial_path(checkpoint).rename(checkpoint)
    except (OSError, TransientError):
        if not is_committed(checkpoint):  # Otherwise only the reply was lost.
            raise


def remove_partial(folder: Path) -> None:
    """Removes what a save or a removal left when it was cut short. No save may be under way."""
    for path in _step_folders(folder):
        if is_committed(path):
            continue
        # In a bucket, a folder of the user's may be named by a number too.
        if not is_bucket(path) or all(_CONTENTS.fullmatch(each.name) for each in path.iterdir()):
            path.remove()


def prune(folder: Path, keep: int, best_step: int | None = None) -> None:
    """Removes all but the last `keep` checkpoints and the best. A failure is only a warning.

    Each stops being committed before it loses a file, so no reader takes it for a damaged one.
    """
    try:
        for step in steps_in(folder)[:-keep]:
            path = folder / str(step)
            if step == best_step or not (path / manifest.FILE).exists():
                continue
            if is_bucket(path):
                (path / COMMIT_FILE).remove()
            else:
                path.rename(partial_path(path))
            partial_path(path).remove()
    except (OSError, TransientError) as error:
        logging.getLogger(__name__).warning("An older checkpoint stays for now. %s", error)


def _step_folders(folder: Path) -> list[Path]:
    """Returns the checkpoints, committed or not, in the order of their steps."""
    numbered = [(path.name.removesuffix(_PARTIAL_SUFFIX), path) for path in folder.iterdir()]
    return [path for _, path in sorted((int(n), path) for n, path in numbered if n.isdecimal())]
