"""Libraries that are slow to import, and that many commands never use.

Each name here imports its library when one of its attributes is first read, on any thread.
"""

import importlib
from typing import TYPE_CHECKING, Any

__all__ = ["pl", "sparse", "special"]


class _Deferred:
    def __init__(self, module: str) -> None:
        self._module = module

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(self._module), name)


if TYPE_CHECKING:
    import polars as pl
    from scipy import sparse, special
else:
    pl, sparse, special = map(_Deferred, ["polars", "scipy.sparse", "scipy.special"])
