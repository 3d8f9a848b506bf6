"""Turns a chunk into a block, column by column."""

from collections.abc import Iterator

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import MAX_VOCABULARY_SIZE, Schema, SparseColumn
from recjax.data.conversion import hashing
from recjax.data.parser import bags, labels, times
from recjax.data.parser.cells import FLOAT32_MAX, NOT_A_KEY, Cells, Tally, filled
from recjax.data.parser.dense import DenseParser
from recjax.data.parser.layout import ParsedLayout
from recjax.data.parser.side_tables import SideTables
from recjax.data.sources.chunk import Chunk, Piece, Request


class Parser:
    """Parses chunks into blocks of `layout`, and joins them to the schema's side tables.

    It keeps no state between calls, so threads may share it.
    """

    def __init__(self, schema: Schema, side_tables: SideTables | None = None):
        self.schema, self.layout = schema, ParsedLayout(schema)
        self._joins = []
        for table in schema.side_tables:
            assert side_tables is not None
            self._joins.append((side_tables.join, table, side_tables.lines(table, schema)))
        self._joined = {name: table for table in schema.side_tables for name in table.columns}
        self._dense = DenseParser(schema.dense, self.layout, list(self._joined))
        self._single: dict[str, list[SparseColumn]] = {}
        self._others: list[SparseColumn] = []
        for column in schema.sparse:
            if column.column in self._joined:
                continue
            if column.holds_keys and not column.feature(None).has_bags:
                self._single.setdefault(column.type, []).append(column)
            else:
                self._others.append(column)
        self._identities = [column for column in schema.sparse if column.encoding == "identity"]

    def read(
        self, piece: Piece, request: Request, tally: Tally | None = None
    ) -> Iterator[tuple[Block, int]]:
        """Yields the blocks of a piece, each with the number of bad rows that were left out."""
        max_rows = max(2 * request.chunk_bytes // self.layout.row_bytes, 1)
        for chunk in piece(request):
            for part in chunk.split(max_rows):
                block = self.parse(part, request, tally)
                yield block, part.num_skipped + part.num_rows - block.num_rows

    def parse(self, chunk: Chunk, request: Request, tally: Tally | None = None) -> Block:
        """Returns the chunk's rows in order. A bad one is an error unless the request skips it."""
        block = self.layout.zeros(chunk.num_rows)
        if not chunk.num_rows:
            return block
        cells = Cells(chunk, self.schema, counting=tally is not None)
        if not request.wanted:  # A row to score is not refused for its labels.
            labels.parse(
                cells if request.labelled else Cells(chunk, self.schema), self.layout, block
            )
        if self.schema.time and request.labelled:
            parsed = times.microseconds(cells.single(self.schema.time), self.schema)
            cells.refuse([self.schema.time], parsed.bad | parsed.missing, times.fault(self.schema))
            block.keys[self.layout.time] = parsed.values
        self._dense.parse(cells, block)
        for columns in self._single.values():
            self._single_keys(columns, cells, block)
        for join, table, lines in self._joins:
            join(table, lines, cells, block)
        for column in self._others:
            self._other_keys(column, cells, block)
        for column in self._identities:
            self._check_identity(column, cells, block)
        if tally and cells.tally:
            tally.add(cells.tally)
        if not cells.bad_rows.any():
            return block
        if request.skip_bad_rows:
            return block.take(np.flatnonzero(~cells.bad_rows))
        raise request.refuse(cells.first_fault())

    def _single_keys(self, columns: list[SparseColumn], cells: Cells, block: Block) -> None:
        kind = columns[0].type
        lines = np.array([self.layout.by_name[column.name].values.start for column in columns])
        fills = np.array([hashing.MISSING_KEY if c.fill is None else c.fill for c in columns])
        for at, names, parsed in cells.groups((c.column for c in columns), cells.as_keys(kind)):
            cells.refuse(names, parsed.bad, NOT_A_KEY[kind])
            keys = block.keys[lines[at]] = filled(parsed, fills[at, None])
            # The reader of hex digits has put the fill in place of empty fields.
            cells.count_missing(names, keys == 0 if cells.chunk.hex_parsed else parsed.missing)

    def _other_keys(self, column: SparseColumn, cells: Cells, block: Block) -> None:
        slots = self.layout.by_name
        slot = slots[column.name]
        if column.crossed:
            parts = (block.keys[slots[name].values] for name in column.crossed)
            block.keys[slot.values] = hashing.cross(parts)
        elif column.boundaries:
            block.keys[slot.values] = _buckets(column, cells)
        elif column.time_part:
            parsed = times.microseconds(cells.single(column.column), self.schema)
            cells.refuse([column.column], parsed.bad, times.fault(self.schema))
            cells.count_missing([column.column], parsed.missing)
            block.keys[slot.values] = times.part_ids(parsed, column.time_part)
        else:
            bags.parse(cells, column, slot, block)

    def _check_identity(self, column: SparseColumn, cells: Cells, block: Block) -> None:
        size, name = column.vocabulary_size or MAX_VOCABULARY_SIZE, column.column
        keys = block.keys[self.layout.by_name[column.name].values]
        cause = (
            f'is not an id from 0 to {size - 1}, as encoding = "identity" needs (see '
            "vocabulary_size and fill)"
        )
        if table := self._joined.get(name):
            name, cause = (
                table.log_column,
                f"has a {name} in {table.data} that is missing or {cause}",
            )
        cells.refuse([name], (keys.view(np.uint64) >= size).any(axis=0), cause)


def _buckets(column: SparseColumn, cells: Cells) -> np.ndarray:
    """Returns 0 for a missing value, else 1 and the number of boundaries not above it."""
    parsed = cells.numbers(column.column)
    cells.count_missing([column.column], parsed.missing)
    x = np.where(parsed.missing, column.fill or 0, parsed.values)
    if cells.schema.key_rules == 1:
        edges = np.array(column.boundaries, np.float32)
        x = x.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32)
    else:
        edges = cells.thresholds(column.column, column.boundaries)
    return np.where(parsed.missing & (column.fill is None), 0, 1 + edges.searchsorted(x, "right"))
