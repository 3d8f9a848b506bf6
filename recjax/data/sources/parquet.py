"""Parquet files, whoever wrote them."""

import contextlib
import functools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from recjax.data.sources.chunk import Chunk, Piece, Request, by_row, normalize
from recjax.errors import InputError
from recjax.storage import Path, is_bucket

_PLAIN_TYPES = {"FLOAT": np.dtype("<f4"), "INT64": np.dtype("<i8")}


@contextlib.contextmanager
def open_bytes(path: str) -> Iterator[IO[bytes]]:
    """Opens a Parquet file; failing to read it is the user's to cure."""
    try:
        with Path(path).open() if is_bucket(path) else pa.OSFile(path) as file:
            yield file
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error} Write it again.") from error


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
    columns = []
    for start, size, dtype in spans:
        num_bytes, end = group.num_rows * dtype.itemsize, start - first + size
        if end > len(data) or not data.startswith(_page_prefixes(num_bytes), start - first):
            return None
        columns.append(np.frombuffer(data, dtype, group.num_rows, end - num_bytes))
    return columns


@functools.lru_cache(maxsize=16)
def _page_prefixes(num_bytes: int) -> tuple[bytes, ...]:
    """How a data page of this size starts, of version 1 or 2, in Thrift's compact encoding."""
    digits = [2 * num_bytes >> shift & 127 for shift in range(0, num_bytes.bit_length() + 1, 7)]
    size = [*(digit | 128 for digit in digits[:-1]), digits[-1]]
    return tuple(bytes([0x15, page_type, 0x15, *size]) for page_type in (0, 6))


def pieces(path: Path, request: Request) -> list[Piece]:
    """Checks the file's columns, and cuts it into runs of row groups."""
    with open_file(str(path)) as file:
        names, metadata = file.schema_arrow.names, file.metadata
    columns = {name: names[i] for name, i in request.match(names, str(path)).items()}
    result: list[Piece] = []
    groups, first_row, end_row = [], 0, 0
    for group in range(metadata.num_row_groups):
        groups.append(group)
        end_row += metadata.row_group(group).num_rows
        if end_row - first_row >= _chunk_rows(request) or group + 1 == metadata.num_row_groups:
            result.append(functools.partial(_read, str(path), columns, groups, first_row))
            groups, first_row = [], end_row
    return result


def _chunk_rows(request: Request) -> int:
    schema = request.schema
    values = len(schema.dense) + sum(column.bag_size for column in schema.sparse)
    return max(request.chunk_bytes // (8 * values), 1)


def _read(
    path: str, columns: dict[str, str], groups: list[int], first_row: int, request: Request
) -> Iterator[Chunk]:
    with open_file(path) as file:
        names = list(columns.values())
        for rows in file.iter_batches(_chunk_rows(request), groups, names, use_threads=False):
            arrays = {name: normalize(rows[stored], stored) for name, stored in columns.items()}
            yield Chunk(arrays, by_row(path, first_row))
            first_row += rows.num_rows
