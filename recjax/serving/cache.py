"""The hot rows of a model on one device, over a store that has them all."""

import contextlib
import dataclasses
import logging
import math
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from recjax.embeddings.layout import RowLayout
from recjax.embeddings.planning import needs_packing
from recjax.errors import InputError
from recjax.serving import records
from recjax.serving.addresses import Group
from recjax.serving.deltas import Layer, Layers
from recjax.serving.folder import Export
from recjax.serving.key_index import UNKNOWN
from recjax.serving.programs import Programs, padded_size, padded_sizes
from recjax.serving.slots import FIRST_SLOT, MISS, SlotMap

_MAX_BACKGROUND_FETCHES = 64
_FEWEST_ROWS_WRITTEN = 64

Result = TypeVar("Result")


@dataclasses.dataclass(frozen=True)
class CacheStats:
    """Counts of lookups. An id that a request holds twice counts twice.

    Attributes:
        hits: Those answered from the device.
        misses: Those whose row was only in the store.
        defaulted: The misses that were answered with zeros, under `hit_rate_threshold`.
        unknown: Keys that a hash table does not have. They are neither hits nor misses.
    """

    hits: int = 0
    misses: int = 0
    defaulted: int = 0
    unknown: int = 0

    @property
    def hit_rate(self) -> float | None:
        """The share of hits among hits and misses, or `None` before the first."""
        return self.hits / (self.hits + self.misses) if self.hits or self.misses else None

    def __str__(self) -> str:
        rate = "undefined" if self.hit_rate is None else f"{self.hit_rate:.1%}"
        return (
            f"cache hit rate {rate}: {self.hits:,} hits, {self.misses:,} misses "
            f"({self.defaulted:,} answered with the default vector), {self.unknown:,} unknown keys"
        )


class _Misses(NamedTuple):
    """A group's distinct missed rows, their counts, and where in the request each one goes."""

    rows: np.ndarray
    counts: np.ndarray
    places: np.ndarray
    indices: np.ndarray


class GroupCache:
    """One group's array: the cached rows, then room for the missed rows of one request."""

    def __init__(
        self, group: Group, fraction: float, max_batch_size: int, device: jax.Device
    ) -> None:
        capacity = math.ceil(fraction * group.num_rows)
        num_lines = group.lines.stop - group.lines.start
        self._max_lookups = max_batch_size * num_lines
        self.max_misses = min(2 * group.num_rows + 1, self._max_lookups)  # Deltas may add rows.
        self.num_slots = FIRST_SLOT + capacity + self.max_misses
        if self.num_slots >= 2**31:
            raise InputError(f"A cache of {capacity:,} rows is too large. Lower cache_fraction.")
        self.group, self.slots = group, SlotMap(group.num_rows, capacity)
        self.layout = layout = RowLayout(group.dim, needs_packing(device.platform))
        self.array = jnp.zeros(layout.stored_shape(self.num_slots), jnp.float32, device=device)
        self.described = array = jax.ShapeDtypeStruct(
            self.array.shape, jnp.float32, sharding=self.array.sharding
        )

        def lower(size: int) -> jax.stages.Lowered:
            slots = jax.ShapeDtypeStruct((size,), jnp.int32)
            vectors = jax.ShapeDtypeStruct((size, layout.dim), jnp.float32)
            return jax.jit(layout.write, donate_argnums=0).lower(array, slots, vectors)

        self.writers = Programs(lower)

    def has_room_for(self, num_rows: int) -> bool:
        """Returns whether any request fits if the group has so many rows."""
        return min(num_rows, self._max_lookups) <= self.max_misses

    def write_size(self, count: int) -> int:
        return padded_size(max(count, _FEWEST_ROWS_WRITTEN), self.max_misses)

    def write(self, misses: _Misses, vectors: np.ndarray) -> np.ndarray:
        """Puts the missed rows, whose `vectors` are padded, on the device. Returns their slots."""
        admitted = self.slots.make_room(misses.rows, misses.counts)
        slots = np.full(len(vectors), -1, np.int32)
        passing = np.arange(self.slots.end, self.slots.end + len(admitted))
        slots[: len(admitted)] = np.where(admitted == MISS, passing, admitted)
        self.array = self.writers[len(vectors)](self.array, slots, vectors)
        self.slots.enter(misses.rows, misses.counts, admitted)
        return slots


