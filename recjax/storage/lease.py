"""Keeps a second run out of a work folder, on any machine and any storage.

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

import jax
import numpy as np
import psutil
from etils import epath
from jax.experimental import multihost_utils

from recjax.errors import InputError
from recjax.sharding.hosts import is_first_host
from recjax.storage.files import replace_text

_BEAT_S = 5.0
_SILENCE_S = 30.0


class Lease:
    """The first host names itself in `running.json`, and rewrites that every few seconds.

    An owner on this machine is looked up among its processes. One elsewhere counts as dead once
    the file has not changed for half a minute; if it was only frozen, its next `check` fails.
    """

    def __init__(self, folder: epath.Path) -> None:
        self._folder, self._path = folder, folder / "running.json"
        self._token = uuid.uuid4().hex
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._keep, name="recjax-lease", daemon=True)

    def __enter__(self) -> Self:
        if is_first_host():
            self._folder.mkdir(parents=True, exist_ok=True)
            if (owner := self._read()) and self._is_alive(owner):
                raise self._taken(owner)
            self._write()
            self._thread.start()
        if jax.process_count() > 1:
            self._check_shared()
        return self

    def __exit__(self, *error: object) -> None:
        if is_first_host():
            self._done.set()
            self._thread.join()
            if self._read().get("token") == self._token:
                self._path.unlink()

    def check(self) -> None:
        """Raises `InputError` if another run has taken the folder since."""
        if is_first_host() and (owner := self._read()).get("token", self._token) != self._token:
            raise self._taken(owner)

    def _keep(self) -> None:
        while not self._done.wait(_BEAT_S):
            # A bucket's client has errors of its own. The next save reports any that last.
            with contextlib.suppress(Exception):
                self.check()
                self._write()

    def _is_alive(self, owner: dict[str, Any]) -> bool:
        if owner["machine"] == socket.gethostname():
            return _started(owner["pid"]) == owner["started"]
        deadline = time.monotonic() + _SILENCE_S
        while (now := self._read()) == owner and time.monotonic() < deadline:
            time.sleep(_BEAT_S / 5)
        return now not in (owner, {})

    def _check_shared(self) -> None:
        own = np.frombuffer(self._token.encode(), np.uint8).astype(np.int32)
        token = bytes(multihost_utils.broadcast_one_to_all(own).tolist()).decode()
        deadline = time.monotonic() + 2 * _SILENCE_S  # NFS may cache a folder for a minute.
        while self._read().get("token") != token:
            if time.monotonic() > deadline:
                raise InputError(
                    f"Host {jax.process_index()} does not see what host 0 wrote to {self._folder}. "
                    "Give a work folder that all hosts share: a bucket or a network file system."
                )
            time.sleep(_BEAT_S / 5)

    def _read(self) -> dict[str, Any]:
        try:
            return json.loads(self._path.read_text())
        except (FileNotFoundError, ValueError):
            return {}

    def _write(self) -> None:
        owner = {"machine": socket.gethostname(), "pid": os.getpid()}
        beat = {"started": _started(os.getpid()), "token": self._token, "beat": uuid.uuid4().hex}
        replace_text(self._path, json.dumps({"version": 1, **owner, **beat}))

    def _taken(self, owner: dict[str, Any]) -> InputError:
        return InputError(
            f"{self._folder} is in use by process {owner['pid']} on {owner['machine']}. Wait for "
            "that run, end it, or choose another work folder."
        )


def _started(pid: int) -> int | None:
    """Returns when a live process began, in ticks from boot, so whatever the clock is set to."""
    try:
        process = psutil.Process(pid)
        if process.status() == psutil.STATUS_ZOMBIE:
            return None
        return round(100 * (process.create_time() - psutil.boot_time()))
    except psutil.Error:
        return None
