"""Paths that may be on a local disk or in a bucket, and reading and writing their files."""

import contextlib
import errno
import fnmatch
import functools
import glob
import io
import os
import posixpath
from collections.abc import Callable, Iterator
from typing import IO, Any, TypeVar

from recjax.errors import InputError, TransientError
from recjax.storage.backends import Bucket, Disk, Stat

Result = TypeVar("Result")
Name = str | os.PathLike[str]

_BUCKET_PROTOCOLS = ("gs", "s3", "az")
_BUCKET_BUFFER_BYTES = 2**22
# What a network file system or a mounted bucket says during an outage.
_PASSING = (errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.ENOTCONN, errno.EHOSTDOWN)


def is_bucket(path: Name) -> bool:
    """Whether `path` is in an object store, where a file appears whole and cannot be renamed."""
    return "://" in os.fspath(path)


@functools.total_ordering
class Path(os.PathLike[str]):
    """An absolute path, made from one that may be relative or start with `~`.

    No character in it is special, and no listing is cached. A failed operation raises an `OSError`
    that names the path, or a `TransientError` if it may work later.
    """

    def __init__(self, path: Name) -> None:
        text = os.fspath(path)
        if not is_bucket(text):
            self._text = os.path.abspath(os.path.expanduser(text))
            return
        protocol, _, rest = text.partition("://")
        if protocol not in _BUCKET_PROTOCOLS or not rest.strip("/"):
            raise InputError(f"Cannot use {text}. Give a path on this machine, or one on gs://.")
        self._text = f"{protocol}://{posixpath.normpath(rest.strip('/'))}"

    def __fspath__(self) -> str:
        return self._text

    __str__ = __fspath__

    def __repr__(self) -> str:
        return f"Path({self._text!r})"

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Path) and self._text == other._text

    def __lt__(self, other: "Path") -> bool:
        return self._text < other._text

    def __truediv__(self, name: Name) -> "Path":
        return Path(name if is_bucket(name) else posixpath.join(self._text, name))

    @property
    def name(self) -> str:
        return posixpath.basename(self._text)

    @property
    def suffix(self) -> str:
        return posixpath.splitext(self.name)[1]

    @property
    def parent(self) -> "Path":
        """The folder that holds it. A bucket, like the root, is its own parent."""
        is_top = is_bucket(self) and self._text.count("/") == 2
        return self if is_top else Path(posixpath.dirname(self._text))

    def stat(self) -> Stat:
        return self._do("read", self._backend.stat, self._text)

    def exists(self) -> bool:
        return self._find() is not None

    def is_dir(self) -> bool:
        return bool((found := self._find()) and found.is_dir)

    def iterdir(self) -> list["Path"]:
        """Returns what the folder holds now, in order; nothing if there is no such folder."""
        try:
            names = self._do("list", self._backend.names, self._text)
        except (FileNotFoundError, NotADirectoryError):
            return []
        return [self / name for name in sorted(names)]

    def open(self) -> IO[bytes]:
        """Opens the file for reading bytes, from any position."""
        raw = self._do("read", self._backend.reader, self._text)
        size = _BUCKET_BUFFER_BYTES if is_bucket(self) else 2**16
        return io.BufferedReader(_Stream(self, raw), size)

    def read_bytes(self) -> bytes:
        return self._do("read", self._backend.read, self._text)

    def read_text(self) -> str:
        return self.read_bytes().decode()

    def write_bytes(self, data: bytes) -> None:
        """Replaces the file at once, as `commit_file` does."""
        with commit_file(self) as file:
            file.write(data)

    def write_text(self, text: str) -> None:
        self.write_bytes(text.encode())

    def create_new(self, data: bytes) -> None:
        """Writes a small file, or raises `FileExistsError`. Of several writers one succeeds."""
        self._do("write", self._backend.create_new, self._text, data)

    def append(self, data: bytes) -> None:
        """Adds to the end of a file on a disk. An error may leave a part of `data` there."""
        self._do("write", Disk().append, self._text, data)

    def mkdir(self) -> None:
        """Makes the folder and its parents. Writing a file does that by itself."""
        self._do("make", self._backend.make_folder, self._text)

    def rename(self, target: "Path") -> None:
        """Gives a file or a folder on a disk another name, at once."""
        self._do("rename", Disk().rename, self._text, target._text)

    def remove(self) -> None:
        """Removes the file, or the folder with all that it holds, if there is one."""
        with contextlib.suppress(FileNotFoundError):
            self._do("remove", self._backend.remove, self._text)

    @property
    def _backend(self) -> Disk | Bucket:
        return Bucket(self._text.partition("://")[0]) if is_bucket(self) else Disk()

    def _find(self) -> Stat | None:
        try:
            return self.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None

    def _do(self, verb: str, operation: Callable[..., Result], *arguments: Any) -> Result:
        try:
            return _perform(operation, *arguments)
        except Exception as error:  # Each bucket's client has errors of its own.
            raise _explained(error, f"Cannot {verb} {self}", is_bucket(self)) from error


