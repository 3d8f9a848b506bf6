"""The fitted encoding of raw rows, which training, evaluation and serving share."""

import copy
import dataclasses
import functools
import os
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple, Self

import numpy as np
import pydantic

from recjax.data.batch import Batch
from recjax.data.block import Block, Layout
from recjax.data.columns.config import DataConfig
from recjax.data.columns.schema import Schema
from recjax.data.conversion import hashing
from recjax.data.fitted.catalogue import Catalogue
from recjax.data.fitted.counts import Counts
from recjax.data.fitted.vocabulary import Vocabularies
from recjax.data.parser import Parser
from recjax.data.parser.side_tables import FOLDER, SideTables
from recjax.data.sources import discovery, frames
from recjax.data.sources.chunk import Request
from recjax.embeddings.bags import NO_ID, Array, Bags, without_padding
from recjax.errors import InputError, suggest
from recjax.storage import Path, manifest

_GROUP_VALUES = 2**15


def _with_first_rules(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"schema": content["schema"] | {"key_rules": 1}}


_FILE, _FORMAT = "transform.json", manifest.Format("a recjax transform", [_with_first_rules])


class Unseen(NamedTuple):
    """Of a feature's `num_values` values, `num_unseen` are not in its vocabulary."""

    num_unseen: int
    num_values: int


