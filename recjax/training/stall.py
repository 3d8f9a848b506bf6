"""Ends a run on several hosts when one of them is stuck."""

import contextlib
import os
import sys
import threading
import time
from typing import Self

import jax

from recjax.sharding.hosts import coordinator_client

STALL_STATUS = 3
_KEY = "recjax/progress"


class StallWatch:
    """Ends this process when none of several hosts has made progress for `timeout_s`.

    Heartbeats notice a host that died. One that is alive but stuck, say in a read, keeps the
    others waiting inside a collective, which nothing but the end of the process interrupts. Any
    host's progress counts, because one may preprocess for hours while the others wait for it.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s, self._doing = timeout_s, "starting"
        self._told, self._heard = -1.0, ""
        self._done, self._client = threading.Event(), coordinator_client()
        self.tick()

    def tick(self) -> None:
        """Notes progress. Any thread may call it."""
        self._own_progress = self._any_progress = time.monotonic()

    def begin(self, doing: str) -> None:
        """Notes progress, and what the host does from now on, such as "training"."""
        self._doing = doing
        self.tick()

    def __enter__(self) -> Self:
        self.tick()
        if jax.process_count() > 1:
            # Two threads, because a call to a coordinator that is frozen does not return.
            for target in self._watch, self._keep_sharing:
                threading.Thread(target=target, name="recjax-stall", daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _keep_sharing(self) -> None:
        while not self._done.wait(min(self._timeout_s / 10, 10)):
            with contextlib.suppress(jax.errors.JaxRuntimeError):
                self._share()

    def _share(self) -> None:
        client = self._client
        if self._told != self._own_progress:
            self._told = self._own_progress
            self._heard = f"{jax.process_index()} {self._told}"
            client.key_value_set(_KEY, self._heard, allow_overwrite=True)
        elif (latest := client.key_value_try_get(_KEY)) != self._heard:
            self._heard, self._any_progress = latest, time.monotonic()

    def _watch(self) -> None:
        while not self._done.wait(1):
            if time.monotonic() - self._any_progress > self._timeout_s:
                print(
                    f"recjax: no progress for {self._timeout_s:g} s, so a host has stalled. This "
                    f"one was {self._doing}. If a read, a step, a compilation or a save does take "
                    "that long, raise --stall_timeout.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(STALL_STATUS)
