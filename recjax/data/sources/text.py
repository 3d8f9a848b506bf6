"""TSV and CSV files, plain or gzip. A row is a line, so workers can start anywhere in a file."""

import codecs
import contextlib
import dataclasses
import functools
import gzip
import re
import zlib
from collections.abc import Callable, Iterator
from typing import IO, Any

import numpy as np
import polars as pl
import pyarrow as pa

from recjax.data import digits
from recjax.data.schema import Schema
from recjax.data.sources import decimal_marks
from recjax.data.sources.chunk import Chunk, Piece, Request
from recjax.errors import InputError
from recjax.storage import Path

MAX_LINE_BYTES = 2**20
_PEEK_BYTES, _MAX_TITLE_LINES = 2**16, 20


@dataclasses.dataclass(frozen=True)
class _File:
    """What a file's first line shows.

    Attributes:
        start: The offset of the first row, after decompression.
        positions: The field that holds each wanted column.
    """

    path: str
    zipped: bool
    start: int = 0
    delimiter: str = ""
    num_fields: int = 0
    positions: dict[str, int] = dataclasses.field(default_factory=dict)

    @contextlib.contextmanager
    def open(self) -> Iterator[IO[bytes] | gzip.GzipFile]:
        try:
            with Path(self.path).open() as file:
                yield gzip.GzipFile(fileobj=file, mode="rb") if self.zipped else file
        except (EOFError, zlib.error, gzip.BadGzipFile) as error:
            raise InputError(
                f"{self.path} is cut short or damaged ({error}). Fetch or compress it again."
            ) from error

    def locate(self, offset: int, lines_on: int = 0) -> str:
        """Names the line that is `lines_on` after the one at `offset`."""
        line = 1 + lines_on
        with self.open() as file:
            while offset and (data := file.read(min(offset, 2**24))):
                line, offset = line + data.count(b"\n"), offset - len(data)
        return f"{self.path}, line {line}"

    def check_lengths(self, data: bytes, offset: int) -> None:
        start = 0
        while len(data) - start > MAX_LINE_BYTES:
            end = data.rfind(b"\n", start, start + MAX_LINE_BYTES)
            if end < 0:
                raise InputError(
                    f"{self.locate(offset + start)} is longer than the limit of {MAX_LINE_BYTES} "
                    "bytes. Lines must end in LF or CRLF; keep longer rows in Parquet."
                )
            start = end + 1

    def decode(self, data: bytes, offset: int) -> str:
        try:
            return data.decode()
        except UnicodeDecodeError as error:
            raise InputError(
                f"{self.locate(offset + error.start)} is not UTF-8 text. Save the file as UTF-8 "
                "CSV or TSV, plain or gzip, or as Parquet."
            ) from None


def pieces(path: Path, request: Request, *, zipped: bool) -> list[Piece]:
    """Checks the file's first line, and cuts it into parts unless it is compressed."""
    file = _inspect(_File(str(path), zipped), request)
    if file is None:
        return []
    if zipped:
        return [functools.partial(_read_all, file)]
    starts = range(file.start, path.stat().size, request.chunk_bytes)
    return [functools.partial(_read_range, file, s, s + request.chunk_bytes) for s in starts]


