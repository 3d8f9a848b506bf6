"""One owner's part of the tables that share a stack.

    key --vocabulary--> row number --cache--> slot

Without offload there is no cache, and a row's number is its slot. With it, the number is the row's
place in `HostRows`, whose values are out of date while the row has a slot.
"""

import collections
import dataclasses
import math
import os
from collections.abc import Callable, Iterable, Sequence

import jax.numpy as jnp
import numpy as np
from flax import nnx

from recjax.embeddings.dynamic.cache import Cache
from recjax.embeddings.dynamic.device_rows import DeviceRows
from recjax.embeddings.dynamic.host_rows import HostRows
from recjax.embeddings.dynamic.narrow_values import num_narrow
from recjax.embeddings.dynamic.numbering import NONE, FreeList
from recjax.embeddings.dynamic.owners import Owners
from recjax.embeddings.dynamic.vocabulary import Vocabulary
from recjax.embeddings.initial_values import initial_rows
from recjax.embeddings.rounding import key_tags
from recjax.embeddings.specs import TableSpec
from recjax.errors import InputError
from recjax.sharding.plan import TableShape

KeyCounts = tuple[np.ndarray, np.ndarray]
"""Distinct `int64` keys of one table, and how often a batch has each."""

# Each growth compiles the step again, so up to this size a pool grows eightfold and not twofold.
_SMALL_POOL_BYTES = 2**24
_ROWS_PER_TRANSFER = 2**14


def value_columns(table: TableSpec) -> dict[str | None, slice]:
    """Returns where the row, under `None`, and each optimizer state lie in a row's values."""
    columns: dict[str | None, slice] = {None: slice(0, table.embedding_dim)}
    start = table.embedding_dim
    for spec in table.optimizer.state_specs:
        columns[spec.name] = slice(start, start + (1 if spec.per_row else table.embedding_dim))
        start = columns[spec.name].stop
    return columns


def state_widths(table: TableSpec) -> dict[str, int]:
    """Returns how many values each optimizer state has for a row."""
    return {name: int(c.stop - c.start) for name, c in value_columns(table).items() if name}


def value_width(table: TableSpec) -> int:
    """Returns how many values a row has. Of a `bfloat16` table, the last is its rounding's tag."""
    return table.embedding_dim + sum(state_widths(table).values()) + (table.dtype == "bfloat16")


