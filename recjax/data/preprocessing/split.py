"""Step 2: decides which rows train, which are held out, and where each one ends up."""

import dataclasses
from collections.abc import Mapping, Sequence
from fractions import Fraction

import numpy as np
import pyarrow as pa

from recjax.data.columns.config import DataConfig
from recjax.data.columns.schema import Schema
from recjax.data.conversion import hashing, values
from recjax.data.parser import times
from recjax.data.parser.layout import ParsedLayout
from recjax.data.preprocessing.spill import Spill, runs
from recjax.data.preprocessing.workers import Workers
from recjax.errors import InputError

NAMES = ("train", "eval", "test")
TRAIN, EVAL, TEST, DROPPED = range(4)

_NEVER = 2**62
_BINS = 1024


@dataclasses.dataclass(frozen=True)
class Rule:
    """Says which part each row of one source belongs to. By default all of them train.

    Attributes:
        cuts: Rows whose rank reaches the first are for evaluation, and from the second for testing.
        num_permuted: For a random split, the source's rows: a rank is a row's permuted number.
        time: For a split by time, the line of times, which are the ranks. Else row numbers are.
        turns: In place of ranks: the share of rows for testing, and of the rest for evaluation.
        keep_negatives: The share of the training rows with a first label of 0 that stay.
        label_weight: The line of that label's weights. A row that weighs 0 is no negative.
    """

    cuts: tuple[int, int] = (_NEVER, _NEVER)
    num_permuted: int = 0
    time: int | None = None
    turns: tuple[Fraction, Fraction] | None = None
    keep_negatives: float = 1.0
    label_weight: int | None = None
    seed: int = 0

    def ranks(self, spill: Spill) -> np.ndarray:
        if self.num_permuted:
            return hashing.permute(spill.rows, self.num_permuted, self.seed)
        return spill.rows if self.time is None else spill.key_line(self.time)

    def parts(self, spill: Spill) -> np.ndarray:
        """Returns `TRAIN`, `EVAL`, `TEST` or `DROPPED` for each row."""
        ranks = self.ranks(spill)
        if self.turns:
            is_test, tests_before = _turns(ranks, self.turns[0])
            is_eval, _ = _turns(ranks - tests_before, self.turns[1])
        else:
            is_eval, is_test = ranks >= self.cuts[0], ranks >= self.cuts[1]
        parts = np.maximum(is_eval.view(np.uint8), is_test * np.uint8(TEST))
        if self.keep_negatives < 1:
            draws = hashing.mix(hashing.mix(spill.rows) + hashing.seed_words(1, self.seed))
            is_out = draws >= np.uint64(self.keep_negatives * 2**64)
            parts[is_out & self.negatives(spill) & (parts == TRAIN)] = DROPPED
        return parts

    def negatives(self, spill: Spill) -> np.ndarray:
        is_known = self.label_weight is None or spill.float_line(self.label_weight) > 0
        return (spill.float_line(0) == 0) & is_known


@dataclasses.dataclass(frozen=True)
class Placed:
    """A spill with its share of each part.

    Attributes:
        counts: Its rows in the three parts.
        before: The rows in each part that earlier spills have.
    """

    spill: Spill
    rule: Rule
    counts: tuple[int, ...]
    before: tuple[int, ...]

    @property
    def num_rows(self) -> int:
        return self.spill.num_rows

    def training(self) -> np.ndarray | slice:
        """Returns an index that picks the training rows."""
        if self.counts[TRAIN] == self.num_rows:
            return slice(None)
        return self.rule.parts(self.spill) == TRAIN


@dataclasses.dataclass(frozen=True)
class Split:
    """Gives every row a position: the training rows come first, then evaluation and test rows.

    Attributes:
        sizes: Of the three parts.
        seed: Of the training rows' shuffle; `None` keeps their order.
    """

    sizes: tuple[int, ...]
    seed: int | None

    def positions(self, placed: Placed) -> np.ndarray:
        """Returns the position of each row, or -1 for one that is dropped."""
        rule, starts = placed.rule, np.cumsum([0, *self.sizes])
        parts = rule.parts(placed.spill)
        if rule.num_permuted and rule.keep_negatives == 1:  # These ranks are shuffled already.
            return rule.ranks(placed.spill) + (starts[:3] - (0, *rule.cuts))[parts]
        positions = np.full(placed.num_rows, -1)
        for part, (count, before) in enumerate(zip(placed.counts, placed.before, strict=True)):
            ranks = np.arange(before, before + count)
            if part == TRAIN and count and self.seed is not None:
                ranks = hashing.permute(ranks, self.sizes[TRAIN], self.seed)
            if count == placed.num_rows:
                return starts[part] + ranks
            positions[parts == part] = starts[part] + ranks
        return positions


HELD_OUT = {"eval_data": Rule((0, _NEVER)), "test_data": Rule((0, 0))}
"""The rules for separate files, by the key that names them."""

ALTERNATE = Rule(turns=(Fraction(1, 2), Fraction(1)))
"""Even rows are for evaluation, and odd ones for testing."""


