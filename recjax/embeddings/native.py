"""Loads the C++ library that holds the `cpu` kernel and the key map."""

import ctypes
import functools
import importlib.metadata
import pathlib

_PATH = "recjax/embeddings/librecjax.native.so"

_POINTER, _INT = ctypes.c_void_p, ctypes.c_int64
_SIGNATURES = {  # The result, then the arguments.
    "recjax_key_map_create": (_POINTER, _INT),
    "recjax_key_map_destroy": (None, _POINTER),
    "recjax_key_map_size": (_INT, _POINTER),
    "recjax_key_map_bytes": (_INT, _POINTER),
    "recjax_key_map_find": (None, _POINTER, _POINTER, _INT, _POINTER),
    "recjax_key_map_insert": (_INT, _POINTER, _POINTER, _INT, _POINTER, _POINTER),
    "recjax_key_map_erase": (None, _POINTER, _POINTER, _INT, _POINTER),
    "recjax_key_map_keys_at": (_INT, _POINTER, _POINTER, _INT, _POINTER),
    "recjax_key_map_dump": (None, _POINTER, _POINTER, _POINTER),
}


@functools.cache
def load() -> ctypes.CDLL:
    """Returns the library, whose functions release the GIL.

    Raises:
        OSError: It was not built, or does not load.
    """
    # An editable install keeps the library in site-packages, away from the sources.
    installed = importlib.metadata.distributions(name="recjax")
    beside = pathlib.Path(__file__).parents[2] / _PATH
    for path in (beside, *(package.locate_file(_PATH) for package in installed)):
        if pathlib.Path(str(path)).exists():
            library = ctypes.CDLL(str(path))
            for name, (result, *arguments) in _SIGNATURES.items():
                function = getattr(library, name)
                function.restype, function.argtypes = result, arguments
            return library
    raise OSError(
        "recjax was installed without its native library, which needs a C++ compiler; install "
        "g++ or clang++, then install recjax from its source again, with --no-cache-dir"
    )
