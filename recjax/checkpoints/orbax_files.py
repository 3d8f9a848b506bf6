"""Writes and reads the dense arrays as an Orbax checkpoint, by way of a local temporary folder.

Orbax never sees the checkpoint's own path. It would take that for a glob pattern, and would reach
a bucket through clients of its own, or through TensorFlow if that is installed.
"""

import logging
import tempfile
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from recjax.errors import InputError
from recjax.storage import Path

Arrays = Mapping[str, np.ndarray]

_MANIFEST, _FIRST_HOST = "manifest.ocdbt", "ocdbt.process_0"
_NUM_THREADS = 4


def checksums(arrays: Arrays) -> dict[str, int]:
    return {name: zlib.crc32(array.tobytes()) for name, array in arrays.items()}


def write(checkpoint: Path, arrays: Arrays) -> dict[str, int]:
    """Writes Orbax's files once they have been read back, and returns the arrays' checksums.

    Only the first host may call it, because Orbax writes NumPy arrays on no other.
    """
    expected = checksums(arrays)
    if not arrays:
        return expected
    with tempfile.TemporaryDirectory(prefix="recjax-", ignore_cleanup_errors=True) as name:
        local, handler = Path(name), ocp.PyTreeCheckpointHandler()
        logging.getLogger("absl").addFilter(_is_no_traceback)
        try:
            handler.save(epath.Path(name), args=ocp.args.PyTreeSave(dict(arrays)))
            handler.finalize(epath.Path(name))
            if checksums(_restore(local)) != expected:
                raise ValueError("its values changed on the way")
        except Exception as error:  # TensorStore reports a full disk as a `ValueError`.
            raise OSError(
                f"Cannot pass the dense model through {local.parent}, which TMPDIR can change: "
                f"{_cause(error)}"
            ) from error
        finally:
            logging.getLogger("absl").removeFilter(_is_no_traceback)
            handler.close()
        _copy(local.iterdir(), checkpoint)
    return expected


def read(checkpoint: Path, expected: Mapping[str, int], *, others: Iterable[str]) -> Arrays:
    """Returns the saved arrays, if they have the `expected` checksums.

    Args:
        others: The names in `checkpoint` that are not Orbax's.
    """
    if not expected:
        return {}
    with tempfile.TemporaryDirectory(prefix="recjax-", ignore_cleanup_errors=True) as name:
        _copy((each for each in checkpoint.iterdir() if each.name not in others), Path(name))
        try:
            arrays = _restore(Path(name))
        except Exception as error:  # Orbax and TensorStore raise many kinds for a bad file.
            cause = _cause(error).replace(name, str(checkpoint))
            raise InputError(f"The dense model in {checkpoint} is damaged ({cause}).") from error
    if checksums(arrays) != expected:
        raise InputError(f"The dense model in {checkpoint} is damaged: its values have changed.")
    return arrays


def _restore(local: Path) -> Arrays:
    folder = epath.Path(local)
    if not (folder / _MANIFEST).exists() and (folder / _FIRST_HOST / _MANIFEST).exists():
        # Under a path with brackets, Orbax skips merging its hosts' stores. The first has it all.
        for each in list((folder / _FIRST_HOST).iterdir()):
            each.replace(folder / each.name)
    handler = ocp.PyTreeCheckpointHandler()
    try:
        return handler.restore(folder)
    finally:
        handler.close()


def _copy(sources: Iterable[Path], folder: Path) -> None:
    """Copies files, and folders with all that they hold, into `folder`."""

    def files(paths: Iterable[Path], target: Path) -> Iterable[tuple[Path, Path]]:
        for path in paths:
            if path.is_dir():
                yield from files(path.iterdir(), target / path.name)
            else:
                yield path, target / path.name

    with ThreadPoolExecutor(_NUM_THREADS) as pool:
        list(pool.map(lambda two: two[1].write_bytes(two[0].read_bytes()), files(sources, folder)))


def _cause(error: Exception) -> str:
    return str(error).partition(" [source locations")[0].partition(" [tensorstore_spec")[0]


def _is_no_traceback(record: logging.LogRecord) -> bool:
    # Orbax logs the errors that it also raises.
    return not (record.exc_info and "orbax" in record.pathname)
