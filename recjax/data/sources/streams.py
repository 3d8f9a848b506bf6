"""Opens a file without its compression, and explains what a decoder raises."""

import bz2
import contextlib
import gzip
import io
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import pyarrow as pa

from recjax.errors import InputError
from recjax.storage import Path

_DAMAGE = EOFError, OSError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException


class Decompressed(io.BufferedReader):
    """A stream that must be read from its start."""


def _only_member(file: IO[bytes]) -> IO[bytes]:
    archive = zipfile.ZipFile(file)
    names = [n for n in archive.namelist() if not n.endswith("/") and "__MACOSX/" not in n]
    if {"[Content_Types].xml", "mimetype"} & set(names):
        raise NotImplementedError("it is a spreadsheet's workbook. Save the sheet as CSV")
    if len(names) != 1:
        raise NotImplementedError(f"it is a zip archive of {len(names)} files. Unpack it")
    return archive.open(names[0])


_CODECS: dict[bytes, Callable[[Any], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"BZh[1-9]1AY&SY": bz2.open,
    rb"\xfd7zXZ": lzma.open,
    rb"\x28\xb5\x2f\xfd": lambda file: pa.CompressedInputStream(file, "zstd"),
    rb"\x04\x22\x4d\x18": lambda file: pa.CompressedInputStream(file, "lz4"),
    rb"PK\x03\x04": _only_member,
}


@contextlib.contextmanager
def open_file(path: Path) -> Iterator[IO[bytes]]:
    with path.open() as file, reading(f"{path} is cut short or damaged", "Fetch it again."):
        codec = next((c for magic, c in _CODECS.items() if re.match(magic, head(file))), None)
        try:
            stream = Decompressed(codec(file), 2**16) if codec else file
        except RuntimeError as error:  # Also zipfile's, for a password or an unknown method.
            raise InputError(f"Cannot read {path}: {error}.") from error
        yield stream


def head(stream: Any) -> bytes:
    """Returns the next bytes of a stream from `open_file`, without reading on."""
    return stream.peek(1)[: 2**12]


@contextlib.contextmanager
def reading(fault: str, cure: str, *kinds: type[Exception]) -> Iterator[None]:
    """Blames the file for what a decoder raises, but not for what storage does."""
    try:
        yield
    except (*_DAMAGE, *kinds) as error:
        for each in (error, error.__context__):  # zipfile replaces what it catches.
            if isinstance(each, OSError) and str(each).startswith("Cannot read "):
                raise each from each.__cause__
        if isinstance(error, InputError | MemoryError):
            raise
        raise InputError(f"{fault} ({str(error).strip()}). {cure}") from error


def check_not_joined(stream: IO[bytes], where: str, seam: bytes, num_bytes: int) -> None:
    """Refuses a file with a footer if `seam`, one's end and another's start, is in its front."""
    stream.seek(0)
    tail = b""
    while num_bytes > 0 and (data := stream.read(min(num_bytes, 2**22))):
        if seam in tail + data:
            raise InputError(
                f"{where} is several files joined into one, which their format does not allow. "
                "Put them in a folder as they were, and name that."
            )
        tail, num_bytes = data[-len(seam) :], num_bytes - len(data)
