"""Which rows a cache holds, and which it gives up: the host's side of the cache."""

import numpy as np

from recjax.serving.addresses import ABSENT
from recjax.serving.key_index import UNKNOWN

MISS, ABSENT_SLOT, FIRST_SLOT = range(3)
"""The slots below `FIRST_SLOT` always hold zeros, the default vector."""

_SWEPT_PER_ROW = 4
_COOLING = np.float32(0.75)


class SlotMap:
    """Maps rows to slots, and keeps the rows that are used most. The caller holds a lock.

    A slot's heat is its count of uses. A hand sweeps over the slots as misses arrive and cools
    them, and a missed row replaces the coldest only if its own request used it more than that.
    So a flood of rare rows, which would empty an LRU cache, leaves the hot ones in place.
    """

    def __init__(self, num_rows: int, capacity: int) -> None:
        self.end = FIRST_SLOT + capacity
        self._slots = np.zeros(2, np.int32)
        self.allow(num_rows)
        self._rows = np.zeros(self.end, np.int64)
        self._heat = np.zeros(self.end, np.float32)
        self._pins = np.zeros(self.end, np.int32)
        self._first_free, self._hand = FIRST_SLOT, 0

    def allow(self, num_rows: int) -> None:
        """Makes room for rows numbered up to `num_rows`."""
        if num_rows + 2 > len(self._slots) or len(self._slots) == 2:
            slots = np.zeros(2 * num_rows + 3, np.int32)  # The system commits only touched pages.
            held = np.flatnonzero(self._slots[:-2])
            slots[held] = self._slots[held]
            slots[[UNKNOWN, ABSENT]] = ABSENT_SLOT  # Training too leaves unknown keys out.
            self._slots = slots

    def hand_over(self, old: np.ndarray, new: np.ndarray) -> np.ndarray:
        """Gives each `new` row its `old` row's slot, if that is cached and no request needs it.

        Returns those slots, and -1 for the other rows. The caller writes the vectors.
        """
        slots = self.find(old)
        moves = (slots >= FIRST_SLOT) & (self._pins[slots] == 0) & (self.find(new) == MISS)
        self._slots[old[moves]] = MISS
        self._slots[new[moves]], self._rows[slots[moves]] = slots[moves], new[moves]
        return np.where(moves, slots, -1)

    def find(self, rows: np.ndarray, out: np.ndarray | None = None) -> np.ndarray:
        """Returns each row's `int32` slot, or `MISS`."""
        return self._slots.take(rows, out=out, mode="wrap")

    def use(self, slots: np.ndarray) -> None:
        np.add.at(self._heat, slots.ravel(), np.float32(1))

    def pin(self, slots: np.ndarray, change: int) -> None:
        """Adds 1 or -1 to the number of requests that need these slots to stay as they are."""
        np.add.at(self._pins, slots.ravel(), np.int32(change))

    def make_room(self, rows: np.ndarray, counts: np.ndarray) -> np.ndarray:
        """Returns an emptied slot for each distinct row that deserves one, else `MISS`."""
        slots = np.zeros(len(rows), np.int32)
        wanting = np.flatnonzero(self.find(rows) == MISS)  # Another request may have been first.
        wanting = wanting[np.argsort(-counts[wanting])]
        num_free = min(self.end - self._first_free, len(wanting))
        if num_free:
            slots[wanting[:num_free]] = np.arange(self._first_free, self._first_free + num_free)
            self._first_free += num_free
        elif len(wanting) and self.end > FIRST_SLOT:
            coldest = self._sweep(len(wanting))
            wanting = wanting[: len(coldest)]
            wins = counts[wanting] > self._heat[coldest]
            slots[wanting[wins]] = victims = coldest[wins]
            self._slots[self._rows[victims]] = MISS
        return slots

    def enter(self, rows: np.ndarray, counts: np.ndarray, slots: np.ndarray) -> None:
        """Records the rows that got a slot from `make_room`, once their vectors are written."""
        kept = np.flatnonzero(slots)
        rows, slots = rows[kept], slots[kept]
        self._slots[rows], self._rows[slots], self._heat[slots] = slots, rows, counts[kept]

    def _sweep(self, count: int) -> np.ndarray:
        """Moves the hand on, and returns up to `count` unpinned slots, coldest first."""
        capacity = self.end - FIRST_SLOT
        size = min(_SWEPT_PER_ROW * count, capacity)
        swept = FIRST_SLOT + np.arange(self._hand, self._hand + size) % capacity
        self._hand = (self._hand + size) % capacity
        self._heat[swept] *= _COOLING
        swept = swept[self._pins[swept] == 0]
        return swept[self._heat[swept].argsort()[:count]]
