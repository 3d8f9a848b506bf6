"""The few operations that storage needs, on a local disk and in an object store.

Both take every name literally, so `[`, `*` and `?` are ordinary characters.
"""

import contextlib
import errno
import functools
import io
import logging
import os
import re
import shutil
import stat
import uuid
from typing import Any, NamedTuple

import psutil

_PARTIAL = re.compile(r"\.(?P<name>.*)\.(?P<pid>[0-9]{1,9})-[0-9a-f]{8}\.partial", re.DOTALL)


def is_partial(name: str) -> bool:
    """Whether `name` is that of a file on a disk that has not been committed."""
    return bool(_PARTIAL.fullmatch(name))


def _is_no_traceback(record: logging.LogRecord) -> bool:
    # After its last try gcsfs logs the error that it also raises, which `Path` explains.
    return not record.exc_info


class Stat(NamedTuple):
    """What is at a path. `modified` is in nanoseconds on a disk, and in seconds in a bucket."""

    is_dir: bool
    size: int
    modified: float


class Disk:
    """A local or a network file system."""

    def stat(self, path: str) -> Stat:
        found = os.stat(path)
        return Stat(stat.S_ISDIR(found.st_mode), found.st_size, found.st_mtime_ns)

    def names(self, path: str) -> list[str]:
        return os.listdir(path)

    def make_folder(self, path: str) -> None:
        os.makedirs(path, exist_ok=True)

    def reader(self, path: str) -> Any:
        return io.FileIO(path)

    def read(self, path: str) -> bytes:
        with io.FileIO(path) as file:
            return file.readall()

    def writer(self, path: str, tidy: bool) -> Any:
        return _PartialFile(os.path.realpath(path), tidy)

    def create_new(self, path: str, data: bytes) -> None:
        self.make_folder(os.path.dirname(path))
        with open(path, "xb") as file:
            file.write(data)

    def append(self, path: str, data: bytes) -> None:
        with open(path, "ab") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())

    def rename(self, path: str, target: str) -> None:
        os.rename(path, target)
        _sync_folder(os.path.dirname(target))

    def remove(self, path: str) -> None:
        if os.path.isdir(path) and not os.path.islink(path):
            shutil.rmtree(path)
        else:
            os.unlink(path)


class _PartialFile(io.FileIO):
    """A hidden file beside `target`, which takes its place on `commit`."""

    def __init__(self, target: str, tidy: bool) -> None:
        folder, name = os.path.split(target)
        os.makedirs(folder, exist_ok=True)
        name = name[:48]  # A name may have 255 bytes.
        for other in os.listdir(folder) if tidy else ():  # What a killed writer has left.
            left = _PARTIAL.fullmatch(other)
            if left and left["name"] == name and not psutil.pid_exists(int(left["pid"])):
                with contextlib.suppress(OSError):
                    os.unlink(os.path.join(folder, other))
        self._target = target
        super().__init__(f"{folder}/.{name}.{os.getpid()}-{uuid.uuid4().hex[:8]}.partial", "x")

    def commit(self) -> None:
        os.fsync(self.fileno())
        self.close()
        os.replace(self.name, self._target)
        _sync_folder(os.path.dirname(self._target))

    def discard(self) -> None:
        os.unlink(self.name)
        self.close()


def _sync_folder(path: str) -> None:
    """Makes a new name survive the loss of this machine, where the file system can."""
    with contextlib.suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


class Bucket:
    """An object store behind fsspec. An object appears whole, and folders are only prefixes."""

    def __init__(self, protocol: str) -> None:
        self._protocol = protocol

    @property
    def _files(self) -> Any:
        import fsspec

        logging.getLogger("gcsfs").addFilter(_is_no_traceback)
        # With the cache, a listing would miss what other processes have added since the last.
        return fsspec.filesystem(self._protocol, use_listings_cache=False)

    def stat(self, path: str) -> Stat:
        found = self._files.info(path)
        if found["type"] == "directory":
            return Stat(True, 0, 0)
        modified = found.get("mtime") or self._files.modified(path)
        return Stat(False, int(found["size"]), int(modified.timestamp()))

    def names(self, path: str) -> list[str]:
        # A placeholder object, such as a console makes for a folder, is listed as its own child.
        own = path.partition("://")[2] + "/"
        listed = (name.rstrip("/") for name in self._files.ls(path, detail=False))
        return list({name.removeprefix(own) for name in listed if name.startswith(own)})

    def make_folder(self, path: str) -> None:
        pass

    def reader(self, path: str) -> Any:
        found = self._files.info(path)
        if found["type"] == "directory":
            raise IsADirectoryError(errno.EISDIR, "Is a directory")
        if found.get("contentEncoding") == "gzip":
            raise OSError(
                "it is stored with Content-Encoding: gzip, so it cannot be read in parts. Upload "
                "it as it is, or as a .gz file"
            )
        # So that an object which is replaced meanwhile does not give parts of both.
        pinned = {"generation": found["generation"]} if found.get("generation") else {}
        return _Download(functools.partial(self._files.cat_file, path, **pinned), found["size"])

    def read(self, path: str) -> bytes:
        return self._files.cat_file(path)

    def writer(self, path: str, tidy: bool) -> Any:
        return _Upload(self._files, path)

    def create_new(self, path: str, data: bytes) -> None:
        self._files.pipe_file(path, data, mode="create")

    def remove(self, path: str) -> None:
        for entry in self._files.ls(path, detail=True):
            name = f"{self._protocol}://{entry['name']}"
            # A deletion that landed, and was tried again, finds nothing.
            with contextlib.suppress(FileNotFoundError):
                if entry["type"] != "directory":
                    self._files.rm_file(name)
                elif name.rstrip("/") == path:  # Its placeholder.
                    self._files.rm_file(f"{path}/")
                else:
                    self.remove(name.rstrip("/"))


class _Download(io.RawIOBase):
    """Reads ranges of an object, and nothing ahead."""

    def __init__(self, fetch: Any, size: int) -> None:
        self._fetch, self._size, self._position = fetch, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, end = self._position, min(self._position + len(buffer), self._size)
        data = self._fetch(start=start, end=end) if start < end else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class _Upload:
    """An object that appears on `commit`. A small one takes a single request."""

    _SMALL_BYTES = 2**23

    def __init__(self, files: Any, path: str) -> None:
        self._files, self._path, self._start = files, path, bytearray()
        self._file: Any = None

    def write(self, data: Any) -> int:
        if self._file is not None:
            return self._file.write(data)
        self._start += data
        if len(self._start) > self._SMALL_BYTES:
            self._file = self._files.open(self._path, "wb", autocommit=False)
            self._file.write(self._start)
            self._start.clear()
        return len(data)

    def commit(self) -> None:
        if self._file is None:
            self._files.pipe_file(self._path, bytes(self._start))
        else:
            self._file.close()
            self._file.commit()

    def discard(self) -> None:
        if self._file is not None:
            self._file.discard()
