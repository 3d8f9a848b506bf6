"""Reads rows that are in memory, and a context that they share, as far as their addresses."""

import contextlib
import dataclasses
import functools
import itertools
import operator
import re
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from recjax.data.block import Block
from recjax.data.columns.schema import Schema
from recjax.data.fitted.transform import Transform
from recjax.data.parser import Parser
from recjax.data.sources import frames
from recjax.data.sources.chunk import WEIGHTS, Request
from recjax.errors import InputError
from recjax.serving.addresses import ABSENT, Addressed, Addresser, BlockAddresser
from recjax.serving.plain_rows import MAX_ROWS, PlainRows

_CONTEXTS_REMEMBERED = 16


class RowReader:
    """Makes a transform's features of a request.

    Attributes:
        plain: Parses small requests. `addressed` takes its blocks, so requests can share one.
    """

    def __init__(self, transform: Transform, addresser: Addresser) -> None:
        self._whole = _Part(transform, addresser)
        self.plain = self._whole.plain
        self._num_lines, self._num_dense = len(addresser.lines), transform.num_dense
        self._weighted = any(feature.weighted for feature in transform.features)
        # The key in a row under which each input comes. `user.id` may be a part of `user`.
        self._inputs: dict[str, list[str]] = {}
        for name in transform.schema.inputs:
            for key in {name, name.partition(".")[0], name.removesuffix(WEIGHTS)}:
                self._inputs.setdefault(key.casefold(), []).append(name)
        split = functools.partial(_split, transform, addresser)
        self._split = functools.lru_cache(_CONTEXTS_REMEMBERED)(split)

    def read(self, rows: Any, context: Mapping[str, Any] | None = None) -> Addressed:
        """Returns the samples of `rows`. What is made of the context alone is made once."""
        if context is not None and not isinstance(context, Mapping):
            raise InputError(f"The context is one row's dict, not a {type(context).__name__}.")
        rows = _as_columns(rows)
        if not context or not (shared := self._inputs_among(context)):
            return self.addressed(self._whole.parse(rows))
        if both := shared & self._inputs_among(_names_of(rows)):
            raise InputError(f"Column {min(both)!r} is in the context and in the rows; keep one.")
        common, own = self._split(shared)
        try:
            one = common.parse([dict(context)]) if common else None
            repeated = own.repeated(context)
        except InputError as error:
            raise InputError(re.sub("^The input(, row 1)?", "The context", str(error))) from None
        block = own.parse(rows, repeated)
        result = self._empty(block.num_rows)
        own.fill(result, block)
        if common is None or one is None:
            return result
        common.fill(result, one)
        return result._replace(shared=((common.addresser.lines, 0, block.num_rows),))

    def addressed(self, parsed: Block) -> Addressed:
        if len(self._whole.addresser.lines) == self._num_lines:
            return self._whole.finish(parsed)
        self._whole.fill(result := self._empty(parsed.num_rows), parsed)
        return result

    def _empty(self, count: int) -> Addressed:
        shape = self._num_lines, count
        return Addressed(
            np.empty((count, self._num_dense), np.float32),
            np.full(shape, ABSENT, np.int64),
            np.ones(shape, np.float32) if self._weighted else None,
        )

    def _inputs_among(self, keys: Collection[Any]) -> frozenset[str]:
        found = (self._inputs.get(str(key).strip().casefold(), ()) for key in keys)
        return frozenset(name for names in found for name in names)


