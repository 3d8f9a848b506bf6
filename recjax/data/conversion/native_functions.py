"""The data path's functions in the native library. Each has a slower equal in Python."""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from recjax.embeddings import native

_ARRAY, _INT = np.ctypeslib.ndpointer(flags="C"), ctypes.c_int64
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "parse_digits": (ctypes.c_bool, _ARRAY, *[_INT] * 4, _ARRAY, *[_ARRAY, _INT, _ARRAY] * 2),
    "find_ids": (None, _ARRAY, _ARRAY, _ARRAY, _INT, _INT, _ARRAY, _ARRAY),
}


@functools.cache
def find(name: str) -> Callable[..., Any] | None:
    """Returns a function that releases the GIL, or `None` if the library was not built."""
    try:
        function = getattr(native.load(), f"recjax_{name}")
    except OSError:
        return None
    function.restype, *function.argtypes = _SIGNATURES[name]
    return function
