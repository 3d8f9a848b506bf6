"""Runs a command while one of its operations on storage fails, or as if it were killed there."""

import collections
import contextlib
import errno
import io
import os
import pathlib
import re
import shutil
import threading
from typing import NamedTuple
from unittest import mock

from gcsfs.retry import HttpError

from recjax.cli import main
from recjax.storage import Path, is_bucket

_CHANGES = {"commit", "create_new", "append", "rename", "remove"}
_DISK_CHANGES = _CHANGES | {"make_folder", "writer", "write"}
_VARYING = re.compile(r"[0-9]+-[0-9a-f]{8}\b|[0-9a-f]{32}|(?<=tfevents\.).*|recjax-[a-z0-9_]{8}")


def steady(name):
    """Leaves out the parts of a path that differ from run to run."""
    return _VARYING.sub("_", os.fspath(name))


class Operation(NamedTuple):
    """The `index`-th of its kind on its path, which threads cannot reorder as they do the n-th."""

    name: str
    path: str
    index: int

    @property
    def changes_files(self):
        return self.name in (_CHANGES if is_bucket(self.path) else _DISK_CHANGES)


class Folder:
    """The folder that a command writes in, read and set without the code under test."""

    def __init__(self, path, bucket):
        self.path, self._bucket = path, bucket
        self._prefix = bucket and f"{path}/".removeprefix(f"{bucket.url}/")

    def read(self):
        """Returns each file's bytes, and `None` for each folder of a disk."""
        if self._bucket:
            objects = self._bucket.contents().items()
            return {n[len(self._prefix) :]: d for n, d in objects if n.startswith(self._prefix)}
        files = {}
        for each in pathlib.Path(self.path).rglob("*"):
            with contextlib.suppress(FileNotFoundError):  # Scratch files come and go.
                name = str(each.relative_to(self.path))
                files[name] = None if each.is_dir() else each.read_bytes()
        return files

    def restore(self, files):
        if self._bucket:
            for name in self.read():
                del self._bucket.resources[self._prefix + name]
            for name, data in files.items():
                self._bucket.put(self._prefix + name, data)
            return
        shutil.rmtree(self.path, ignore_errors=True)
        for name, data in files.items():
            path = pathlib.Path(self.path, name)
            (path if data is None else path.parent).mkdir(parents=True, exist_ok=True)
            if data is not None:
                path.write_bytes(data)


def run(argv):
    """Returns a command's status, and its standard error."""
    with contextlib.redirect_stderr(io.StringIO()) as errors:
        return main.run(argv), errors.getvalue()


def record(argv, folder):
    """Returns each operation of a clean run, with what a kill right after it would leave."""
    done, lock = {}, threading.Lock()

    def perform(operation, call):
        with lock:
            try:
                return call()
            finally:
                done[operation] = folder.read() if operation.changes_files else None

    with _intercepted(perform):
        status, errors = run(argv)
    assert status == 0, errors
    return done


def run_with_fault(argv, target, lands):
    """Also returns the fault's words and the status that it calls for, if the run came by it."""
    expected = []

    def perform(operation, call):
        if operation != target:
            return call()
        if lands:
            with contextlib.suppress(OSError):
                call()
        if is_bucket(target.path):
            expected.extend(["Backend Error", 75])
            raise HttpError({"code": 503, "message": "Backend Error"})
        number = errno.ENOSPC if target.changes_files and not lands else errno.EIO
        expected.extend([os.strerror(number), 2 if number == errno.ENOSPC else 75])
        raise OSError(number, os.strerror(number))

    with _intercepted(perform):
        return *run(argv), expected


def _intercepted(perform):
    do, counts = Path._do, collections.defaultdict(lambda: iter(range(10**9)))

    def do_instead(path, verb, operation, *arguments):
        kind = operation.__name__, steady(path)
        point = Operation(*kind, next(counts[kind]))
        return do(path, verb, perform, point, lambda: operation(*arguments))

    return mock.patch.object(Path, "_do", do_instead)
