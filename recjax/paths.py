"""Paths that may be on a local disk or in an object store."""

import os

from etils import epath


def is_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is in an object store, where a file appears whole and cannot be renamed."""
    return "://" in os.fspath(path)


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """Returns the path that a user means by `path`, which may be relative or start with `~`."""
    return epath.Path(path if is_bucket(path) else os.path.abspath(os.path.expanduser(path)))
