"""Finds each file's reader, and divides files among workers."""

import functools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import IO

import pyarrow as pa

from recjax.data.sources import arrays, columns, parquet, streams, text, tfrecord
from recjax.data.sources.chunk import Chunk, File, Piece, Request, concatenate
from recjax.data.sources.lines.spans import Span
from recjax.errors import InputError

Reader = Callable[[File, IO[bytes], Request], Iterator[Chunk | Span]]

_MAX_FILES_IN_PIECE, _MAX_ROWS_CHECKED = 256, 2**20
_ARROW_FILE, _ARROW_STREAM = b"ARROW1", b"\xff\xff\xff\xff"
_NOT_READ = {
    rb"(?s).{257}ustar[\0 ]": "a tar archive",
    rb"7z\xbc\xaf": "a 7z archive",
    rb"Rar!\x1a": "a RAR archive",
    rb"PAR1|ARROW1|PK\x03\x04|\x1f\x8b": "a compressed Parquet, Arrow, zip or gzip file",
    rb"\xff\x06\0\0sNaPpY": "compressed with Snappy",
    rb"Obj\x01": "Avro",
    rb"ORC[\0-\x08\x0a-\x1f]": "ORC",
    rb"\xd0\xcf\x11\xe0": "an Excel workbook",
    rb"\x89HDF": "HDF5",
    rb"SQLite format": "SQLite",
    rb"\x80[\x02-\x05]": "Python's pickle",
    rb"\x93NUMPY": "a single NumPy array",
    rb"FEA1": "Feather version 1",
    rb'\s*(\[\s*\{\s*"|\{\s*\n\s*")': "JSON that is not one object a line",
    rb"[-+0-9.]+( [0-9]+:[0-9]+:[-+0-9.eE]+)+ *\r?\n": "libffm",
    rb"[-+0-9.]+( qid:[0-9]+)?( [0-9]+:[-+0-9.eE]+)+ *(#|\r?\n)": "libsvm",
}


def pieces(files: Sequence[File], request: Request) -> list[Piece]:
    """Returns parts of the files in order: several of a large file, and one for many small ones."""
    result: list[Piece] = []
    small: list[File] = []
    for number, file in enumerate(files, 1):
        is_small = 8 * file.size < request.chunk_bytes
        small += [file] * is_small
        size = sum(each.size for each in small)
        is_full = len(small) == _MAX_FILES_IN_PIECE or size > request.chunk_bytes
        if small and (is_full or not is_small or number == len(files)):
            result.append(functools.partial(_read, small))
            small = []
        if not is_small:
            result += _cut(file, request) or [functools.partial(_read, [file])]
    if _has_no_header(files[0]):
        _check_columns(result, str(files[0].path), request)
    return result


def _reader(file: File, stream: IO[bytes], request: Request) -> Reader:
    start = streams.head(stream)
    if tfrecord.starts(start):
        return tfrecord.read
    if start.startswith(_ARROW_STREAM):
        return _read_arrow_streams
    if start.startswith((parquet.MAGIC, _ARROW_FILE)) and type(stream) is not streams.Decompressed:
        return parquet.read if start.startswith(parquet.MAGIC) else _read_arrow_file
    # A config may take the `index:value` pairs of a line for its columns' texts.
    schema, num_words = request.schema, len(start.partition(b"\n")[0].split())
    if schema.delimiter == " " and num_words == len(schema.columns):
        return text.read
    for magic, name in _NOT_READ.items():
        if re.match(magic, start):
            raise InputError(
                f"{file.path} is {name}, which recjax does not read. Unpack or convert it, to "
                "give the rows as Parquet, CSV or JSON lines."
            )
    return text.read


def _cut(file: File, request: Request) -> list[Piece]:
    """Returns parts of a file that workers can read side by side, if its format has such."""
    if file.path.suffix == arrays.NPZ:
        return []
    with streams.open_file(file.path) as stream:
        reader = _reader(file, stream, request)
        if reader is parquet.read:
            return parquet.pieces(file, stream, request)
        return text.pieces(file, stream, request) if reader is text.read else []


def _read(files: Sequence[File], request: Request) -> Iterator[Chunk]:
    return _joined((part for file in files for part in _parts(file, request)), request)


def _parts(file: File, request: Request) -> Iterator[Chunk | Span]:
    """Yields a whole file's rows, those of text not yet parsed."""
    if file.path.suffix == arrays.NPZ:
        yield from arrays.read_npz(file, request)
    else:
        with streams.open_file(file.path) as stream:
            yield from _reader(file, stream, request)(file, stream, request)


def _joined(parts: Iterable[Chunk | Span], request: Request) -> Iterator[Chunk]:
    """Joins neighbours of one form up to a chunk's size, since each chunk has a fixed cost."""
    run: list = []
    size, run_form = 0.0, None

    def flush() -> Iterator[Chunk]:
        nonlocal run, size
        if run:
            yield concatenate(run) if isinstance(run[0], Chunk) else text.parse(run, request)
        run, size = [], 0

    for part in parts:
        if isinstance(part, Span):
            form: tuple = (part.origin.header, list(part.origin.file.constants))
            share = len(part.data) / request.chunk_bytes
        else:
            form = (part.logged, part.named, {k: v.type for k, v in part.columns.items()})
            share = part.num_rows / request.chunk_rows
        if form != run_form or size + share > 1:
            yield from flush()
        run, run_form, size = [*run, part], form, size + share
        if size > 1 / 2:
            yield from flush()
    yield from flush()


def _has_no_header(file: File) -> bool:
    """Whether each row of the file names its own columns."""
    if file.path.suffix == arrays.NPZ:
        return False
    with streams.open_file(file.path) as stream:
        return tfrecord.starts(start := streams.head(stream)) or text.is_json(start)


def _check_columns(pieces: list[Piece], where: str, request: Request) -> None:
    """Refuses a column that none of the first rows has; it is more likely misspelt than empty."""
    named: set[str] = set()
    num_rows, lacking = 0, []
    for chunk in (chunk for piece in pieces for chunk in piece(request)):
        named |= set(chunk.columns if chunk.named is None else chunk.named)
        lacking = [name for name, must in request.columns.items() if must and name not in named]
        num_rows += chunk.num_rows
        if not lacking or num_rows >= _MAX_ROWS_CHECKED:
            break
    if lacking and num_rows:
        raise request.lacks(lacking[0], sorted(named), where)


def _read_arrow_file(file: File, stream: IO[bytes], request: Request) -> Iterator[Chunk]:
    streams.check_not_joined(stream, str(file.path), 2 * _ARROW_FILE, file.size)
    reader = pa.ipc.open_file(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
    selected = columns.select(reader.schema, request, str(file.path), file.constants)
    batches = map(reader.get_batch, range(reader.num_record_batches))
    return columns.of_batches(batches, selected, file, request)


def _read_arrow_streams(file: File, stream: IO[bytes], request: Request) -> Iterator[Chunk]:
    first_row = 0
    while streams.head(stream):  # Arrow stops at the end of the first of joined streams.
        reader = pa.ipc.open_stream(stream)
        selected = columns.select(reader.schema, request, str(file.path), file.constants)
        for chunk in columns.of_batches(reader, selected, file, request, first_row):
            first_row += chunk.num_rows
            yield chunk
