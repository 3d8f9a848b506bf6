"""Recommenders with mesh-sharded embedding tables, on JAX.

`__init__.pyi` lists the public names. They load on first use, so that `recjax --help` does not
wait for JAX.
"""

import ast
import importlib
import pathlib
from typing import Any

_MODULES = {
    alias.name: statement.module
    for statement in ast.parse(pathlib.Path(__file__).with_suffix(".pyi").read_bytes()).body
    if isinstance(statement, ast.ImportFrom) and statement.module
    for alias in statement.names
}
__all__ = sorted(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'recjax' has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(_MODULES[name]), name)
    return value


def __dir__() -> list[str]:
    return __all__
