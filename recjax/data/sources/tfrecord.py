"""TFRecord files of `tf.Example`, read without TensorFlow."""

import functools
import struct
from collections.abc import Iterator
from typing import IO, Any

import google_crc32c
import numpy as np
import pyarrow as pa

from recjax.data.conversion.values import TEXT
from recjax.data.sources import columns, lists
from recjax.data.sources.chunk import Chunk, File, Request, by_row
from recjax.errors import InputError

_LENGTH = struct.Struct("<QI")
_KINDS = {"bytes_list": pa.large_binary(), "float_list": pa.float32(), "int64_list": pa.int64()}
# TensorFlow's example.proto and feature.proto, with the map spelt as its entries.
_DESCRIPTOR = """
name: "recjax/example.proto" package: "recjax" syntax: "proto3"
message_type { name: "BytesList" field { name: "value" number: 1 label: 3 type: TYPE_BYTES } }
message_type { name: "FloatList" field { name: "value" number: 1 label: 3 type: TYPE_FLOAT } }
message_type { name: "Int64List" field { name: "value" number: 1 label: 3 type: TYPE_INT64 } }
message_type { name: "Feature" oneof_decl { name: "kind" }
  field { name: "bytes_list" number: 1 type_name: "BytesList" oneof_index: 0 }
  field { name: "float_list" number: 2 type_name: "FloatList" oneof_index: 0 }
  field { name: "int64_list" number: 3 type_name: "Int64List" oneof_index: 0 } }
message_type { name: "Entry"
  field { name: "key" number: 1 type: TYPE_STRING }
  field { name: "value" number: 2 type_name: "Feature" } }
message_type { name: "Features" field { name: "feature" number: 1 label: 3 type_name: "Entry" } }
message_type { name: "Example" field { name: "features" number: 1 type_name: "Features" } }
"""


def starts(data: bytes) -> bool:
    """Whether `data` begins with a record's length and the checksum of that."""
    return len(data) >= _LENGTH.size and _LENGTH.unpack_from(data)[1] == _checksum(data[:8])


def read(file: File, stream: IO[bytes], request: Request) -> Iterator[Chunk]:
    records: list[bytes] = []
    where = str(file.path)
    first_row = size = 0
    while start := stream.read(_LENGTH.size):
        length = _LENGTH.unpack(start)[0] if starts(start) else 0
        record, checksum = stream.read(length), stream.read(4)
        if not starts(start) or checksum != struct.pack("<I", _checksum(record)):
            raise InputError(
                f"{where} is cut short or damaged at record {first_row + len(records) + 1}. Fetch "
                "or write it again."
            )
        records.append(record)
        size += length
        if 4 * size >= request.chunk_bytes:  # Python's objects are larger than their bytes.
            yield _parse(records, file, where, first_row, request)
            records, first_row, size = [], first_row + len(records), 0
    if records:
        yield _parse(records, file, where, first_row, request)


def _parse(records: list[bytes], file: File, where: str, first_row: int, request: Request) -> Chunk:
    from google.protobuf.message import DecodeError

    features: dict[str, dict[int, Any]] = {}
    for row, record in enumerate(records):
        try:
            entries = _example().FromString(record).features.feature
        except DecodeError:
            raise InputError(f"{by_row(where, first_row)(row)} is not a tf.Example.") from None
        for entry in entries:
            features.setdefault(entry.key, {})[row] = entry.value
    names = list(features)
    arrays = {
        name: _column(features[names[position]], len(records), name, request)
        for name, position in request.match(names, where, request.columns).items()
    }
    constants = request.constants(file, arrays)
    named = frozenset([*names, *arrays, *constants])
    constants |= {n: None for n, must in request.columns.items() if must and n not in named}
    arrays |= {k: pa.repeat(pa.scalar(v, TEXT), len(records)) for k, v in constants.items()}
    return Chunk(lists.unpack(arrays, request), by_row(where, first_row), named=named)


def _column(features: dict[int, Any], num_rows: int, name: str, request: Request) -> pa.Array:
    """Every feature is a list. One that is never longer than 1 is returned as single values."""
    kinds = {feature.WhichOneof("kind") for feature in features.values()} - {None}
    if len(kinds) > 1:
        raise InputError(f"Feature {name!r} is in turn {' and '.join(sorted(kinds))}. Keep to one.")
    kind, items, lengths = kinds.pop() if kinds else "bytes_list", [], np.zeros(num_rows, np.int64)
    for row, feature in features.items():
        values = getattr(feature, kind).value[:]
        items += values
        lengths[row] = len(values)
    array = columns.normalize(pa.array(items, _KINDS[kind]), name, request.schema.key_rules)
    offsets, bag = np.append(0, lengths.cumsum()), request.bags.get(name)
    if lengths.max() > 1 or (bag and not bag.separator):
        return pa.LargeListArray.from_arrays(offsets, array)
    return array.take(pa.array(offsets[:-1], mask=lengths == 0))


def _checksum(data: bytes) -> int:
    crc = google_crc32c.value(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


@functools.cache
def _example() -> Any:
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory, text_format

    pool = descriptor_pool.DescriptorPool()
    pool.Add(text_format.Parse(_DESCRIPTOR, descriptor_pb2.FileDescriptorProto()))
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("recjax.Example"))
