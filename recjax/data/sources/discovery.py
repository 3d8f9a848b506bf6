"""Finds what a path, folder, glob, URL or table holds."""

import dataclasses
import hashlib
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import pyarrow as pa

from recjax.data.columns.schema import Schema
from recjax.data.sources import arrays, formats, frames, listing, lists, tfds
from recjax.data.sources.chunk import Piece, Request
from recjax.errors import InputError
from recjax.storage import Path, is_bucket

PREPROCESSED_FILE = "_recjax.json"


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
        identity = [split, listing.stamp(folder / "dataset_info.json")]
        return Source(name, identity, lambda: tfds.pieces(name, folder, split))
    stamped = listing.list_files(name, exclude)
    if not stamped:
        raise InputError(f"{name} holds only data.eval_data, and nothing to train on.")
    paths = [file.path for file, _ in stamped]
    for folder in {path.parent.parent for path in paths if path.parent.name in ("train", "eval")}:
        if is_preprocessed(folder):
            raise InputError(
                f"{name} is part of {folder}, whose rows are encoded already. Name that folder."
            )
    days = {p: arrays.day_files(p, request) for p in paths if p.name.endswith(arrays.DENSE)}
    identity = []
    for file, stamp in stamped:
        identity += map(listing.stamp, days[file.path]) if file.path in days else [stamp]

    def pieces() -> list[Piece]:
        result = []
        for is_day, files in itertools.groupby((f for f, _ in stamped), lambda f: f.path in days):
            if is_day:
                result += [arrays.day_piece(days[file.path], request) for file in files]
            else:
                result += formats.pieces(list(files), request)
        return result

    return Source(name, identity, pieces, paths)


def kept_columns(
    source: Any, schema: Schema, names: Sequence[str]
) -> Iterator[dict[str, pa.Array]]:
    """Yields some columns of a source to score as texts, row for row with what is scored."""
    request = Request(schema, labelled=False, keep=tuple(names))
    for piece in find(source, request).pieces():
        for chunk in piece(request):
            yield {name: lists.as_text(chunk.columns[name]) for name in names}


def beside(source: Any, name: str) -> str:
    """Returns the path `name`, taking a relative one from the folder that holds `source`."""
    if is_bucket(name) or not _is_files(source):
        return name
    path = Path(source)
    return str((path if path.is_dir() else path.parent) / os.path.expanduser(name))


def _is_files(source: Any) -> bool:
    return is_path(source) and not os.fspath(source).startswith(tfds.SCHEME)


def _digest(table: pa.Table) -> str:
    digest = hashlib.sha256()
    for rows in table.to_batches(2**16):
        digest.update(rows.serialize())
    return digest.hexdigest() + str(table.schema)
