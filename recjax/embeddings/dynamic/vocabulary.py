"""Which keys of one table have a row: admission, expiry and the cap on its size."""

import numpy as np

from recjax.embeddings.dynamic.numbering import NONE, FreeList, extended
from recjax.embeddings.key_map import ABSENT, KeyMap
from recjax.embeddings.specs import TableSpec

RECORD = np.dtype([("key", "<i8"), ("row", "<i4"), ("count", "<i4"), ("last_seen", "<i4")])

_MOST = np.iinfo(np.int32).max
# A table over its cap is cut to this far below it, which pays for the pass over all its keys.
_SPARE_SHARE = 1 / 32


class Vocabulary:
    """The keys of a table that this host owns, each with its count, last step and row number.

    What it decides depends on steps and keys alone, never on the order in which they are stored.

    Attributes:
        step: The training batches that it has seen.
        num_rows: The keys that have a row.
    """

    def __init__(self, table: TableSpec, row_numbers: FreeList, num_owners: int) -> None:
        self.table = table
        self.step = 0
        self.num_rows = 0
        self._row_numbers = row_numbers
        self._max_rows = table.max_rows and max(1, table.max_rows // num_owners)
        self._entries = KeyMap()
        # By entry. A free entry has no row, a count of 0, and a last step that never comes.
        self._rows, self._counts, self._last_seen = np.zeros((3, 0), np.int32)
        self._oldest = np.zeros(0, np.intp)
        self._oldest_steps, self._oldest_until = self._last_seen, -1

    def find(self, keys: np.ndarray) -> np.ndarray:
        """Returns each key's row number, or `NONE`."""
        entries = self._entries.find(keys)
        rows = np.full(len(keys), NONE, np.int32)
        rows[entries != ABSENT] = self._rows[entries[entries != ABSENT]]
        return rows

    def visit(self, keys: np.ndarray, counts: np.ndarray | int) -> tuple[np.ndarray, np.ndarray]:
        """Adds to the counts of distinct keys in this step, and admits those that have enough.

        Returns:
            Each key's row number or `NONE`, and whether that row is new.
        """
        entries = self._insert(keys)
        totals = np.minimum(self._counts[entries].astype(np.int64) + counts, _MOST)
        self._counts[entries], self._last_seen[entries] = totals, self.step
        rows = self._rows[entries]
        is_new = (rows == NONE) & (totals >= min(self.table.admit_after, _MOST))
        if num_new := int(is_new.sum()):
            rows[is_new] = self._rows[entries[is_new]] = self._row_numbers.take(num_new)
            self.num_rows += num_new
        return rows, is_new

    def expire(self) -> np.ndarray:
        """Forgets the keys that the last `expire_after` steps did not see. Returns their rows."""
        if self.table.expire_after is None:
            return self._rows[:0]
        last = self.step - self.table.expire_after
        if last > self._oldest_until:
            # One pass finds all that can expire in the next eighth of that time.
            self._oldest_until = last + self.table.expire_after // 8
            oldest = np.flatnonzero(self._last_seen <= self._oldest_until)
            self._oldest = oldest[self._last_seen[oldest].argsort()]
            self._oldest_steps = self._last_seen[self._oldest]
        count = self._oldest_steps.searchsorted(np.int32(max(last, -1)), "right")
        due, self._oldest = np.split(self._oldest, [count])
        self._oldest_steps = self._oldest_steps[count:]
        return self._forget(due[self._last_seen[due] <= last])

    def enforce_cap(self) -> np.ndarray:
        """Forgets the least useful idle keys beyond `max_rows`. Returns their rows."""
        if not self._max_rows or self.num_rows <= self._max_rows:
            return self._rows[:0]
        count = self.num_rows - self._max_rows + int(self._max_rows * _SPARE_SHARE)
        entries = np.flatnonzero((self._rows != NONE) & (self._last_seen < self.step))
        ranks = self._last_seen[entries].astype(np.int64)
        if self.table.eviction == "lfu":
            ranks += self._counts[entries].astype(np.int64) << 32
        if count < len(entries):
            near = ranks <= np.partition(ranks, count - 1)[count - 1]
            entries, ranks = entries[near], ranks[near]
        return self._forget(entries[np.lexsort((self._entries.keys_at(entries), ranks))[:count]])

    def records(self) -> np.ndarray:
        """Returns a `RECORD` for every key, admitted or not."""
        keys, entries = self._entries.dump()
        records = np.empty(len(keys), RECORD)
        records["key"], records["row"] = keys, self._rows[entries]
        records["count"], records["last_seen"] = self._counts[entries], self._last_seen[entries]
        return records

    def add_records(self, records: np.ndarray) -> None:
        """Takes keys as `records` gave them, with row numbers that the caller has reserved."""
        entries = self._insert(records["key"])
        self.num_rows += int(((records["row"] != NONE) & (self._rows[entries] == NONE)).sum())
        self._rows[entries], self._counts[entries] = records["row"], records["count"]
        self._last_seen[entries] = records["last_seen"]
        self._oldest_until = -1

    def _insert(self, keys: np.ndarray) -> np.ndarray:
        entries, new = self._entries.insert(keys)
        if len(new) and (size := int(entries[new[-1]]) + 1) > len(self._rows):
            self._rows = extended(self._rows, size, NONE)
            self._counts = extended(self._counts, size, 0)
            self._last_seen = extended(self._last_seen, size, _MOST)
        return entries.astype(np.intp)

    def _forget(self, entries: np.ndarray) -> np.ndarray:
        self._entries.erase(self._entries.keys_at(entries))
        rows = self._rows[entries]
        rows = rows[rows != NONE]
        self._rows[entries], self._counts[entries], self._last_seen[entries] = NONE, 0, _MOST
        self.num_rows -= len(rows)
        return rows
