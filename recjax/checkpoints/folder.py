"""The `checkpoints/` folder: which steps it has, and removing them."""

from recjax.storage import Path, is_bucket

# Orbax commits by dropping this suffix or, in a bucket, by writing this file.
_PARTIAL_SUFFIX = ".orbax-checkpoint-tmp"
_COMMIT_FILE = "commit_success.txt"


def steps_in(folder: Path) -> list[int]:
    """Returns the steps that have a committed checkpoint in `folder`, ascending."""
    return sorted(int(path.name) for path in _attempts(folder) if _is_committed(path))


def remove_partial(folder: Path) -> None:
    """Removes what a save or a removal left when it was cut short. No save may be under way."""
    for path in _attempts(folder):
        if not _is_committed(path):
            path.remove()


def prune(folder: Path, keep: int, best_step: int | None) -> None:
    """Removes all but the `keep` latest and the best. Each stops being a checkpoint at once."""
    for step in steps_in(folder)[:-keep]:
        if step == best_step:
            continue
        path = folder / str(step)
        if is_bucket(path):
            (path / _COMMIT_FILE).remove()
        else:
            path.rename(path := folder / (path.name + _PARTIAL_SUFFIX))
        path.remove()


def _attempts(folder: Path) -> list[Path]:
    paths = folder.iterdir()
    return [path for path in paths if path.name.partition(_PARTIAL_SUFFIX)[0].isdecimal()]


def _is_committed(path: Path) -> bool:
    return path.name.isdecimal() and (not is_bucket(path) or (path / _COMMIT_FILE).exists())
