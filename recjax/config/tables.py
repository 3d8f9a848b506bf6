"""The `[embeddings]` table, and the feature specs that it describes."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from recjax.config.optimizers import OptimizerConfig, TableOptimizerConfig
from recjax.config.schedule import ScheduleConfig
from recjax.data.columns.schema import SparseColumn
from recjax.embeddings.rules import SGD
from recjax.embeddings.specs import Combiner, Eviction, FeatureSpec, TableKind, TableSpec, tables_of
from recjax.errors import InputError, suggest
from recjax.sharding.plan import TableDtype
from recjax.tasks.task import WIDE, DataSpec, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableConfig:
    """Settings for one table, or for the wide ones, that replace those of `[embeddings]`.

    Attributes:
        dim: Replaces `embeddings.dim`.
        combiner: Replaces `embeddings.combiner`.
        init_scale: Replaces `embeddings.init_scale`.
        optimizer: Replaces `embeddings.optimizer`.
        initial_rows: Replaces `embeddings.initial_rows`.
        admit_after: Replaces `embeddings.admit_after`.
        expire_after: Replaces `embeddings.expire_after`.
        max_rows: Replaces `embeddings.max_rows`.
        eviction: Replaces `embeddings.eviction`.
        frozen: Whether training leaves its rows as they start.
        init_from: A file, folder or glob whose rows hold a key and the vector that it starts with.
        init_columns: The names of those two columns.
    """

    dim: PositiveInt | None = None
    combiner: Combiner | None = None
    init_scale: NonNegativeFloat | None = None
    optimizer: TableOptimizerConfig | None = None
    initial_rows: PositiveInt | None = None
    admit_after: PositiveInt | None = None
    expire_after: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    eviction: Eviction | None = None
    frozen: bool | None = None
    init_from: str | None = None
    init_columns: tuple[str, str] = ("key", "vector")

    def __post_init__(self) -> None:
        if self.frozen and self.optimizer:
            raise InputError("A frozen table has no optimizer. Remove one of the two.")
        if not self.init_from and self.init_columns != TableConfig.init_columns:
            raise InputError("init_columns names the columns of init_from; set that too.")


@dataclasses.dataclass(frozen=True, kw_only=True)
class FeatureConfig:
    """Settings for one feature, which may share its table with others.

    Attributes:
        combiner: `none` gives the model the bag as a sequence of vectors.
    """

    combiner: Combiner | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingsConfig:
    """The settings of all tables.

    A feature's table has the feature's name, unless it is shared. Its wide weights are in the table
    `<table>:wide`.

    Attributes:
        dim: The width of a row.
        combiner: How a bag's vectors are pooled; `none` keeps them as a sequence.
        init_scale: Rows start uniform within this distance of 0: by default `sqrt(1 / rows)`, or
            0.01 in a hash table.
        dtype: Of the rows. `bfloat16` halves their bytes in memory and in checkpoints, and rounds
            each update stochastically. Sums and optimizer state stay `float32`.
        optimizer: By default the run's `[optimizer]`.
        kernel: The code that looks rows up and updates them.
        kind: `hash` keeps every feature's raw keys. A feature with raw keys has a hash table.
        initial_rows: The room that a hash table starts with; by default the stated vocabulary size.
        admit_after: A hash table gives a key a row once training has seen it this often; by default
            the feature's `frequency_threshold`.
        expire_after: A hash table forgets a key that this many steps in a row have not seen.
        max_rows: The most keys of a hash table; by default the feature's `max_vocabulary_size`.
        eviction: Whether `max_rows` forgets the least recently seen keys, which is the default, or
            the least often seen.
        cache_fraction: Below 1, large tables are kept on the host, and the devices cache this share
            of their rows. `auto` takes the largest of 1, 1/2, 1/4 and so on that fits.
        offload_dir: Keeps offloaded rows on disk there, not in memory.
        wide: Settings for all wide tables. Unless they say otherwise, such a table has one column
            for each label and starts at 0.
        tables: Settings for single tables, by name.
        features: Settings for single features, by name.
    """

    dim: PositiveInt = 16
    combiner: Combiner = "sum"
    init_scale: NonNegativeFloat | None = None
    dtype: TableDtype = "float32"
    optimizer: TableOptimizerConfig | None = None
    kernel: Literal["auto", "xla", "cpu", "pallas_tpu", "pallas_gpu"] = "auto"
    kind: TableKind = "static"
    initial_rows: PositiveInt | None = None
    admit_after: PositiveInt | None = None
    expire_after: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    eviction: Eviction | None = None
    cache_fraction: Annotated[float, Field(gt=0, le=1)] | Literal["auto"] = 1.0
    offload_dir: str | None = None
    wide: TableConfig = TableConfig()
    tables: Mapping[str, TableConfig] = dataclasses.field(default_factory=dict, hash=False)
    features: Mapping[str, FeatureConfig] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if self.wide.init_from:
            raise InputError("init_from is for one table: set it in embeddings.tables.")
        if "://" in (self.offload_dir or ""):
            raise InputError("embeddings.offload_dir must be a folder on a local disk.")
        if self.offload_dir is not None and self.cache_fraction == 1:
            raise InputError("embeddings.offload_dir needs an embeddings.cache_fraction below 1.")

    @property
    def raw_keys(self) -> bool:
        """What to give `prepare`."""
        return self.kind == "hash"


_HASH_KEYS = ("initial_rows", "admit_after", "expire_after", "max_rows", "eviction")
_DEFAULT_INITIAL_ROWS = 2**14


def feature_specs(
    config: EmbeddingsConfig,
    task: Task,
    data: DataSpec,
    *,
    columns: Sequence[SparseColumn],
    optimizer: OptimizerConfig,
    schedule: ScheduleConfig,
) -> list[FeatureSpec]:
    """Returns the task's lookups, with the tables that the config describes."""
    # The first of the features that share a table decides its form.
    column_of = {data.features[c.name].table or c.name: c for c in reversed(columns)}
    wide_defaults = TableConfig(dim=len(data.labels), init_scale=0.0)

    @functools.cache
    def spec(name: str) -> FeatureSpec:
        source = name if name in data.features else name.removesuffix(WIDE)
        if source not in data.features:
            raise InputError(
                f"{type(task).__name__} asks for the feature {source!r}, which [data] does not "
                f"have. {suggest(source, data.features)}"
            )
        feature, suffix = data.features[source], name.removeprefix(source)
        table_name = feature.table or source
        settings = vars(TableConfig()) | vars(config)
        for layer in (
            *((wide_defaults, config.wide) if suffix else ()),
            config.tables.get(table_name + suffix, TableConfig()),
            config.features.get(name, FeatureConfig()),
        ):
            settings |= {key: value for key, value in vars(layer).items() if value is not None}
        form: dict[str, Any] = {"vocabulary_size": feature.vocabulary_size}
        if config.raw_keys or feature.vocabulary_size is None:
            form = _hash_fields(settings, column_of[table_name])
        table = TableSpec(
            table_name + suffix,
            **form,
            embedding_dim=settings["dim"],
            optimizer=SGD(0) if settings["frozen"] else rule(settings["optimizer"] or optimizer),
            init_scale=settings["init_scale"],
            dtype=config.dtype,
        )
        return FeatureSpec(
            name, table, combiner=settings["combiner"], bag_size=feature.bag_size, ids_from=source
        )

    rule = functools.cache(lambda settings: settings.row_rule(schedule))
    features = list(task.features(data, spec))
    tables = tables_of(features)
    wide = [table for name, table in tables.items() if name.endswith(WIDE)]
    if config.wide != TableConfig() and not wide:
        raise InputError("embeddings.wide is set, but the model has no wide features.")
    _check_names("embeddings.tables", list(config.tables), list(tables))
    _check_names("embeddings.features", list(config.features), [each.name for each in features])
    _check_hash_keys("embeddings", config, tables.values())
    _check_hash_keys("embeddings.wide", config.wide, wide)
    for name, settings in config.tables.items():
        _check_hash_keys(f"embeddings.tables.{name}", settings, [tables[name]])
    return features


def _hash_fields(settings: Mapping[str, Any], column: SparseColumn) -> dict[str, Any]:
    """What would have shaped a feature's vocabulary shapes its hash table, by default."""
    max_rows = settings["max_rows"] or column.max_vocabulary_size
    expected = min(column.vocabulary_size or _DEFAULT_INITIAL_ROWS, max_rows or 2**31)
    return {
        "kind": "hash",
        "vocabulary_size": settings["initial_rows"] or expected,
        "admit_after": settings["admit_after"] or column.frequency_threshold,
        "expire_after": settings["expire_after"],
        "max_rows": max_rows,
        "eviction": settings["eviction"] or "lru",
    }


def _check_hash_keys(
    prefix: str, settings: EmbeddingsConfig | TableConfig, tables: Iterable[TableSpec]
) -> None:
    given = [key for key in _HASH_KEYS if getattr(settings, key) is not None]
    if given and all(table.kind == "static" for table in tables):
        raise InputError(
            f'{prefix}.{given[0]} is for hash tables. Set embeddings.kind = "hash", or give '
            'single features encoding = "raw".'
        )


def _check_names(key: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"{key} names {name!r}, which does not exist. {suggest(name, known)}")