def _inspect(file: _File, request: Request) -> _File | None:
    schema, start, number = request.schema, 0, 0
    first_row = 0  # Without a header, even a line of empty fields may be one.
    with file.open() as stream:
        while data := stream.readline(MAX_LINE_BYTES + 1):
            file.check_lengths(data, start)
            end, number = start + len(data), number + 1
            if number == 1 and data.startswith(codecs.BOM_UTF8):
                start, first_row, data = 3, 3, data[3:]
            line = file.decode(data, start).rstrip("\r\n")
            if number > schema.skip_lines and line.strip(" \t,;"):
                break
            if number <= schema.skip_lines:
                first_row = end
            start = end
        else:
            return None
        following = stream.read(_PEEK_BYTES).split(b"\n")[:_MAX_TITLE_LINES]
    where = f"{file.path}, line {number}"
    if "\r" in line or "\0" in line:
        raise InputError(f"{where} is not UTF-8 text that ends in LF or CRLF. Save it so.")
    splits = {
        delimiter: _split(pl.Series([line]), delimiter, schema.quoted)[0].to_list()[0]
        for delimiter in schema.delimiter or "\t,;"
    }
    wanted = {name.casefold() for name in (schema.label, *schema.inputs)}
    named = {d: len(wanted & {f.strip().casefold() for f in splits[d]}) for d in splits}
    size = len(schema.columns)
    delimiter = max(splits, key=lambda d: (named[d], len(splits[d]) == size, len(splits[d])))
    names = splits[delimiter]
    if 2 * named[delimiter] > len(wanted) or (named[delimiter] and not schema.columns):
        first_row = end
    elif title_lines := _lines_to_header(following, wanted):
        raise InputError(
            f"{where} is not the header, which seems to be line {number + title_lines}. Pass over "
            f"the lines above it with data.skip_lines = {number + title_lines - 1}."
        )
    elif len(names) == size or (size and len(names) == size - 1):
        names = [name for name in schema.columns if len(names) == size or name != schema.label]
        if len(names) < size and request.labelled:
            raise InputError(
                f"{where} has {len(names)} fields, not {size}: the label is missing. Rows without "
                "labels can be scored, but not trained or evaluated on."
            )
    else:
        expected = f"the {size} of data.columns" if size else "a header with the config's names"
        raise InputError(
            f"{where} has {len(names)} field(s), {line[:60]!r}, and not {expected}. Name the "
            "fields of a file without a header in data.columns, pass over a title with "
            "data.skip_lines, or set data.delimiter."
        )
    positions = request.match(names, where)
    return _File(file.path, file.zipped, first_row, delimiter, len(names), positions)


def _lines_to_header(lines: list[bytes], wanted: set[str]) -> int:
    """Returns the number, from 1, of the first line that has all wanted names; or 0."""
    for number, line in enumerate(lines, 1):
        fields = re.split(r"[\t,;]", line.decode(errors="replace").casefold())
        if wanted <= {field.strip(' "\r') for field in fields}:
            return number
    return 0


def _read_range(file: _File, start: int, stop: int, request: Request) -> Iterator[Chunk]:
    """Reads the lines that begin in `[start, stop)`."""
    with file.open() as stream:
        stream.seek(max(start - 1, 0))
        if start > file.start:
            start += len(stream.readline(MAX_LINE_BYTES + 1)) - 1
        if start >= stop:
            return
        stream.seek(stop - 1)
        stop += max(len(stream.readline(MAX_LINE_BYTES + 1)) - 1, 0)
        stream.seek(start)
        data = stream.read(stop - start)
    if data:
        yield _parse(file, data, start, request)


def _read_all(file: _File, request: Request) -> Iterator[Chunk]:
    with file.open() as stream:
        offset = stream.seek(file.start)
        while data := stream.read(request.chunk_bytes) + stream.readline(MAX_LINE_BYTES + 1):
            yield _parse(file, data, offset, request)
            offset += len(data)


def _parse(file: _File, data: bytes, offset: int, request: Request) -> Chunk:
    file.check_lengths(data, offset)
    if file.num_fields > 1 and not (request.schema.quoted and b'"' in data):
        locate = functools.partial(file.locate, offset)
        if (columns := _parse_digits(file, data, request.schema)) is not None:
            return Chunk(columns, locate, hex_parsed=True)
        if (frame := _parse_regular(file, data, request.schema)) is not None:
            return _chunk(file, frame, request.schema, locate)
    # Blank lines, quotes, odd numbers or a mistake: keep track of every line.
    text = file.decode(data, offset).replace("\r\n", "\n").removesuffix("\r")
    lines = pl.Series(text.split("\n"))
    # A line of empty fields is a spreadsheet's blank row, unless it could be a row to score.
    labelled = request.schema.label in file.positions
    blank = " \t" + file.delimiter if labelled else " \t".replace(file.delimiter, "")
    numbers = (lines.str.strip_chars(blank) != "").arg_true()
    fields, unclosed = _split(lines[numbers], file.delimiter, request.schema.quoted)
    bad = unclosed | (fields.list.len() != file.num_fields)
    if bad.any() and not request.skip_bad_rows:
        row = bad.arg_true()[0]
        cause = (
            "has a quote that does not end with its field. A field cannot span lines; if quotes "
            "are ordinary characters, set data.quoted = false"
            if unclosed[row]
            else f"has {len(fields[row])} fields, but the first line has {file.num_fields}"
        )
        raise request.refuse(f"{file.locate(offset, numbers[row])} {cause}.")
    numbers = numbers.filter(~bad)
    frame = fields.filter(~bad).to_frame()
    frame = frame.select(pl.first().list.get(i).alias(str(i)) for i in file.positions.values())
    return _chunk(
        file, frame, request.schema, lambda row: file.locate(offset, numbers[row]), int(bad.sum())
    )


