"""The rows of offloaded tables, in host memory or in a memory-mapped file."""

import contextlib
import mmap
import os
import tempfile
import threading
import weakref

import numpy as np

from recjax.display import format_bytes
from recjax.embeddings.dynamic.narrow_values import narrowed, widened
from recjax.embeddings.dynamic.numbering import NONE
from recjax.errors import InputError


class HostRows:
    """A growing `float32[rows, width]` array. Memory is taken only as rows are written.

    Args:
        folder: Holds its file, which has no name and so goes with the process. `None` is memory.
        num_narrow: How many leading columns are kept as `bfloat16`.
    """

    def __init__(
        self, width: int, folder: str | os.PathLike[str] | None, num_narrow: int = 0
    ) -> None:
        self.width, self.folder = width, None if folder is None else os.path.expanduser(folder)
        self.num_narrow = num_narrow
        self._array = np.zeros((0, 2 * width - num_narrow), np.uint16)
        self._file: int | None = None
        self._lock = threading.Lock()
        self._frozen: weakref.WeakSet[FrozenRows] = weakref.WeakSet()

    def reserve(self, num_rows: int) -> None:
        """Makes room for `num_rows` rows, or raises `InputError`."""
        if num_rows <= len(self._array):
            return
        num_rows = max(num_rows, len(self._array) * 3 // 2)
        with self._lock:
            self._array = self._in_memory(num_rows) if self.folder is None else self._map(num_rows)

    def read(self, rows: np.ndarray) -> np.ndarray:
        return widened(self._array.take(rows, axis=0), self.num_narrow)

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Sets distinct rows that there is room for."""
        with self._lock:
            for frozen in self._frozen:
                frozen.keep(rows)
            self._array[rows] = narrowed(values, self.num_narrow)

    def freeze(self) -> "FrozenRows":
        """Returns the rows as they are now, for another thread to read, without copying them."""
        frozen = FrozenRows(self, len(self._array), self._lock)
        self._frozen.add(frozen)
        return frozen

    def _in_memory(self, num_rows: int) -> np.ndarray:
        num_bytes = 2 * self._array.shape[1] * num_rows
        # The system may promise more memory than it has, and end the process when that is used.
        if num_bytes <= os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
            with contextlib.suppress(MemoryError):
                array = np.zeros((num_rows, self._array.shape[1]), np.uint16)
                array[: len(self._array)] = self._array
                return array
        raise InputError(
            f"Offloaded rows need {format_bytes(num_bytes)}, which is more memory than this "
            "process can get. Set offload_dir to keep them on disk."
        )

    def _map(self, num_rows: int) -> np.ndarray:
        assert self.folder is not None
        num_bytes = 2 * self._array.shape[1] * num_rows
        try:
            if self._file is None:
                os.makedirs(self.folder, exist_ok=True)
                with tempfile.TemporaryFile(dir=self.folder) as file:
                    self._file = os.dup(file.fileno())
                weakref.finalize(self, os.close, self._file)
            # A write to a page that the disk has no room for would end the process with SIGBUS.
            os.posix_fallocate(self._file, 0, num_bytes)
            pages = mmap.mmap(self._file, num_bytes)
        except OSError as error:
            raise InputError(
                f"Cannot keep {format_bytes(num_bytes)} of offloaded rows in {self.folder}: "
                f"{error.strerror}. Set offload_dir to a folder on a local disk with room."
            ) from error
        pages.madvise(mmap.MADV_RANDOM)
        return np.frombuffer(pages, np.uint16).reshape(num_rows, -1)


class FrozenRows:
    """An earlier state of `HostRows`: while it lives, a row is copied before it changes."""

    def __init__(self, live: HostRows, num_rows: int, lock: threading.Lock) -> None:
        self._live, self._lock = live, lock
        self._copies, self._num_copies = HostRows(live.width, live.folder, live.num_narrow), 0
        self._places = np.full(num_rows, NONE, np.int32)

    def keep(self, rows: np.ndarray) -> None:
        rows = rows[rows < len(self._places)]
        rows = rows[self._places[rows] == NONE]
        places = np.arange(self._num_copies, self._num_copies + len(rows))
        self._copies.reserve(self._num_copies + len(rows))
        self._copies.write(places, self._live.read(rows))
        self._places[rows] = places
        self._num_copies += len(rows)

    def read(self, rows: np.ndarray) -> np.ndarray:
        with self._lock:
            values, places = self._live.read(rows), self._places[rows]
            values[places != NONE] = self._copies.read(places[places != NONE])
        return values
