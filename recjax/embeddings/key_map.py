"""The host-side map from 64-bit keys to the rows of a device array."""

import threading
import weakref
from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from recjax.embeddings import native
from recjax.errors import InputError

ABSENT = -1
"""The slot of a key that is not in the map. Kernels skip it as an id."""

_MAX_SLOTS = 2**31 - 1


class KeyMap:
    """A growing map from int64 keys, none of them reserved, to int32 slots.

    A new key takes the lowest free slot and keeps it until it is erased. So slots stay below the
    largest size that the map has had. At that size it takes 20 to 30 bytes a key; it never shrinks.

    Methods take arrays of any shape, go through them in row-major order, and release the GIL.
    Calls from several threads take turns.
    """

    def __init__(self, *, num_slots: int = 0) -> None:
        """Makes an empty map, with room for `num_slots` keys before it first grows."""
        if not 0 <= num_slots <= _MAX_SLOTS:
            raise InputError(f"A key map has from 0 to {_MAX_SLOTS} slots; got {num_slots}.")
        try:
            self._library = native.load()
        except OSError as error:
            raise InputError(f"Hash and offloaded tables need the key map, but {error}.") from error
        self._handle = self._library.recjax_key_map_create(num_slots)
        if not self._handle:
            raise MemoryError(f"There is no memory for a key map of {num_slots} slots.")
        self._lock = threading.Lock()
        release = weakref.finalize(self, self._library.recjax_key_map_destroy, self._handle)
        release.atexit = False  # A daemon thread may still be inside a call at exit.

    def __len__(self) -> int:
        return self._call(self._library.recjax_key_map_size)

    @property
    def nbytes(self) -> int:
        """The host memory that the map holds."""
        return self._call(self._library.recjax_key_map_bytes)

    def find(self, keys: ArrayLike) -> np.ndarray:
        """Returns each key's `int32` slot, or `ABSENT`."""
        keys = _as_keys(keys)
        slots = np.empty(keys.shape, np.int32)
        self._call(self._library.recjax_key_map_find, keys, keys.size, slots)
        return slots

    def insert(self, keys: ArrayLike) -> tuple[np.ndarray, np.ndarray]:
        """Gives a slot to each key that has none.

        Returns:
            Each key's `int32` slot, and `int64[new keys]` ascending flat positions: where each new
            key first occurs.

        Raises:
            MemoryError: The map cannot grow. It keeps the keys that it had before the call.
        """
        keys = _as_keys(keys)
        slots, new = np.empty(keys.shape, np.int32), np.empty(keys.size, np.int64)
        num_new = self._call(self._library.recjax_key_map_insert, keys, keys.size, slots, new)
        if num_new < 0:
            raise MemoryError(
                f"A key map of {len(self)} keys cannot take {keys.size} more: host memory is "
                f"exhausted, or it would pass {_MAX_SLOTS} keys."
            )
        return slots, new[:num_new].copy()

    def erase(self, keys: ArrayLike) -> np.ndarray:
        """Removes keys and returns the slots that they had; a repeat or a stranger is `ABSENT`."""
        keys = _as_keys(keys)
        slots = np.empty(keys.shape, np.int32)
        self._call(self._library.recjax_key_map_erase, keys, keys.size, slots)
        return slots

    def keys_at(self, slots: ArrayLike) -> np.ndarray:
        """Returns the `int64` key in each slot; all must be in use."""
        slots = _as_slots(slots)
        keys = np.empty(slots.shape, np.int64)
        free = self._call(self._library.recjax_key_map_keys_at, slots, slots.size, keys)
        if free >= 0:
            raise InputError(f"Slot {slots.flat[free]} of the key map holds no key.")
        return keys

    def dump(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns all `int64[n]` keys and their `int32[n]` slots, by ascending slot."""
        with self._lock:
            size = self._library.recjax_key_map_size(self._handle)
            keys, slots = np.empty(size, np.int64), np.empty(size, np.int32)
            self._library.recjax_key_map_dump(self._handle, keys.ctypes.data, slots.ctypes.data)
        return keys, slots

    def _call(self, function: Callable[..., int], *arguments: np.ndarray | int) -> int:
        plain = [item.ctypes.data if isinstance(item, np.ndarray) else item for item in arguments]
        with self._lock:
            return function(self._handle, *plain)


def _as_keys(values: ArrayLike, what: str = "Keys") -> np.ndarray:
    array = np.asarray(values)
    if array.size and not (array.dtype.kind in "iu" and np.can_cast(array.dtype, np.int64)):
        raise InputError(
            f"{what} must be integers of a type that fits int64; got {array.dtype}. Hash strings "
            "first, and pass uint64 as `.view(np.int64)`."
        )
    return np.require(array, np.int64, ["C_CONTIGUOUS", "ALIGNED"])


def _as_slots(values: ArrayLike) -> np.ndarray:
    slots = _as_keys(values, "Slots")
    if (outside := slots[(slots < 0) | (slots >= _MAX_SLOTS)]).size:
        raise InputError(f"Slots run from 0 to {_MAX_SLOTS - 1}; got {outside[0]}.")
    return slots.astype(np.int32)
