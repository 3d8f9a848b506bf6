"""The `[data]` table of a config. docs/data.md describes every key."""

import codecs
import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import ClassVar, Literal

from recjax.data.schema import DenseColumn, Encoding, Feature, Schema, SparseColumn, ValueType
from recjax.errors import InputError, suggest


@dataclasses.dataclass(frozen=True)
class Dense:
    """Numeric columns that are treated alike. The steps run in the order of the fields.

    Attributes:
        columns: Their names.
        count: Short for the columns I1 to I<count>.
        fill: Stands in for a missing value.
        clip_min: Smaller values become this.
        clip_max: Larger values become this.
        log: Takes ln(1 + x).
        standardize: Subtracts the training rows' mean and divides by their standard deviation.
    """

    columns: tuple[str, ...] = ()
    count: int | None = None
    fill: float = 0.0
    clip_min: float | None = None
    clip_max: float | None = None
    log: bool = False
    standardize: bool = False

    def __post_init__(self) -> None:
        low = -math.inf if self.clip_min is None else self.clip_min
        high = math.inf if self.clip_max is None else self.clip_max
        if not low <= high:
            raise InputError(f"data.dense has clip_min {low}, which is not below clip_max {high}.")
        if not math.isfinite(self.fill) or (self.log and min(max(self.fill, low), high) <= -1):
            raise InputError(
                f"data.dense has fill {self.fill}; it must be finite, and above -1 for log."
            )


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
        frequency_threshold: Replaces that of `DataConfig`.
        max_vocabulary_size: Replaces that of `DataConfig`.
        fill: The integer that stands in for a missing value, otherwise a value of its own.
        bag_size: The most ids in a row, for all columns or for each.
        separator: What divides the ids of a bag that is written as text.
        weights: For each column, the column with its ids' weights.
        boundaries: Cuts a numeric column into buckets, as the feature `<column>_bucket`.
        table: Features that name the same table, or a feature of that name, share its ids.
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

    def __post_init__(self) -> None:
        if self.separator == "":
            raise InputError('data.categorical has an empty separator; give one such as "|".')
        if self.separator and self.bag_size == 1 and not self.boundaries:
            raise InputError(
                "data.categorical has a separator, so give its bag_size: the most ids in a row."
            )
        edges = (-math.inf, *self.boundaries, math.inf)
        if not all(a < b for a, b in itertools.pairwise(edges)):
            raise InputError(f"data.categorical boundaries must rise; got {list(self.boundaries)}.")
        if self.boundaries:
            plain = Categorical(self.columns, self.count, fill=self.fill)
            for field in dataclasses.fields(self):
                if field.name != "boundaries" and (
                    getattr(self, field.name) != getattr(plain, field.name)
                ):
                    raise InputError(f"data.categorical: boundaries do not go with {field.name}.")


@dataclasses.dataclass(frozen=True)
class Cross:
    """A feature with one key per combination of other features' values, named like `C1_C2`.

    `Categorical` describes the fields other than `columns`, the crossed features' names.
    """

    columns: tuple[str, ...]
    encoding: Literal["vocabulary", "hash", "raw"] = "vocabulary"
    vocabulary_size: int | None = None
    frequency_threshold: int | None = None
    max_vocabulary_size: int | None = None


