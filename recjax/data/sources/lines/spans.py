"""Cuts text between its rows, and remembers where each part came from."""

import contextlib
import dataclasses
import functools
import io
import re
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa

from recjax.data.conversion.values import TEXT
from recjax.data.sources import streams
from recjax.data.sources.chunk import File, Request
from recjax.errors import InputError

MAX_ROW_BYTES = 2**20
BOM = b"\xef\xbb\xbf"

Read = Callable[[int], bytes]


class Header(NamedTuple):
    """The fields of a file's rows. `line` is their names as the file writes them, if it does."""

    delimiter: str
    names: tuple[str, ...]
    line: str = ""


def is_plain(stream: IO[bytes], encoding: str) -> bool:
    """Whether the text is in UTF-8 with lines that end in LF or CRLF."""
    return encoding == "utf-8" and b"\r" not in streams.head(stream).split(b"\n")[0].rstrip(b"\r")


@contextlib.contextmanager
def decoding(file: File, stream: IO[bytes], encoding: str) -> Iterator[Read]:
    """Yields a function that reads on in the stream, and gives plain text."""
    if is_plain(stream, encoding):
        yield stream.read
        return
    text = io.TextIOWrapper(stream, encoding)
    fault = f"{file.path} is not {encoding.upper()} text"
    try:
        yield lambda size: text.read(size).encode()
    except UnicodeError as error:
        raise InputError(f"{fault} ({error}). Set data.encoding.") from None


@dataclasses.dataclass(frozen=True)
class Origin:
    """A text that rows come from.

    Attributes:
        header: `None` for JSON lines. Texts with equal headers are parsed together.
        delimiter: Between its fields, if those may be quoted and then hold line breaks.
    """

    file: File
    encoding: str
    header: Header | None = None
    delimiter: str = ""

    def locate(self, offset: int, lines_on: int = 0) -> str:
        """Names the line that is `lines_on` after the one at `offset`, by reading up to there."""
        line, file = 1 + lines_on, self.file
        with streams.open_file(file.path) as stream, decoding(file, stream, self.encoding) as read:
            while offset > 0 and (data := read(min(offset, 2**24))):
                line, offset = line + data.count(b"\n", 0, offset), offset - len(data)
        return f"{file.path}, line {line}"

    def check(self, data: bytes, offset: int) -> None:
        """Refuses lines that are too long."""
        start = 0
        while len(data) - start > MAX_ROW_BYTES:
            end = data.rfind(b"\n", start, start + MAX_ROW_BYTES)
            if end < 0:
                raise InputError(
                    f"{self.locate(offset + start)} is longer than the limit of {MAX_ROW_BYTES} "
                    "bytes. Keep longer rows in Parquet."
                )
            start = end + 1


@dataclasses.dataclass(frozen=True)
class Span:
    """Whole rows of a text, from `offset` on."""

    origin: Origin
    offset: int
    data: bytes


def read_range(origin: Origin, first: int, start: int, stop: int) -> Span:
    """Returns the rows of a plain file that begin in about `[start, stop)`; `first` is row 1's."""
    with origin.file.path.open() as stream:

        def cut(offset: int) -> int:
            stream.seek(offset - 1)
            return offset - 1 + _row_start(stream.read(MAX_ROW_BYTES + 1), origin.delimiter)

        start, stop = cut(start) if start > first else first, cut(stop)
        stream.seek(start)
        return Span(origin, start, stream.read(max(stop - start, 0)))


def read_stream(origin: Origin, read: Read, offset: int, data: bytes, size: int) -> Iterator[Span]:
    """Yields spans of about `size` bytes of `data`, which starts at `offset`, and what follows."""
    while data := data + read(max(size + MAX_ROW_BYTES - len(data), 0)):
        end = size - 1 + _row_start(data[size - 1 : size + MAX_ROW_BYTES], origin.delimiter)
        yield Span(origin, offset, data[:end])
        offset, data = offset + end, data[end:]


def _row_start(window: bytes, delimiter: str) -> int:
    """Returns the start of a row after the first byte of `window`.

    A line starts a row unless it is inside quotes, and then the next lone quote ends a field.
    """
    start = window.find(b"\n") + 1 or len(window)
    while delimiter and (quote := window.find(b'"', start)) >= 0:
        if not (closed := _closing_quote(delimiter).match(window, quote)):
            break
        if not (end := window.find(b"\n", closed.end()) + 1):
            return start if len(window) > MAX_ROW_BYTES else len(window)
        start = end
    return start


@functools.cache
def _closing_quote(delimiter: str) -> re.Pattern[bytes]:
    return re.compile(
        rb'(?:[^"]++|""|(?<=\\)")*"(?= *(?:%b|\r?\n|\Z))' % re.escape(delimiter.encode())
    )


class Lines:
    """Spans with equal headers, joined so that many small files cost one parse.

    Attributes:
        spans: As they were given.
        data: Their lines, without the byte-order marks that joined files have in their middle.
    """

    def __init__(self, spans: Sequence[Span]) -> None:
        self.spans = spans
        for span in spans:
            span.origin.check(span.data, span.offset)
        *firsts, last = (span.data for span in spans)
        firsts = [data if data.endswith(b"\n") else data + b"\n" for data in firsts]
        self._starts = np.cumsum([0, *(data.count(b"\n") for data in firsts)])
        self.data = b"".join([*firsts, last])
        if BOM[:1] in self.data:
            self.data = self.data.removeprefix(BOM).replace(b"\n" + BOM, b"\n")

    def locate(self, line: int) -> str:
        number = int(self._starts.searchsorted(line, "right")) - 1
        span = self.spans[number]
        return span.origin.locate(span.offset, int(line - self._starts[number]))

    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeDecodeError as error:
            raise not_utf8(self.locate(self.data.count(b"\n", 0, error.start))) from None

    def constants(
        self, request: Request, read: Collection[str], lines: np.ndarray
    ) -> dict[str, pa.Array]:
        """Returns the files' constants that are not among the columns `read`, for each line."""
        if not self.spans[0].origin.file.constants:
            return {}
        each = [request.constants(span.origin.file, read) for span in self.spans]
        numbers = self._starts.searchsorted(lines, "right") - 1
        return {name: pa.array([c[name] for c in each], TEXT).take(numbers) for name in each[0]}


def not_utf8(where: str) -> InputError:
    return InputError(
        f'{where} is not UTF-8 text. Name its encoding, such as data.encoding = "cp1252" or '
        '"utf-16", or save it as UTF-8.'
    )
