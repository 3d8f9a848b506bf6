"""A `bfloat16` table's values, a row and then its `float32` state, as hosts and files keep them."""

import jax.numpy as jnp
import numpy as np


def num_narrow(dtype: str, dim: int) -> int:
    """Returns how many of a row's values are kept as `bfloat16`."""
    return dim if dtype == "bfloat16" else 0


def narrowed(values: np.ndarray, count: int) -> np.ndarray:
    """Returns `float32[n, width]` as `uint16[n, 2 * width - count]`, the first `count` rounded."""
    state = values[:, count:]
    rest = np.ascontiguousarray(state, np.float32).view(np.uint16)
    if not count:
        return rest
    return np.concatenate([values[:, :count].astype(jnp.bfloat16).view(np.uint16), rest], axis=1)


def widened(stored: np.ndarray, count: int) -> np.ndarray:
    """Undoes `narrowed`."""
    rest = np.ascontiguousarray(stored[:, count:]).view(np.float32)
    if not count:
        return rest
    return np.concatenate([stored[:, :count].view(jnp.bfloat16).astype(np.float32), rest], axis=1)
