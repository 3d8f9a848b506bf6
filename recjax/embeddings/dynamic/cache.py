"""Which rows of offloaded tables are in the device's slots."""

import dataclasses

import numpy as np

from recjax.embeddings.dynamic.numbering import NONE, FreeList, extended

# At least this share of the slots is emptied at once, which pays for the pass over all of them.
_SPARE_SHARE = 1 / 32


@dataclasses.dataclass(frozen=True)
class Moves:
    """What must happen before a batch runs.

    Attributes:
        slots: Of each row of the batch.
        is_miss: Whether that row has yet to be put there.
        num_evicted: The rows that made room.
        changed_rows: Those of them that must first be written back.
        changed_slots: Where those are now.
    """

    slots: np.ndarray
    is_miss: np.ndarray
    num_evicted: int
    changed_rows: np.ndarray
    changed_slots: np.ndarray


class Cache:
    """A map between row numbers and slots, which evicts the rows least recently used.

    Attributes:
        clock: The batches so far.
        last_used: By slot, the `clock` of the last batch that had its row.
    """

    def __init__(self) -> None:
        self.clock = 0
        self._numbers = FreeList()
        self._slot_of_row, self._row_in_slot, self.last_used = np.zeros((3, 0), np.int32)
        self._is_changed = np.zeros(0, bool)

    def find(self, rows: np.ndarray) -> np.ndarray:
        """Returns each row's slot, or `NONE`."""
        self._slot_of_row = extended(self._slot_of_row, int(rows.max(initial=NONE)) + 1, NONE)
        return self._slot_of_row[rows]

    def claim(self, rows: np.ndarray, will_change: np.ndarray, capacity: int) -> Moves:
        """Gives one of `capacity` slots to each distinct row of a batch, and evicts only others."""
        self.clock += 1
        slots = self.find(rows)
        is_miss = slots == NONE
        self.last_used[slots[~is_miss]] = self.clock
        num_misses = int(is_miss.sum())
        victims = self._least_recent(len(self._numbers) + num_misses - capacity, capacity)
        changed = victims[self._is_changed[victims]]
        changed_rows = self._row_in_slot[changed]
        self.drop(self._row_in_slot[victims])
        slots[is_miss] = self._numbers.take(num_misses)
        self._occupy(rows[is_miss], slots[is_miss], self.clock)
        self._is_changed[slots[will_change]] = True
        return Moves(slots, is_miss, len(victims), changed_rows, changed)

    def drop(self, rows: np.ndarray) -> None:
        """Frees the slots of those of `rows` that have one."""
        slots = self.find(rows)
        slots = slots[slots != NONE]
        self._slot_of_row[rows], self._row_in_slot[slots] = NONE, NONE
        self._numbers.release(slots)

    def load(
        self, rows: np.ndarray, slots: np.ndarray, last_used: np.ndarray, *, clock: int
    ) -> None:
        """Fills an empty cache with rows that equal the host's."""
        self.clock = clock
        self._numbers.load(slots)
        self.find(rows)
        self._occupy(rows, slots, last_used)

    def _occupy(self, rows: np.ndarray, slots: np.ndarray, last_used: np.ndarray | int) -> None:
        size = self._numbers.limit
        self._row_in_slot = extended(self._row_in_slot, size, NONE)
        self.last_used = extended(self.last_used, size, 0)
        self._is_changed = extended(self._is_changed, size, False)
        self._slot_of_row[rows], self._row_in_slot[slots] = slots, rows
        self.last_used[slots], self._is_changed[slots] = last_used, False

    def _least_recent(self, count: int, capacity: int) -> np.ndarray:
        """Returns `count` or more ascending slots that this batch does not use; ties go by slot."""
        if count <= 0:
            return np.zeros(0, np.intp)
        count = max(count, int(capacity * _SPARE_SHARE))
        slots = np.flatnonzero((self._row_in_slot != NONE) & (self.last_used < self.clock))
        if count >= len(slots):
            return slots
        ranks = (self.last_used[slots].astype(np.int64) << 32) + slots
        return slots[ranks <= np.partition(ranks, count - 1)[count - 1]]