class _Part:
    """Makes some of the features and dense values.

    Args:
        places: Of its dense values among all; by default it has all.
        shared: Inputs that the rows do not hold, because a context does.
    """

    def __init__(
        self,
        transform: Transform,
        addresser: Addresser,
        places: list[int] | None = None,
        shared: frozenset[str] = frozenset(),
    ) -> None:
        schema = transform.schema
        self._transform, self._parser = transform, Parser(schema, transform.side_tables)
        self._places = slice(None) if places is None else np.array(places, np.intp)
        self.plain, self.addresser = PlainRows(schema), BlockAddresser(addresser, transform.layout)
        request = Request(schema, labelled=False, fitted=True)
        repeated = tuple(name for name in schema.inputs if name in shared)
        own = tuple(name for name in schema.inputs if name not in shared)
        self._request = dataclasses.replace(request, wanted=own) if repeated else request
        self._repeated = dataclasses.replace(request, wanted=repeated) if repeated else None

    def repeated(self, context: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the context's columns that are crossed with the rows' own, or weigh them."""
        return frames.read([context], self._repeated).columns if self._repeated else {}

    def parse(self, rows: Any, repeated: Mapping[str, Any] | None = None) -> Block:
        if not repeated and (plain := self.plain.read(rows)) and (block := self.plain.block(plain)):
            return block
        chunk = frames.read(rows, self._request)
        for name, value in (repeated or {}).items():
            chunk.columns[name] = value.take(np.zeros(chunk.num_rows, np.int32))
        return self._parser.parse(chunk, self._request)

    def finish(self, parsed: Block) -> Addressed:
        """Returns its own dense values and lines."""
        block = self._transform.apply(parsed)
        dense = block.floats[1 : 1 + self._transform.num_dense].T
        return Addressed(dense, *self.addresser.rows(block))

    def fill(self, result: Addressed, parsed: Block) -> None:
        """Writes them in their places. A block of one row is repeated."""
        own = self.finish(parsed)
        result.dense[:, self._places], result.rows[self.addresser.lines] = own.dense, own.rows
        if own.weights is not None and result.weights is not None:
            result.weights[self.addresser.lines] = own.weights


def _split(
    whole: Transform, addresser: Addresser, shared: frozenset[str]
) -> tuple[_Part | None, _Part]:
    """Returns the part that is made of the `shared` inputs alone, if any, and the rest."""
    schema = whole.schema
    if shared.issuperset(schema.inputs):
        raise InputError(
            "The context holds every column that the model reads. Leave in the rows those that "
            "differ, or give it as a row."
        )
    common = _made_of(schema, shared)

    def part(is_common: bool, elsewhere: frozenset[str]) -> _Part | None:
        names = {f.name for f in whole.features if (("sparse", f.name) in common) == is_common}
        places = [
            i for i, c in enumerate(schema.dense) if (("dense", c.name) in common) == is_common
        ]
        if not names and not places:
            return None
        view = whole.only(names, dense=[schema.dense[i].name for i in places])
        return _Part(view, addresser, places, elsewhere)

    rest = part(False, shared)
    assert rest is not None
    return part(True, frozenset()), rest


def _made_of(schema: Schema, inputs: frozenset[str]) -> set[tuple[str, str]]:
    """Returns the dense values and the features that need no other inputs."""
    joined = {
        n for table in schema.side_tables if table.log_column in inputs for n in table.columns
    }
    known = inputs | joined
    found = {("dense", column.name) for column in schema.dense if column.column in known}
    for c in schema.sparse:
        if c.column in known and (not c.weights or c.weights in known or c.column in joined):
            found.add(("sparse", c.name))
    for column in schema.sparse:
        if column.crossed and all(("sparse", name) in found for name in column.crossed):
            found.add(("sparse", column.name))
    return found


def _as_columns(rows: Any) -> Any:
    """Turns many dicts that have the same keys into a dict of columns, which is read faster."""
    is_many = type(rows) is list and len(rows) > MAX_ROWS and set(map(type, rows)) == {dict}
    if is_many and set(map(len, rows)) == {width := len(rows[0])} and width > 1:
        with contextlib.suppress(KeyError):
            values = list(itertools.chain.from_iterable(map(operator.itemgetter(*rows[0]), rows)))
            return {name: values[i::width] for i, name in enumerate(rows[0])}
    return rows


def _names_of(rows: Any) -> Collection[Any]:
    """Returns the columns of rows in any form."""
    if isinstance(rows, list | tuple):
        return set().union(*(row for row in rows if isinstance(row, Mapping)))
    if isinstance(rows, Mapping):
        return rows
    return list(getattr(rows, "column_names", getattr(rows, "columns", ())))