def _chunk(
    file: _File, frame: pl.DataFrame, schema: Schema, locate: Callable[[int], str], bad: int = 0
) -> Chunk:
    columns = {name: frame[str(i)] for name, i in file.positions.items()}
    if decimal_marks.matter(schema, file.delimiter):
        columns = decimal_marks.with_points(columns, schema, locate)
    return Chunk({name: column.to_arrow() for name, column in columns.items()}, locate, bad)


def _parse_digits(file: _File, data: bytes, schema: Schema) -> dict[str, pa.Array] | None:
    """Parses lines in Criteo's manner, where an empty hex field is 0; otherwise returns `None`."""
    sparse = [column for column in schema.sparse if column.column]
    plain = all((c.type, c.fill, c.separator, c.weights) == ("hex", 0, None, None) for c in sparse)
    if not plain or schema.missing or schema.positive_labels:
        return None
    hexadecimal = [column.column for column in sparse]
    decimal = [name for name in file.positions if name not in hexadecimal]
    first, second = ([file.positions[name] for name in names] for names in (decimal, hexadecimal))
    parsed = digits.parse(data, file.delimiter, file.num_fields, first, second)
    if parsed is None:
        return None
    if schema.label in decimal and np.isnan(parsed[0][decimal.index(schema.label)]).any():
        return None
    return dict(zip(decimal + hexadecimal, map(pa.array, [*parsed[0], *parsed[1]]), strict=True))


def _parse_regular(file: _File, data: bytes, schema: Schema) -> pl.DataFrame | None:
    """Parses lines without quotes that are all complete; for others returns `None`."""
    numeric = {column.name for column in schema.dense} - {column.column for column in schema.sparse}
    if decimal_marks.matter(schema, file.delimiter):
        numeric.clear()
    if not schema.positive_labels:
        numeric.add(schema.label)
    types: dict[str, Any] = {str(i): pl.String for i in range(file.num_fields)}
    types.update((str(i), pl.Float64) for name, i in file.positions.items() if name in numeric)
    try:
        frame = pl.read_csv(
            data, has_header=False, separator=file.delimiter, quote_char=None, schema=types
        )
    except pl.exceptions.PolarsError:
        return None
    # Polars refuses long lines but pads short ones, so the total shows whether any was short.
    delimiters = np.count_nonzero(np.frombuffer(data, np.uint8) == ord(file.delimiter))
    if delimiters != frame.height * (file.num_fields - 1):
        return None
    label = file.positions.get(schema.label)
    return None if label is not None and frame[str(label)].has_nulls() else frame


def _split(lines: pl.Series, delimiter: str, quoted: bool) -> tuple[pl.Series, pl.Series]:
    """Returns each line's fields, and whether its quotes are malformed."""
    if not quoted or not lines.str.contains('"', literal=True).any():
        return lines.str.split(delimiter), lines.is_null()
    end = re.sub(r"\W", lambda match: f"\\x{ord(match[0]):02x}", delimiter)
    space = "" if delimiter == " " else " *"
    field = f'(?:{space}"(?:[^"]|"")*"{space}|{space}(?:[^ "{end}][^{end}]*)?){end}'
    lines = lines + delimiter
    text = pl.element().str.strip_suffix(delimiter).str.strip_chars(" ")
    unquoted = text.str.strip_prefix('"').str.strip_suffix('"').str.replace_all('""', '"')
    fields = lines.str.extract_all(field).list.eval(
        pl.when(text.str.starts_with('"')).then(unquoted).otherwise(text)
    )
    return fields, ~lines.str.contains(f"^(?:{field})*$")