@dataclasses.dataclass(frozen=True)
class Synthetic:
    """What `--data=synthetic` generates.

    Attributes:
        distribution: Of the ids: Zipf with exponent 1.1, scattered over the table, or uniform.
        planted: Whether clicks depend on the inputs. Otherwise nothing can be learned.
        labels: 1 in a quarter of the rows or as planted; 1 in half of them; or uniform in [0, 1).
        full_bags: Whether every bag has `bag_size` ids, or a uniform number of at least one.
        train_rows: Rows in an epoch.
        eval_rows: Rows to evaluate on; 0 for none.
    """

    LAST_FIELD_OF_VERSION_1: ClassVar[str] = "eval_rows"

    distribution: Literal["zipf", "uniform"] = "zipf"
    planted: bool = False
    labels: Literal["clicks", "even", "uniform"] = "clicks"
    full_bags: bool = True
    train_rows: int = 2**22
    eval_rows: int = 2**16

    def __post_init__(self) -> None:
        if self.planted and self.labels != "clicks":
            raise InputError(f"data.synthetic.planted does not go with labels {self.labels!r}.")
        if not (1 <= self.train_rows <= 2**34 and 0 <= self.eval_rows <= 2**34):
            raise InputError(
                "data.synthetic needs train_rows from 1 and eval_rows from 0, both up to 2**34; "
                f"got {self.train_rows} and {self.eval_rows}."
            )


