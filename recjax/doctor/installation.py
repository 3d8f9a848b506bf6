"""Checks the installed packages. It imports none of them before it is asked to."""

import importlib.metadata
import logging
import platform

from packaging.requirements import Requirement

from recjax.errors import InputError

_SHOWN = "recjax", "jax", "jaxlib", "libtpu", "flax", "numpy", "pyarrow"
_REINSTALL = "Install recjax again with pip, best into a new virtual environment."
_log = logging.getLogger(__name__)


def _version(name: str) -> str | None:
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)


def describe_versions() -> str:
    """Returns the versions of Python and of the packages that matter most."""
    found = (f"{name} {version}" for name in _SHOWN if (version := _version(name)))
    return ", ".join((f"Python {platform.python_version()}", *found))


def check_versions() -> str:
    """Compares the installed versions with those that recjax requires."""
    if not _version("recjax"):
        raise InputError("recjax is imported from a folder, not installed. Install it with pip.")
    wrong = []
    for needed in map(Requirement, importlib.metadata.requires("recjax") or ()):
        if needed.marker and not needed.marker.evaluate({"extra": ""}):
            continue
        version = _version(needed.name)
        if not version or not needed.specifier.contains(version, prereleases=True):
            wrong.append(f"{needed.name}{needed.specifier} but found {version or 'none'}")
    if wrong:
        raise InputError(f"recjax needs {'; '.join(wrong)}. {_REINSTALL}")
    return describe_versions()


def check_imports() -> str:
    """Imports all that training does, since packages may clash without declaring it."""
    try:
        importlib.import_module("recjax.training.loop")
    except Exception as error:
        raise InputError(f"{type(error).__name__}: {error}. {_REINSTALL}") from error
    from recjax.embeddings import native

    try:
        native.load()
    except OSError as error:
        _log.warning("Hash tables, offload and the cpu kernel cannot run: %s.", error)
        return "the Python packages load"
    return "the Python packages and the native library load"