def rule_for(
    config: DataConfig, schema: Schema, spills: Sequence[Spill], workers: Workers, seed: int
) -> Rule:
    """Returns the rule for the main source."""
    layout, num_rows = ParsedLayout(schema), sum(spill.num_rows for spill in spills)
    weight = layout.weights.get(schema.labels[0].name)
    rule = Rule(keep_negatives=schema.keep_negatives, label_weight=weight, seed=seed)
    # As ratios, so that a seventh of 7 rows is one however the float was rounded.
    share, test_share = map(_ratio, (config.held_out_fraction, config.test_fraction))
    if config.split == "interleaved":
        return dataclasses.replace(rule, turns=(test_share, _ratio(share / (1 - test_share))))
    num_eval, num_test = int(num_rows * share), int(num_rows * test_share)
    if config.split != "time":
        cuts = num_rows - num_eval - num_test, num_rows - num_test
        return dataclasses.replace(
            rule, cuts=cuts, num_permuted=num_rows * (config.split == "random")
        )
    rule = dataclasses.replace(rule, time=layout.time)
    starts = [_NEVER]
    for key, count in (("test_from", num_test), ("eval_from", num_eval)):
        if getattr(config, key) is not None:
            starts.append(_stated_time(key, getattr(config, key), schema))
        elif count:
            below = int(_count_below(rule, spills, np.array(starts[-1:]), workers)[0])
            starts.append(_time_at(max(below - count, 0), rule, spills, workers))
        else:
            starts.append(starts[-1])
    return dataclasses.replace(rule, cuts=(starts[2], starts[1]))


def place(
    sources: Sequence[tuple[Sequence[Spill], Rule]], workers: Workers, seed: int | None
) -> tuple[list[Placed], Split]:
    """Counts each spill's rows in each part."""
    tasks = [(run, rule) for spills, rule in sources for run in runs(spills, 2**22)]
    placed, sizes = [], np.zeros(3, np.int64)
    for (run, rule), found in zip(tasks, workers.map("", _count, tasks), strict=True):
        for spill, counts in zip(run, found, strict=True):
            placed.append(Placed(spill, rule, tuple(counts), tuple(sizes.tolist())))
            sizes += counts
    return placed, Split(tuple(sizes.tolist()), seed)


def check(config: DataConfig, split: Split, name: str, num_rows: int) -> None:
    """Raises `InputError` if a part that the config asks for has no rows."""
    fractions: Mapping[int, float] = {EVAL: config.held_out_fraction, TEST: config.test_fraction}
    if not split.sizes[TRAIN]:
        cause = "data.keep_negatives dropped all"
        if config.history:
            cause = "no user has enough events for data.history"
        elif config.split == "time":
            cause = "no time lies before the held-out ones, and equal times are never parted"
        raise InputError(f"{name} leaves no rows to train on: {cause}.")
    for part, fraction in fractions.items():
        if split.sizes[part]:
            continue
        if part <= config.held_out_last:
            raise InputError(f"No user of {name} has enough events for data.split to hold one out.")
        key = f"data.{NAMES[part]}"
        if (start := getattr(config, f"{NAMES[part]}_from")) is not None:
            raise InputError(f"{key}_from is {start!r}, which leaves it no rows of {name}.")
        if fraction:
            raise InputError(
                f"{name} has too few rows, {num_rows}, to hold out {fraction:.3g} of them. Set "
                f"{key}_fraction, or 0 for none."
            )
        if getattr(config, f"{NAMES[part]}_data"):
            raise InputError(f"{key}_data has too few rows to evaluate and to test on.")


def _ratio(share: float | Fraction) -> Fraction:
    return Fraction(share).limit_denominator(10**6)


def _turns(rows: np.ndarray, share: Fraction) -> tuple[np.ndarray, np.ndarray]:
    """Picks evenly spaced rows, for a fifth the 5th, 10th and so on; counts earlier picks too."""
    before = rows * share.numerator // share.denominator
    return (rows + 1) * share.numerator // share.denominator > before, before


def _count(spills: list[Spill], rule: Rule) -> list[list[int]]:
    return [
        [int(np.count_nonzero(parts == part)) for part in (TRAIN, EVAL, TEST)]
        for parts in map(rule.parts, spills)
    ]


def _stated_time(key: str, value: str | float, schema: Schema) -> int:
    parsed = times.microseconds(
        pa.array([value], values.TEXT if isinstance(value, str) else None), schema
    )
    if parsed.bad[0] or parsed.missing[0]:
        raise InputError(f"data.{key}: {value!r} {times.fault(schema)}.")
    return int(parsed.values[0])


def _time_at(rank: int, rule: Rule, spills: Sequence[Spill], workers: Workers) -> int:
    """Returns the time that sorting would put at `rank`, by narrowing a range in a few passes."""
    low, width = -(2**59), 2**60
    while width > 1:
        width //= _BINS
        edges = low + width * np.arange(_BINS)
        low = int(edges[_count_below(rule, spills, edges, workers).searchsorted(rank, "right") - 1])
    return low


def _count_below(
    rule: Rule, spills: Sequence[Spill], edges: np.ndarray, workers: Workers
) -> np.ndarray:
    tasks = [(run, rule, edges) for run in runs(spills, 2**22)]
    return np.sum(workers.map("", _histogram, tasks), axis=0).cumsum()[:-1]


def _histogram(spills: list[Spill], rule: Rule, edges: np.ndarray) -> np.ndarray:
    bins = (edges.searchsorted(rule.ranks(spill), "right") for spill in spills)
    return np.sum([np.bincount(each, minlength=len(edges) + 1) for each in bins], axis=0)
