"""Parquet files, whoever wrote them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow.parquet as pq

from recjax.data.sources import columns, streams
from recjax.data.sources.chunk import Chunk, File, Piece, Request
from recjax.storage import Path

MAGIC = b"PAR1"
_PLAIN_TYPES = {"FLOAT": np.dtype("<f4"), "INT64": np.dtype("<i8")}


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Opens a Parquet file; failing to decode it is the user's to cure."""
    with Path(path).open() as file, _reading(path):
        yield file


@contextlib.contextmanager
def open_file(path: str, metadata: pq.FileMetaData | None = None) -> Iterator[pq.ParquetFile]:
    with open_bytes(path) as file:
        yield pq.ParquetFile(file, metadata=metadata, buffer_size=2**20, pre_buffer=False)


def read_plain_columns(path: str, group: pq.RowGroupMetaData) -> list[np.ndarray] | None:
    """Returns a row group whose columns are each one page of bare numbers, or else `None`.

    Such a page is the array itself, and taking it as it lies is five times as fast as decoding it.
    """
    spans = []
    for column in map(group.column, range(group.num_columns)):
        dtype: Any = _PLAIN_TYPES.get(column.physical_type)
        form = (column.compression, set(column.encodings) - {"RLE"}, column.num_values)
        is_list = ".list." in column.path_in_schema
        if dtype is None or is_list or form != ("UNCOMPRESSED", {"PLAIN"}, group.num_rows):
            return None
        spans.append((column.data_page_offset, column.total_compressed_size, dtype))
    first = min(start for start, _, _ in spans)
    with open_bytes(path) as file:
        file.seek(first)
        data = file.read(max(start + size for start, size, _ in spans) - first)
    arrays = []
    for start, size, dtype in spans:
        num_bytes, end = group.num_rows * dtype.itemsize, start - first + size
        if end > len(data) or not data.startswith(_page_prefixes(num_bytes), start - first):
            return None
        arrays.append(np.frombuffer(data, dtype, group.num_rows, end - num_bytes))
    return arrays


@functools.lru_cache(maxsize=16)
def _page_prefixes(num_bytes: int) -> tuple[bytes, ...]:
    """How a data page of this size starts, of version 1 or 2, in Thrift's compact encoding."""
    digits = [2 * num_bytes >> shift & 127 for shift in range(0, num_bytes.bit_length() + 1, 7)]
    size = [*(digit | 128 for digit in digits[:-1]), digits[-1]]
    return tuple(bytes([0x15, page_type, 0x15, *size]) for page_type in (0, 6))


def pieces(file: File, stream: IO[bytes], request: Request) -> list[Piece]:
    """Checks the open file's columns, and cuts it into runs of row groups."""
    with _reading(str(file.path)):
        reader = _open(file, stream)
        columns.select(reader.schema_arrow, request, str(file.path), file.constants)
    result: list[Piece] = []
    metadata, groups, first_row, end_row = reader.metadata, [], 0, 0
    for group in range(metadata.num_row_groups):
        groups.append(group)
        end_row += metadata.row_group(group).num_rows
        if end_row - first_row >= request.chunk_rows or group + 1 == metadata.num_row_groups:
            result.append(functools.partial(_read_groups, file, groups, first_row))
            groups, first_row = [], end_row
    return result


def read(file: File, stream: IO[bytes], request: Request) -> Iterator[Chunk]:
    """Yields all rows of the open file."""
    with _reading(str(file.path)):
        yield from _chunks(_open(file, stream), file, None, 0, request)


def _read_groups(
    file: File, groups: list[int], first_row: int, request: Request
) -> Iterator[Chunk]:
    with open_bytes(str(file.path)) as stream:
        yield from _chunks(_reader(stream), file, groups, first_row, request)


def _chunks(
    reader: pq.ParquetFile, file: File, groups: list[int] | None, first_row: int, request: Request
) -> Iterator[Chunk]:
    selected = columns.select(reader.schema_arrow, request, str(file.path), file.constants)
    names = list(dict.fromkeys(steps[0] for steps in selected.values()))
    if reader.num_row_groups:
        batches = reader.iter_batches(request.chunk_rows, groups, names, use_threads=False)
        yield from columns.of_batches(batches, selected, file, request, first_row)


def _reader(stream: IO[bytes]) -> pq.ParquetFile:
    options = {"buffer_size": 2**20, "pre_buffer": False, "page_checksum_verification": True}
    return pq.ParquetFile(stream, **options)


def _open(file: File, stream: IO[bytes]) -> pq.ParquetFile:
    """Of joined files, Arrow would read the first one's bytes by the last one's footer."""
    reader = _reader(stream)
    metadata, num_bytes = reader.metadata, 0
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        num_bytes += sum(group.column(i).total_compressed_size for i in range(group.num_columns))
    unexplained = file.size - num_bytes - metadata.serialized_size
    streams.check_not_joined(stream, str(file.path), 2 * MAGIC, unexplained)
    return reader


def _reading(where: str) -> contextlib.AbstractContextManager[None]:
    return streams.reading(f"Cannot read {where} as Parquet", "Write it again.")
