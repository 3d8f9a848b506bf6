"""Writes the side tables as a transform holds them, before the log is parsed."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from recjax.data.block import Block
from recjax.data.columns.schema import MAX_VOCABULARY_SIZE, SideTable
from recjax.data.conversion import hashing, values
from recjax.data.fitted import vocabulary
from recjax.data.parser import Parser, side_tables
from recjax.data.parser.cells import Cells, Tally
from recjax.data.preprocessing import counting, spill, split
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Chunk, Piece, Request, by_row
from recjax.errors import InputError
from recjax.storage import Path, commit_file


def pieces_of(source: discovery.Source) -> list[Piece]:
    """Returns a side table's pieces, without the blank rows that spreadsheets leave."""
    with _own_keys():
        return [functools.partial(_without_blank_rows, piece) for piece in source.pieces()]


@contextlib.contextmanager
def _own_keys() -> Iterator[None]:
    """Readers advise keys of `[data]`, and a side table has its own for some of them."""
    try:
        yield
    except InputError as error:
        message = str(error).replace("data.columns", "the side table's header")
        raise InputError(
            message.replace("data.skip_lines", "the side table's skip_lines")
        ) from None


def _without_blank_rows(piece: Piece, request: Request) -> Iterator[Chunk]:
    with _own_keys():
        for chunk in piece(request):
            texts = (
                values.clean(a, ()) if a.type == values.TEXT else a for a in chunk.columns.values()
            )
            kept = np.flatnonzero(np.any([each.is_valid() for each in texts], axis=0))
            yield chunk if len(kept) == chunk.num_rows else _take(chunk, kept)


def _take(chunk: Chunk, rows: np.ndarray) -> Chunk:
    columns = {name: array.take(rows) for name, array in chunk.columns.items()}
    return dataclasses.replace(chunk, columns=columns, locate=lambda i: chunk.locate(int(rows[i])))


def write(
    request: Request, pieces: Sequence[list[Piece]], workers: Workers, folder: Path
) -> tuple[list[int], list[Tally]]:
    """Parses the pieces of each side table into a local folder; returns their sizes and tallies."""
    schema, tables = request.schema, []
    for table, own_pieces in zip(schema.side_tables, pieces, strict=True):
        own = dataclasses.replace(
            side_tables.request(schema, table), chunk_bytes=request.chunk_bytes
        )
        parsed = spill.parse(table.data, own_pieces, own, None, workers, workers.new_folder())
        placed, _ = split.place([(parsed.spills, split.Rule())], workers, None)
        key = {own.schema.sparse[0]: Parser(own.schema).layout.slots[0]}
        [parts] = counting.count(key, placed, workers).values()
        _check_keys(table, own, own_pieces, parsed, parts)
        tables.append((own.schema, parsed, parts))
    sizes = [1 + parsed.num_rows for _, parsed, _ in tables]
    hashes = [counting.most_frequent(parts, parsed.num_rows) for _, parsed, parts in tables]
    vocabulary.write(folder, zip(sizes, hashes, strict=True))
    keys = vocabulary.Vocabularies(folder, sizes)
    for number, (own_schema, parsed, _) in enumerate(tables):
        parser, path = Parser(own_schema), side_tables.rows_file(folder, number)
        # Zeros are written first, since a full disk would kill the writer of a sparse mapped file.
        with commit_file(path) as file:
            for num_rows in (1, *(each.num_rows for each in parsed.spills)):
                file.write(bytes(num_rows * parser.layout.record.itemsize))
        _put(path, np.zeros(1, int), _all_missing(parser), parser)
        for block in map(spill.Spill.block, parsed.spills):
            [ids] = keys.lookup(np.array([number]), block.keys[:1].astype(np.int64))
            _put(path, ids, block, parser)
            workers.on_progress()
        np.memmap(str(path), np.uint8, "r+").flush()
    return sizes, [parsed.tally for _, parsed, _ in tables]


def _put(path: Path, ids: np.ndarray, block: Block, parser: Parser) -> None:
    records = np.memmap(str(path), parser.layout.record, "r+")
    for field, matrix in zip(Block._fields, block, strict=True):
        records[field][ids] = matrix.T


def _all_missing(parser: Parser) -> Block:
    columns = dict.fromkeys(parser.schema.inputs, pa.nulls(1, values.TEXT))
    request = Request(parser.schema, labelled=False, wanted=parser.schema.inputs)
    return parser.parse(Chunk(columns, by_row("An unmatched key", 0)), request)


def _check_keys(
    table: SideTable,
    request: Request,
    pieces: list[Piece],
    parsed: spill.Parsed,
    parts: list[counting.Part],
) -> None:
    if parsed.num_rows >= MAX_VOCABULARY_SIZE:
        raise InputError(f"{table.data} has more rows than int32 can number.")
    if parsed.tally.missing[table.key]:
        place, _ = next(_rows_with(hashing.MISSING_KEY, request, pieces))
        raise InputError(f"{place} has no {table.key}. Every row of a side table needs its key.")
    for part in parts:
        if max(part.histogram, default=1) > 1:
            hashes, counts = part.read()
            rows = _rows_with(int(hashing.unmix(hashes[counts > 1][:1])[0]), request, pieces)
            (first, value), (second, _) = next(rows), next(rows)
            raise InputError(
                f"{first} and {second} both have {table.key} {value!r}. A side table needs one "
                "row for each key."
            )


def _rows_with(key: int, request: Request, pieces: list[Piece]) -> Iterator[tuple[str, object]]:
    """Reads a side table again, and yields where it has the key and how that is written."""
    column = request.schema.sparse[0]
    for piece in pieces:
        for chunk in (chunk for chunk in piece(request) if chunk.num_rows):
            keys = Cells(chunk, request.schema).keys(column.column, column.type)
            found = np.where(keys.missing, hashing.MISSING_KEY, keys.values) == key
            for row in np.flatnonzero(found).tolist():
                yield chunk.locate(row), chunk.columns[column.column][row].as_py()
