"""What each column of the data means, with presets and groups spelt out.

These classes are stored and fingerprinted, so a new field goes last and has a default.
"""

import dataclasses
import functools
import math
from typing import ClassVar, Literal, Self

from recjax.errors import InputError

ValueType = Literal["text", "integer", "hex"]
Encoding = Literal["vocabulary", "hash", "modulo", "identity", "raw"]
LabelKind = Literal["binary", "soft", "numeric"]
TimePart = Literal["hour", "weekday"]
TimeUnit = Literal["s", "ms", "us", "ns"]

MAX_BAG_SIZE = 4096
MAX_VOCABULARY_SIZE = 2**31 - 1
KEY_RULES = 2
"""The version of the rules for keys and numbers that a new transform gets."""
HISTORY = "_history"
"""Follows a feature's name in that of its bag of earlier events."""
GAPS, END = "history_gaps", -1
"""The dense column of a packed history, and what it holds for the last event of a sequence."""
NEGATIVE = "history:negative"


@dataclasses.dataclass(frozen=True)
class Feature:
    """One entry of `Batch.ids`.

    Attributes:
        name: Its key in `Batch.ids`.
        vocabulary_size: Ids are below this. `None` means raw int64 keys.
        bag_size: The most ids that a sample has.
        weighted: Whether each id has a weight.
        table: Features that name the same table give a value the same id, and have one size.
    """

    LAST_FIELD_OF_VERSION_1: ClassVar[str] = "weighted"

    name: str
    vocabulary_size: int | None
    bag_size: int = 1
    weighted: bool = False
    table: str | None = None

    @property
    def has_bags(self) -> bool:
        return self.bag_size > 1 or self.weighted


@dataclasses.dataclass(frozen=True)
class LabelColumn:
    """One thing to predict; `Label` describes the other fields.

    Attributes:
        logit_offset: What to add to a model's logit to undo the down-sampling of negatives.
    """

    name: str
    column: str
    kind: LabelKind = "binary"
    at_least: float | None = None
    positive: tuple[str, ...] = ()
    negative: tuple[str, ...] = ()
    optional: bool = False
    logit_offset: float = 0.0


@dataclasses.dataclass(frozen=True)
class DenseColumn:
    """One column of `Batch.dense`; `Dense` describes the other fields.

    Attributes:
        vector: The column that holds this number at `index`, among `size`; otherwise the number is
            all of the column `name`.
        float64: Whether it is filled and standardized from float64 values. Fitting decides that.
        padded: Whether its vector may be shorter, and is filled, or longer, and loses its start.
    """

    LAST_FIELD_OF_VERSION_1: ClassVar[str] = "standardize"

    name: str
    fill: float | Literal["mean"]
    clip_min: float | None
    clip_max: float | None
    log: bool
    standardize: bool
    vector: str | None = None
    index: int = 0
    size: int = 1
    separator: str | None = None
    float64: bool = False
    padded: bool = False

    @property
    def column(self) -> str:
        return self.vector or self.name

    @property
    def is_fitted(self) -> bool:
        return self.standardize or self.fill == "mean"

    def elements(self, size: int) -> tuple[Self, ...]:
        """Returns the numbers of this column if it holds vectors of `size`."""
        return tuple(
            dataclasses.replace(
                self, name=f"{self.name}[{i}]", vector=self.name, index=i, size=size
            )
            for i in range(size)
        )