class Cache:
    """Gives any request all of its rows on the device, however few of them are kept.

    Work on the arrays is started under one lock, and the device runs it in that order. The store
    is read outside the lock, so a slow store holds up no request that hits.
    """

    def __init__(
        self, parts: Sequence[GroupCache], layers: Layers, hit_rate_threshold: float | None
    ) -> None:
        self.parts, self.layers = parts, layers
        self.stats = CacheStats()
        self._threshold = hit_rate_threshold
        self._lock = threading.Lock()
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="recjax-fetch")
        self._fetch_permits = threading.Semaphore(_MAX_BACKGROUND_FETCHES)
        self._fetch_failed = False

    def run(
        self,
        rows: np.ndarray,
        start: Callable[[list[jax.Array], np.ndarray], Result],
        layers: Sequence[Layer],
    ) -> Result:
        """Returns `start(arrays, slots)`, called while each of `rows` is in its slot.

        Args:
            rows: `int64[lines, batch]`, from an `Addresser`.
            start: Starts a computation on the groups' arrays, and does not wait for it. It may
                keep `slots`, which no one changes.
            layers: Those that the rows are in, which a fetch in the background keeps open.
        """
        slots = np.empty(rows.shape, np.int32)
        with self._lock:
            for part in self.parts:
                part.slots.find(rows[part.group.lines], out=slots[part.group.lines])
            num_misses = slots.size - int(np.count_nonzero(slots))
            if not num_misses or self._defaults(rows, slots, num_misses, layers):
                started = start([part.array for part in self.parts], slots)
                self._count(rows, slots, num_misses, num_misses)  # While the device works.
                return started
            self._count(rows, slots, num_misses, 0)
            self._pin(slots, 1)
        with self._unpinning(slots):
            misses = [_misses(rows[p.group.lines], slots[p.group.lines]) for p in self.parts]
            vectors, filled = self._fetch(misses), slots.copy()
            self._fetch_failed = False
            with self._lock:
                for part, missed, found in zip(self.parts, misses, vectors, strict=True):
                    if found is not None:
                        written = part.write(missed, found)
                        filled[part.group.lines].put(missed.places, written[missed.indices])
                return start([part.array for part in self.parts], filled)

    def compile(self, max_batch_size: int) -> None:
        """Compiles every write that a request of up to `max_batch_size` samples can need."""
        for part in self.parts:
            lines = part.group.lines
            most = part.write_size(max_batch_size * (lines.stop - lines.start))
            for size in padded_sizes(most):
                part.writers[part.write_size(size)]

    def load(self, export: Export) -> list[Layer]:
        """Returns the layers of an export, whose rows the cache can hold from then on."""
        layers = self.layers.load(export)
        with self._lock:
            for part in self.parts:
                part.slots.allow(self.layers.num_rows[part.group.dim])
        return layers

    def replace(self, dim: int, old: np.ndarray, new: np.ndarray) -> None:
        """Puts each `new` row in the place of its `old` row, where that is cached."""
        (part,) = (each for each in self.parts if each.group.dim == dim)
        with self._lock:
            is_cached = (part.slots.find(old) >= FIRST_SLOT) & (part.slots.find(new) == MISS)
        order = new[is_cached].argsort()
        old, new = old[is_cached][order], new[is_cached][order]
        # A size that is compiled already, and small enough not to hold requests up.
        size = max(list(part.writers), default=part.write_size(len(new)))
        for start in range(0, len(new), size):
            own = slice(start, start + size)
            wanted = {each.group.dim: new[:0] for each in self.parts} | {dim: new[own]}
            vectors, slots = np.zeros((size, dim), np.float32), np.full(size, -1, np.int32)
            vectors[: len(new[own])] = records.decode(self.layers.read(wanted)[dim])
            writer = part.writers[size]
            with self._lock:
                slots[: len(new[own])] = part.slots.hand_over(old[own], new[own])
                part.array = writer(part.array, slots, vectors)

    def _defaults(
        self, rows: np.ndarray, slots: np.ndarray, num_misses: int, layers: Sequence[Layer]
    ) -> bool:
        """Returns whether the misses may stay zeros, and if so has them fetched afterwards."""
        if self._threshold is None or self._fetch_failed:
            return False
        num_hits = np.count_nonzero(slots >= FIRST_SLOT)
        if num_hits / (num_hits + num_misses) < self._threshold:
            return False
        if permitted := self._fetch_permits.acquire(blocking=False):
            self._fetcher.submit(self._fetch_behind, rows, slots, layers)
        return permitted

    def _count(self, rows: np.ndarray, slots: np.ndarray, misses: int, defaulted: int) -> None:
        for part in self.parts:
            part.slots.use(slots[part.group.lines])
        before, hits = self.stats, int(np.count_nonzero(slots >= FIRST_SLOT))
        unknown = 0 if hits + misses == slots.size else int(np.count_nonzero(rows == UNKNOWN))
        self.stats = CacheStats(
            before.hits + hits,
            before.misses + misses,
            before.defaulted + defaulted,
            before.unknown + unknown,
        )

    def _pin(self, slots: np.ndarray, change: int) -> None:
        for part in self.parts:
            part.slots.pin(slots[part.group.lines], change)

    @contextlib.contextmanager
    def _unpinning(self, slots: np.ndarray) -> Iterator[None]:
        try:
            yield
        finally:
            with self._lock:
                self._pin(slots, -1)

    def _fetch(self, misses: Sequence[_Misses]) -> list[np.ndarray | None]:
        """Returns each group's missed vectors, padded for `write`, from one read of the store."""
        wanted = {p.group.dim: each.rows for p, each in zip(self.parts, misses, strict=True)}
        found = self.layers.read(wanted)
        vectors: list[np.ndarray | None] = []
        for part, count in zip(self.parts, map(len, wanted.values()), strict=True):
            padded = None
            if count:
                padded = np.zeros((part.write_size(count), part.group.dim), np.float32)
                padded[:count] = records.decode(found[part.group.dim])
                part.writers[len(padded)]  # Any compiling is done here, outside the lock.
            vectors.append(padded)
        return vectors

    def _fetch_behind(self, rows: np.ndarray, slots: np.ndarray, _: Sequence[Layer]) -> None:
        try:
            misses = [_misses(rows[p.group.lines], slots[p.group.lines]) for p in self.parts]
            vectors = self._fetch(misses)
            with self._lock:
                for part, missed, found in zip(self.parts, misses, vectors, strict=True):
                    if found is not None:
                        part.write(missed, found)
        except Exception as error:
            # The next miss then reads the store itself, and so its caller meets the error.
            self._fetch_failed = True
            logging.getLogger(__name__).warning(
                "No more defaults until the store answers. %s", error
            )
        finally:
            self._fetch_permits.release()


def _misses(rows: np.ndarray, slots: np.ndarray) -> _Misses:
    places = np.flatnonzero(slots == MISS)
    distinct, indices, counts = np.unique(
        rows.take(places), return_inverse=True, return_counts=True
    )
    return _Misses(distinct, counts, places, indices)
