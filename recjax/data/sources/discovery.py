"""Finds what a path, folder, glob, URL or table holds."""

import dataclasses
import hashlib
import os
import re
from collections.abc import Callable, Sequence
from typing import Any

import pyarrow as pa

from recjax.data.sources import arrays, frames, parquet, text, tfds
from recjax.data.sources.chunk import Piece, Request
from recjax.errors import InputError
from recjax.storage import Path, expand, is_bucket

PREPROCESSED_FILE = "_recjax.json"
_NOT_DATA = re.compile(r"[_.].*|readme.*|.*\.(json|pbtxt|md|toml)", re.IGNORECASE)


@dataclasses.dataclass(frozen=True)
class Source:
    """Raw rows that have been found but not yet read.

    Attributes:
        name: For messages.
        identity: Changes when the rows do; JSON.
        pieces: Opens the files, and returns their parts in order.
        files: The files, if it has any.
    """

    name: str
    identity: list
    pieces: Callable[[], list[Piece]]
    files: Sequence[Path] = ()


def is_path(source: object) -> bool:
    return isinstance(source, str | os.PathLike)


def is_preprocessed(source: Any) -> bool:
    """Whether `source` is a folder that preprocessing has finished."""
    return _is_files(source) and (Path(source) / PREPROCESSED_FILE).exists()


def find(source: Any, request: Request, *, exclude: Sequence[Path] = ()) -> Source:
    """Returns the source, without the files in `exclude`."""
    if not is_path(source):
        table = pa.table(frames.read(source, request).columns)
        return Source("The input", [_digest(table)], lambda: frames.pieces(table, request))
    name = os.fspath(source)
    if name.startswith(tfds.SCHEME):
        folder, split = tfds.find(name)
        identity = [split, _stamp(folder / "dataset_info.json")]
        return Source(name, identity, lambda: tfds.pieces(name, folder, split))
    files = [file for file in _list(name) if file not in exclude]
    if not files:
        raise InputError(f"{name} holds only data.eval_data, and nothing to train on.")
    for folder in {file.parent.parent for file in files if file.parent.name in ("train", "eval")}:
        if is_preprocessed(folder):
            raise InputError(
                f"{name} is part of {folder}, whose rows are encoded already. Name that folder."
            )
    days = {f: arrays.day_files(f, request) for f in files if f.name.endswith(arrays.DENSE)}

    def pieces() -> list[Piece]:
        result = []
        for file in files:
            result += (
                [arrays.day_piece(days[file], request)] if file in days else _cut(file, request)
            )
        return result

    return Source(
        name, [_stamp(f) for file in files for f in days.get(file, [file])], pieces, files
    )


def beside(source: Any, name: str) -> str:
    """Returns the path `name`, taking a relative one from the folder that holds `source`."""
    if is_bucket(name) or not _is_files(source):
        return name
    path = Path(source)
    return str((path if path.is_dir() else path.parent) / os.path.expanduser(name))


def _is_files(source: Any) -> bool:
    return is_path(source) and not os.fspath(source).startswith(tfds.SCHEME)


def _list(name: str) -> list[Path]:
    """Returns the data files at `name`, with day_2 before day_10."""
    path = Path(name)
    if name and path.exists():
        files = _in_folder(path) if path.is_dir() else [path]
    else:
        matches = expand(name) if name else []
        if not matches:
            raise InputError(f"There is no file or folder {name!r}, and no file matches it.")
        files = [file for match in matches for file in _at(match)]
    # Any file of a TorchRec day stands for that day.
    day = re.compile(f"({'|'.join(map(re.escape, arrays.COMPANIONS))})$")
    names = {day.sub(arrays.DENSE, str(file)) for file in files}
    if not names:
        raise InputError(f"{name} holds no data files. For those in subfolders use '{name}/*'.")
    return [Path(name) for name in sorted(names, key=_natural)]


def _at(path: Path) -> list[Path]:
    if _NOT_DATA.fullmatch(path.name):
        return []
    return _in_folder(path) if path.is_dir() else [path]


def _in_folder(folder: Path) -> list[Path]:
    """Lists a folder, and the `key=value` subfolders that Spark partitions into."""
    paths = [path for path in folder.iterdir() if "=" in path.name or not path.is_dir()]
    return [file for path in paths for file in _at(path)]


def _natural(name: str) -> tuple[list, str]:
    parts = re.split(r"([0-9]+)", name)
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], name


def _stamp(file: Path) -> list:
    if is_bucket(file):
        return [str(file), (stat := file.stat()).size, stat.modified]
    if not os.path.isfile(file) or not os.access(file, os.R_OK):
        raise InputError(f"{file} is not a regular file that may be read. Save the rows in one.")
    return [str(file), (local := os.stat(file)).st_size, local.st_mtime_ns]


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for rows in table.to_batches(2**16):
        digest.update(rows.serialize())
    return digest.hexdigest() + str(table.schema)


def _cut(file: Path, request: Request) -> list[Piece]:
    with file.open() as stream:
        magic = stream.read(4)
    if magic == b"PAR1":
        return parquet.pieces(file, request)
    if file.suffix == ".npz":
        return [arrays.dlrm_piece(file)]
    return text.pieces(file, request, zipped=magic.startswith(b"\x1f\x8b"))