class Transform:
    """Encodes raw rows as the training rows were. It never changes, so threads may share it.

    `prepare` and `preprocess` fit one, and `load` reads one.

    Attributes:
        schema: The columns, with every vocabulary's fitted size.
        features: Those of the batches that it makes.
        catalogue: The training items, if `data.catalogue` is set.
        num_dense: The width of their dense values.
        fingerprint: Equal for transforms with the same settings and fitted values. It leaves out
            `key_rules`, under all of which an id means the same key.
    """

    def __init__(
        self,
        schema: Schema,
        moments: Mapping[str, tuple[float, float]],
        vocabularies: Vocabularies,
        checksum: str,
        side_tables: SideTables | None = None,
        catalogue: Catalogue | None = None,
    ):
        self.side_tables, self.catalogue = side_tables, catalogue
        self._whole_schema, self._moments, self._checksum = schema, dict(moments), checksum
        self._version = _FORMAT.version
        self._folder: Path | None = None
        self._vocabularies = vocabularies
        numbers = {table: number for number, table in enumerate(schema.vocabularies)}
        self._tables = {
            c.name: numbers[c.table_name] for c in schema.sparse if c.encoding == "vocabulary"
        }
        self._arrange(schema, {column.name for column in schema.sparse})

    def _arrange(self, schema: Schema, features: Collection[str]) -> None:
        """Prepares to parse the schema's columns, and to put `features` of them in batches."""
        columns = [column for column in schema.sparse if column.name in features]
        self.schema = schema
        self.features = tuple(column.feature(column.vocabulary_size) for column in columns)
        self.num_dense = len(schema.dense)
        self.layout = Layout(self.features, self.num_dense, schema=schema)
        self._parser = Parser(schema, self.side_tables)
        self._request = Request(schema, labelled=False, fitted=True)
        parsed, moments = self._parser.layout, self._moments
        pairs = [moments.get(c.name, (0, 1)) if c.standardize else (0, 1) for c in schema.dense]
        self._means, self._scales = np.array(pairs, float).reshape(-1, 2).T[:, :, None]
        exact = [(i, column) for i, column in enumerate(schema.dense) if column.float64]
        self._exact = np.array([i for i, _ in exact], int)
        self._exact_lines = np.array([parsed.exact[column.name] for _, column in exact], int)
        self._exact_logs = np.array([column.log for _, column in exact], bool)[:, None]
        self._exact_fills = np.array([moments[column.name][0] for _, column in exact])[:, None]
        # Per encoding and line of a block: where it is, where it goes, and its table or size.
        lines: dict[str, list[tuple[int, int, int]]] = {}
        for column, slot in zip(columns, self.layout.slots, strict=True):
            number = self._tables.get(column.name, column.vocabulary_size or 0)
            first = parsed.by_name[column.name].values.start
            lines.setdefault(column.encoding, []).extend(
                (first + i, slot.values.start + i, number) for i in range(column.bag_size)
            )
        self._lines = {encoding: np.array(found).T for encoding, found in lines.items()}

    @property
    def moments(self) -> Mapping[str, tuple[float, float]]:
        """The mean and standard deviation of each dense column that needs them."""
        return self._moments

    @functools.cached_property
    def counts(self) -> Counts:
        """Those in the folder that it was loaded from. `save` leaves them out."""
        return Counts.load(self._folder) if self._folder else Counts(Path("."), {})

    @functools.cached_property
    def _content(self) -> dict[str, Any]:
        content: dict[str, Any] = {"moments": self._moments, "vocabularies": self._checksum}
        content |= {"has_ids": True} if self._vocabularies.has_ids else {}
        joined = {"side_tables": self.side_tables.sizes} if self.side_tables else {}
        items = {"catalogue": self.catalogue.fingerprint} if self.catalogue else {}
        return {"schema": manifest.stated(self._whole_schema)} | content | joined | items

    @functools.cached_property
    def fingerprint(self) -> str:
        schema = {k: v for k, v in self._content["schema"].items() if k != "key_rules"}
        return manifest.digest(self._content | {"schema": schema})

    @classmethod
    def load(cls, folder: str | os.PathLike, *, verify: bool = True) -> Self:
        """Reads a saved transform. `verify` reads its tables once, to check their bytes."""
        path = Path(folder)
        content, version, stored = _FORMAT.read(path / _FILE)
        schema = _schema_adapter().validate_python(content["schema"])
        vocabularies = open_vocabularies(path, schema, content.get("has_ids", False))
        sizes = content.get("side_tables")
        side_tables = SideTables(path / FOLDER, schema, sizes) if sizes else None
        if verify and checksum_of(vocabularies, side_tables) != content["vocabularies"]:
            what = "vocabularies or side tables" if side_tables else "vocabularies"
            raise InputError(f"The {what} in {path} are damaged. Copy the folder again.")
        catalogue = Catalogue.load(path) if schema.catalogue else None
        transform = cls(
            schema,
            content["moments"],
            vocabularies,
            content["vocabularies"],
            side_tables,
            catalogue,
        )
        # Checkpoints and exports name it by the fingerprint of what was stored.
        transform._content, transform._version, transform._folder = stored, version, path
        return transform

    @classmethod
    def stated(cls, config: DataConfig, *, raw_keys: bool = False) -> Self:
        """Returns the transform of a config that leaves nothing to fit."""
        schema = config.schema(raw_keys=raw_keys)
        unfitted = [column.name for column in schema.dense if column.is_fitted]
        unfitted += [name for table in schema.side_tables for name in table.columns]
        unfitted += [column.name for column in schema.sparse if column.encoding == "vocabulary"]
        if unfitted:
            raise InputError(
                f"{unfitted[0]!r} is standardized, joined or has a vocabulary: it must be fitted "
                "on data."
            )
        sparse = tuple(
            dataclasses.replace(column, vocabulary_size=feature.vocabulary_size)
            for column, feature in zip(
                schema.sparse, config.features(raw_keys=raw_keys), strict=True
            )
        )
        return cls.of_schema(dataclasses.replace(schema, sparse=sparse))

    @classmethod
    def of_schema(cls, schema: Schema) -> Self:
        """Returns the transform of columns that have their sizes, and no vocabulary or moments."""
        none = Vocabularies(Path("."), [])
        return cls(schema, {}, none, none.checksum())

    def save(self, folder: str | os.PathLike) -> None:
        """Writes the transform into a folder of its own, which can be moved."""
        path = Path(folder)
        if (path / _FILE).exists():
            if Transform.load(path).fingerprint == self.fingerprint:
                return
            raise InputError(f"{path} holds another transform. Remove it or choose another.")
        path.mkdir()
        self._vocabularies.save(path)
        if self.side_tables:
            self.side_tables.save(path / FOLDER)
        if self.catalogue:
            self.catalogue.save(path)
        self.write_manifest(path)

    def write_manifest(self, folder: Path) -> None:
        """Completes a folder that already holds the vocabularies and side tables."""
        _FORMAT.write(folder / _FILE, self._content, version=self._version)

    def only(
        self, features: Collection[str], *, dense: bool | Collection[str], join: bool = True
    ) -> Self:
        """Returns a view that makes some features, and asks only for the columns behind them.

        It is saved and fingerprinted as the whole transform is.

        Args:
            dense: Whether it makes the dense values too, or the columns of those that it makes.
            join: Whether it looks in the side tables. Otherwise rows bring those columns along.
        """
        known = {feature.name for feature in self.features}
        for name in set(features) - known:
            raise InputError(f"There is no feature {name!r}. {suggest(name, sorted(known))}")
        parts = {name for c in self.schema.sparse if c.name in features for name in c.crossed}
        schema = dataclasses.replace(
            self.schema,
            dense=tuple(
                c
                for c in self.schema.dense
                if dense is True or {c.column, c.name} & set(dense or ())
            ),
            sparse=tuple(c for c in self.schema.sparse if c.name in features or c.name in parts),
        )
        used = set(schema.feature_columns if join else ())
        tables = tuple(table for table in schema.side_tables if used.intersection(table.columns))
        view = copy.copy(self)
        view._arrange(dataclasses.replace(schema, side_tables=tables), features)
        return view

    def encode(self, rows: Any) -> Batch:
        """Encodes rows that are in memory, in order. Labels are 0 where there is no valid one.

        Args:
            rows: A Polars, pandas or Arrow table, a list of dicts, a dict of lists, or one row's
                dict. `None` is a missing value.

        Raises:
            InputError: Naming the row and column of the first bad value.
        """
        chunk = frames.read(rows, self._request)
        return self.layout.to_batch(self.apply(self._parser.parse(chunk, self._request)))

    def encode_chunks(self, source: Any) -> Iterator[Batch]:
        """Encodes files or a table as batches of varying size, in order. No row is skipped."""
        for piece in discovery.find(source, self._request).pieces():
            for block, _ in self._parser.read(piece, self._request):
                if block.num_rows:
                    yield self.layout.to_batch(self.apply(block))

    def keys(self, feature: str) -> np.ndarray:
        """Returns the `int64` keys of a vocabulary's ids 1, 2 and so on.

        An id that is free, since its value has expired, has a key that stands for no value.
        """
        if feature not in self._tables:
            raise InputError(f"{feature!r} has no vocabulary. {suggest(feature, self._tables)}")
        return self._vocabularies.keys(self._tables[feature])

    def has_id(self, items: Batch) -> np.ndarray:
        """Returns which of the catalogue's encoded items are frequent enough to have an id."""
        name = self.schema.catalogue[0]
        return (np.asarray(items.ids[name]) != 0) | (name not in self._tables)

    def count_unseen(self, ids: Mapping[str, Array | Bags]) -> dict[str, Unseen]:
        """Counts the values in a batch's `ids` that got id 0, for each feature with a vocabulary.

        Those are the values that training did not see, or saw too rarely to keep.
        """
        counts = {}
        for name in (name for name in self._tables if name in ids):
            found = without_padding(ids[name])
            counts[name] = Unseen(*(int(np.count_nonzero(a)) for a in (found == 0, found != NO_ID)))
        return counts

    def apply(self, parsed: Block) -> Block:
        """Finishes a block from `Parser`."""
        layout, source = self.layout, self._parser.layout
        block = layout.zeros(parsed.num_rows)
        block.floats[: 1 + self.num_dense] = parsed.floats[: 1 + self.num_dense]
        if num_last := len(layout.targets) - 1 + len(layout.weights):
            block.floats[-num_last:] = parsed.floats[-num_last:]
        if layout.group is not None:
            block.keys[layout.group] = parsed.keys[source.group]
        if self._moments:
            self._standardize(parsed, block.floats[1 : 1 + self.num_dense])
        step = max(_GROUP_VALUES // max(parsed.num_rows, 1), 1)
        for encoding, lines in self._lines.items():
            target = block.keys if encoding == "raw" else block.ints
            for start in range(0, lines.shape[1], step):
                sources, targets, numbers = lines[:, start : start + step]
                keys = parsed.keys[sources].astype(np.int64, copy=False)
                if encoding == "vocabulary":
                    keys = self._vocabularies.lookup(numbers, keys)
                elif encoding == "hash":
                    keys = hashing.mix(keys) % numbers.astype(np.uint64)[:, None]
                elif encoding == "modulo":
                    keys %= numbers[:, None]
                target[targets] = keys
        for slot in layout.slots:
            if slot.lengths is not None:
                _, _, lengths, weights = source.by_name[slot.feature.name]
                block.ints[slot.lengths] = parsed.ints[lengths]
                slot.of(block)[...] *= slot.present(block)
                if weights is not None:
                    block.floats[slot.weights] = parsed.floats[weights]
        return block

    def _standardize(self, parsed: Block, dense: np.ndarray) -> None:
        x = dense.astype(np.float64)
        if len(self._exact):
            exact = parsed.keys[self._exact_lines].view(np.float64)
            np.log1p(exact, out=exact, where=self._exact_logs)
            x[self._exact] = np.where(np.isnan(exact), self._exact_fills, exact)
        dense[...] = (x - self._means) / self._scales


def checksum_of(vocabularies: Vocabularies, side_tables: SideTables | None) -> str:
    return vocabularies.checksum() + (side_tables.checksum() if side_tables else "")


def open_vocabularies(folder: Path, schema: Schema, has_ids: bool = False) -> Vocabularies:
    sizes = [column.vocabulary_size or 1 for column in schema.vocabularies.values()]
    return Vocabularies(folder, sizes, has_ids)


@functools.cache
def _schema_adapter() -> pydantic.TypeAdapter[Schema]:
    return pydantic.TypeAdapter(Schema)
