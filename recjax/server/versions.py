"""Keeps a predictor on the newest usable export in a folder of versions."""

import contextlib
import dataclasses
import gc
import logging
import math
import re
import time
from collections.abc import Callable
from typing import NamedTuple

from recjax.errors import InputError, TransientError
from recjax.serving.folder import MANIFEST
from recjax.serving.predictor import Predictor
from recjax.serving.version import OtherInputsError, Version
from recjax.storage import Path
from recjax.storage.folders import UNFINISHED

_LONGEST_WAIT_S = 60
_LOG = logging.getLogger(__name__)


class _Found(NamedTuple):
    """A finished export. One that is written again under its name is another."""

    path: Path
    modified: float


@dataclasses.dataclass
class _Failure:
    """Why a version is not served. It is tried again, since a copy or a fill may be under way."""

    message: str
    wait_s: float
    next_try: float


class Versions:
    """Serves `folder` if it is an export, and otherwise the last of its exports by name.

    Args:
        load: Returns a warm predictor of the first export that is served.
        poll_s: The time between two calls of `refresh`, and the first wait after a failure.

    Attributes:
        num_published: The versions that have been served, the first included.
        num_refused: The attempts that have failed.
    """

    def __init__(self, folder: Path, load: Callable[[Path], Predictor], poll_s: float) -> None:
        self._folder, self._load, self.poll_s = folder, load, poll_s
        self._predictor: Predictor | None = None
        self._served: _Found | None = None
        self._failures: dict[_Found, _Failure] = {}
        self._complaint = ""
        self.num_published = self.num_refused = 0

    @property
    def current(self) -> Version | None:
        """The version that a new request gets, once there is one."""
        return self._predictor.version if self._predictor else None

    def start(self) -> None:
        """Loads the first version.

        Raises:
            InputError: If there is none that can be served; or whatever its store raises.
        """
        errors = self._take_newest(self._find())
        if self._predictor is None and errors:
            raise errors[0]
        if self._predictor is None:
            if (self._folder / "checkpoints").exists():
                raise InputError(f"{self._folder} is a work folder. Run `recjax export` on it.")
            raise InputError(
                f"{self._folder} is neither a finished export nor a folder that holds one. Write "
                "one with `recjax export`."
            )

    def refresh(self) -> None:
        """Moves to the newest version that can be served. Without one, all stays as it is."""
        try:
            found = self._find()
            self._take_newest(found)
            complaint = "" if self._served in found else "It has no other that can be served."
        except (OSError, TransientError) as error:
            complaint = str(error)
        if complaint and complaint != self._complaint and self._served:
            _LOG.warning(
                "Still serving %s, which is not in sight. %s", self._served.path, complaint
            )
        self._complaint = complaint

    def _find(self) -> list[_Found]:
        """Returns the finished exports, newest first."""
        if (self._folder / MANIFEST).exists():
            # Its files are in use, so whatever is written there later is not loaded.
            return [self._served or _Found(self._folder, 0)]
        found = []
        for path in sorted(self._folder.iterdir(), key=_numbered, reverse=True):
            if not path.name.startswith((".", "_")):
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    modified = (path / MANIFEST).stat().modified
                    if not (path / UNFINISHED).exists():
                        found.append(_Found(path, modified))
        return found

    def _take_newest(self, found: list[_Found]) -> list[Exception]:
        """Returns, at the start, the errors of the newer versions that were tried."""
        self._failures = {each: self._failures[each] for each in found if each in self._failures}
        errors: list[Exception] = []
        for each in found:
            if each == self._served:
                break
            if each in self._failures and time.monotonic() < self._failures[each].next_try:
                continue
            try:
                self._publish(each)
                break
            except Exception as error:  # No export, however it is damaged, may end the server.
                if self._predictor is None:  # A kept error keeps all that was loaded for it.
                    errors.append(error)
                self._note(each, error, is_logged=bool(self._predictor) or len(found) > 1)
            gc.collect()  # Frees what was loaded in vain.
        return errors

    def _publish(self, found: _Found) -> None:
        if self._predictor:
            self._predictor.publish(found.path)
        else:
            self._predictor = self._load(found.path)
        self._served = found
        self._failures.pop(found, None)
        self.num_published += 1
        _LOG.info("Serving %s.", found.path)

    def _note(self, found: _Found, error: Exception, is_logged: bool) -> None:
        last = self._failures.get(found)
        if is_logged and (last is None or last.message != str(error)):
            is_expected = isinstance(error, InputError | OSError | TransientError)
            _LOG.error("Not serving %s: %s", found.path, error, exc_info=not is_expected)
        wait_s = min(2 * last.wait_s, _LONGEST_WAIT_S) if last else self.poll_s
        next_try = math.inf if isinstance(error, OtherInputsError) else time.monotonic() + wait_s
        self._failures[found] = _Failure(str(error), wait_s, next_try)
        self.num_refused += 1


def _numbered(path: Path) -> list[str | int]:
    """Orders `v9` before `v10`."""
    return [int(x) if i % 2 else x for i, x in enumerate(re.split("([0-9]+)", path.name))]