def initial_values(table: TableSpec, seed: int, keys: np.ndarray) -> np.ndarray:
    """Returns the `float32[n, width]` rows and optimizer state that `keys` start with."""
    columns = value_columns(table)
    values = np.empty((len(keys), value_width(table)), np.float32)
    if table.dtype == "bfloat16":
        values[:, -1] = key_tags(seed, table.name, keys)
    for spec in table.optimizer.state_specs:
        values[:, columns[spec.name]] = spec.initial_value
    # Short runs keep the hash's temporaries in the processor's cache.
    run = max(1, 2**15 // table.embedding_dim)
    for start in range(0, len(keys), run):
        values[start : start + run, columns[None]] = initial_rows(
            seed, table.name, keys[start : start + run], dim=table.embedding_dim, scale=table.scale
        ).astype(jnp.dtype(table.dtype), copy=False)
    return values


@dataclasses.dataclass(frozen=True)
class Swap:
    """The traffic that a batch needs: rows that leave, then new and fetched ones that come."""

    leaving_rows: np.ndarray
    leaving_slots: np.ndarray
    new_values: np.ndarray
    fetched_rows: np.ndarray
    coming_slots: np.ndarray


class Pool:
    """The keys, rows and slots of one owner.

    Attributes:
        capacity: The slots that it needs on the devices. It at least doubles when keys outgrow it.
        counts: Of the events that `DynamicTables.stats` reports.
    """

    def __init__(
        self,
        shape: TableShape,
        tables: Sequence[TableSpec],
        device: DeviceRows,
        owners: Owners,
        *,
        seed: int,
        offload_dir: str | os.PathLike[str] | None,
    ) -> None:
        self.device, self.seed, self.fraction = device, seed, shape.cache_fraction
        self.width = value_width(tables[0])
        self.host = HostRows(self.width, offload_dir, num_narrow(shape.dtype, shape.width))
        self._tables, self._num_owners = tables, owners.count
        self._planned_slots = -(-shape.num_rows // owners.count)
        self._planned_rows = sum(table.vocabulary_size for table in tables) // owners.count
        self.clear()

    def clear(self) -> None:
        """Forgets every key. The memory of rows and slots stays, to be written again."""
        self.capacity = self._planned_slots
        self.counts: collections.Counter[str] = collections.Counter()
        self.row_numbers = FreeList()
        self.vocabularies = {
            table.name: Vocabulary(table, self.row_numbers, self._num_owners)
            for table in self._tables
        }
        self.cache = Cache() if self.fraction < 1 else None
        self._writing_back: tuple[np.ndarray, Callable[[], np.ndarray]] | None = None

    def assign(
        self, key_counts: Sequence[KeyCounts], *, training: bool
    ) -> tuple[list[np.ndarray], Swap]:
        """Returns the slots, or `NONE`, of each table's keys, and the swap that makes them true."""
        all_rows, all_new, new_values, forgotten = [], [], [], []
        for vocabulary, (keys, counts) in zip(self.vocabularies.values(), key_counts, strict=True):
            vocabulary.step += training
            # A key that was only drawn has a count of 0, and is looked up as in evaluation.
            is_seen = (counts > 0) & training if vocabulary.table.kind == "hash" else None
            if is_seen is None or is_seen.all():
                rows, is_new = vocabulary.visit(
                    keys, counts if is_seen is not None else counts.clip(1)
                )
            else:
                rows, is_new = np.full(len(keys), NONE, np.int32), np.zeros(len(keys), bool)
                rows[is_seen], is_new[is_seen] = vocabulary.visit(keys[is_seen], counts[is_seen])
            if training:
                forgotten += [expired := vocabulary.expire(), dropped := vocabulary.enforce_cap()]
                self.counts.update(expired_rows=len(expired), dropped_rows=len(dropped))
            if is_seen is not None and not is_seen.all():
                rows[~is_seen] = vocabulary.find(keys[~is_seen])
            all_rows.append(rows)
            all_new.append(is_new)
            new_values.append(initial_values(vocabulary.table, self.seed, keys[is_new]))
        if forgotten:
            self._release(np.concatenate(forgotten))
        slots = np.concatenate(all_rows)
        has_row = slots != NONE
        rows, is_new = slots[has_row], np.concatenate(all_new)[has_row]
        self.make_room()
        if self.cache is None:
            swap = Swap(rows[:0], rows[:0], np.concatenate(new_values), rows[:0], rows[is_new])
        else:
            if len(rows) > self.capacity:
                self.capacity = len(rows) * 5 // 4
            moves = self.cache.claim(rows, is_new | training, self.capacity)
            slots[has_row], is_fetched = moves.slots, moves.is_miss & ~is_new
            coming = np.concatenate([moves.slots[is_new], moves.slots[is_fetched]])
            leaving = moves.changed_rows, moves.changed_slots
            swap = Swap(*leaving, np.concatenate(new_values), rows[is_fetched], coming)
            self.counts.update(evictions=moves.num_evicted, refetches=len(swap.fetched_rows))
        if training:
            self.counts.update(lookups=len(rows), misses=len(swap.coming_slots))
        return np.split(slots, np.cumsum([len(each) for each in all_rows[:-1]])), swap

    def make_room(self) -> None:
        """Raises the capacity, and lengthens the host's array, for the rows that there are now."""
        needed = self.row_numbers.limit
        if self.cache is not None:
            self.host.reserve(max(needed, self._planned_rows))
            growing = (each for each in self.vocabularies.values() if each.table.kind == "hash")
            needed = math.floor(self.fraction * sum(vocabulary.num_rows for vocabulary in growing))
        self.grow_to(needed)

    def grow_to(self, num_slots: int) -> None:
        """Raises the capacity geometrically until it is `num_slots` or more."""
        while self.capacity < num_slots:
            is_small = (
                self.cache is None and 8 * self.capacity * self.width * 4 <= _SMALL_POOL_BYTES
            )
            self.capacity *= 8 if is_small else 2

    def attach(self, states: Iterable[nnx.Variable]) -> None:
        """Takes a new row optimizer's variables, and gives the rows in slots their tags."""
        self.device.variables[1:] = states
        for name, vocabulary in self.vocabularies.items():
            if vocabulary.table.dtype == "bfloat16":
                records = vocabulary.records()
                records = records[self.slots(records["row"]) != NONE]
                for start in range(0, len(records), _ROWS_PER_TRANSFER):
                    some = records[start : start + _ROWS_PER_TRANSFER]
                    values, _ = self.read(name, keys := some["key"].copy())
                    values[:, -1] = key_tags(self.seed, name, keys)
                    self.device.write(self.slots(some["row"]), values)

    def check_state(self) -> None:
        if not self.device.holds_state:
            raise InputError("Create the RowOptimizer first: its state moves with the rows.")

    def coming_values(self, swap: Swap) -> np.ndarray:
        """Returns what a swap puts into slots. The previous one must have been finished."""
        assert self._writing_back is None
        if not len(swap.fetched_rows):
            return swap.new_values
        return np.concatenate([swap.new_values, self.host.read(swap.fetched_rows)])

    def start(self, swap: Swap, values: np.ndarray) -> None:
        """Queues a swap on the devices."""
        if len(swap.leaving_rows):
            self._writing_back = swap.leaving_rows, self.device.read(swap.leaving_slots)
        self.device.write(swap.coming_slots, values)

    def finish(self) -> None:
        """Waits for the rows that the last swap evicted, and stores them."""
        if self._writing_back is not None:
            rows, wait = self._writing_back
            self.host.write(rows, wait())
            self._writing_back = None

    def read(self, table: str, keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the values of keys, initial ones for those without a row, and which have one."""
        self.finish()
        rows = self.vocabularies[table].find(keys)
        values, slots = np.empty((len(keys), self.width), np.float32), self.slots(rows)
        # Without a row optimizer the devices hold no state, which then has its initial value.
        unknown = (rows == NONE) | (not self.device.holds_state)
        values[unknown] = initial_values(self.vocabularies[table].table, self.seed, keys[unknown])
        on_host = (rows != NONE) & (slots == NONE)
        values[on_host] = self.host.read(rows[on_host])
        if (slots != NONE).any():
            found = self.device.read(slots[slots != NONE])()
            values[slots != NONE, : found.shape[1]] = found
        return values, rows != NONE

    def admit(self, table: str, keys: np.ndarray) -> np.ndarray:
        """Returns the row numbers of distinct keys. New ones must be given values by `write`."""
        vocabulary = self.vocabularies[table]
        rows = vocabulary.find(keys)
        rows[rows == NONE], _ = vocabulary.visit(keys[rows == NONE], vocabulary.table.admit_after)
        self.make_room()
        return rows

    def write(self, rows: np.ndarray, values: np.ndarray) -> None:
        """Sets the values of distinct rows, wherever they are."""
        self.finish()
        if self.cache is not None:
            self.host.write(rows, values)
        slots = self.slots(rows)
        self.device.write(slots[slots != NONE], values[slots != NONE])

    def slots(self, rows: np.ndarray) -> np.ndarray:
        """Returns the slot of each row, or `NONE` if it is on the host or is `NONE` itself."""
        slots = rows.copy()
        if self.cache is not None:
            slots[rows != NONE] = self.cache.find(rows[rows != NONE])
        return slots

    def _release(self, rows: np.ndarray) -> None:
        self.row_numbers.release(rows)
        if self.cache is not None and len(rows):
            self.cache.drop(rows)
