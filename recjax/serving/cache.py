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
from recjax.serving.errors import LostRowsError
from recjax.serving.key_index import UNKNOWN
from recjax.serving.programs import Programs, padded_size, padded_sizes
from recjax.serving.slots import FIRST_SLOT, MISS, SlotMap
from recjax.serving.stores.interface import Reader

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
        self.max_misses = min(max(group.num_rows, 1), max_batch_size * num_lines)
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
        self,
        parts: Sequence[GroupCache],
        reader: Reader,
        dtype: records.DType,
        hit_rate_threshold: float | None,
    ) -> None:
        self.parts = parts
        self.stats = CacheStats()
        self._reader, self._threshold = reader, hit_rate_threshold
        self._types = [records.record_type(dtype, part.group.dim) for part in parts]
        self._lock = threading.Lock()
        self._fetcher = ThreadPoolExecutor(1, thread_name_prefix="recjax-fetch")
        self._fetch_permits = threading.Semaphore(_MAX_BACKGROUND_FETCHES)
        self._fetch_failed = False

    def run(
        self, rows: np.ndarray, start: Callable[[list[jax.Array], np.ndarray], Result]
    ) -> Result:
        """Returns `start(arrays, slots)`, called while each of `rows` is in its slot.

        Args:
            rows: `int64[lines, batch]`, from an `Addresser`.
            start: Starts a computation on the groups' arrays, and does not wait for it. It may
                keep `slots`, which no one changes.
        """
        slots = np.empty(rows.shape, np.int32)
        with self._lock:
            for part in self.parts:
                part.slots.find(rows[part.group.lines], out=slots[part.group.lines])
            num_misses = slots.size - int(np.count_nonzero(slots))
            if not num_misses or self._defaults(rows, slots, num_misses):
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

    def close(self) -> None:
        """Closes the store, after any fetches that are under way."""
        try:
            self._fetcher.submit(self._reader.close)
        except RuntimeError:  # Python is exiting, and has waited for the fetches.
            self._reader.close()
        self._fetcher.shutdown(wait=False)

    def _defaults(self, rows: np.ndarray, slots: np.ndarray, num_misses: int) -> bool:
        """Returns whether the misses may stay zeros, and if so has them fetched afterwards."""
        if self._threshold is None or self._fetch_failed:
            return False
        num_hits = np.count_nonzero(slots >= FIRST_SLOT)
        if num_hits / (num_hits + num_misses) < self._threshold:
            return False
        if permitted := self._fetch_permits.acquire(blocking=False):
            self._fetcher.submit(self._fetch_behind, rows, slots)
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
        wanted = [m.rows + part.group.first_row for part, m in zip(self.parts, misses, strict=True)]
        data, offset = self._reader.read(np.concatenate(wanted)), 0
        expected = sum(len(w) * kind.itemsize for w, kind in zip(wanted, self._types, strict=True))
        if len(data) != expected:
            raise LostRowsError(
                f"The store gave {len(data):,} bytes for rows of {expected:,}. Fill it again."
            )
        vectors: list[np.ndarray | None] = []
        for part, kind, count in zip(self.parts, self._types, map(len, wanted), strict=True):
            padded = None
            if count:
                padded = np.zeros((part.write_size(count), part.group.dim), np.float32)
                padded[:count] = records.decode(np.frombuffer(data, kind, count, offset))
                offset += count * kind.itemsize
                part.writers[len(padded)]  # Any compiling is done here, outside the lock.
            vectors.append(padded)
        return vectors

    def _fetch_behind(self, rows: np.ndarray, slots: np.ndarray) -> None:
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
