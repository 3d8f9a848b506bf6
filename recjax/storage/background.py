"""Files that are worth less than the work they record, such as a run's metrics."""

import logging
import threading
import time

from recjax.storage.paths import Path, is_bucket

PATIENCE_S = 10.0
_PAUSE_S = 1.1  # Cloud Storage takes one write a second for each object.
_UPLOAD_EVERY_S = 30.0
_log = logging.getLogger(__name__)


class BackgroundFile:
    """A file that a thread keeps up to date. No call raises, or waits longer than `PATIENCE_S`.

    The content stays in memory. After a failure it is written whole, so neither a torn write nor
    one that landed unnoticed leaves a trace. A disk gets each change at once, and a bucket the
    latest content every half minute.
    """

    def __init__(self, path: Path) -> None:
        self._path, self._changed = path, threading.Condition()
        self._content = bytearray()
        self._num_stored: int | None = None  # How much of the content is known to be there.
        self._version = self._stored_version = self._wanted_version = 0
        self._is_closed = self._is_failing = self._is_late = False
        threading.Thread(target=self._keep, name="recjax-file", daemon=True).start()

    def replace(self, data: bytes) -> None:
        with self._changed:
            self._content, self._num_stored = bytearray(), None
            self.append(data)

    def append(self, data: bytes) -> None:
        with self._changed:
            self._content += data
            self._version += 1
            self._changed.notify_all()

    def flush(self, *, wait: bool = True) -> None:
        """Has the content written soon. Once a wait was in vain, none waits until a write works."""
        with self._changed:
            self._wanted_version = self._version
            self._changed.notify_all()
            if wait and not self._is_late:
                self._is_late = not self._changed.wait_for(self._is_stored, PATIENCE_S)

    def close(self) -> None:
        with self._changed:
            self._is_late = False
            self.flush()
            self._is_closed = True
            self._changed.notify_all()
            if not self._is_stored():
                _log.warning("%s could not be brought up to date.", self._path)

    def _is_stored(self) -> bool:
        return self._stored_version == self._version

    def _keep(self) -> None:
        def is_urgent() -> bool:
            return self._is_closed or self._wanted_version > self._stored_version

        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._is_closed or not self._is_stored())
                if self._is_closed:
                    return
            self._write()
            if self._is_failing or is_bucket(self._path):
                time.sleep(_PAUSE_S)
                with self._changed:
                    self._changed.wait_for(is_urgent, _UPLOAD_EVERY_S)

    def _write(self) -> None:
        with self._changed:
            content, version, size = self._content, self._version, len(self._content)
            start = None if is_bucket(self._path) else self._num_stored
            data, self._num_stored = bytes(content[start:]), None
        try:
            (self._path.write_bytes if start is None else self._path.append)(data)
        except Exception as error:
            if not self._is_failing:
                _log.warning("%s\nThe work goes on, and that file catches up when it can.", error)
            self._is_failing = True
            return
        with self._changed:
            self._num_stored = size if content is self._content else None
            self._stored_version, self._is_failing, self._is_late = version, False, False
            self._changed.notify_all()
