"""Finds the best items of an export's catalogue for queries."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import jax
import numpy as np
import pyarrow as pa

from recjax.data.columns.schema import Schema
from recjax.data.conversion import values
from recjax.embeddings import search
from recjax.embeddings.bags import filled_places
from recjax.embeddings.search import NO_ITEM
from recjax.errors import InputError
from recjax.serving.programs import padded_size

_QUERIES_AT_ONCE = 256
_top_k = jax.jit(search.top_k, static_argnames="k")


class TopK(NamedTuple):
    """Each row's best items, the best first.

    Attributes:
        items: Their own ids, as `[rows, k]` objects; `None` where the catalogue has run out.
        scores: `float32[rows, k]`, the dot products; minus infinity beside `None`.
    """

    items: np.ndarray
    scores: np.ndarray


@dataclasses.dataclass(frozen=True, eq=False)
class ItemIndex:
    """Items with their vectors. It never changes, so threads may share it.

    Attributes:
        ids: Their own, as objects.
        keys: `int64[items]`, ascending, which is how an id is recognised in any spelling.
    """

    schema: Schema
    device: jax.Device
    ids: np.ndarray
    keys: np.ndarray
    vectors: np.ndarray

    def with_items(self, ids: Sequence[Any], vectors: np.ndarray) -> Self:
        """Returns an index that also has these items. They replace those of the same ids."""
        new, is_id = self._keys_of(ids)
        if not is_id.all():
            raise InputError(f"Row {is_id.argmin() + 1} has no {self.schema.catalogue[0]}.")
        keys, first = np.unique(np.concatenate([new[::-1], self.keys]), True)
        return dataclasses.replace(
            self,
            ids=np.concatenate([np.array(ids, object)[::-1], self.ids])[first],
            keys=keys,
            vectors=np.concatenate([vectors[::-1], self.vectors])[first],
        )

    def _keys_of(self, ids: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        """Returns their keys, and which of them are neither missing nor of a wrong form."""
        texts = pa.array([None if each is None else str(each) for each in ids], values.TEXT)
        kind, schema = self.schema.key_type(self.schema.catalogue[0]), self.schema
        keys = values.keys(texts, kind, schema.missing, rules=schema.key_rules)
        return keys.values, ~(keys.missing | keys.bad)

    def top_k(
        self,
        queries: np.ndarray,
        k: int,
        exclude: Sequence[Sequence[Any]] | None,
        nprobe: int | None,
    ) -> TopK:
        """See `Predictor.top_k`."""
        for name, value in ("k", k), ("nprobe", 1 if nprobe is None else nprobe):
            if not isinstance(value, int | np.integer) or value < 1:
                raise InputError(f"{name} must be a whole number from 1; got {value!r}.")
        excluded = self._numbers(exclude, len(queries))
        scores = np.full((len(queries), k), -np.inf, np.float32)
        numbers, count = np.full(scores.shape, NO_ITEM), min(k, len(self.ids))
        for start in range(0, len(queries), _QUERIES_AT_ONCE):
            own = slice(start, start + _QUERIES_AT_ONCE)
            scores[own, :count], numbers[own, :count] = (
                self._exact(queries[own], count, excluded[own])
                if nprobe is None
                else self._approximate(queries[own], count, excluded[own], nprobe)
            )
        items = self.ids[numbers]
        items[numbers == NO_ITEM] = None
        return TopK(items, scores)

    def _numbers(self, lists: Sequence[Sequence[Any]] | None, num_rows: int) -> np.ndarray:
        """Returns `int32[rows, a power of two]`, in which an unknown id is `NO_ITEM` too."""
        lists = (
            [[] if each is None else each for each in lists]
            if lists is not None
            else [[]] * num_rows
        )
        if len(lists) != num_rows or any(np.ndim(each) != 1 for each in lists):
            raise InputError(f"exclude needs a list of items for each of the {num_rows} row(s).")
        lengths = np.array([len(each) for each in lists], int)
        keys, is_id = self._keys_of([item for each in lists for item in each])
        places = self.keys.searchsorted(keys).clip(max=len(self.keys) - 1)
        numbers = np.full(
            (num_rows, padded_size(int(lengths.max(initial=1)), 2**31)), NO_ITEM, "i4"
        )
        is_given = filled_places(lengths, numbers.shape[1])
        numbers[is_given] = np.where(is_id & (self.keys[places] == keys), places, NO_ITEM)
        return numbers

    def _exact(self, queries: np.ndarray, k: int, exclude: np.ndarray) -> list[np.ndarray]:
        padding = (0, padded_size(len(queries), _QUERIES_AT_ONCE) - len(queries)), (0, 0)
        found = _top_k(
            np.pad(queries, padding),
            self._chunks,
            len(self.ids),
            k=padded_size(k, len(self.ids)),
            exclude=np.pad(exclude, padding),
        )
        return [np.asarray(each)[: len(queries), :k] for each in found]

    def _approximate(
        self, queries: np.ndarray, k: int, exclude: np.ndarray, nprobe: int
    ) -> list[np.ndarray]:
        index, count = self._inverted_file, k + int((exclude != NO_ITEM).sum(axis=1).max())
        options = _faiss().SearchParametersIVF(nprobe=int(nprobe))
        scores, numbers = index.search(queries, count, params=options)
        is_out = np.array([np.isin(*pair) for pair in zip(numbers, exclude, strict=True)])
        is_out |= numbers == NO_ITEM
        order = is_out.argsort(axis=1, kind="stable")[:, :k]
        found = np.where(is_out, -np.inf, scores), np.where(is_out, NO_ITEM, numbers)
        return [np.take_along_axis(each, order, axis=1) for each in found]

    @functools.cached_property
    def _chunks(self) -> jax.Array:
        size = min(len(self.ids), search.CHUNK_ITEMS)
        padded = np.pad(self.vectors, ((0, -len(self.ids) % size), (0, 0)))
        return jax.device_put(padded.reshape(-1, size, padded.shape[1]), self.device)

    @functools.cached_property
    def _inverted_file(self) -> Any:
        faiss, (count, dim) = _faiss(), self.vectors.shape
        num_lists = max(min(4 * math.isqrt(count), count // 40), 1)
        index = faiss.index_factory(dim, f"IVF{num_lists},Flat", faiss.METRIC_INNER_PRODUCT)
        index.cp.max_points_per_centroid, index.cp.min_points_per_centroid = 48, 1
        index.train(self.vectors)
        index.add(self.vectors)
        return index


def ids_in(rows: Any, column: str) -> list[Any]:
    """Returns one column of rows that are in memory."""
    if isinstance(rows, list):
        return [row.get(column) for row in rows]
    if isinstance(rows, Mapping):
        return list(rows[column]) if np.ndim(rows[column]) else [rows[column]]
    return pa.table(rows)[column].to_pylist()


def _faiss() -> Any:
    try:
        import faiss
    except ImportError as error:
        raise InputError("nprobe needs FAISS. Install recjax[faiss], or search exactly.") from error
    return faiss
