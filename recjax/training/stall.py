"""Ends a run on several hosts when one of them is stuck."""

import os
import sys
import threading
import time
from typing import Self

import jax

STALL_STATUS = 3


class StallWatch:
    """Ends this process when one of several hosts has made no progress for `timeout_s`.

    Heartbeats notice a host that died. One that is alive but stuck, say in a read, keeps the
    others waiting inside a collective, which nothing but the end of the process interrupts.
    """

    def __init__(self, timeout_s: float) -> None:
        self._timeout_s = timeout_s
        self._done = threading.Event()
        self.tick()

    def tick(self) -> None:
        """Notes progress."""
        self._last_progress = time.monotonic()

    def __enter__(self) -> Self:
        self.tick()
        if jax.process_count() > 1:
            threading.Thread(target=self._watch, daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    def _watch(self) -> None:
        while not self._done.wait(1):
            if time.monotonic() - self._last_progress > self._timeout_s:
                print(
                    f"recjax: no progress for {self._timeout_s:g} s, so a host has stalled. If a "
                    "step, a compilation or a save does take that long, raise --stall_timeout.",
                    file=sys.stderr,
                    flush=True,
                )
                os._exit(STALL_STATUS)