@dataclasses.dataclass(frozen=True)
class DataConfig:
    """Which columns the data has, how they are encoded, and which rows are held out.

    Attributes:
        preset: `criteo` supplies the columns of Criteo's click logs and holds out the last seventh.
        label: The column of labels.
        positive_labels: Labels that mean 1, if they are not 1 and 0.
        negative_labels: Labels that mean 0.
        dense: Groups of numeric columns.
        categorical: Groups of columns of ids.
        crosses: Combinations of categorical features.
        frequency_threshold: A vocabulary keeps the values that training rows hold this often.
        max_vocabulary_size: The most rows of a vocabulary; the most frequent values stay.
        columns: All columns in order, for text files without a header.
        delimiter: Of text files; by default tab, comma or semicolon, as the first line shows.
        decimal_mark: Of numbers in text files; by default the point, unless that is ambiguous.
        quoted: Whether double quotes enclose fields of text files.
        skip_lines: Lines to pass over at the top of each text file.
        missing: Texts that mean a missing value, beside the empty one.
        skip_bad_rows: Leaves out and counts the rows that would otherwise be errors.
        eval_fraction: The share of rows that is held out.
        split: Whether those are the last rows or random ones.
        eval_data: Separate evaluation files, relative to the folder that holds the data.
        shuffle: Whether preprocessing shuffles the training rows.
        synthetic: What `--data=synthetic` generates.
        encoding: The character set of text files.
    """

    preset: Literal["criteo"] | None = None
    label: str = "label"
    positive_labels: tuple[str, ...] = ()
    negative_labels: tuple[str, ...] = ()
    dense: tuple[Dense, ...] = ()
    categorical: tuple[Categorical, ...] = ()
    crosses: tuple[Cross, ...] = ()
    frequency_threshold: int = 1
    max_vocabulary_size: int | None = None
    columns: tuple[str, ...] = ()
    delimiter: str | None = None
    decimal_mark: Literal[".", ","] | None = None
    quoted: bool = True
    skip_lines: int = 0
    missing: tuple[str, ...] = ()
    skip_bad_rows: bool = False
    eval_fraction: float | None = None
    split: Literal["tail", "random"] = "tail"
    eval_data: str | None = None
    shuffle: bool = True
    synthetic: Synthetic = Synthetic()
    encoding: str = "utf-8"

    def __post_init__(self) -> None:
        if not 0 <= (self.eval_fraction or 0) < 1:
            raise InputError(f"data.eval_fraction is {self.eval_fraction}; it must be in [0, 1).")
        if self.eval_data and self.eval_fraction:
            raise InputError("Set data.eval_data or data.eval_fraction, not both.")
        if self.split == "random" and not (self.shuffle and self.held_out_fraction):
            raise InputError('data.split = "random" needs data.eval_fraction and data.shuffle.')
        if bool(self.positive_labels) != bool(self.negative_labels) or (
            set(self.positive_labels) & set(self.negative_labels)
        ):
            raise InputError(
                "Give both data.positive_labels and data.negative_labels, with no label in both."
            )
        if self.delimiter is not None and (
            len(self.delimiter.encode()) != 1 or self.delimiter in '"\r\n'
        ):
            raise InputError(f"data.delimiter is {self.delimiter!r}; give one ASCII character.")
        if self.skip_lines < 0:
            raise InputError(f"data.skip_lines is {self.skip_lines}; it must not be negative.")
        try:
            "".encode(self.encoding)
        except (LookupError, ValueError):
            raise InputError(
                f"data.encoding is {self.encoding!r}; give a character set such as utf-8, "
                "latin-1, cp1252 or utf-16."
            ) from None
        _check_names(self.schema())

    @property
    def held_out_fraction(self) -> float:
        if self.eval_fraction is None:
            return 1 / 7 if self.preset and not self.eval_data else 0.0
        return self.eval_fraction

    @property
    def num_dense(self) -> int:
        return len(self.schema().dense)

    @property
    def feature_names(self) -> tuple[str, ...]:
        """The names of all features, crosses last."""
        return tuple(column.name for column in self.schema().sparse)

    @property
    def cross_names(self) -> tuple[str, ...]:
        return tuple(column.name for column in self.schema().sparse if column.crossed)

    def features(self, *, raw_keys: bool = False) -> tuple[Feature, ...]:
        """Returns the features at the sizes that the config states, without looking at data."""
        features = []
        for column in self.schema(raw_keys=raw_keys).sparse:
            if column.encoding != "raw" and column.vocabulary_size is None:
                raise InputError(
                    f"Without real data the size of feature {column.name!r} is unknown. Give its "
                    f"vocabulary_size in data.{'crosses' if column.crossed else 'categorical'}."
                )
            features.append(
                column.feature(None if column.encoding == "raw" else column.vocabulary_size)
            )
        return tuple(features)

    def schema(self, *, raw_keys: bool = False) -> Schema:
        """Returns the settings column by column; with `raw_keys` no feature gets ids."""
        dense, columns = self.dense, self.columns
        if self.preset:
            dense = dense or (Dense(clip_min=0.0, log=True),)
            columns = columns or (self.label, *_numbered("I", 13), *_numbered("C", 26))
        schema = Schema(
            label=self.label,
            positive_labels=self.positive_labels,
            negative_labels=self.negative_labels,
            dense=tuple(
                DenseColumn(name, g.fill, g.clip_min, g.clip_max, g.log, g.standardize)
                for g in dense
                for name in self._names(g, "I", 13)
            ),
            sparse=_shared((*self._categorical_columns(), *self._cross_columns())),
            columns=columns,
            delimiter=self.delimiter,
            quoted=self.quoted,
            skip_lines=self.skip_lines,
            missing=self.missing,
            decimal_mark=self.decimal_mark,
            encoding=codecs.lookup(self.encoding).name,
        )
        return schema.with_raw_keys() if raw_keys else schema

    def _names(self, group: Dense | Categorical, prefix: str, in_preset: int) -> tuple[str, ...]:
        if group.count is None and (group.columns or self.preset):
            return group.columns or _numbered(prefix, in_preset)
        if group.columns or group.count is None or not 1 <= group.count <= 100_000:
            raise InputError(
                f"Each group of data.{type(group).__name__.lower()} needs either columns or a "
                "count from 1 to 100000."
            )
        return _numbered(prefix, group.count)

    def _limits(self, group: Categorical | Cross) -> tuple[int, int | None]:
        threshold, cap = group.frequency_threshold, group.max_vocabulary_size
        if group.encoding not in (None, "vocabulary") and (threshold, cap) != (None, None):
            raise InputError(
                "frequency_threshold and max_vocabulary_size limit a vocabulary, and do not go "
                f"with encoding {group.encoding!r}."
            )
        return (
            self.frequency_threshold if threshold is None else threshold,
            self.max_vocabulary_size if cap is None else cap,
        )

    def _categorical_columns(self) -> Iterator[SparseColumn]:
        for group in self.categorical or ((Categorical(),) if self.preset else ()):
            names = self._names(group, "C", 26)
            for name, size, bag_size, weights in zip(
                names,
                _each(group.vocabulary_size, names, "vocabulary_size"),
                _each(group.bag_size, names, "bag_size"),
                _each(group.weights or None, names, "weights"),
                strict=True,
            ):
                if edges := group.boundaries:
                    yield SparseColumn(
                        f"{name}_bucket",
                        "identity",
                        len(edges) + 2,
                        *self._limits(group),
                        column=name,
                        fill=group.fill,
                        boundaries=edges,
                    )
                    continue
                encoding = group.encoding or "vocabulary"
                numeric = encoding in ("identity", "modulo")
                yield SparseColumn(
                    name,
                    encoding,
                    size,
                    *self._limits(group),
                    column=name,
                    type=group.type or ("hex" if self.preset else "integer" if numeric else "text"),
                    fill=0 if group.fill is None and self.preset else group.fill,
                    bag_size=bag_size,
                    separator=group.separator,
                    weights=weights,
                    table=group.table,
                )

    def _cross_columns(self) -> Iterator[SparseColumn]:
        for cross in self.crosses:
            yield SparseColumn(
                "_".join(cross.columns),
                cross.encoding,
                cross.vocabulary_size,
                *self._limits(cross),
                crossed=cross.columns,
            )


