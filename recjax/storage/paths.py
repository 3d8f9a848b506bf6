"""Paths that may be on a local disk or in an object store."""

import os

from etils import epath

from recjax.errors import InputError


def is_bucket(path: str | os.PathLike[str]) -> bool:
    """Whether `path` is in an object store, where a file appears whole and cannot be renamed."""
    return "://" in os.fspath(path)


def absolute(path: str | os.PathLike[str]) -> epath.Path:
    """Returns the path that a user means by `path`, which may be relative or start with `~`."""
    if not is_bucket(path):
        return epath.Path(os.path.abspath(os.path.expanduser(path)))
    if not os.fspath(path).startswith(("gs://", "s3://", "az://")):
        raise InputError(f"Cannot use {path}. Give a path on this machine, or one on gs://.")
    return epath.Path(path)
