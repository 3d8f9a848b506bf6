"""Scores rows with an exported model."""

import gc
import os
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from numpy.typing import ArrayLike

from recjax.embeddings.pooling import Ids
from recjax.errors import InputError
from recjax.serving.cache import CacheStats
from recjax.serving.folder import Export
from recjax.serving.programs import padded_sizes
from recjax.serving.retrieval import TopK
from recjax.serving.stores.selection import MEMORY
from recjax.serving.version import Settings, Version


class Predictor:
    """Turns rows into a model's outputs, on one device. Any number of threads may share it.

    A request is padded to a power of two, and each such size is compiled on first use or by
    `warm_up`. Scores do not depend on the store, or on what the cache holds.

    Args:
        model: The folder that `export` or `export_model` wrote.
        store: Where rows are read: `memory`, `rocksdb:PATH` or `redis://HOST:PORT`.
        cache_fraction: The share of the tables' rows that is kept on the device.
        hit_rate_threshold: Gives up exactness. When at least this share of a batch's lookups hit,
            its misses are answered with zeros and fetched in the background.
        max_batch_size: Larger requests are scored in parts of this size.
        timeout_s: The longest wait for Redis to connect or reply.
        device: By default this process's first.
        verify: Whether loading reads each file that it uses once, to check its SHA-256.

    Raises:
        InputError: The export is incomplete or damaged, or a setting is out of range.
        StoreError: The store is down, or lacks this model's rows.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        *,
        store: str = MEMORY,
        cache_fraction: float = 0.1,
        hit_rate_threshold: float | None = None,
        max_batch_size: int = 4096,
        timeout_s: float = 5.0,
        device: jax.Device | None = None,
        verify: bool = True,
    ) -> None:
        device = device or jax.local_devices()[0]
        self._settings = Settings(
            cache_fraction, hit_rate_threshold, max_batch_size, timeout_s, device
        )
        self._store, self._verify = store, verify
        self._publishing = threading.Lock()
        self._version: Version | None = self._load(model, store)

    def predict(
        self,
        rows: Any,
        *,
        context: Mapping[str, Any] | None = None,
        encoded: bool = False,
        signature: str | None = None,
    ) -> Any:
        """Returns the model's output for each row, in order. No label is needed.

        For one label that is `float32[rows]` probabilities. A signature that has several outputs,
        such as that of a model with several labels, gives a dict of arrays.

        Args:
            rows: A dict, a list of dicts, a dict of lists, a Polars, pandas or Arrow table, or a
                file, folder or glob; or a `Batch`, whose padding is left out; or the output of
                `preprocess`, whose held-out rows are taken.
            context: The columns that all rows share, such as a user's, when the rows are the
                candidates. They are parsed and looked up once.
            encoded: The columns hold dense values and ids that are encoded already. They always do
                for a model that was exported without a transform.
            signature: One of `signatures`; by default the first.

        Raises:
            InputError: Naming the row and column of a bad value.
            StoreError: A row that is not in the cache could not be read.
        """
        version = self.version
        chosen = version.export.contents.signature(signature)
        samples = version.encoder.request(rows, context, encoded, chosen)
        return _bare(version.score_all(samples, chosen))

    def predict_chunks(
        self, rows: Any, *, encoded: bool = False, signature: str | None = None
    ) -> Iterator[Any]:
        """Yields what `predict` returns in parts, from one version, reading files as it goes."""
        version = self.version
        chosen = version.export.contents.signature(signature)
        return map(_bare, version.score(version.encoder.samples(rows, encoded, chosen), chosen))

    def predict_arrays(self, dense: ArrayLike, ids: Ids, *, signature: str | None = None) -> Any:
        """Returns what `predict` does for `[batch, num_dense]` values and a collection's `ids`."""
        version = self.version
        chosen = version.export.contents.signature(signature)
        return _bare(version.score_all([(dense, ids)], chosen))

    def top_k(
        self,
        rows: Any,
        k: int = 10,
        *,
        exclude: Sequence[Sequence[Any]] | None = None,
        nprobe: int | None = None,
    ) -> TopK:
        """Returns the `k` best items of a retrieval model's catalogue for each row, with scores.

        Args:
            rows: Queries, in any form that `predict` takes.
            exclude: For each row, the ids of the items to leave out.
            nprobe: Searches with FAISS, in only so many of its up to `4 * sqrt(items)` clusters.
        """
        version = self.version
        items, query = version.items, version.export.contents.signature("query")
        vectors = version.score_all(version.encoder.request(rows, None, False, query), query)
        return items.top_k(vectors["vector"], k, exclude, nprobe)

    def add_items(self, rows: Any) -> None:
        """Embeds items that are new or have changed, for `top_k` to find until the next `publish`.

        Args:
            rows: Dicts or a table with each item's id and its columns, also those of side tables.
        """
        self.version.add_items(rows)

    @property
    def signatures(self) -> dict[str, tuple[str, ...]]:
        """The names of each signature's outputs."""
        signatures = self.version.export.contents.signatures
        return {each.name: tuple(output.name for output in each.outputs) for each in signatures}

    def warm_up(self, batch_sizes: Iterable[int] | None = None) -> None:
        """Compiles now for requests of these sizes, by default of every size."""
        largest = self._settings.max_batch_size
        self.version.compile(padded_sizes(largest) if batch_sizes is None else batch_sizes)

    def publish(
        self,
        model: str | os.PathLike[str],
        *,
        store: str | None = None,
        allow_other_inputs: bool = False,
    ) -> None:
        """Switches to another export, in the same store unless one is given.

        The new version is loaded, and compiled for the sizes in use, while the old one serves. A
        request is answered by the version that it began with. After an error the old one stays.
        Within a chain of deltas, forward or back, the cache stays warm.

        Raises:
            InputError: Also for a model with other columns, signatures or outputs, which would
                fail today's callers, unless `allow_other_inputs`.
        """
        with self._publishing:
            store = self._store if store is None else store
            before = self.version
            version = self._load(model, store, before if store == self._store else None)
            if not allow_other_inputs:
                version.check_replaces(before)
            version.compile(before.compiled_sizes)
            version.take_over_from(before)
            if version.cache is not before.cache:
                gc.collect()  # Tracing leaves cycles of frames, which would keep the old cache.
            self._version, self._store = version, store

    @property
    def stats(self) -> CacheStats:
        """The cache's counts. They start anew when `publish` leaves a chain of deltas."""
        return self.version.cache.stats

    def close(self) -> None:
        """Frees the cache and closes the store, once the requests under way are answered."""
        with self._publishing:
            self._version = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _load(
        self, model: str | os.PathLike[str], store: str, before: Version | None = None
    ) -> Version:
        return Version(Export.open(model, verify=self._verify), store, self._settings, before)

    @property
    def version(self) -> Version:
        """What is served now, for the server. Its own interface may change in any release."""
        if (version := self._version) is None:
            raise InputError("This predictor is closed. Make a new one.")
        return version


def _bare(outputs: dict[str, np.ndarray]) -> Any:
    return outputs if len(outputs) > 1 else next(iter(outputs.values()))
