"""CSV, TSV and JSON lines: opens such a file, and parses its rows."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import IO, Any

import numpy as np
import pyarrow as pa

from recjax.data.conversion import digits
from recjax.data.sources import lists, streams
from recjax.data.sources.chunk import Chunk, File, Piece, Request
from recjax.data.sources.lines import decimal_marks, fields, json_lines, spans
from recjax.data.sources.lines.header import Top
from recjax.data.sources.lines.spans import Header, Lines, Origin, Span
from recjax.deferred import pl
from recjax.errors import InputError

_TOP_LINES = 200


def is_json(start: bytes) -> bool:
    return bool(re.match(rb'(\xef\xbb\xbf)?\s*\{\s*("[^\t\n]*)?(\}\s*\n|\}?$)', start))


def read(file: File, stream: IO[bytes], request: Request) -> Iterator[Span]:
    """Yields all rows of the open file."""
    with spans.decoding(file, stream, request.schema.encoding) as read_on:
        top = read_on(spans.MAX_ROW_BYTES + 1)
        if found := _open(file, top, request):
            origin, start = found
            yield from spans.read_stream(origin, read_on, start, top[start:], request.chunk_bytes)


def pieces(file: File, stream: IO[bytes], request: Request) -> list[Piece]:
    """Cuts the open file into parts, unless it must be read from its start."""
    if type(stream) is streams.Decompressed or not spans.is_plain(stream, request.schema.encoding):
        return []
    if not (found := _open(file, stream.read(spans.MAX_ROW_BYTES + 1), request)):
        return []
    starts = range(found[1], file.size, request.chunk_bytes)
    return [functools.partial(_read_range, *found, s, s + request.chunk_bytes) for s in starts]


def _open(file: File, top: bytes, request: Request) -> tuple[Origin, int] | None:
    """Returns a text's origin and its first row's offset, unless it is blank."""
    schema, origin = request.schema, Origin(file, request.schema.encoding)
    if is_json(top[: 2**12]):
        return origin, 0
    origin.check(top, 0)
    count = schema.skip_lines + _TOP_LINES
    lines = top.split(b"\n", count)
    if not (found := Top(file, lines[:count], request).find()):
        if len(top) > spans.MAX_ROW_BYTES or b"".join(lines[count:]).strip(b" \t,;\r\n"):
            raise InputError(f"{file.path} has too many lines above its rows. Remove them.")
        return None
    header, first_row = found
    request.match(header.names, str(file.path), file.constants)
    origin = Origin(file, schema.encoding, header, header.delimiter if schema.quoted else "")
    return origin, sum(len(line) + 1 for line in lines[:first_row])


def _read_range(
    origin: Origin, first: int, start: int, stop: int, request: Request
) -> Iterator[Chunk]:
    if (span := spans.read_range(origin, first, start, stop)).data:
        yield parse([span], request)


def parse(run: Sequence[Span], request: Request) -> Chunk:
    """Parses spans that have one header, by the fastest parser that can read them."""
    lines, file, header = Lines(run), run[0].origin.file, run[0].origin.header
    if header is None:
        return json_lines.parse(lines, request)
    positions = request.match(header.names, str(file.path), file.constants)
    data, delimiter, size = lines.data, header.delimiter, len(header.names)
    if len(delimiter.encode()) > 1:
        data = data.replace(delimiter.encode(), (delimiter := fields.STAND_IN).encode())
    has_quotes = request.schema.quoted and b'"' in data
    frame, numbers, num_skipped = None, None, 0
    if size > 1 and not has_quotes and not (header.line and header.line.encode() in data):
        if (parsed := _parse_digits(data, delimiter, size, positions, request)) is not None:
            return Chunk(parsed, lines.locate, hex_parsed=True)
        frame = _parse_regular(data, delimiter, size, positions, request)
    if frame is None:
        frame, numbers, num_skipped = _parse_any(lines, header, positions, request)
    starts = np.arange(frame.height) if numbers is None else numbers

    def locate(row: int) -> str:
        return lines.locate(int(starts[row]))

    series = {name: frame[str(i)] for name, i in positions.items()}
    if decimal_marks.matter(request.schema, header.delimiter) and not request.as_written:
        series = decimal_marks.with_points(series, request.schema, locate)
    columns = {name: column.to_arrow() for name, column in series.items()}
    columns |= lines.constants(request, columns, starts)
    return Chunk(lists.unpack(columns, request), locate, num_skipped)


def _parse_digits(
    data: bytes, delimiter: str, size: int, positions: Mapping[str, int], request: Request
) -> dict[str, pa.Array] | None:
    """Parses lines in Criteo's manner, where an empty hex field is 0; otherwise returns `None`."""
    schema = request.schema
    sparse = [column for column in schema.sparse if column.column]
    plain = all((c.type, c.fill, c.separator, c.weights) == ("hex", 0, None, None) for c in sparse)
    hexadecimal = [column.column for column in sparse]
    decimal = [name for name in positions if name not in hexadecimal]
    if (
        not plain
        or not schema.numeric_columns.issuperset(decimal)
        or not {schema.label, *positions}.issuperset(request.columns)
        or any((schema.missing, schema.group, schema.side_tables, request.wanted))
        or request.as_written
    ):
        return None
    first, second = ([positions[name] for name in names] for names in (decimal, hexadecimal))
    parsed = digits.parse(data, delimiter, size, first, second)
    if parsed is None:
        return None
    if schema.label in decimal and np.isnan(parsed[0][decimal.index(schema.label)]).any():
        return None
    return dict(zip(decimal + hexadecimal, map(pa.array, [*parsed[0], *parsed[1]]), strict=True))


