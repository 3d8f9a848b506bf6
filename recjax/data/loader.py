"""Global batches that depend on nothing but the seed, the step and the batch size."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self

import numpy as np

from recjax.data.batch import Batch
from recjax.data.block import Block, Layout, concatenate
from recjax.data.conversion import hashing
from recjax.errors import InputError

_LANE_ROWS = 1024


@dataclasses.dataclass(frozen=True)
class Dataset:
    """Encoded rows that can be read a block at a time.

    Attributes:
        layout: What the blocks hold.
        num_rows: The rows in all.
        read_block: Returns `layout.block_rows` rows, or fewer at the end, by block number.
            Several threads may call it at once.
        num_skipped: Bad rows that were left out of its source.
        unseen_rates: By feature, the share of ids that a loader makes 0, anew in each epoch.
    """

    layout: Layout
    num_rows: int
    read_block: Callable[[int], Block]
    num_skipped: int = 0
    unseen_rates: Mapping[str, float] = dataclasses.field(default_factory=dict, compare=False)

    def head(self, num_rows: int) -> Self:
        """Returns the first `num_rows` rows."""
        return dataclasses.replace(self, num_rows=min(num_rows, self.num_rows))


class Loader:
    """Cuts a data set into batches, reading ahead in threads of its own.

    An epoch has every row once, and ends in a short batch that is padded. With a seed, each epoch
    puts the blocks, and the rows within each, in a new order. That sequence is dealt out in long
    runs to lanes, each of which fills 1024 rows of every batch, so a host that asks for part of the
    batch reads only that part of the data. One thread at a time may use a loader.

    Args:
        dataset: The rows.
        batch_size: Of the global batch.
        seed: Of the shuffle. `None` keeps the stored order, for evaluation.
    """

    def __init__(self, dataset: Dataset, batch_size: int, *, seed: int | None = None):
        if not isinstance(dataset, Dataset):
            raise InputError(
                "A loader takes data.train, or data.eval if rows were held out; got a "
                f"{type(dataset).__name__}."
            )
        if batch_size < 1 or dataset.num_rows < 1:
            raise InputError(f"Cannot cut {dataset.num_rows} rows into batches of {batch_size}.")
        self.dataset = dataset
        self.batch_size = batch_size
        self.steps_per_epoch = -(-dataset.num_rows // batch_size)
        self._seed = seed
        self._block_rows = dataset.layout.block_rows
        self._num_blocks = -(-dataset.num_rows // self._block_rows)
        self._orders: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._blocks: dict[tuple[int, int], Future[Block]] = {}
        self._reader = ThreadPoolExecutor(2, thread_name_prefix="recjax-loader")

    def num_real_rows(self, step: int) -> int:
        """Returns how many rows of the global batch `step` are not padding."""
        done = step % self.steps_per_epoch * self.batch_size
        return min(self.batch_size, self.dataset.num_rows - done)

    def batch(self, step: int, start: int = 0, stop: int | None = None) -> Batch:
        """Returns rows `[start, stop)` of the global batch `step`, in arrays of their own.

        Steps count from 0 and run on over epochs. `stop` may exceed the batch size; rows past the
        real ones are padding.
        """
        stop = self.batch_size if stop is None else stop
        if step < 0 or not 0 <= start <= stop:
            raise InputError(f"Batch {step} has no rows from {start} to {stop}.")
        spans = list(self._spans(step, start, stop))
        wanted = dict.fromkeys(key for key, _, _ in spans)
        if not wanted.keys() <= self._blocks.keys() or step % self._steps_ahead == 0:
            for ahead in (1, self._steps_ahead, 2 * self._steps_ahead):
                wanted.update((key, None) for key, _, _ in self._spans(step + ahead, start, stop))
            for key in self._blocks.keys() - wanted.keys():
                self._blocks.pop(key).cancel()
            for key in wanted:
                if key not in self._blocks:
                    self._blocks[key] = self._reader.submit(self._read, *key)
        parts = [self._blocks[key].result().slice(low, high) for key, low, high in spans]
        num_real = sum(high - low for _, low, high in spans)
        if num_real < stop - start or not parts:
            parts.append(self.dataset.layout.padding(stop - start - num_real))
        return self.dataset.layout.to_batch(concatenate(parts), num_real)

    def batches(
        self,
        start_step: int = 0,
        stop_step: int | None = None,
        start: int = 0,
        stop: int | None = None,
    ) -> Iterator[Batch]:
        """Yields `batch` of the steps `[start_step, stop_step)`; by default to the epoch's end."""
        if stop_step is None:
            stop_step = (start_step // self.steps_per_epoch + 1) * self.steps_per_epoch
        for step in range(start_step, stop_step):
            yield self.batch(step, start, stop)

    def close(self) -> None:
        """Stops the reading threads and frees what they read."""
        self._reader.shutdown(cancel_futures=True)
        self._blocks.clear()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    @property
    def _lane_rows(self) -> int:
        return self.batch_size if self._seed is None else min(self.batch_size, _LANE_ROWS)

    @property
    def _steps_ahead(self) -> int:
        """The steps in which a lane uses up half a block."""
        return max(self._block_rows // (2 * self._lane_rows), 1)

    def _spans(
        self, step: int, start: int, stop: int
    ) -> Iterator[tuple[tuple[int, int], int, int]]:
        """Yields `(epoch, block), low, high` for the runs that make up the real rows."""
        epoch, step = divmod(step, self.steps_per_epoch)
        order, ends = self._order(epoch)
        stop = min(stop, self.num_real_rows(step))
        last_rows, lane_rows = self.num_real_rows(-1), self._lane_rows
        while start < stop:
            lane = start - start % lane_rows
            width = min(lane_rows, self.batch_size - lane)
            before_lane = lane * (self.steps_per_epoch - 1) + min(lane, last_rows)
            position = before_lane + step * width + start - lane
            index = ends.searchsorted(position, "right")
            low = position - (int(ends[index - 1]) if index else 0)
            count = min(stop - start, lane + width - start, int(ends[index]) - position)
            yield (epoch, int(order[index])), low, low + count
            start += count

    def _order(self, epoch: int) -> tuple[np.ndarray, np.ndarray]:
        """Returns the epoch's block numbers, and the position at which each of them ends."""
        if epoch not in self._orders:
            order = self._permutation(self._num_blocks, epoch)
            sizes = np.minimum(self.dataset.num_rows - order * self._block_rows, self._block_rows)
            self._orders = {e: known for e, known in self._orders.items() if abs(e - epoch) < 2}
            self._orders[epoch] = order, sizes.cumsum()
        return self._orders[epoch]

    def _permutation(self, size: int, *seeds: int) -> np.ndarray:
        if self._seed is None:
            return np.arange(size)
        return hashing.seed_words(size, self._seed, *seeds).argsort()

    def _read(self, epoch: int, number: int) -> Block:
        block = self.dataset.read_block(number)
        for index, slot in enumerate(self.dataset.layout.slots):
            if rate := self.dataset.unseen_rates.get(slot.feature.name):
                ids, word = (
                    slot.of(block),
                    hashing.seed_words(1, self._seed or 0, epoch, number, index),
                )
                draws = hashing.mix(np.arange(ids.size, dtype=np.uint64) + word)
                ids *= draws.reshape(ids.shape) >= np.uint64(rate * 2**64)
        size = min(self.dataset.num_rows - number * self._block_rows, self._block_rows)
        return block if self._seed is None else block.take(self._permutation(size, epoch, number))
