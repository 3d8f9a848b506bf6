"""The hashes that stored data depends on. docs/data.md specifies them, and they never change."""

import math
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_FIRST, _SECOND = 0xBF58476D1CE4E5B9, 0x94D049BB133111EB
_BYTE_MASKS = np.array([2 ** (8 * n) - 1 for n in range(9)], np.uint64)


def mix(keys: np.ndarray) -> np.ndarray:
    """Returns SplitMix64's output, `uint64`, for each integer state. It is a bijection."""
    x = keys.astype(np.uint64)
    x += _GOLDEN
    x ^= x >> 30
    x *= _FIRST
    x ^= x >> 27
    x *= _SECOND
    x ^= x >> 31
    return x


def unmix(hashes: np.ndarray) -> np.ndarray:
    """Returns the `int64` keys whose `mix` is `hashes`."""
    x: np.ndarray = hashes ^ (hashes >> 31) ^ (hashes >> 62)
    x *= pow(_SECOND, -1, 2**64)
    x ^= (x >> 27) ^ (x >> 54)
    x *= pow(_FIRST, -1, 2**64)
    x ^= (x >> 30) ^ (x >> 60)
    return (x - _GOLDEN).view(np.int64)


def text_words(texts: pa.LargeStringArray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Returns the `uint64` that starts at each byte of `texts`, and each text's start and length.

    There are 16 bytes of padding at either end.
    """
    _, offsets, data = texts.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    first, size = offsets[0], offsets[-1] - offsets[0]
    padded = np.empty(size + 32, np.uint8)
    padded[16:-16] = np.frombuffer(data or b"", np.uint8, size, first)
    word_at_byte = np.ndarray((len(padded) - 7,), "<u8", padded, strides=(1,))
    return word_at_byte, offsets[:-1] + (16 - first), offsets[1:] - offsets[:-1]


def hash_text(texts: pa.LargeStringArray) -> np.ndarray:
    """Returns an `int64` key for each text, from its UTF-8 bytes. There must be no nulls."""
    if not len(texts):
        return np.zeros(0, np.int64)
    word_at_byte, starts, lengths = text_words(texts)
    num_words = np.maximum((lengths + 7) >> 3, 1)
    firsts = num_words.cumsum() - num_words
    index = np.arange(num_words.sum()) - firsts.repeat(num_words)
    words = word_at_byte[starts.repeat(num_words) + 8 * index]
    words &= _BYTE_MASKS[np.minimum(lengths.repeat(num_words) - 8 * index, 8)]
    sums = np.add.reduceat(mix(words ^ mix(index)), firsts)
    return mix(sums + lengths.view(np.uint64)).view(np.int64)


MISSING_KEY = int(mix(mix(mix(np.zeros(1, np.uint64)))).view(np.int64)[0])
"""The key of a missing value: that of the empty text. An Arrow array here would import pandas."""


def cross(columns: Iterable[np.ndarray]) -> np.ndarray:
    """Returns one `int64` key for each combination of `int64` keys. Their order matters."""
    first, *others = columns
    hashes = mix(first)
    for keys in others:
        hashes = mix(hashes + keys.view(np.uint64))
    return hashes.view(np.int64)


def seed_words(count: int, *seeds: int) -> np.ndarray:
    """Returns `uint64[count]` that depend on every one of `seeds`, and on no library's version."""
    words = mix(np.arange(count))
    for seed in seeds:
        words = mix(words + np.uint64(seed % 2**64))
    return words


def permute(rows: np.ndarray, size: int, seed: int) -> np.ndarray:
    """Returns where a seeded permutation of `range(size)` puts `rows`, without building it.

    This is a Feistel network on the smallest square that holds `size`, applied again to the few
    results that fall outside.
    """
    side = math.isqrt(max(size - 1, 0)) + 1
    left, right = np.divmod(rows.astype(np.uint64), np.uint64(side))
    for word in seed_words(4, seed):
        total = left + (((mix(right + word) >> 32) * side) >> 32)
        left, right = right, np.minimum(total, total - side)  # Unsigned, so this is total % side.
    positions = (left * side + right).view(np.int64)
    if (outside := positions >= size).any():
        positions[outside] = permute(positions[outside], size, seed)
    return positions
