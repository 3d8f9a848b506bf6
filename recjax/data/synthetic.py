"""Generated rows at a config's stated table sizes, for benchmarks and the demo."""

import functools
import itertools
import math

import numpy as np

from recjax.data.block import Block, Layout
from recjax.data.columns.config import DataConfig
from recjax.data.conversion import hashing
from recjax.data.loader import Dataset

TRAIN, EVAL = 0, 1
_NUM_GROUPS = 1024


class Generator:
    """Makes any block of the training or the evaluation rows from the seed alone."""

    def __init__(self, config: DataConfig, *, seed: int, raw_keys: bool):
        self._settings = config.synthetic
        self._seed = seed
        features = config.features(raw_keys=raw_keys)
        schema, full_bags = config.schema(), self._settings.full_bags
        self.layout = Layout(features, config.num_dense, full_bags=full_bags, schema=schema)
        self._sizes = [column.vocabulary_size or 2**31 - 1 for column in schema.sparse]
        self._strides = [_stride(size) for size in self._sizes]

    def dataset(self, split: int) -> Dataset:
        num_rows = self._settings.eval_rows if split == EVAL else self._settings.train_rows
        return Dataset(self.layout, num_rows, functools.partial(self._block, split))

    def true_probabilities(self) -> np.ndarray:
        """Returns the chance of a click in each evaluation row, `float32[eval_rows]`."""
        num_rows = self._settings.eval_rows
        numbers = range(-(-num_rows // self.layout.block_rows))
        chances = [self._generate(EVAL, number)[1] for number in numbers]
        return np.concatenate(chances, dtype=np.float32)[:num_rows]

    def _block(self, split: int, number: int) -> Block:
        return self._generate(split, number)[0]

    def _generate(self, split: int, number: int) -> tuple[Block, np.ndarray]:
        random = np.random.default_rng(hashing.seed_words(2, self._seed, split, number))
        block = self.layout.zeros(self.layout.block_rows)
        random.random(dtype=np.float32, out=block.floats)
        effects = []
        for index, slot in enumerate(self.layout.slots):
            values = slot.of(block)
            ids = self._ids(random, index, values.shape)
            raw = slot.feature.vocabulary_size is None
            values[...] = hashing.mix(ids).view(np.int64) if raw else ids
            present: np.ndarray | bool = True
            if slot.lengths is not None:
                longest = min(self._sizes[index], slot.feature.bag_size)
                block.ints[slot.lengths] = (random.random(block.num_rows) * longest).round().clip(1)
                values *= (present := slot.present(block))
            if self._settings.planted:
                effect = _centered(hashing.mix(ids) + hashing.seed_words(1, self._seed, index))
                effects.append(effect.sum(axis=0, where=present) / math.sqrt(len(ids)))
        chances = np.full(block.num_rows, 0.25 if self._settings.labels == "clicks" else 0.5)
        if effects:
            chances = self._planted(block.floats[1 : 1 + self.layout.num_dense], effects)
        for label in self.layout.labels:
            line = block.floats[self.layout.targets[label.name]]
            if self._settings.labels != "uniform":
                line[...] = line < chances if label.kind == "binary" else chances
        block.floats[list(self.layout.weights.values())] = 1
        if self.layout.group is not None:
            block.keys[self.layout.group] = random.integers(_NUM_GROUPS, size=block.num_rows)
        return block, chances

    def _ids(self, random: np.random.Generator, index: int, shape: tuple[int, ...]) -> np.ndarray:
        size = self._sizes[index]
        if self._settings.distribution == "uniform":
            return random.integers(size, size=shape, dtype=np.int32)
        # Invert the distribution with density x ** -1.1 on [0.5, size + 0.5), and round. Products
        # give the tenth power several times faster than np.power does.
        low, high = 0.5**0.1, (size + 0.5) ** 0.1
        x = 1 / (1 / low + random.random(shape) * (1 / high - 1 / low))
        x *= x
        x *= np.square(x * x)
        scattered = (x + 0.5).astype(np.int64) * self._strides[index] + index
        return scattered - scattered // size * size

    def _planted(self, dense: np.ndarray, effects: list[np.ndarray]) -> np.ndarray:
        """Returns click rates from each id's effect, a linear dense term and one interaction."""
        logits = 1.2 * sum(effects) / math.sqrt(len(effects)) + 0.5 * effects[0] * effects[-1]
        if len(dense):
            slopes = _centered(hashing.seed_words(len(dense), self._seed))[:, None]
            logits += 2.5 * (slopes * (dense - 0.5)).sum(axis=0) / math.sqrt(len(dense))
        return 1 / (1 + np.exp(1.2 - logits))


def _stride(size: int) -> int:
    """Returns a step that visits every row of a table once, far from the row before."""
    return next(s for s in itertools.count(int(0.618 * size)) if math.gcd(s, size) == 1)


def _centered(words: np.ndarray) -> np.ndarray:
    """Hashes to uniform numbers of mean 0 and variance 1."""
    return hashing.mix(words).view(np.int64) * (math.sqrt(3) / 2**63)