def _perform(operation: Callable[..., Result], *arguments: Any) -> Result:
    """Every operation on storage passes through here, where tests make it fail."""
    return operation(*arguments)


def _explained(error: Exception, action: str, in_bucket: bool) -> Exception:
    number = getattr(error, "errno", None)
    cause = getattr(error, "strerror", None) or str(error).strip() or type(error).__name__
    if isinstance(error, FileNotFoundError):
        is_write = action.startswith("Cannot write")
        cause = "No such bucket" if in_bucket and is_write else "No such file or directory"
    if in_bucket:
        refusals = FileNotFoundError, FileExistsError, IsADirectoryError, PermissionError
        is_refused = isinstance(error, (*refusals, ValueError, ImportError, MemoryError))
        is_refused |= type(error) is OSError or getattr(error, "code", None) in (400, 401)
    else:
        is_refused = number not in _PASSING
    if not is_refused:
        return TransientError(f"{action}: {cause}. That may pass, so try again.")
    explained = (type(error) if isinstance(error, OSError) else OSError)(f"{action}: {cause}")
    explained.errno = number
    return explained


class _Stream(io.RawIOBase):
    """A backend's reader or writer, whose errors name the file."""

    def __init__(self, path: Path, raw: Any) -> None:
        self._path, self._raw, self._num_written = path, raw, 0
        self._is_reader = not hasattr(raw, "commit")

    def readable(self) -> bool:
        return self._is_reader

    seekable = readable

    def writable(self) -> bool:
        return not self._is_reader

    def readinto(self, buffer: Any) -> int:
        return self._path._do("read", self._raw.readinto, buffer)

    def readall(self) -> bytes:
        # The default reads 8 KiB at a time, which in a bucket is a request each.
        return b"".join(iter(lambda: self.read(_BUCKET_BUFFER_BYTES), b""))

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        return self._raw.seek(offset, whence)

    def tell(self) -> int:
        return self.seek(0, os.SEEK_CUR) if self._is_reader else self._num_written

    def write(self, data: Any) -> int:
        count = self._path._do("write", self._raw.write, data)
        self._num_written += count
        return count

    def close(self) -> None:
        if self._is_reader:
            self._raw.close()
        super().close()


@contextlib.contextmanager
def commit_file(path: Path, *, tidy: bool = True) -> Iterator[IO[bytes]]:
    """Yields a file to write bytes to, which replaces `path` when the block ends well.

    Readers see the old file or the new one, whole, and the new one survives the loss of this
    machine. Missing folders are made.

    Args:
        tidy: Lists the folder, to remove what a killed writer of this file has left. One of
            thousands of files in a new folder can do without.
    """
    raw = path._do("write", path._backend.writer, os.fspath(path), tidy)
    stream = _Stream(path, raw)
    file = io.BufferedWriter(stream, 2**20)
    try:
        yield file
        file.close()
        path._do("write", raw.commit)
    except BaseException:
        stream.close()  # Drops what is still buffered.
        with contextlib.suppress(Exception):
            raw.discard()
        raise


def expand(pattern: Name) -> list[Path]:
    """Returns the paths that match a glob, in order.

    A part of it that exists under that very name is taken as it is, so `logs[1]/*.tsv` works.
    """
    path = Path(pattern)
    if path.exists():
        return [path]
    if not glob.has_magic(os.fspath(path)) or path.parent == path:
        return []
    found = []
    for folder in expand(path.parent):
        if (folder / path.name).exists():
            found.append(folder / path.name)
            continue
        for each in folder.iterdir():
            is_hidden = each.name.startswith(".") and not path.name.startswith(".")
            if not is_hidden and fnmatch.fnmatchcase(each.name, path.name):
                found.append(each)
    return found
