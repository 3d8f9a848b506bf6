"""The fitted encoding of raw rows, which training, evaluation and serving share."""

import dataclasses
import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any, Self

import numpy as np
import pydantic

from recjax.data import hashing
from recjax.data.batch import Batch
from recjax.data.block import Block, Layout
from recjax.data.config import DataConfig
from recjax.data.parser import Parser
from recjax.data.schema import Schema
from recjax.data.sources import discovery, frames
from recjax.data.sources.chunk import Request
from recjax.data.vocabulary import Vocabularies
from recjax.errors import InputError, suggest
from recjax.storage import Path, manifest

_GROUP_VALUES = 2**15


def _with_first_rules(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"schema": content["schema"] | {"key_rules": 1}}


_FILE, _FORMAT = "transform.json", manifest.Format("a recjax transform", [_with_first_rules])


class Transform:
    """Encodes raw rows as the training rows were. It never changes, so threads may share it.

    `prepare` and `preprocess` fit one, and `load` reads one.

    Attributes:
        schema: The columns, with every vocabulary's fitted size.
        features: Those of the batches that it makes.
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
    ):
        self.schema = schema
        self.features = tuple(column.feature(column.vocabulary_size) for column in schema.sparse)
        self.num_dense = len(schema.dense)
        self.layout = Layout(self.features, self.num_dense)
        self._content = {
            "schema": manifest.stated(schema),
            "moments": dict(moments),
            "vocabularies": checksum,
        }
        self._version = _FORMAT.version
        self._vocabularies = vocabularies
        self._tables = {
            column.name: list(schema.vocabularies).index(column.table_name)
            for column in schema.sparse
            if column.encoding == "vocabulary"
        }
        self._parser = Parser(schema)
        self._request = Request(schema, labelled=False)
        pairs = np.array([moments.get(column.name, (0, 1)) for column in schema.dense], float)
        self._means, self._scales = pairs.reshape(-1, 2).T[:, :, None]
        # Per encoding and line of a block: where it is, where it goes, and its table or size.
        lines: dict[str, list[tuple[int, int, int]]] = {}
        for column, raw, slot in zip(
            schema.sparse, self._parser.layout.slots, self.layout.slots, strict=True
        ):
            number = self._tables.get(column.name, column.vocabulary_size or 0)
            lines.setdefault(column.encoding, []).extend(
                (raw.values.start + i, slot.values.start + i, number)
                for i in range(column.bag_size)
            )
        self._lines = {encoding: np.array(found).T for encoding, found in lines.items()}

    @functools.cached_property
    def fingerprint(self) -> str:
        schema = {k: v for k, v in self._content["schema"].items() if k != "key_rules"}
        return manifest.digest(self._content | {"schema": schema})

    @classmethod
    def load(cls, folder: str | os.PathLike, *, verify: bool = True) -> Self:
        """Reads a saved transform. `verify` reads the vocabularies once, to check their bytes."""
        path = Path(folder)
        content, version, stored = _FORMAT.read(path / _FILE)
        schema = _schema_adapter().validate_python(content["schema"])
        vocabularies = open_vocabularies(path, schema)
        if verify and vocabularies.checksum() != content["vocabularies"]:
            raise InputError(f"The vocabularies in {path} are damaged. Copy the folder again.")
        transform = cls(schema, content["moments"], vocabularies, content["vocabularies"])
        # Checkpoints and exports name it by the fingerprint of what was stored.
        transform._content, transform._version = stored, version
        return transform

    @classmethod
    def stated(cls, config: DataConfig, *, raw_keys: bool = False) -> Self:
        """Returns the transform of a config that leaves nothing to fit."""
        schema = config.schema(raw_keys=raw_keys)
        unfitted = [column.name for column in schema.dense if column.standardize]
        unfitted += [column.name for column in schema.sparse if column.encoding == "vocabulary"]
        if unfitted:
            raise InputError(
                f"{unfitted[0]!r} is standardized or has a vocabulary: it must be fitted on data."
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
        self.write_manifest(path)

    def write_manifest(self, folder: Path) -> None:
        """Completes a folder that already holds the vocabularies."""
        _FORMAT.write(folder / _FILE, self._content, version=self._version)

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
        """Returns the `int64` keys of a vocabulary's ids 1, 2 and so on."""
        if feature not in self._tables:
            raise InputError(f"{feature!r} has no vocabulary. {suggest(feature, self._tables)}")
        return self._vocabularies.keys(self._tables[feature])

    def apply(self, parsed: Block) -> Block:
        """Finishes a block from `Parser`."""
        block = self.layout.zeros(parsed.num_rows)
        block.floats[...] = parsed.floats
        if self._content["moments"]:
            dense = block.floats[1 : 1 + self.num_dense]
            dense[...] = (dense - self._means) / self._scales
        block.ints[self.layout.num_ids :] = parsed.ints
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
        for slot in self.layout.slots:
            if slot.lengths is not None:
                slot.of(block)[...] *= slot.present(block)
        return block


def open_vocabularies(folder: Path, schema: Schema) -> Vocabularies:
    return Vocabularies(folder, [c.vocabulary_size or 1 for c in schema.vocabularies.values()])


@functools.cache
def _schema_adapter() -> pydantic.TypeAdapter[Schema]:
    return pydantic.TypeAdapter(Schema)
