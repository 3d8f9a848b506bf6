"""The lists in a config's `[data]` table: labels, and groups of columns that are treated alike."""

import dataclasses
import itertools
import math
from typing import Literal

from recjax.data.columns.schema import (
    MAX_BAG_SIZE,
    DenseColumn,
    Encoding,
    LabelColumn,
    LabelKind,
    TimePart,
    ValueType,
)
from recjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Label:
    """One thing to predict.

    Attributes:
        column: Holds the label, or what it is made from.
        name: In batches, metrics and predictions; by default that of the column.
        kind: 0 or 1; any number from 0 to 1; or any number.
        at_least: Makes a binary label that is 1 where the column has this number or a larger one.
        positive: Values that mean 1, if they are not 1 and 0.
        negative: Values that mean 0.
        optional: Whether a row may lack it. There it weighs 0.
    """

    column: str
    name: str | None = None
    kind: LabelKind = "binary"
    at_least: float | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    optional: bool = False

    def __post_init__(self) -> None:
        where = f"Label {self.name or self.column!r} in data.labels"
        if bool(self.positive) != bool(self.negative) or set(self.positive) & set(self.negative):
            raise InputError(f"{where} needs both positive and negative, with no value in both.")
        if (self.kind != "binary") + (self.at_least is not None) + bool(self.positive) > 1:
            raise InputError(
                f"{where} takes only one of at_least, positive with negative, and a kind other "
                "than binary."
            )
        if not math.isfinite(self.at_least or 0):
            raise InputError(f"{where} has at_least {self.at_least}; it must be finite.")

    def spelt_out(self) -> LabelColumn:
        rest = self.kind, self.at_least, self.positive, self.negative, self.optional
        return LabelColumn(self.name or self.column, self.column, *rest)


@dataclasses.dataclass(frozen=True)
class Dense:
    """Numeric columns that are treated alike. The steps run in the order of the fields.

    Attributes:
        columns: Their names.
        count: Short for the columns I1 to I<count>.
        fill: Stands in for a missing value. "mean" is that of the training rows, after `log`.
        clip_min: Smaller values become this.
        clip_max: Larger values become this.
        log: Takes ln(1 + x).
        standardize: Subtracts the training rows' mean and divides by their standard deviation.
        size: The numbers in each column, if they hold vectors. By default the data shows it.
        separator: What divides the numbers of a vector that is written as text.
    """

    columns: tuple[str, ...] = ()
    count: int | None = None
    fill: float | Literal["mean"] = 0.0
    clip_min: float | None = None
    clip_max: float | None = None
    log: bool = False
    standardize: bool = False
    size: int | None = None
    separator: str | None = None

    def __post_init__(self) -> None:
        low = -math.inf if self.clip_min is None else self.clip_min
        high = math.inf if self.clip_max is None else self.clip_max
        if not low <= high:
            raise InputError(f"data.dense has clip_min {low}, which is not below clip_max {high}.")
        fill = 0.0 if self.fill == "mean" else self.fill
        if not math.isfinite(fill) or (self.log and min(max(fill, low), high) <= -1):
            raise InputError(
                f"data.dense has fill {self.fill}; it must be finite, and above -1 for log."
            )
        if self.size is not None and not 1 <= self.size <= MAX_BAG_SIZE:
            raise InputError(f"data.dense has size {self.size}; give 1 to {MAX_BAG_SIZE}.")
        if self.separator is not None and not (self.separator and self.size):
            raise InputError('data.dense needs a size beside a separator, such as " " or "|".')

    def spelt_out(self, name: str) -> tuple[DenseColumn, ...]:
        """Returns the dense values that the column `name` makes."""
        steps = self.fill, self.clip_min, self.clip_max, self.log, self.standardize
        column = DenseColumn(name, *steps, separator=self.separator)
        return column.elements(self.size) if self.size else (column,)


@dataclasses.dataclass(frozen=True)
class Categorical:
    """Columns of ids that are treated alike. Each becomes a feature of the same name.

    Attributes:
        columns: Their names.
        count: Short for the columns C1 to C<count>.
        type: How values become keys; by default `text`, or `hex` with the Criteo preset.
        encoding: How keys become ids; by default `vocabulary`.
        vocabulary_size: Rows of the table, for all columns or for each. A fitted vocabulary has
            its own size, and this one then serves synthetic data and plans.
        frequency_threshold: Replaces `data.frequency_threshold`.
        max_vocabulary_size: Replaces `data.max_vocabulary_size`.
        fill: The integer that stands in for a missing value, otherwise a value of its own.
        bag_size: The most ids in a row, for all columns or for each.
        separator: What divides the ids of a bag that is written as text.
        weights: For each column, the column with its ids' weights.
        boundaries: Cuts a numeric column into buckets, as the feature `<column>_bucket`.
        table: Features that name the same table, or a feature of that name, share its ids.
        keep: Cuts a bag that is longer than `bag_size` to its first or its last ids.
        unseen_rate: Replaces `data.unseen_rate`.
        time_parts: Makes features such as `<column>_hour` of a column of times.
    """

    columns: tuple[str, ...] = ()
    count: int | None = None
    type: ValueType | None = None
    encoding: Encoding | None = None
    vocabulary_size: int | tuple[int, ...] | None = None
    frequency_threshold: int | None = None
    max_vocabulary_size: int | None = None
    fill: int | None = None
    bag_size: int | tuple[int, ...] = 1
    separator: str | None = None
    weights: tuple[str, ...] = ()
    boundaries: tuple[float, ...] = ()
    table: str | None = None
    keep: Literal["first", "last"] | None = None
    unseen_rate: float | None = None
    time_parts: tuple[TimePart, ...] = ()

    def __post_init__(self) -> None:
        if self.separator == "":
            raise InputError('data.categorical has an empty separator; give one such as "|".')
        if self.separator and self.bag_size == 1 and not self.boundaries:
            raise InputError(
                "data.categorical has a separator, so give its bag_size: the most ids in a row."
            )
        if self.keep and self.bag_size == 1:
            raise InputError("data.categorical has keep, so give its bag_size: the ids to keep.")
        edges = (-math.inf, *self.boundaries, math.inf)
        if not all(a < b for a, b in itertools.pairwise(edges)):
            raise InputError(f"data.categorical boundaries must rise; got {list(self.boundaries)}.")
        for key, fill in (("boundaries", self.fill), ("time_parts", None)):
            if getattr(self, key):
                plain = vars(self) | {key: ()}
                allowed = {"columns": self.columns, "count": self.count, "fill": fill}
                for field in dataclasses.fields(self):
                    if plain[field.name] != allowed.get(field.name, field.default):
                        raise InputError(f"data.categorical: {key} do not go with {field.name}.")


@dataclasses.dataclass(frozen=True)
class Cross:
    """A feature with one key per combination of other features' values, named like `C1_C2`.

    Attributes:
        columns: The names of the crossed features.
        encoding: How keys become ids.
        vocabulary_size: Rows of the table, as for a categorical column.
        frequency_threshold: Replaces `data.frequency_threshold`.
        max_vocabulary_size: Replaces `data.max_vocabulary_size`.
        unseen_rate: Replaces `data.unseen_rate`.
    """

    columns: tuple[str, ...]
    encoding: Literal["vocabulary", "hash", "raw"] = "vocabulary"
    vocabulary_size: int | None = None
    frequency_threshold: int | None = None
    max_vocabulary_size: int | None = None
    unseen_rate: float | None = None
