"""Data sets that TensorFlow Datasets has prepared, read without TensorFlow or a network."""

import functools
import os
import re
from collections.abc import Iterator
from typing import Any

from recjax.data.sources import frames
from recjax.data.sources.chunk import Chunk, Piece, Request, by_row
from recjax.errors import InputError
from recjax.storage import Path, expand

SCHEME = "tfds://"
_PIECE_ROWS, _CHUNK_ROWS = 2**18, 2**14


def find(url: str) -> tuple[Path, str]:
    """Returns the folder and the split of `tfds://name[/config][:version][?split=train]`."""
    match = re.fullmatch(r"tfds://([\w./-]+)(?::([\d.]+))?(?:\?split=(.+))?", url)
    if not match:
        raise InputError(f"Write {url!r} as tfds://name[/config][:version][?split=train].")
    name, version, split = match.groups()
    root = Path(os.environ.get("TFDS_DATA_DIR", "~/tensorflow_datasets")) / name
    folders = [info.parent for info in expand(root / (version or "*") / "dataset_info.json")]
    folders = [folder for folder in folders if re.fullmatch(r"\d+\.\d+\.\d+", folder.name)]
    if not folders:
        raise InputError(
            f"{url} has not been prepared in {root}. Prepare it with TFDS and "
            'file_format="array_record", or set TFDS_DATA_DIR; recjax downloads nothing.'
        )
    return max(folders, key=lambda f: list(map(int, f.name.split(".")))), split or "train"


def pieces(url: str, folder: Path, split: str) -> list[Piece]:
    size = len(_open(url, str(folder), split))
    return [
        functools.partial(_read, url, str(folder), split, range(size)[start : start + _PIECE_ROWS])
        for start in range(0, size, _PIECE_ROWS)
    ]


def _open(url: str, folder: str, split: str) -> Any:
    import tensorflow_datasets as tfds  # Takes seconds, so only when it is needed.

    tfds.core.utils.gcs_utils._is_gcs_disabled = True
    try:
        return tfds.builder_from_directory(folder).as_data_source(split=split)
    except (ValueError, KeyError, NotImplementedError) as error:
        raise InputError(
            f"Cannot read {url}, which needs that split in the array_record format: {error}"
        ) from error


def _read(url: str, folder: str, split: str, rows: range, request: Request) -> Iterator[Chunk]:
    source = _open(url, folder, split)
    for start in range(0, len(rows), _CHUNK_ROWS):
        records = list(source.__getitems__(list(rows[start : start + _CHUNK_ROWS])))
        nested = [*records[0], *frames.nested_names(records[0])]
        request.match(list(dict.fromkeys(nested)), url)
        yield Chunk(frames.read(records, request).columns, by_row(url, rows[start]))
