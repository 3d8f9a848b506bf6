"""Feeds batches from the host to compiled steps, while the devices work on earlier ones."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, Self, TypeVar

import jax
import numpy as np

from recjax.data import Batch
from recjax.data.conversion.string_keys import as_keys
from recjax.embeddings.bags import NO_ID
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.dynamic import batch_keys
from recjax.embeddings.dynamic.tables import Request
from recjax.embeddings.stopwatch import Stopwatch
from recjax.errors import InputError
from recjax.pipeline.transfer import put_everywhere
from recjax.sharding.mesh import batch_sharding

Result = TypeVar("Result")


@dataclasses.dataclass
class _Read:
    """A batch that has come as far as it can without changing a table.

    Attributes:
        batch: Already on the devices, unless there is a `request` for its keys.
        receive: Set once the request is on its way to the keys' owners.
    """

    batch: Any
    request: Request | None = None
    receive: Callable | None = None


class Pipeline(Generic[Result]):
    """Puts one batch after another on the devices, with their keys turned into ids.

    A thread reads ahead and finds each batch's distinct keys. `batches` maps those, and queues
    the rows' transfers behind the step before, which is still running unless you
    have waited for its result. Reading ahead changes no table, so evaluate, save or stop whenever
    you like. With several hosts, all must make the same calls, each with its own rows.

    Args:
        embed: The collection that `step` updates in place, as `nnx.jit` does.
        step: What `progress` calls with a `Batch` on the devices. It is traced again when a pool
            grows.
        lookahead: Batches to read ahead; with 0 there is no thread.
        transfer: Puts a batch on the devices. With it, batches are neither copied nor converted,
            and the ids of resident static tables are not checked.
    """

    def __init__(
        self,
        embed: EmbeddingCollection,
        step: Callable[[Any], Result] | None = None,
        *,
        lookahead: int = 2,
        transfer: Callable[[Batch], Any] | None = None,
    ) -> None:
        if lookahead < 0:
            raise InputError(f"lookahead is {lookahead}; use 0 or more.")
        if embed.dynamic and embed.dynamic.embed is not embed:
            raise InputError(
                "A collection with hash or offloaded tables cannot be copied. Give the pipeline "
                "the original, and update that in place with nnx.jit."
            )
        for pool in embed.dynamic.pools.values() if embed.dynamic else ():
            pool.check_state()
        # The thread must not read the collection, whose attributes `nnx.jit` clears after a call.
        self._features, self._mesh, self._dynamic = embed.features, embed.mesh, embed.dynamic
        self._step, self._lookahead = step, lookahead
        self._trusts_batches, self._transfer = transfer is not None, transfer or self._put_leaves
        self._reader = ThreadPoolExecutor(1, thread_name_prefix="recjax-pipeline")
        self._ahead: dict[Iterator[Batch], collections.deque[Future[_Read | None]]] = {}
        self._stopwatch = Stopwatch()

    def batches(self, batches: Iterable[Batch]) -> Iterator[Any]:
        """Yields each batch on the devices, for training. Take one step on each before the next.

        Ids may be integers or, for a hash table, strings. Rows whose `mask` is false have no keys.
        """
        iterator = iter(batches)
        while True:
            with self._stopwatch("reading"):
                read = self._next(iterator)
            if read is None:
                return
            batch = self._finish(read, training=True)
            if self._lookahead and self._dynamic and self._mesh.is_multi_process:
                # Queued before the step, the next keys reach their owners in time to overlap it.
                with self._stopwatch("reading"):
                    future = self._ahead[iterator][0]
                    following = None if future.exception() else future.result()
                if following:
                    self._send(following)
            yield batch

    def progress(self, batches: Iterator[Batch]) -> Result:
        """Starts the step on the next batch and returns its result, without waiting for it.

        Raises:
            StopIteration: Every batch of `batches` has had its step.
        """
        if not isinstance(batches, Iterator):
            raise InputError("progress takes the same iterator at every call; use iter(batches).")
        if self._step is None:
            raise InputError("This pipeline has no step. Give it one, or loop over its batches().")
        batch = next(self.batches(batches))
        with self._stopwatch("stepping"):
            return self._step(batch)

    def put(self, batch: Batch) -> Any:
        """Returns a batch on the devices, for evaluation. Use it before the pipeline's next call.

        No hash table changes: a key that has no row becomes `NO_ID`.
        """
        return self._finish(self._accept(batch), training=False)

    def stats(self) -> dict[str, float]:
        """Returns where this host's calls spent their time, and what all hosts' tables did.

        docs/hash_and_offload.md lists the entries. It waits for no device and no other host.
        """
        seconds = {f"seconds_{name}": each for name, each in self._stopwatch.seconds.items()}
        return seconds | (self._dynamic.stats() if self._dynamic else {})

    def close(self) -> None:
        """Stops the thread, and drops the batches that it has read ahead."""
        self._reader.shutdown(cancel_futures=True)
        self._ahead.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _next(self, batches: Iterator[Batch]) -> _Read | None:
        if not self._lookahead:
            return self._read(batches)
        if batches not in self._ahead:
            self._ahead = {it: queue for it, queue in self._ahead.items() if not _has_ended(queue)}
        queue = self._ahead.setdefault(batches, collections.deque())
        while len(queue) <= self._lookahead:
            queue.append(self._reader.submit(self._read, batches))
        return queue.popleft().result()

    def _read(self, batches: Iterator[Batch]) -> _Read | None:
        for batch in batches:
            return self._accept(batch)
        return None

    def _accept(self, batch: Batch) -> _Read:
        if not self._trusts_batches:
            batch = self._checked_copy(batch)
        if self._dynamic is None:
            return _Read(self._transfer(batch))
        return _Read(batch, self._dynamic.request(batch.ids, batch.mask))

    def _send(self, read: _Read) -> None:
        if self._dynamic and read.request and not read.receive:
            with self._stopwatch("transferring"):
                read.receive = self._dynamic.send(read.request)

    def _finish(self, read: _Read, *, training: bool) -> Any:
        self._send(read)
        dynamic = self._dynamic
        if not (dynamic and read.request and read.receive):
            return read.batch
        ids = dynamic.resolve(read.request, read.receive, self._stopwatch, training=training)
        with self._stopwatch("transferring"):
            return self._transfer(dataclasses.replace(read.batch, ids=ids))

    def _checked_copy(self, batch: Batch) -> Batch:
        if not isinstance(batch, Batch):
            raise InputError(f"The pipeline takes a recjax.Batch, not {type(batch).__name__}.")
        # The caller may fill the same arrays again, and a transfer need not copy them.
        batch = jax.tree.map(np.array, dataclasses.replace(batch, groups=None))
        for path, leaf in jax.tree.leaves_with_path(dataclasses.replace(batch, ids={})):
            _check_fits(jax.tree_util.keystr(path), leaf)
        hashed = {f.ids_key for f in self._features if f.table.kind == "hash"}
        ids = dict(batch.ids)
        for name in hashed & ids.keys():
            ids[name] = jax.tree.map(functools.partial(as_keys, name), ids[name])
        batch_keys.check_ids(self._features, ids)
        num_devices = len(self._mesh.local_devices)
        for leaf in jax.tree.leaves(dataclasses.replace(batch, shared={})):
            if leaf.ndim == 0 or len(leaf) % num_devices:
                raise InputError(
                    f"The batch has an array of shape {leaf.shape}, whose rows {num_devices} "
                    "devices cannot share. Pad the batch, and mark the padding in its mask."
                )
        return dataclasses.replace(batch, ids=ids)

    def _put_leaves(self, batch: Batch) -> Batch:
        put = functools.partial(jax.make_array_from_process_local_data, batch_sharding(self._mesh))
        rows = jax.tree.map(put, dataclasses.replace(batch, shared={}))
        return dataclasses.replace(rows, shared=put_everywhere(batch.shared, self._mesh))


def _has_ended(queue: collections.deque[Future[_Read | None]]) -> bool:
    return queue[0].done() and not queue[0].exception() and queue[0].result() is None


def _check_fits(name: str, array: np.ndarray) -> None:
    """Raises `InputError` for integers that JAX would wrap around in narrowing them."""
    narrow = jax.dtypes.canonicalize_dtype(array.dtype) if array.dtype.kind in "iu" else array.dtype
    if narrow != array.dtype and (wrapped := array[array.astype(narrow) != array]).size:
        raise InputError(
            f"batch{name} holds {wrapped[0]}, and the devices take {narrow}. Send differences or a "
            "coarser unit, or keep the array on the host."
        )


def example_batch(embed: EmbeddingCollection, batch: Batch) -> Batch:
    """Returns a host batch of the form that the step gets, with no id in any dynamic table."""
    if embed.dynamic is None:
        return batch
    request = embed.dynamic.request(batch.ids, batch.mask)
    ids = dict(request.static_ids)
    for table in request.keys:
        ids |= table.with_ids(np.full(len(table.key_counts[0]), NO_ID, np.int32))
    return dataclasses.replace(batch, ids=ids)