def _parse_regular(
    data: bytes, delimiter: str, size: int, positions: Mapping[str, int], request: Request
) -> pl.DataFrame | None:
    """Parses lines without quotes that are all complete; for others returns `None`."""
    schema = request.schema
    types: dict[str, Any] = {str(i): pl.String for i in range(size)}
    if not decimal_marks.matter(schema, delimiter) and not request.as_written:
        numeric = schema.numeric_columns
        types.update((str(i), pl.Float64) for name, i in positions.items() if name in numeric)
    try:
        frame = pl.read_csv(
            data, has_header=False, separator=delimiter, quote_char=None, schema=types
        )
    except pl.exceptions.PolarsError:
        return None
    # Polars refuses long lines but pads short ones, so the total shows whether any was short.
    delimiters = np.count_nonzero(np.frombuffer(data, np.uint8) == ord(delimiter))
    if delimiters != frame.height * (size - 1):
        return None
    label = positions.get(schema.label)
    if label is None:
        return frame
    labels = frame[str(label)]
    may_be_blank = labels.has_nulls() or (
        labels.dtype == pl.String and (labels.str.strip_chars() == "").any()
    )
    return None if may_be_blank else frame


def _parse_any(
    lines: Lines, header: Header, positions: Mapping[str, int], request: Request
) -> tuple[pl.DataFrame, np.ndarray, int]:
    """Parses blank lines, quotes, odd numbers and mistakes. Returns each row's line too."""
    text, delimiter = lines.text().replace("\r\n", "\n").removesuffix("\r"), header.delimiter
    rows, size = fields.split(text, delimiter, request.schema.quoted), len(header.names)
    # A line of empty fields is a spreadsheet's blank row, unless it could be a row to score.
    is_scored = request.schema.label not in positions and not request.wanted
    blank = " \t".replace(delimiter, "") if is_scored else " \t" + delimiter
    is_row = rows.texts.str.strip_chars(blank) != ""
    if size > 1:  # Files that were joined repeat their header.
        is_row &= rows.texts != header.line
    rows = rows.filter(is_row)
    bad = rows.malformed | (rows.fields.list.len() != size)
    if bad.any() and not request.skip_bad_rows:
        row = bad.arg_true()[0]
        cause = (
            "has a quote that does not end with its field. If quotes are ordinary characters, set "
            "data.quoted = false"
            if rows.malformed[row]
            else f"has {len(rows.fields[row])} fields, but the first line has {size}"
        )
        raise request.refuse(f"{lines.locate(rows.lines[row])} {cause}.")
    rows = rows.filter(~bad)
    wanted = (pl.first().list.get(i).alias(str(i)) for i in set(positions.values()))
    frame = rows.fields.to_frame().select(wanted)
    if request.schema.quoted and '"' in text:
        frame = frame.select(fields.unquote(pl.col(n), delimiter).alias(n) for n in frame.columns)
    return frame, rows.lines.to_numpy(), int(bad.sum())
