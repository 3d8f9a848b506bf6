"""Handing out small integers, and the arrays that they index."""

import numpy as np

NONE = -1
"""Stands where there is no row or no slot."""


class FreeList:
    """Hands out the lowest numbers that are not in use, so its future depends on those alone.

    Attributes:
        limit: No number that was ever handed out reaches it.
    """

    def __init__(self) -> None:
        self.load(np.zeros(0, np.int32))

    def load(self, in_use: np.ndarray) -> None:
        """Starts again, with these numbers in use."""
        self.limit = int(in_use.max(initial=NONE)) + 1
        is_free = np.ones(self.limit, bool)
        is_free[in_use] = False
        self._free = np.flatnonzero(is_free).astype(np.int32)

    def __len__(self) -> int:
        return self.limit - len(self._free)

    def take(self, count: int) -> np.ndarray:
        """Returns `int32[count]` ascending numbers, which are now in use."""
        reused, self._free = self._free[:count], self._free[count:]
        first, self.limit = self.limit, self.limit + int(count) - len(reused)
        return np.concatenate([reused, np.arange(first, self.limit, dtype=np.int32)])

    def release(self, numbers: np.ndarray) -> None:
        if len(numbers):
            self._free = np.sort(np.concatenate([self._free, numbers], dtype=np.int32))


def extended(array: np.ndarray, size: int, fill: int) -> np.ndarray:
    """Returns `array` if it has `size` elements, or else a copy that is longer by half at least."""
    if len(array) >= size:
        return array
    return np.pad(array, (0, max(size - len(array), len(array) // 2)), constant_values=fill)
