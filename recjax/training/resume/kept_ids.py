"""Compares a transform with the one that it continues, id by id."""

import dataclasses
import functools

import numpy as np

from recjax.data import Dataset, Transform
from recjax.data.block import Block
from recjax.data.preprocessing.growing import has_value
from recjax.embeddings.bags import NO_ID
from recjax.errors import InputError

_MAY_DIFFER = "vocabulary_size", "frequency_threshold", "max_vocabulary_size", "unseen_rate"


@dataclasses.dataclass(frozen=True)
class KeptIds:
    """Synthetic data has no transform, and all its ids are kept."""

    old: Transform | None
    new: Transform | None

    @functools.cached_property
    def by_table(self) -> dict[str, np.ndarray]:
        """For each table of the data whose ids can change: which of the old mean the same now."""
        if not (self.old and self.new):
            return {}
        kept = {
            c.table_name: np.ones(c.vocabulary_size or 0, bool)
            for c, now in zip(self.old.schema.sparse, self.new.schema.sparse, strict=True)
            if c.encoding == "identity" and c.vocabulary_size != now.vocabulary_size
        }
        for table, column in self.old.schema.vocabularies.items():
            then = self.old.keys(column.name)
            kept[table] = np.append(True, then == self.new.keys(column.name)[: len(then)])
        return kept

    def check(self, parent: object, *, may_expire: bool) -> None:
        """Raises `InputError` unless the new transform continues the old."""
        if self.old and self.new and not self._continues(self.old, self.new, may_expire):
            raise InputError(
                f"These rows were preprocessed without regard to {parent}, so their ids or dense "
                "values mean other things. Give the raw data, or preprocess it with "
                f"--continue_from={parent}."
            )

    def changes(self, feature: str, table: str) -> tuple[int, int]:
        """Returns how many values a vocabulary has gained, and how many have expired."""
        assert self.old and self.new
        then, now = (has_value(each.keys(feature)) for each in (self.old, self.new))
        stayed = np.count_nonzero(then & self.by_table[table][1:])
        return int(now.sum() - stayed), int(then.sum() - stayed)

    def as_before(self, rows: Dataset) -> Dataset:
        """Returns the rows with the old model's ids. A new value gets row 0 of a vocabulary."""
        vocabularies = self.old.schema.vocabularies if self.old else {}

        def read_block(number: int) -> Block:
            block = rows.read_block(number)
            for slot in rows.layout.slots:
                if (table := slot.feature.table or slot.feature.name) in self.by_table:
                    ids, kept = slot.of(block), self.by_table[table]
                    is_new = (ids >= len(kept)) | ~kept.take(ids, mode="clip")
                    ids[is_new] = 0 if table in vocabularies else NO_ID
            return block

        return dataclasses.replace(rows, read_block=read_block, unseen_rates={})

    def _continues(self, old: Transform, new: Transform, may_expire: bool) -> bool:
        if (old.moments, old.schema.dense) != (new.moments, new.schema.dense):
            return False
        if len(old.schema.sparse) != len(new.schema.sparse):
            return False
        for then, now in zip(old.schema.sparse, new.schema.sparse, strict=True):
            if dataclasses.replace(then, **{key: getattr(now, key) for key in _MAY_DIFFER}) != now:
                return False
            if (now.vocabulary_size or 0) < (then.vocabulary_size or 0):
                return False
        for table, column in old.schema.vocabularies.items():
            keys = old.keys(column.name)
            lost = keys[~self.by_table[table][1:] & has_value(keys)]
            if len(lost) and (not may_expire or np.isin(lost, new.keys(column.name)).any()):
                return False
        return True