@dataclasses.dataclass(frozen=True)
class SparseColumn:
    """How one feature is made: from `column`, or by crossing the features in `crossed`.

    `Categorical` describes the other fields.
    """

    LAST_FIELD_OF_VERSION_1: ClassVar[str] = "boundaries"

    name: str
    encoding: Encoding
    vocabulary_size: int | None
    frequency_threshold: int
    max_vocabulary_size: int | None
    column: str = ""
    crossed: tuple[str, ...] = ()
    type: ValueType = "text"
    fill: int | None = None
    bag_size: int = 1
    separator: str | None = None
    weights: str | None = None
    boundaries: tuple[float, ...] = ()
    table: str | None = None
    keep: Literal["first", "last"] | None = None
    unseen_rate: float = 0.0
    time_part: TimePart | None = None

    def __post_init__(self) -> None:
        for key, lowest, highest in [
            ("vocabulary_size", 1, MAX_VOCABULARY_SIZE),
            ("max_vocabulary_size", 2, MAX_VOCABULARY_SIZE),
            ("frequency_threshold", 1, 2**63 - 1),
            ("bag_size", 1, MAX_BAG_SIZE),
            ("fill", -(2**63), 2**63 - 1),
            ("unseen_rate", 0, 0.5),
        ]:
            value = getattr(self, key)
            if value is not None and not lowest <= value <= highest:
                raise InputError(
                    f"{key} of feature {self.name!r} is {value}; it must be from {lowest} to "
                    f"{highest}."
                )
        if self.encoding in ("hash", "modulo") and self.vocabulary_size is None:
            raise InputError(
                f"Feature {self.name!r} has encoding {self.encoding!r}: give its vocabulary_size."
            )

    @property
    def holds_keys(self) -> bool:
        """Whether the values of a column are its keys, as they are not for buckets and times."""
        return bool(self.column and not self.boundaries and not self.time_part)

    @property
    def table_name(self) -> str:
        return self.table or self.name

    def feature(self, vocabulary_size: int | None) -> Feature:
        weighted = self.weights is not None
        return Feature(self.name, vocabulary_size, self.bag_size, weighted, self.table)


@dataclasses.dataclass(frozen=True)
class SideTable:
    """A table with one row for each user, item or the like, which is joined to the log.

    Attributes:
        data: Its file, folder or glob, relative to the folder that holds the log.
        key: Its column that identifies a row.
        columns: Those of its columns that dense and categorical groups use.
        on: The log's column that holds the key, if that has another name.
        header: All its columns in order, for a text file without a header.
        delimiter: Of a text file, if it is not that of `[data]`.
        skip_lines: Lines to pass over at the top of a text file.
    """

    data: str
    key: str
    columns: tuple[str, ...]
    on: str | None = None
    header: tuple[str, ...] = ()
    delimiter: str | None = None
    skip_lines: int = 0

    @property
    def log_column(self) -> str:
        return self.on or self.key


@dataclasses.dataclass(frozen=True)
class History:
    """Gives each row of a log its user's earlier events that have a positive label.

    Attributes:
        features: Those that describe an event, the item first. Each gets a bag named
            `<feature>_history` in its own table, oldest first.
        length: The most events that a row keeps, which are the latest.
        min_length: Rows with fewer earlier events are left out.
        packed: Makes the training rows whole sequences, laid end to end, for `next_item`. The dense
            column `history_gaps` then has the seconds from each event to the next.
        negative: A column with an item that the user did not choose. Each row is followed by a
            copy with that item and the label 0.
    """

    features: tuple[str, ...]
    length: int = 50
    min_length: int = 0
    packed: bool = False
    negative: str | None = None

    def __post_init__(self) -> None:
        if not self.features or len(set(self.features)) < len(self.features):
            raise InputError("data.history.features needs distinct names, the item's first.")
        if not (2 <= self.length <= MAX_BAG_SIZE and 0 <= self.min_length <= self.length):
            raise InputError(
                f"data.history needs a length from 2 to {MAX_BAG_SIZE}, and a min_length from 0 to "
                f"that; got {self.length} and {self.min_length}."
            )
        if self.packed and self.negative:
            raise InputError("A packed history has no labels, so it takes no negative.")


