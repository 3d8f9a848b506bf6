"""Parts of the held-out rows that share a feature's value, and their names."""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data import Dataset, Transform
from recjax.data.columns.schema import Schema, SparseColumn
from recjax.data.conversion import hashing, values
from recjax.data.parser import side_tables
from recjax.data.sources import discovery, lists
from recjax.data.sources.chunk import Request
from recjax.embeddings.bags import NO_ID
from recjax.errors import InputError

MAX_VALUES = 20
_CHUNKS_TO_NAME = 4
_WEEKDAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


@dataclasses.dataclass(frozen=True)
class Slice:
    """The rows in which `feature` has the id or raw key `id`; with `None`, no row."""

    name: str
    feature: str
    id: int | None


def choose(
    wanted: Sequence[str], dataset: Dataset, transform: Transform | None, source: Any
) -> list[Slice]:
    """Returns a slice for each `feature=value`, and for the commonest values of each `feature`.

    Args:
        source: Where the rows came from. A transform keeps only the hashes of texts, so the names
            of values are looked up there.
    """
    slices: dict[str, Slice] = {}
    for entry in wanted:
        feature, is_stated, value = entry.partition("=")
        ids, present = _ids(dataset, feature)
        found, counts = np.unique(ids[present], return_counts=True)
        found = found[np.argsort(-counts, kind="stable")]
        naming = _Naming(feature, transform)
        if is_stated:
            slices[entry] = Slice(entry, feature, naming.id_of(value, found))
            continue
        found = np.sort(found[:MAX_VALUES]) if naming.is_ordered else found[:MAX_VALUES]
        for each, text in zip(found.tolist(), naming.names(found, source), strict=True):
            slices[f"{feature}={text}"] = Slice(f"{feature}={text}", feature, each)
    return list(slices.values())


def members(slices: Sequence[Slice], dataset: Dataset) -> Iterator[tuple[str, np.ndarray]]:
    """Yields each slice's name with `bool[rows]`. A row is in a slice for each id in its bag."""
    for feature, own in itertools.groupby(slices, lambda each: each.feature):
        ids, present = _ids(dataset, feature)
        for each in own:
            yield each.name, ((ids == each.id) & present).any(axis=0)


def _ids(dataset: Dataset, feature: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns a feature's ids, `[bag, rows]`, and which places hold one."""
    slot = next(each for each in dataset.layout.slots if each.feature.name == feature)
    ids, present = [], []
    for block in map(dataset.read_block, range(-(-dataset.num_rows // dataset.layout.block_rows))):
        ids.append(own := slot.of(block).copy())
        is_id = np.ones(own.shape, bool) if slot.feature.vocabulary_size is None else own != NO_ID
        present.append(is_id if slot.lengths is None else slot.present(block))
    return np.hstack(ids)[:, : dataset.num_rows], np.hstack(present)[:, : dataset.num_rows]


class _Naming:
    """Between a feature's ids and the values that a person knows them by."""

    def __init__(self, feature: str, transform: Transform | None) -> None:
        self._transform = transform
        columns = transform.schema.sparse if transform else ()
        self._column = next((each for each in columns if each.name == feature), None)

    @property
    def is_ordered(self) -> bool:
        return bool(self._column and (self._column.boundaries or self._column.time_part))

    def id_of(self, text: str, ids: np.ndarray) -> int | None:
        """Returns which of `ids` the value has."""
        if (keys := self._keys(ids)) is None:
            return next((each for each in ids.tolist() if self._plain(each) == text), None)
        matches = ids[np.isin(keys, list(self._by_key(pa.array([text], values.TEXT))))]
        return int(matches[0]) if len(matches) else None

    def names(self, ids: np.ndarray, source: Any) -> list[str]:
        if (keys := self._keys(ids)) is None:
            return [self._plain(each) for each in ids.tolist()]
        assert self._transform is not None and self._column is not None
        known = {hashing.MISSING_KEY: "(missing)"}
        for texts in _texts(self._transform.schema, self._column, source):
            known = self._by_key(texts) | known
            if known.keys() >= set(keys.tolist()):
                break
        has_row_0 = self._column.encoding == "vocabulary"
        # A key too large for a float to hold is the hash of a text.
        return [
            "(rare or new)"
            if has_row_0 and not each
            else known.get(key, str(key) if abs(key) < 2**53 else f"#{each}")
            for each, key in zip(ids.tolist(), keys.tolist(), strict=True)
        ]

    def _keys(self, ids: np.ndarray) -> np.ndarray | None:
        """Returns the keys of the column's values, unless ids do not tell them."""
        column = self._column
        if not self._transform or not column or not column.holds_keys:
            return None
        if column.encoding == "vocabulary":
            return np.r_[hashing.MISSING_KEY, self._transform.keys(column.name)][ids]
        return None if column.encoding in ("hash", "modulo") else ids

    def _by_key(self, texts: pa.Array) -> dict[int, str]:
        assert self._transform is not None and self._column is not None
        schema = self._transform.schema
        texts = pc.ascii_trim_whitespace(pc.unique(texts).drop_null())
        keys = values.keys(texts, self._column.type, schema.missing, rules=schema.key_rules)
        good = ~(keys.missing | keys.bad)
        return dict(zip(keys.values[good].tolist(), texts.filter(good).to_pylist(), strict=True))

    def _plain(self, number: int) -> str:
        column = self._column
        if column is None:
            return str(number)
        if not self.is_ordered:
            return f"#{number}"
        if not number:
            return "(missing)"
        if column.time_part:
            return _WEEKDAYS[number - 1] if column.time_part == "weekday" else str(number - 1)
        edges = ["", *(f"{edge:.12g}" for edge in column.boundaries), ""]
        return f"{edges[number - 1]}..{edges[number]}"


def _texts(schema: Schema, column: SparseColumn, source: Any) -> Iterator[pa.Array]:
    """Yields a column's values in the first rows of a raw source, if it can be read."""
    if source is None or discovery.is_preprocessed(source):
        return
    name = column.column
    for table in (each for each in schema.side_tables if name in each.columns):
        source = discovery.beside(source, table.data)
        schema = side_tables.request(schema, table).schema
    request = Request(schema, labelled=False, skip_bad_rows=True, keep=(name,))
    with contextlib.suppress(InputError):  # Such as a side table that is not beside these rows.
        pieces = discovery.find(source, request).pieces()
        chunks = (chunk for piece in pieces for chunk in piece(request))
        for chunk in itertools.islice(chunks, _CHUNKS_TO_NAME):
            array = chunk.columns[name]
            if isinstance(array, pa.LargeListArray):
                items = array.flatten()
                array = items.field("key") if lists.holds_pairs(array) else items
            texts = array.cast(values.TEXT)
            yield pc.split_pattern(texts, column.separator).flatten() if column.separator else texts
