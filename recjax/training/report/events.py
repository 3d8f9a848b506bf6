"""TensorBoard's event files: `Event` protocol buffers, each framed as a TFRecord."""

import ctypes
import socket
import struct
import time
from collections.abc import Mapping

import google_crc32c

_STEP, _FILE_VERSION, _SUMMARY, _SESSION_LOG = 2, 3, 5, 7


def file_name(step: int) -> str:
    """TensorBoard reads a folder's files in the order of their names."""
    return f"events.out.tfevents.{int(time.time())}.{step:012d}.{socket.gethostname()}"


def start(step: int) -> bytes:
    """Returns a file's first records. They hide what earlier files say of `step` and later."""
    version, has_started = _field(_FILE_VERSION, b"brain.Event:2"), b"\x08\x01"
    return _record(step, version) + _record(step, _field(_SESSION_LOG, has_started))


def scalars(step: int, values: Mapping[str, float]) -> bytes:
    summary = b""
    for tag, value in values.items():
        simple_value = b"\x15" + struct.pack("<f", ctypes.c_float(value).value)
        summary += _field(1, _field(1, tag.encode(errors="replace")) + simple_value)
    return _record(step, _field(_SUMMARY, summary))


def _record(step: int, content: bytes) -> bytes:
    wall_time = b"\x09" + struct.pack("<d", time.time())
    event = wall_time + _varint(_STEP << 3) + _varint(step) + content
    return _checked(struct.pack("<Q", len(event))) + _checked(event)


def _checked(data: bytes) -> bytes:
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def _field(number: int, data: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def _varint(number: int) -> bytes:
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + _varint(number >> 7)
