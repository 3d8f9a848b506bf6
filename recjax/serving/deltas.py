"""Gives the rows of a chain of exports their numbers in a cache, and reads them from a store.

A row never changes: a delta's rows get new numbers, after all that the cache has known. So the
versions of a model share one cache, and each finds its own rows there.
"""

import dataclasses
import weakref
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Self

import numpy as np

from recjax.serving import records
from recjax.serving.errors import LostRowsError
from recjax.serving.folder import Export
from recjax.serving.key_index import UNKNOWN
from recjax.serving.stores.interface import Reader
from recjax.serving.stores.selection import open_reader


class Changes(NamedTuple):
    """A table's ascending keys that deltas have changed, and their rows or `UNKNOWN`."""

    keys: np.ndarray
    rows: np.ndarray

    @classmethod
    def of(cls, parts: Sequence[tuple[np.ndarray, np.ndarray]]) -> Self:
        """Joins keys and their rows. Of a key that comes again, the later row counts."""
        keys, rows = map(np.concatenate, zip(*reversed(parts), strict=True))
        distinct, first = np.unique(keys, return_index=True)
        return cls(distinct, rows[first])

    def apply(self, keys: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """Returns `rows`, with those of the keys that have changed replaced."""
        places = self.keys.searchsorted(keys)
        is_changed = self.keys.take(places, mode="clip") == keys
        return np.where(is_changed, self.rows.take(places, mode="clip"), rows)


@dataclasses.dataclass(frozen=True, eq=False)
class Layer:
    """The rows that one export holds. Its store is closed when no version needs it.

    Attributes:
        spans: For each width, the numbers of its rows in the cache.
        offsets: For each width, what to add to those for the store's numbers.
        changes: By table, what this export has changed.
    """

    reader: Reader
    spans: Mapping[int, range]
    offsets: Mapping[int, int]
    changes: Mapping[str, Changes]


class Layers:
    """The exports of all versions that share a cache. One thread at a time may `load`."""

    def __init__(self, store: str, timeout_s: float, dtype: records.DType) -> None:
        self._store, self._timeout_s, self._dtype = store, timeout_s, dtype
        self._by_fingerprint: Mapping[str, weakref.ref[Layer]] = {}
        self.num_rows: dict[int, int] = {}

    def load(self, export: Export) -> list[Layer]:
        """Returns the layers of an export's chain, which stay readable while the list is held.

        The last is there twice, the second time with the changes of the whole chain. Keeping those
        for every layer would take memory in the square of the chain's length.
        """
        layers: list[Layer] = []
        for each in export.chain:
            known = self._by_fingerprint.get(each.fingerprint)
            layers.append((known and known()) or self._add(each))
        changes = {
            table.name: Changes.of(parts)
            for table in export.contents.tables
            if (parts := [x.changes[table.name] for x in layers if table.name in x.changes])
        }
        return [*layers, dataclasses.replace(layers[-1], changes=changes)]

    def read(self, wanted: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        """Returns the records of each width's ascending rows, with one read of each layer."""
        parts: dict[int, list[np.ndarray]] = {dim: [] for dim in wanted}
        for layer in filter(None, (each() for each in self._by_fingerprint.values())):
            own = {
                dim: rows[slice(*rows.searchsorted([span.start, span.stop]))] + layer.offsets[dim]
                for (dim, rows), span in zip(wanted.items(), layer.spans.values(), strict=True)
            }
            if any(map(len, own.values())):
                for dim, found in self._read(layer.reader, own).items():
                    parts[dim].append(found)
        return {
            dim: each[0] if len(each) == 1 else np.concatenate(each)
            for dim, each in parts.items()
            if each
        }

    def _read(self, reader: Reader, rows: Mapping[int, np.ndarray]) -> dict[int, np.ndarray]:
        kinds = {dim: records.record_type(self._dtype, dim) for dim in rows}
        data, offset, found = reader.read(np.concatenate(list(rows.values()))), 0, {}
        if len(data) != (expected := sum(len(rows[dim]) * kinds[dim].itemsize for dim in rows)):
            raise LostRowsError(
                f"The store gave {len(data):,} bytes for rows of {expected:,}. Fill it again."
            )
        for dim, kind in kinds.items():
            found[dim] = np.frombuffer(data, kind, len(rows[dim]), offset)
            offset += found[dim].nbytes
        return found

    def _add(self, export: Export) -> Layer:
        reader = open_reader(export, self._store, self._timeout_s)
        spans: dict[int, range] = {}
        offsets: dict[int, int] = {}
        changes: dict[str, Changes] = {}
        for table, first in zip(export.contents.tables, export.first_rows.tolist(), strict=False):
            start = self.num_rows.get(table.dim, 0)
            self.num_rows[table.dim] = stop = start + table.num_rows
            spans[table.dim] = range(spans.get(table.dim, range(start, stop)).start, stop)
            offsets.setdefault(table.dim, first - start)
            if export.parent and (table.num_rows or table.num_removed):
                keys = [export.array(f"{table.folder}/{name}.npy") for name in ("keys", "removed")]
                rows = np.concatenate([np.arange(start, stop), np.full(table.num_removed, UNKNOWN)])
                changes[table.name] = Changes.of([(np.concatenate(keys), rows)])
        layer = Layer(reader, spans, offsets, changes)
        weakref.finalize(layer, reader.close).atexit = False
        # Replaced and not changed, since other threads are reading. The order is that of the rows.
        alive = {name: each for name, each in self._by_fingerprint.items() if each()}
        self._by_fingerprint = alive | {export.fingerprint: weakref.ref(layer)}
        return layer


def changed_keys(old: Sequence[Layer], new: Sequence[Layer], table: str) -> np.ndarray:
    """Returns the keys of a table that may have another row in `new` than in `old`."""
    none = Changes(np.zeros(0, np.int64), np.zeros(0, np.int64))
    then, now = (layers[-1].changes.get(table, none) for layers in (old, new))
    if not len(then.keys) or not len(now.keys):
        return now.keys if len(now.keys) else then.keys
    unchanged = np.full(len(now.keys), UNKNOWN - 1)
    return np.concatenate(
        [
            now.keys[then.apply(now.keys, unchanged) != now.rows],
            np.setdiff1d(then.keys, now.keys, True),
        ]
    )
