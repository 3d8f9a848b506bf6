"""The `checkpoints/` folder: which steps it has, and removing them."""

from etils import epath

from recjax.storage.paths import is_bucket

# Orbax commits by dropping this suffix or, in a bucket, by writing this file.
_PARTIAL_SUFFIX = ".orbax-checkpoint-tmp"
_COMMIT_FILE = "commit_success.txt"


def steps_in(folder: epath.Path) -> list[int]:
    """Returns the steps that have a committed checkpoint in `folder`, ascending."""
    return sorted(int(path.name) for path in _attempts(folder) if _is_committed(path))


def remove_partial(folder: epath.Path) -> None:
    """Removes what a save or a removal left when it was cut short. No save may be under way."""
    for path in _attempts(folder):
        if not _is_committed(path):
            path.rmtree()


def prune(folder: epath.Path, keep: int, best_step: int | None) -> None:
    """Removes all but the `keep` latest and the best. Each stops being a checkpoint at once."""
    for step in steps_in(folder)[:-keep]:
        if step == best_step:
            continue
        path = folder / str(step)
        if is_bucket(path):
            (path / _COMMIT_FILE).unlink()
        else:
            path = path.rename(path.with_name(path.name + _PARTIAL_SUFFIX))
        path.rmtree()


def _attempts(folder: epath.Path) -> list[epath.Path]:
    # fsspec keeps a bucket's listings for good, blind to other processes. epath has no public way.
    if file_system_of := getattr(folder._backend, "fs", None):  # type: ignore[attr-defined]
        file_system_of(folder).invalidate_cache()
    paths = folder.iterdir() if folder.exists() else ()
    return [path for path in paths if path.name.partition(_PARTIAL_SUFFIX)[0].isdecimal()]


def _is_committed(path: epath.Path) -> bool:
    return path.name.isdecimal() and (not is_bucket(path) or (path / _COMMIT_FILE).exists())
