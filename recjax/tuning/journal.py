"""A study's log as numbered files, which machines share on any disk or bucket with no lock."""

import contextlib
import json
import time
from typing import Any

from optuna.storages.journal import BaseJournalBackend

from recjax.storage import Path

PATIENCE_S = 10.0


class Journal(BaseJournalBackend):
    """Whoever creates the next file has written the next entry. The others read it and move on."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._num_files = folder, 0
        self._logs: list[dict[str, Any]] = []

    def read_logs(self, log_number_from: int) -> list[dict[str, Any]]:
        while self._read_next() is not None:
            pass
        return self._logs[log_number_from:]

    def append_logs(self, logs: list[dict[str, Any]]) -> None:
        data = json.dumps(logs).encode()
        while True:
            with contextlib.suppress(FileExistsError):
                self._next.create_new(data)
            if self._read_next() == data:
                return

    @property
    def _next(self) -> Path:
        return self._folder / f"{self._num_files:06d}.json"

    def _read_next(self) -> bytes | None:
        deadline = time.monotonic() + PATIENCE_S
        while True:
            try:
                self._logs += json.loads(data := self._next.read_bytes())
            except FileNotFoundError:
                return None
            except ValueError:
                # Its writer is not done, or was killed. One that wakes up later writes again.
                if time.monotonic() > deadline:
                    self._next.write_text("[]")
                time.sleep(0.05)
            else:
                self._num_files += 1
                return data