@dataclasses.dataclass(frozen=True)
class Schema:
    """Everything that decides how a raw row is read; `DataConfig` describes most fields.

    Attributes:
        label: The column of the first label. If it is empty, every row is a positive.
        key_rules: How values become keys and numbers. 1 is as in the first release.
        label_columns: What `data.labels` says. Read `labels`, which is never empty.
    """

    LAST_FIELD_OF_VERSION_1: ClassVar[str] = "decimal_mark"

    label: str
    positive_labels: tuple[str, ...]
    negative_labels: tuple[str, ...]
    dense: tuple[DenseColumn, ...]
    sparse: tuple[SparseColumn, ...]
    columns: tuple[str, ...]
    delimiter: str | None
    quoted: bool
    skip_lines: int
    missing: tuple[str, ...]
    decimal_mark: Literal[".", ","] | None = None
    encoding: str = "utf-8"
    key_rules: int = KEY_RULES
    label_columns: tuple[LabelColumn, ...] = ()
    weight: str | None = None
    group: str | None = None
    keep_negatives: float = 1.0
    time: str | None = None
    time_unit: TimeUnit = "s"
    time_format: str | None = None
    side_tables: tuple[SideTable, ...] = ()
    history: History | None = None
    catalogue: tuple[str, ...] = ()

    @functools.cached_property
    def of_log(self) -> Self:
        """The schema of a log of events, which lacks the histories and may have negatives."""
        if self.history is None:
            return self
        made = {name + HISTORY for name in self.history.features}
        sparse = [column for column in self.sparse if column.name not in made]
        if self.history.negative:
            item = next(column for column in sparse if column.name == self.history.features[0])
            sparse.append(dataclasses.replace(item, name=NEGATIVE, column=self.history.negative))
        dense = tuple(column for column in self.dense if not column.padded)
        return dataclasses.replace(self, sparse=tuple(sparse), dense=dense, history=None)

    @functools.cached_property
    def labels(self) -> tuple[LabelColumn, ...]:
        """What is predicted. The first is `Batch.labels`."""
        spelt = self.positive_labels, self.negative_labels
        plain = LabelColumn(self.label, self.label, "binary", None, *spelt)
        first, *others = self.label_columns or (plain,)
        return dataclasses.replace(first, logit_offset=math.log(self.keep_negatives)), *others

    @functools.cached_property
    def weighted_labels(self) -> tuple[str, ...]:
        """The names of the labels that do not weigh 1 in every row."""
        return tuple(
            label.name
            for i, label in enumerate(self.labels)
            if self.weight or label.optional or (i and self.keep_negatives < 1)
        )

    @functools.cached_property
    def feature_columns(self) -> tuple[str, ...]:
        """The columns that dense values and features are made of, those of side tables too."""
        names = [column.column for column in self.dense]
        for column in self.sparse:
            names += filter(None, [column.column, column.weights])
        return tuple(dict.fromkeys(names))

    @functools.cached_property
    def inputs(self) -> tuple[str, ...]:
        """The columns that every raw row must have, also one that is only scored."""
        joined = {name for table in self.side_tables for name in table.columns}
        joined |= {column.weights or "" for column in self.sparse if column.column in joined}
        names = [name for name in self.feature_columns if name not in joined]
        return tuple(dict.fromkeys(names + [table.log_column for table in self.side_tables]))

    @functools.cached_property
    def training_columns(self) -> tuple[str, ...]:
        """The further columns of a row to train or evaluate on. The first is `label`."""
        names = [*(label.column for label in self.labels), self.weight, self.group, self.time]
        return tuple(dict.fromkeys(n for n in names if n and n not in self.inputs))

    @functools.cached_property
    def numeric_columns(self) -> frozenset[str]:
        """The columns that are only ever read as one number a row, so a reader may parse them."""
        numbers = {column.name for column in self.dense if not column.vector}
        numbers |= {label.column for label in self.labels} | {self.weight or self.label}
        others = {label.column for label in self.labels if label.positive}
        others |= {name for column in self.sparse for name in (column.column, column.weights or "")}
        others |= {table.log_column for table in self.side_tables}
        return frozenset(numbers - others - {self.group, self.time})

    @functools.cached_property
    def vocabularies(self) -> dict[str, SparseColumn]:
        """The first feature of each vocabulary, by its table's name, in their stored order."""
        firsts: dict[str, SparseColumn] = {}
        for column in self.sparse:
            if column.encoding == "vocabulary":
                firsts.setdefault(column.table_name, column)
        return firsts

    def key_type(self, name: str) -> ValueType:
        """Returns how a column's values become keys: as for its feature, if it has one."""
        return next((c.type for c in self.sparse if c.holds_keys and c.column == name), "text")

    def with_raw_keys(self) -> Self:
        """Returns the schema in which every feature keeps its keys."""
        sparse = (dataclasses.replace(c, encoding="raw", unseen_rate=0.0) for c in self.sparse)
        return dataclasses.replace(self, sparse=tuple(sparse))
