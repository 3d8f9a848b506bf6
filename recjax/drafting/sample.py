"""Reads a bounded sample of all columns of a source."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from recjax.data import DataConfig
from recjax.data.columns.schema import Schema
from recjax.data.conversion.values import TEXT
from recjax.data.sources import discovery, lists
from recjax.data.sources.chunk import Chunk, Piece, Request
from recjax.errors import InputError, suggest

MAX_ROWS, MAX_BYTES, CHUNK_BYTES = 2**18, 2**27, 2**22
_OPEN_PIECES = 16


@dataclasses.dataclass(frozen=True)
class Sample:
    """Rows of a source, in its order.

    Attributes:
        is_whole: Whether they are all of its rows.
        is_unnamed: Whether the source has no header, so that a config must name its columns.
    """

    columns: dict[str, pa.Array]
    is_whole: bool
    is_unnamed: bool

    @property
    def num_rows(self) -> int:
        return len(next(iter(self.columns.values())))


def read(source: str, schema: Schema, labels: Sequence[str]) -> Sample:
    """Returns a sample in which the labels are spelt as they are in `labels`.

    Args:
        schema: Says how text is read.
    """
    if discovery.is_preprocessed(source):
        raise InputError(f"{source} is preprocessed already. Name the raw rows.")
    request = Request(schema, chunk_bytes=CHUNK_BYTES, wanted=tuple(labels), keep_all=True)
    chunks: list[tuple[int, Chunk]] = []
    num_rows = num_bytes = 0
    unread = _interleaved(discovery.find(source, request).pieces(), request)
    for number, chunk in unread:
        chunks.append((number, chunk))
        num_rows += chunk.num_rows
        num_bytes += sum(array.nbytes for array in chunk.columns.values())
        if num_rows >= MAX_ROWS or num_bytes >= MAX_BYTES:
            break
    if not num_rows:
        raise InputError(f"{source} has no rows.")
    columns = _joined([chunk for _, chunk in sorted(chunks, key=lambda each: each[0])], labels)
    is_unnamed = list(columns)[:2] == ["column_1", "column_2"]
    if is_unnamed and labels[0] not in columns:
        columns = _as_criteo(columns, labels[0])
    for label in labels:
        if label not in columns:
            names = [str(array[0]) for array in columns.values()] if is_unnamed else columns
            raise InputError(
                f"{source} has no column {label!r}. {suggest(label, names)}"
                + " If it has no header, name the label by its place, as in --label=column_1."
                * is_unnamed
            )
    return Sample(columns, next(unread, None) is None, is_unnamed)


def _interleaved(pieces: list[Piece], request: Request) -> Iterator[tuple[int, Chunk]]:
    """Yields chunks from all over the source, each with its piece's number."""
    waiting = np.random.default_rng(0).permutation(len(pieces)).tolist()
    opened: collections.deque[tuple[int, Iterator[Chunk]]] = collections.deque()
    while waiting or opened:
        if waiting and len(opened) < _OPEN_PIECES:
            opened.appendleft((waiting[-1], pieces[waiting.pop()](request)))
        number, chunks = opened.popleft()
        if (chunk := next(chunks, None)) is not None:
            opened.append((number, chunks))
            yield number, chunk


def _joined(chunks: list[Chunk], labels: Sequence[str]) -> dict[str, pa.Array]:
    """Joins the columns of each name, letter case aside; as text if their types differ."""
    found = [{name.casefold(): array for name, array in c.columns.items()} for c in chunks]
    names = {name.casefold(): name for chunk in chunks for name in chunk.columns}
    names |= {label.casefold(): label for label in labels if label.casefold() in names}
    columns = {}
    for key, name in names.items():
        parts = [
            own[key] if key in own else pa.nulls(chunk.num_rows, TEXT)
            for own, chunk in zip(found, chunks, strict=True)
        ]
        is_mixed = len({part.type for part in parts}) > 1
        columns[name] = pa.concat_arrays(list(map(lists.as_text, parts)) if is_mixed else parts)
    return columns


def _as_criteo(columns: dict[str, pa.Array], label: str) -> dict[str, pa.Array]:
    """Gives Criteo's click logs, which have no header, their usual names."""
    names = DataConfig(preset="criteo").schema().columns
    if len(columns) != len(names) or columns["column_1"][0].as_py() not in ("0", "1"):
        return columns
    return dict(zip((label, *names[1:]), columns.values(), strict=True))
