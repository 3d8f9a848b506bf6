"""Side tables as they lie in a transform's folder, and their join to parsed rows.

A table's keys are a vocabulary, and a key's id is the number of its record in `rows-<table>.bin`.
A record holds the table's columns, parsed. Record 0, for unmatched keys, has every value missing.
"""

import contextlib
import dataclasses
import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import Schema, SideTable, SparseColumn
from recjax.data.fitted import vocabulary
from recjax.data.parser.cells import Cells
from recjax.data.parser.layout import ParsedLayout
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.errors import InputError
from recjax.storage import Path

FOLDER = "side_tables"


def request(schema: Schema, table: SideTable) -> Request:
    """Returns what to read of a side table. The first feature of its schema is the key."""
    kind = schema.key_type(table.log_column)
    key = SparseColumn("", "raw", None, 1, None, column=table.key, type=kind)
    features = (c for c in schema.with_raw_keys().sparse if c.column in table.columns)
    own = dataclasses.replace(
        schema,
        dense=tuple(column for column in schema.dense if column.column in table.columns),
        sparse=(key, *features),
        columns=table.header,
        delimiter=table.delimiter or schema.delimiter,
        skip_lines=table.skip_lines,
        label_columns=(),
        weight=None,
        group=None,
        time=None,
        side_tables=(),
    )
    return Request(own, labelled=False, wanted=own.inputs)


def find_log(source: Any, log: Request) -> discovery.Source:
    """Finds rows for a fitted transform, whose side tables may still lie in the same folder."""
    others: list[Path] = []
    for table in log.schema.side_tables if discovery.is_path(source) else ():
        with contextlib.suppress(InputError):
            name = discovery.beside(source, table.data)
            others += discovery.find(name, request(log.schema, table)).files
    return discovery.find(source, log, exclude=others)


def rows_file(folder: Path, number: int) -> Path:
    return folder / f"rows-{number}.bin"


class SideTables:
    """Finds the records of keys. It never changes, so threads may share it.

    Args:
        folder: Holds the files, which are memory-mapped if they are local.
        sizes: The records of each of the schema's tables.
    """

    def __init__(self, folder: Path, schema: Schema, sizes: Sequence[int]):
        self._arguments = folder, schema, sizes
        self.sizes = list(sizes)
        self._numbers = {table: number for number, table in enumerate(schema.side_tables)}
        self._schemas = [request(schema, table).schema for table in schema.side_tables]
        self._keys = vocabulary.Vocabularies(folder, sizes)
        self._records = [
            vocabulary.load_array(rows_file(folder, number), ParsedLayout(own).record, size)
            for number, (own, size) in enumerate(zip(self._schemas, sizes, strict=True))
        ]

    def __reduce__(self) -> tuple:
        return SideTables, self._arguments

    def checksum(self) -> str:
        digest = hashlib.sha256(self._keys.checksum().encode())
        for records in self._records:
            digest.update(records.view(np.uint8).data)
        return digest.hexdigest()

    def save(self, folder: Path) -> None:
        self._keys.save(folder)
        for number, records in enumerate(self._records):
            vocabulary.save_array(rows_file(folder, number), records)

    def lines(self, table: SideTable, schema: Schema) -> list[np.ndarray]:
        """Returns, per matrix, `[2, n]`: lines of a record, and the lines of `schema` they fill."""
        own = self._schemas[self._numbers[table]]
        sources, targets = _named_lines(own), _named_lines(schema)
        return [
            np.array([(source[n], target[n]) for n in source if n in target], int).reshape(-1, 2).T
            for source, target in zip(sources, targets, strict=True)
        ]

    def join(self, table: SideTable, lines: list[np.ndarray], cells: Cells, block: Block) -> None:
        """Copies each row's record into the block."""
        number = self._numbers[table]
        keys = cells.keys(table.log_column, self._schemas[number].sparse[0].type)
        ids = self._keys.lookup(np.array([number]), keys.values[None])[0] * ~keys.missing
        if cells.tally:
            cells.tally.unmatched[table.data] += int(np.count_nonzero(ids == 0))
        records = self._records[number].take(ids)
        for field, matrix, (sources, targets) in zip(Block._fields, block, lines, strict=True):
            matrix[targets] = records[field][:, sources].T


def _named_lines(schema: Schema) -> tuple[dict[tuple, int], ...]:
    """Returns the lines of floats, ints and keys, under names that no other column shifts."""
    layout = ParsedLayout(schema)
    floats: dict[tuple, int] = {(column.name,): 1 + i for i, column in enumerate(schema.dense)}
    ints: dict[tuple, int] = {}
    keys: dict[tuple, int] = {(name,): line for name, line in layout.exact.items()}
    for feature, values, lengths, weights in layout.slots:
        for place in range(feature.bag_size):
            keys[feature.name, place] = values.start + place
            if weights is not None:
                floats[feature.name, place] = weights.start + place
        if lengths is not None:
            ints[feature.name,] = lengths
    return floats, ints, keys
