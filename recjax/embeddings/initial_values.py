"""A row's initial value, as an integer hash that is the same on any host and device.

With `mix` as MurmurHash3's 32-bit finaliser, `a` and `b` the first two little-endian words of the
SHA-256 of `"<seed>:<table name>"`, and `low` and `high` the two words of the id or key:

    bits = mix(mix(mix(low ^ a) + high) ^ mix(column + b))
    value = float32((bits >> 8) - 2**23) * float32(scale / 2**23)
"""

import hashlib
from typing import Any

import numpy as np

from recjax.embeddings.bags import Array


def table_words(seed: int, table_name: str) -> np.ndarray:
    """Returns `a` and `b` as `uint32[2]`."""
    return np.frombuffer(hashlib.sha256(f"{seed}:{table_name}".encode()).digest(), "<u4", count=2)


def mix(word: Any) -> Any:
    """Scrambles NumPy or JAX `uint32` words, one to one."""
    word = (word ^ (word >> 16)) * np.uint32(0x85EBCA6B)
    word = (word ^ (word >> 13)) * np.uint32(0xC2B2AE35)
    return word ^ (word >> 16)


def hashed_values(a: Array, b: Array, low: Array, high: Array, column: Array, step: Array) -> Array:
    """Applies the formula to NumPy or JAX `uint32` arrays; `step` is `float32(scale / 2**23)`."""
    bits = mix(mix(mix(low ^ a) + high) ^ mix(column + b))
    return ((bits >> 8).astype(np.int32) - 2**23).astype(np.float32) * step


def initial_rows(seed: int, table_name: str, keys: Array, *, dim: int, scale: float) -> np.ndarray:
    """Returns the `float32[n, dim]` initial rows of `n` ids or `int64` keys, on the host."""
    words = np.ascontiguousarray(keys, "<i8").view("<u4").reshape(-1, 2)
    a, b = table_words(seed, table_name)
    columns = np.arange(dim, dtype=np.uint32)[None]
    step = np.array(scale / 2**23, np.float32)
    return np.asarray(hashed_values(a, b, words[:, :1], words[:, 1:], columns, step))
