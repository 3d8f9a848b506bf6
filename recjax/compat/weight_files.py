"""Reads a state dict's arrays from a file, without running any code that it holds."""

import os
import pathlib
import pickle
import zipfile
import zlib
from typing import Any

import ml_dtypes  # noqa: F401  It teaches NumPy the bfloat16 of safetensors files.
import numpy as np
import safetensors
import safetensors.numpy

from recjax.compat.state_dicts import StateDict
from recjax.errors import InputError

_UNORDERED = ".safetensors"
_DAMAGE = (ValueError, EOFError, zipfile.BadZipFile, zlib.error, safetensors.SafetensorError)
_NUMPY_SCALARS = ("numpy.dtype", "numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar")


def read_state_dict(path: str | os.PathLike[str]) -> StateDict:
    """Reads a .npz, a .safetensors or, under any other name, a PyTorch file."""
    path = pathlib.Path(path).expanduser()
    return StateDict.of(_read_arrays(path), ordered=path.suffix.lower() != _UNORDERED)


def _read_arrays(path: pathlib.Path) -> Any:
    if not path.is_file():
        raise InputError(f"{path} is not a file. Give a .pt, .npz or .safetensors state dict.")
    if path.suffix.lower() not in (".npz", _UNORDERED):
        return _read_torch(path)
    try:
        if path.suffix.lower() == _UNORDERED:
            return safetensors.numpy.load_file(path)
        with path.open("rb") as file, np.lib.npyio.NpzFile(file) as arrays:
            return {name: np.asarray(array) for name, array in arrays.items()}
    except _DAMAGE as error:
        raise InputError(
            f"{path} is damaged, or holds more than plain arrays ({error}). Save it again, with "
            "one array per name."
        ) from error


class _Unread:
    """Stands in for the NumPy scalars, such as the loss, that DLRM saves beside its weights."""

    def __init__(self, *arguments: Any) -> None:
        pass

    def __setstate__(self, state: Any) -> None:
        pass


def _read_torch(path: pathlib.Path) -> Any:
    try:
        import torch
    except ImportError as error:
        raise InputError(
            f"Reading {path} needs PyTorch: pip install 'recjax[torch]'. Files that end in .npz "
            "or .safetensors do not."
        ) from error
    try:
        with torch.serialization.safe_globals([(_Unread, name) for name in _NUMPY_SCALARS]):
            return torch.load(path, "cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except (*_DAMAGE, pickle.UnpicklingError, RuntimeError, LookupError, OSError) as error:
        raise InputError(
            f"{path} is damaged or unreadable, or holds objects besides tensors, which are never "
            "loaded. Save model.state_dict(), with sharded tables gathered into whole tensors."
        ) from error