def _numbered(prefix: str, count: int) -> tuple[str, ...]:
    return tuple(f"{prefix}{i + 1}" for i in range(count))


def _each(value: object, names: tuple[str, ...], key: str) -> tuple:
    if not isinstance(value, tuple | list):
        return (value,) * len(names)
    if len(value) != len(names):
        raise InputError(f"data.categorical has {len(value)} of {key} for {len(names)} columns.")
    return tuple(value)


def _shared(columns: tuple[SparseColumn, ...]) -> tuple[SparseColumn, ...]:
    """Checks the features of each shared table, and adds a feature that has the table's name."""
    tables = {column.table for column in columns}
    columns = tuple(
        dataclasses.replace(c, table=c.name) if c.name in tables and not c.table else c
        for c in columns
    )
    firsts: dict[str, SparseColumn] = {}
    for column in columns:
        first = firsts.setdefault(column.table_name, column)
        for key in [
            "encoding",
            "type",
            "vocabulary_size",
            "frequency_threshold",
            "max_vocabulary_size",
        ]:
            if getattr(first, key) != getattr(column, key):
                raise InputError(
                    f"Features {first.name!r} and {column.name!r} share table {column.table!r}, "
                    f"but have {key} {getattr(first, key)!r} and {getattr(column, key)!r}. Give "
                    "them the same."
                )
    return columns


def _check_names(schema: Schema) -> None:
    if not schema.sparse:
        raise InputError('The data has no features: set data.categorical, or preset = "criteo".')
    outputs = [schema.label, *(c.name for c in schema.dense), *(c.name for c in schema.sparse)]
    for names in (outputs, schema.columns, (schema.label, *schema.inputs)):
        for name, count in collections.Counter(name.casefold() for name in names).items():
            if count > 1:
                raise InputError(f"[data] uses the name {name!r} twice, letter case aside.")
    single = [c.name for c in schema.sparse if c.column and not c.feature(None).has_bags]
    for column in schema.sparse:
        if not column.column and len(column.crossed) < 2:
            raise InputError("A cross needs two or more columns, and every column needs a name.")
        for name in column.crossed:
            if name not in single:
                raise InputError(
                    f"Cross {column.name!r} needs {name!r} to be a categorical feature with one id "
                    f"a row. {suggest(name, single)}"
                )
    for name in (schema.label, *schema.inputs):
        if schema.columns and name not in schema.columns:
            raise InputError(f"data.columns lacks {name!r}. {suggest(name, schema.columns)}")
