"""Reads and writes a table's rows by id or key, whatever stacks, shards and hosts hold them."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from recjax.embeddings.dynamic.tables import DynamicTables
from recjax.embeddings.specs import TableSpec
from recjax.embeddings.storage import Storage, addresses
from recjax.errors import InputError
from recjax.sharding.plan import Piece

Holding = tuple[Storage, nnx.Variable, Piece]
"""One column piece of a table or of its optimizer state, and the variable that holds it."""

_VALUES_PER_TRANSFER = 2**22


@dataclasses.dataclass(frozen=True)
class TableArray:
    """A table's rows or one of their optimizer states. Every host must make the same calls.

    Attributes:
        state: Its name, or `None` for the rows.
        holdings: Where it is; none if it is among the `dynamic` tables.
    """

    table: TableSpec
    state: str | None
    holdings: Sequence[Holding]
    dynamic: DynamicTables | None

    def __post_init__(self) -> None:
        for _, variable, _ in self.holdings:
            if isinstance(variable.get_value(), jax.core.Tracer):
                raise InputError(
                    f"Table {self.table.name!r} is read and written by id on the host, so not "
                    "inside jit. There, look ids up by calling the collection."
                )

    def keys(self) -> np.ndarray:
        """Returns all ids or, of a hash table, the keys that have a row, as ascending `int64`."""
        if self.dynamic and self.table.kind == "hash":
            return self.dynamic.keys(self.table.name)
        return np.arange(self.table.vocabulary_size, dtype=np.int64)

    def stream(self) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields `keys` and their values, a chunk at a time."""
        keys = self.keys() if self.table.kind == "hash" else range(self.table.vocabulary_size)
        for chunk in self._chunks(len(keys)):
            some = keys[chunk]
            some = np.arange(some.start, some.stop) if isinstance(some, range) else some
            yield some, self.read(some)

    def read(self, ids: ArrayLike | None) -> np.ndarray:
        """Returns `float32[n, columns]` on the host, for `ids` or for all `keys`."""
        ids = self._checked(ids)
        values = np.empty((len(ids), self._num_columns), np.float32)
        for chunk in self._chunks(len(ids)):
            if self.dynamic and not self.holdings:
                values[chunk] = self.dynamic.read(self.table.name, self.state, ids[chunk])
            for storage, variable, piece in self.holdings:
                columns = slice(piece.start, piece.start + storage.layout.dim)
                rows = storage.read(variable.get_value(), *addresses(piece, ids[chunk]))
                values[chunk, columns] = rows
        return values

    def write(self, values: ArrayLike, ids: ArrayLike | None) -> None:
        """Sets the values at distinct `ids`, or at all `keys`, in place."""
        name, given = self.table.name, ids is not None
        ids, values = self._checked(ids), np.asarray(values)
        if values.shape != (expected := (len(ids), self._num_columns)):
            raise InputError(
                f"Table {name!r} needs values of shape {expected}, not {values.shape}."
            )
        if given and len(np.unique(ids)) < len(ids):
            raise InputError(f"The ids to write to table {name!r} must not repeat.")
        for chunk in self._chunks(len(ids)):
            if self.dynamic and not self.holdings:
                self.dynamic.write(name, self.state, ids[chunk], values[chunk])
            for storage, variable, piece in self.holdings:
                columns = slice(piece.start, piece.start + storage.layout.dim)
                part = values[chunk, columns].astype(np.float32)
                variable.set_value(
                    storage.write(variable.get_value(), *addresses(piece, ids[chunk]), part)
                )

    @property
    def _num_columns(self) -> int:
        specs = self.table.optimizer.state_specs
        per_row = any(spec.per_row for spec in specs if spec.name == self.state)
        return 1 if per_row else self.table.embedding_dim

    def _chunks(self, count: int) -> list[slice]:
        # A power of two, because transfers are padded to one.
        size = _VALUES_PER_TRANSFER >> max(4, (self.table.embedding_dim - 1).bit_length()) or 1
        return [slice(start, start + size) for start in range(0, count, size)]

    def _checked(self, ids: ArrayLike | None) -> np.ndarray:
        if ids is None:
            return self.keys()
        ids, name, limit = np.asarray(ids), self.table.name, self.table.vocabulary_size
        if ids.ndim != 1 or (ids.size and not np.issubdtype(ids.dtype, np.integer)):
            raise InputError(f"Ids must be a vector of integers, not {ids.dtype}{list(ids.shape)}.")
        if self.table.kind == "static" and (outside := ids[(ids < 0) | (ids >= limit)]).size:
            raise InputError(f"Table {name!r} has ids from 0 to {limit - 1}, not {outside[0]}.")
        return ids.astype(np.int64)
