"""Grows an earlier transform's vocabularies by a new day's values. No value changes its id.

The id of a value that expires is free for a later one. Until then it has a key that stands for no
value, so a vocabulary always has one key for each id.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from recjax.data.columns.schema import Schema, SparseColumn
from recjax.data.conversion import hashing
from recjax.data.fitted import vocabulary
from recjax.data.fitted.catalogue import Catalogue
from recjax.data.fitted.counts import RECORD, Counts, records_of
from recjax.data.fitted.transform import Transform
from recjax.data.preprocessing import cataloguing, counting
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources.chunk import warn_once
from recjax.errors import InputError
from recjax.storage import Path


def continued_schema(stated: Schema, earlier: Transform) -> Schema:
    """Returns a config's schema with what the first rows and fitting settled for `earlier`."""
    old = earlier.schema

    def outline(schema: Schema) -> list[str]:
        dense = dict.fromkeys(f"dense {c.column!r}" for c in schema.dense)
        return [*dense, *(f"feature {c.name!r} with encoding {c.encoding}" for c in schema.sparse)]

    for had, has in itertools.zip_longest(outline(old), outline(stated), fillvalue="nothing"):
        if had != has:
            raise InputError(
                f"The run to continue from has {had} where this config has {has}. Use its config."
            )
    limits = "frequency_threshold", "max_vocabulary_size", "unseen_rate"
    sparse = []
    for then, now in zip(old.sparse, stated.sparse, strict=True):
        is_open = now.encoding == "identity" and now.vocabulary_size is None
        size = None if is_open else then.vocabulary_size
        own = {key: getattr(now, key) for key in limits}
        sparse.append(dataclasses.replace(then, vocabulary_size=size, **own))
    return dataclasses.replace(
        stated,
        dense=old.dense,
        sparse=tuple(sparse),
        label_columns=old.label_columns,
        key_rules=old.key_rules,
    )


@dataclasses.dataclass(frozen=True)
class Growth:
    """What a transform continues.

    Attributes:
        expire_after_runs: A value is forgotten when so many runs in a row have not trained on it.
    """

    earlier: Transform
    expire_after_runs: int | None

    def write(
        self,
        schema: Schema,
        parts: Mapping[str, list[counting.Part]],
        workers: Workers,
        folder: Path,
    ) -> tuple[dict[str, int], bool]:
        """Writes the vocabularies and counts.

        Returns:
            The size of each vocabulary, and whether its ids are stored.
        """
        scratch, max_records = Path(workers.new_folder()), workers.task_bytes // RECORD.itemsize
        today = Counts.write(
            scratch, {table: counting.records(own) for table, own in parts.items()}
        )
        before, columns = self.earlier.counts, schema.vocabularies

        def hashes_of(table: str) -> np.ndarray:
            return hashing.mix(self.earlier.keys(columns[table].name))

        def summed(table: str) -> Iterator[np.ndarray]:
            # A value with an id but no record was last seen by the earlier run, as far as is known.
            known = hashes_of(table)
            known = np.sort(known[known != _free_hashes(len(known))])
            sources = today.read(table), before.read(table), records_of(known, np.zeros(1, int))
            for records in _sums(sources, max_records):
                workers.on_progress()
                yield records[records["age"] < (self.expire_after_runs or 2**32 - 1)]

        counts = Counts.write(folder, {table: summed(table) for table in columns})
        sizes: dict[str, int] = {}

        def grown() -> Iterator[np.ndarray]:
            for table, column in columns.items():
                hashes = _grow(hashes_of(table), counts.read(table), column, max_records)
                sizes[table] = counting.checked_size(column, 1 + len(hashes))
                workers.on_progress()
                yield hashes

        return sizes, vocabulary.write_by_id(folder, grown())

    def catalogue(
        self, new: Catalogue, schema: Schema, vocabularies: vocabulary.Vocabularies
    ) -> Catalogue:
        """Returns the items of all days, but for those that have expired."""
        old, item = (
            self.earlier.catalogue,
            next(c for c in schema.sparse if c.name == schema.catalogue[0]),
        )
        assert old is not None
        stays = np.ones(len(old.keys), bool)
        if item.encoding == "vocabulary":
            now = vocabularies.keys([*schema.vocabularies].index(item.table_name))
            stays = ~np.isin(old.keys, np.setdiff1d(self.earlier.keys(item.name), now))
        kept = Catalogue(old.rows.filter(stays), old.keys[stays], old.counts[stays])
        return cataloguing.union(kept, new)


def has_value(keys: np.ndarray) -> np.ndarray:
    """Returns which of a vocabulary's `keys` stand for a value, and not for a free id."""
    return hashing.mix(keys) != _free_hashes(len(keys))


def _free_hashes(count: int) -> np.ndarray:
    """Returns the hashes that the ids from 1 on have while they are free."""
    return hashing.seed_words(count, hashing.MISSING_KEY, 1)


def _sums(sources: Sequence[np.ndarray], max_records: int) -> Iterator[np.ndarray]:
    """Adds the new records, which are the first source, to the others, which age by one run."""
    count = 1 + sum(map(len, sources)) // max_records
    bounds = [i * 2**64 // count for i in range(count + 1)]
    cuts = [[bisect.bisect_left(own["hash"], at, key=int) for at in bounds] for own in sources]
    for i in range(count):
        new, old, known = (own[at[i] : at[i + 1]] for own, at in zip(sources, cuts, strict=True))
        known = known[~np.isin(known["hash"], old["hash"], assume_unique=True)]
        records = np.concatenate([new, old, known])
        records["age"][len(new) :] += 1
        records = records[records["hash"].argsort(kind="stable")]
        if len(starts := counting.firsts(records["hash"])):
            totals = np.add.reduceat(records["count"], starts, dtype=np.uint64)
            yield records_of(records["hash"][starts], totals, records["age"][starts])


def _grow(
    hashes: np.ndarray, records: np.ndarray, column: SparseColumn, max_records: int
) -> np.ndarray:
    """Returns the hashes of the ids from 1 on. A value that has no record has expired."""
    order = hashes.argsort()
    ordered, stays = hashes[order], np.zeros(len(hashes), bool)
    found = [records[:0]]
    for start in range(0, len(records), max_records):
        some = records[start : start + max_records]
        places = ordered.searchsorted(some["hash"])
        has_id = places < len(ordered)
        has_id[has_id] = ordered[places[has_id]] == some["hash"][has_id]
        stays[order[places[has_id]]] = True
        # Only a value of the new rows gets an id, since its row would otherwise stay untrained.
        is_due = (some["age"] == 0) & (some["count"].astype(np.int64) >= column.frequency_threshold)
        found.append(some[is_due & ~has_id])
    new = np.concatenate(found)
    cap = column.max_vocabulary_size
    if cap and len(new) > (room := max(cap - 1 - int(stays.sum()), 0)):
        warn_once(
            f"The vocabulary of {column.table_name!r} is full, so {len(new) - room:,} new value(s) "
            "get no id. Raise max_vocabulary_size, or set data.expire_after_runs."
        )
        new = new[np.sort((~new["count"]).argsort(kind="stable")[:room])]
    free = np.flatnonzero(~stays)
    hashes = np.where(stays, hashes, _free_hashes(len(hashes)))
    hashes[free[: len(new)]] = new["hash"][: len(free)]
    return np.concatenate([hashes, new["hash"][len(free) :]])
