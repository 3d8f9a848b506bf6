"""All vocabularies of a transform as two flat arrays, which are searched as they lie on disk.

`hashes` holds each vocabulary's `mix(key)` in rising order and then the largest uint64, which ends
every search. A key's id is its rank there plus 1; id 0 is for rare and unseen keys. `starts` gives,
per vocabulary and value of a hash's leading bits, the rank at which to start looking. Vocabularies
that have grown keep their ids, so a third array, `ids`, gives the id of each rank plus 1.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from typing import IO

import numpy as np

from recjax.data.conversion import hashing, native_functions
from recjax.errors import InputError
from recjax.storage import Path, commit_file, is_bucket

_HASHES, _STARTS, _IDS = "hashes.bin", "starts.bin", "ids.bin"
_END = np.array([2**64 - 1], "<u8")
_STEP = 2**20


def _bits(size: int) -> int:
    """Small vocabularies get sparser `starts`, where it is cheap, for fewer second looks."""
    return min(size.bit_length() + (2 if size < 2**17 else 0), 31)


class Vocabularies:
    """Looks keys up in several vocabularies at once. It never changes, so threads may share it.

    Args:
        folder: Where `write` put them. Local files are memory-mapped.
        sizes: Of each vocabulary, with its row 0.
        has_ids: What `write_by_id` returned.
    """

    def __init__(self, folder: Path, sizes: Sequence[int], has_ids: bool = False):
        self.has_ids = has_ids
        bits = np.array([_bits(size) for size in sizes], np.int64)
        self._sizes = np.array(sizes, np.int64)
        self._shifts = (64 - bits).astype(np.uint64)
        self._first_hashes = self._sizes.cumsum() - self._sizes
        self._first_starts = (1 << bits).cumsum() - (1 << bits)
        self._tables = np.stack([self._first_hashes, self._first_starts, self._sizes, 64 - bits], 1)
        self._hashes = load_array(folder / _HASHES, "<u8", sum(sizes))
        self._starts = load_array(folder / _STARTS, "<i4", int((1 << bits).sum()))
        self._ids = load_array(folder / _IDS, "<i4", sum(sizes) * has_ids)

    def lookup(self, tables: np.ndarray, keys: np.ndarray) -> np.ndarray:
        """Returns the ids of `int64[lines, rows]` keys; `tables[line]` numbers their vocabulary."""
        ranks = self._ranks(tables, keys)
        if not self.has_ids:
            return ranks
        return self._ids.take(ranks + self._first_hashes[tables, None]).astype(np.int64)

    def _ranks(self, tables: np.ndarray, keys: np.ndarray) -> np.ndarray:
        if find_ids := native_functions.find("find_ids"):
            keys, ids = np.ascontiguousarray(keys, np.int64), np.empty(keys.shape, np.int64)
            assert len(tables) == len(keys)
            find_ids(self._hashes, self._starts, self._tables[tables], *keys.shape, keys, ids)
            return ids
        tables = tables[:, None]
        hashes, first = hashing.mix(keys), self._first_hashes[tables]
        slots = (hashes >> self._shifts[tables]).view(np.int64) + self._first_starts[tables]
        positions = self._starts.take(slots) + first
        found = self._hashes.take(positions)
        flat_positions, flat_found, wanted = positions.ravel(), found.ravel(), hashes.ravel()
        behind = np.flatnonzero(flat_found < wanted)
        while len(behind):
            flat_positions[behind] = at = flat_positions[behind] + 1
            flat_found[behind] = here = self._hashes.take(at)
            behind = behind[here < wanted[behind]]
        ids = positions - (first - 1)
        return ids * ((found == hashes) & (ids < self._sizes[tables]))

    def keys(self, table: int) -> np.ndarray:
        """Returns the keys of the ids from 1 on."""
        first, size = self._first_hashes[table], self._sizes[table]
        keys = hashing.unmix(self._hashes[first : first + size - 1])
        if self.has_ids:
            keys[self._ids[first + 1 : first + size] - 1] = keys.copy()
        return keys

    def checksum(self) -> str:
        digest = hashlib.sha256(self._hashes.data)
        digest.update(self._starts.data)
        digest.update(self._ids.data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        save_array(folder / _HASHES, self._hashes)
        save_array(folder / _STARTS, self._starts)
        if self.has_ids:
            save_array(folder / _IDS, self._ids)


def write(folder: Path, tables: Iterable[tuple[int, Iterable[np.ndarray]]]) -> None:
    """Stores vocabularies, each given as its size and its rising hashes in parts."""
    with commit_file(folder / _HASHES) as hashes, commit_file(folder / _STARTS) as starts:
        for size, parts in tables:
            bits, rank, slot = _bits(size), 0, 0
            for part in parts:
                if len(part):
                    hashes.write(part.astype("<u8").tobytes())
                    slots = (part >> (64 - bits)).view(np.int64)
                    _write_starts(starts, slots, rank, slot, slots[-1] + 1)
                    rank, slot = rank + len(part), slots[-1] + 1
            assert rank + 1 == size
            hashes.write(_END.tobytes())
            _write_starts(starts, np.zeros(0, np.int64), rank, slot, 1 << bits)


def write_by_id(folder: Path, tables: Iterable[np.ndarray]) -> bool:
    """Stores vocabularies, each given as the hashes of its ids from 1 on.

    Returns:
        Whether the ids are stored, which they are unless all hashes rise.
    """
    has_ids = False

    def rising(file: IO[bytes]) -> Iterator[tuple[int, list[np.ndarray]]]:
        nonlocal has_ids
        for hashes in tables:
            order = hashes.argsort()
            has_ids |= bool((order[1:] < order[:-1]).any())
            file.write(np.append(0, order + 1).astype("<i4").tobytes())
            yield 1 + len(hashes), [hashes[order]]

    with commit_file(folder / _IDS) as file:
        write(folder, rising(file))
    if not has_ids:
        (folder / _IDS).remove()
    return has_ids


def _write_starts(file: IO[bytes], slots: np.ndarray, rank: int, start: int, stop: int) -> None:
    for low in range(start, stop, _STEP):
        high = min(low + _STEP, stop)
        first, last = slots.searchsorted([low, high])
        counts = np.bincount(slots[first:last] - low, minlength=high - low)
        file.write((rank + first + counts.cumsum() - counts).astype("<i4").tobytes())


def save_array(path: Path, array: np.ndarray) -> None:
    data = array.view(np.uint8)
    with commit_file(path) as file:
        for start in range(0, len(data), 8 * _STEP):
            file.write(data[start : start + 8 * _STEP].data)


def load_array(path: Path, dtype: str | np.dtype, count: int) -> np.ndarray:
    """Returns the `count` items of a file, which is memory-mapped if it is local."""
    if not count:
        return np.zeros(0, dtype)
    if not path.exists() or path.stat().size != count * np.dtype(dtype).itemsize:
        raise InputError(f"{path} is missing or cut short. Copy the whole folder again.")
    if is_bucket(path):
        return np.frombuffer(path.read_bytes(), dtype)
    return np.asarray(np.memmap(str(path), dtype, "r"))
