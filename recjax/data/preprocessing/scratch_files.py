"""Scratch files of rows, which end in a checksum so that a later run can trust them."""

import contextlib
import errno
import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

import numpy as np
import pydantic

from recjax.storage import Path

SUFFIX = ".rows"
_TOTAL = 0x9E3779B9
"""What a file's 32-bit words add up to. A CRC would cost a tenth of all preprocessing's time."""


def _as_lists(dtype: type) -> Any:
    def read(value: Any) -> np.ndarray:
        return np.array(value, dtype)

    write = pydantic.PlainSerializer(lambda array: array.tolist())
    return pydantic.GetPydanticSchema(
        lambda _, handler: handler(Annotated[Any, pydantic.PlainValidator(read), write])
    )


Int64s = Annotated[np.ndarray, _as_lists(np.int64)]
UInt64s = Annotated[np.ndarray, _as_lists(np.uint64)]
"""Arrays that describe such files, and can be stored in a stage's result."""


def write(path: str, arrays: Iterable[np.ndarray]) -> None:
    """Writes arrays whose items have a multiple of four bytes, to a path that ends in `SUFFIX`."""
    assert path.endswith(SUFFIX)
    rest = _TOTAL
    with open(path, "wb") as file:
        for array in arrays:
            words = array.reshape(-1).view(np.uint32)
            file.write(words.data)
            rest -= int(words.sum(dtype=np.uint32))
        file.write(np.uint32(rest % 2**32).tobytes())


def is_sound(path: str, size: int) -> bool:
    """Whether a file is as it was written. One without `SUFFIX` was committed, so it is whole."""
    if not os.path.isfile(path) or os.path.getsize(path) != size:
        return False
    if not path.endswith(SUFFIX):
        return True
    with open(path, "rb") as file:
        parts = (np.frombuffer(data, np.uint32) for data in iter(lambda: file.read(2**20), b""))
        return sum(int(words.sum(dtype=np.uint32)) for words in parts) % 2**32 == _TOTAL


@contextlib.contextmanager
def naming_a_full_disk(folder: Path) -> Iterator[None]:
    """Python names no file when a write fails. `Path` does, but sets no `strerror`."""
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT) or not error.strerror:
            raise
        raise OSError(f"Cannot write in {folder}: {error.strerror}") from error
