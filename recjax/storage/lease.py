"""Keeps a second writer out of a folder, on any machine and any storage.

A file lock would not do: a bucket has none, and on NFS that of a preempted machine can stay.
"""

import contextlib
import json
import os
import socket
import threading
import time
import uuid
from typing import Any, Self

import psutil

from recjax.errors import InputError, TransientError
from recjax.storage.paths import Path

_BEAT_S = 5.0
SILENCE_S = 30.0

_held: set[str] = set()
"""The tokens of this process's leases. One that it failed to give back is no longer here."""


class Lease:
    """The owner names itself in the file `path`, and rewrites that every few seconds.

    An owner on this machine is looked up among its processes. One elsewhere counts as dead once
    the file has not changed for half a minute; if it was only frozen, its next `check` fails.

    Args:
        strict: Counts the lease as lost once its file is gone, since a writer that took it over
            may have finished. Otherwise the file is written again.

    Attributes:
        token: What `read_token` returns while this lease is held.
        took_over: Whether a dead owner had left the file.
    """

    def __init__(self, path: Path, *, strict: bool = False) -> None:
        self.path, self.token, self.took_over = path, uuid.uuid4().hex, False
        self._is_strict = strict
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="recjax-lease", daemon=True)

    def __enter__(self) -> Self:
        _held.add(self.token)
        try:
            self._acquire()
        except BaseException:
            _held.discard(self.token)
            raise
        self._thread.start()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        if self._done.is_set():
            return
        self.abandon()
        try:
            if read_token(self.path) == self.token:
                self.path.remove()
        except (OSError, TransientError):
            if kind is None and self.path.exists():
                raise

    def abandon(self) -> None:
        """Lets go but leaves the file, as a killed owner would."""
        self._done.set()
        self._thread.join()
        _held.discard(self.token)

    def check(self) -> None:
        """Raises `InputError` if another writer has taken the folder since."""
        if (owner := _read(self.path)) and owner["token"] != self.token:
            raise self._taken(owner)
        if owner is None and self._is_strict:
            raise InputError(f"Another process has taken or emptied {self.path.parent} meanwhile.")

    def _acquire(self) -> None:
        if (owner := _read(self.path)) is None:
            try:
                self.path.create_new(self._beat())
                return
            except FileExistsError:
                owner = _read(self.path)
        if owner == {}:  # Its owner has just made it, or was killed then.
            time.sleep(_BEAT_S / 5)
            owner = _read(self.path)
        if owner and owner["token"] == self.token:  # The write landed, and was tried again.
            return
        if owner and self._is_alive(owner):
            raise self._taken(owner)
        if _read(self.path) is None:  # Its owner has ended well meanwhile.
            return self._acquire()
        self.path.write_bytes(self._beat())
        self.took_over = True
        time.sleep(_BEAT_S / 20)  # Of two that take it over at once, the later has it.
        self.check()

    def _keep(self) -> None:
        while not self._done.wait(_BEAT_S):
            # The owner's next write reports any failure that lasts.
            with contextlib.suppress(InputError, OSError, TransientError):
                self.check()
                self.path.write_bytes(self._beat())

    def _is_alive(self, owner: dict[str, Any]) -> bool:
        if owner["machine"] == socket.gethostname():
            if owner["pid"] == os.getpid():
                return owner["token"] in _held
            return _started(owner["pid"]) == owner["started"]
        deadline = time.monotonic() + SILENCE_S
        while (now := _read(self.path)) == owner and time.monotonic() < deadline:
            time.sleep(_BEAT_S / 5)
        return bool(now) and now != owner

    def _beat(self) -> bytes:
        owner = {"machine": socket.gethostname(), "pid": os.getpid()}
        beat = {"started": _started(os.getpid()), "token": self.token, "beat": uuid.uuid4().hex}
        return json.dumps({"version": 1, **owner, **beat}).encode()

    def _taken(self, owner: dict[str, Any]) -> InputError:
        return InputError(
            f"{self.path.parent} is in use by process {owner['pid']} on {owner['machine']}. Wait "
            "for it, end it, or choose another folder."
        )


def read_token(path: Path) -> str | None:
    """Returns the token of the lease at `path`, if there is one."""
    return (_read(path) or {}).get("token")


def _read(path: Path) -> dict[str, Any] | None:
    """Returns `None` if there is no file, and an empty owner for one that is cut short."""
    try:
        owner = json.loads(path.read_bytes())
        return owner if {"machine", "pid", "started", "token"} <= set(owner) else {}
    except FileNotFoundError:
        return None
    except (ValueError, TypeError):
        return {}


def _started(pid: int) -> int | None:
    """Returns when a live process began, in ticks from boot, so whatever the clock is set to."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(100 * (process.create_time() - psutil.boot_time()))
    except psutil.Error:
        return None
