"""The `[data]` table of a config. docs/data.md describes every key."""

import codecs
import collections
import dataclasses
from collections.abc import Iterator
from typing import ClassVar, Literal

from recjax.data.columns import events
from recjax.data.columns.groups import Categorical, Cross, Dense, Label
from recjax.data.columns.schema import Feature, History, Schema, SideTable, SparseColumn, TimeUnit
from recjax.data.sources.chunk import WEIGHTS
from recjax.errors import InputError, suggest

_TIME_PARTS = {"hour": 24, "weekday": 7}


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
        label: The column of labels, or `""` for a log in which every row is a positive.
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
        split: Whether those are the last rows, random ones, the latest, or every n-th. `last`
            holds out each user's last event; `last_two` tests on it, and evaluates the one before.
        eval_data: Separate evaluation files, relative to the folder that holds the data.
        shuffle: Whether preprocessing shuffles the training rows.
        synthetic: What `--data=synthetic` generates.
        encoding: The character set of text files.
        labels: In place of `label`, for several labels or for other kinds.
        weight: The column with each row's weight.
        group: The column whose rows a grouped metric compares, such as the user's id.
        keep_negatives: The share of the first label's negatives that training keeps.
        time: The column with each row's time.
        time_unit: Of times that are plain numbers.
        time_format: Of times that are neither those nor ISO 8601, as for `strptime`.
        eval_from: In a split by time, the first time of the evaluation rows.
        test_fraction: The share of rows that is held out for a last test.
        test_data: Separate test files. If they are `eval_data`, the rows take turns.
        test_from: In a split by time, the first time of the test rows.
        side_tables: Tables of users, items or the like, which are joined to each row.
        unseen_rate: The share of a vocabulary's ids that training replaces by id 0.
        history: Adds each user's earlier events to the rows of a log.
        catalogue: For retrieval, the item's feature, and then the log's other columns of an item.
        file: If the data is given as a folder, the file or glob in it that holds the rows.
        expire_after_runs: A continued run's vocabularies forget the values that so many runs in a
            row, itself included, have not trained on.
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
    split: Literal["tail", "random", "time", "interleaved", "last", "last_two"] = "tail"
    eval_data: str | None = None
    shuffle: bool = True
    synthetic: Synthetic = Synthetic()
    encoding: str = "utf-8"
    labels: tuple[Label, ...] = ()
    weight: str | None = None
    group: str | None = None
    keep_negatives: float = 1.0
    time: str | None = None
    time_unit: TimeUnit = "s"
    time_format: str | None = None
    eval_from: str | float | None = None
    test_fraction: float = 0.0
    test_data: str | None = None
    test_from: str | float | None = None
    side_tables: tuple[SideTable, ...] = ()
    unseen_rate: float = 0.0
    history: History | None = None
    catalogue: tuple[str, ...] = ()
    file: str | None = None
    expire_after_runs: int | None = None

    def __post_init__(self) -> None:
        self._check_split()
        if self.labels and (self.label != "label" or self.positive_labels):
            raise InputError("data.labels replaces data.label and its spellings: set only one.")
        if not 0 < self.keep_negatives <= 1:
            raise InputError(f"data.keep_negatives is {self.keep_negatives}; it must be in (0, 1].")
        if self.keep_negatives < 1 and self.labels and self.labels[0].kind != "binary":
            raise InputError("data.keep_negatives needs the first label to be binary.")
        if bool(self.positive_labels) != bool(self.negative_labels) or (
            set(self.positive_labels) & set(self.negative_labels)
        ):
            raise InputError(
                "Give both data.positive_labels and data.negative_labels, with no label in both."
            )
        for delimiter in (self.delimiter, *(table.delimiter for table in self.side_tables)):
            if delimiter is not None and (not delimiter or set(delimiter) & set('"\r\n')):
                raise InputError(
                    f"data.delimiter is {delimiter!r}; give one or more characters other than "
                    "quotes and line ends."
                )
        if self.expire_after_runs is not None and not 1 <= self.expire_after_runs < 2**31:
            raise InputError(f"data.expire_after_runs is {self.expire_after_runs}; give 1 or more.")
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
        events.check_catalogue(self.schema())

    def _check_split(self) -> None:
        for part in ("eval", "test"):
            fraction, data, start = (
                getattr(self, f"{part}_{key}") for key in ("fraction", "data", "from")
            )
            if not 0 <= (fraction or 0) < 1:
                raise InputError(f"data.{part}_fraction is {fraction}; it must be in [0, 1).")
            if data and fraction:
                raise InputError(f"Set data.{part}_data or data.{part}_fraction, not both.")
            if start is not None and (data or fraction or self.split != "time"):
                raise InputError(
                    f'data.{part}_from needs data.split = "time", and replaces data.{part}_data '
                    f"and data.{part}_fraction."
                )
        share = self.held_out_fraction + self.test_fraction
        if self.history and (self.eval_data or self.test_data):
            raise InputError("Histories need all events in one log. Hold rows out with data.split.")
        if self.held_out_last:
            if share or not self.history:
                raise InputError(
                    f'data.split = "{self.split}" needs data.history, and replaces the fractions.'
                )
            return
        if share >= 1:
            raise InputError("data.eval_fraction and data.test_fraction leave nothing to train on.")
        if self.split == "random" and not (self.shuffle and share):
            raise InputError('data.split = "random" needs data.eval_fraction and data.shuffle.')
        if self.split == "time" and not self.time:
            raise InputError('data.split = "time" needs the column data.time.')
        if self.split != "tail" and not share and (self.eval_from, self.test_from) == (None, None):
            raise InputError(f'data.split = "{self.split}" needs data.eval_fraction.')

    @property
    def held_out_last(self) -> int:
        """How many of each user's last events are held out."""
        return {"last": 1, "last_two": 2}.get(self.split, 0)

    @property
    def held_out_fraction(self) -> float:
        if self.eval_fraction is None:
            return 1 / 7 if self.preset and not self.eval_data and self.eval_from is None else 0.0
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
        label = self.labels[0].column if self.labels else self.label
        if self.preset:
            dense = dense or (Dense(clip_min=0.0, log=True),)
            columns = columns or (label, *_numbered("I", 13), *_numbered("C", 26))
        schema = Schema(
            label=label,
            positive_labels=self.positive_labels,
            negative_labels=self.negative_labels,
            dense=tuple(
                column
                for group in dense
                for name in self._names(group, "I", 13)
                for column in group.spelt_out(name)
            ),
            sparse=_shared((*self._categorical_columns(), *self._cross_columns())),
            columns=columns,
            delimiter=self.delimiter,
            quoted=self.quoted,
            skip_lines=self.skip_lines,
            missing=self.missing,
            decimal_mark=self.decimal_mark,
            encoding=codecs.lookup(self.encoding).name,
            label_columns=tuple(label.spelt_out() for label in self.labels),
            weight=self.weight,
            group=self.group,
            keep_negatives=self.keep_negatives,
            time=self.time,
            time_unit=self.time_unit,
            time_format=self.time_format,
            side_tables=self.side_tables,
            history=self.history,
            catalogue=self.catalogue,
        )
        schema = events.with_histories(schema)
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

    def _unseen_rate(self, group: Categorical | Cross) -> float:
        if group.encoding in (None, "vocabulary"):
            return self.unseen_rate if group.unseen_rate is None else group.unseen_rate
        if group.unseen_rate:
            raise InputError(f"unseen_rate needs a vocabulary, not encoding {group.encoding!r}.")
        return 0.0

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
                for part in group.time_parts:
                    yield SparseColumn(
                        f"{name}_{part}",
                        "identity",
                        _TIME_PARTS[part] + 1,
                        *self._limits(group),
                        column=name,
                        time_part=part,
                    )
                if edges or group.time_parts:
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
                    keep=group.keep,
                    unseen_rate=self._unseen_rate(group),
                )

    def _cross_columns(self) -> Iterator[SparseColumn]:
        for cross in self.crosses:
            yield SparseColumn(
                "_".join(cross.columns),
                cross.encoding,
                cross.vocabulary_size,
                *self._limits(cross),
                crossed=cross.columns,
                unseen_rate=self._unseen_rate(cross),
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
    outputs = [each.name for kind in (schema.labels, schema.dense, schema.sparse) for each in kind]
    joined = [name for table in schema.side_tables for name in table.columns]
    for name in joined:
        if name not in schema.feature_columns:
            raise InputError(
                f"data.side_tables has the column {name!r}, which no dense or categorical group "
                f"uses. {suggest(name, schema.feature_columns)}"
            )
    for table in schema.side_tables:
        if table.skip_lines < 0:
            raise InputError(f"Side table {table.data} has skip_lines below 0.")
        if not table.columns or table.key in table.columns:
            raise InputError(f"Side table {table.data} needs columns, which leave out its key.")
        for column in schema.sparse:
            if column.weights and (column.column in table.columns) != (
                column.weights.removesuffix(WEIGHTS) in table.columns
            ):
                raise InputError(f"{column.column!r} and its weights must come from one table.")
    labels = {label.column for label in schema.labels}
    others = [name for name in schema.training_columns if name not in labels]
    for names in (outputs, schema.columns, (*labels, *others, *schema.inputs, *joined)):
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
    for name in (*schema.of_log.training_columns, *schema.of_log.inputs):
        if schema.columns and name.removesuffix(WEIGHTS) not in schema.columns:
            raise InputError(f"data.columns lacks {name!r}. {suggest(name, schema.columns)}")
