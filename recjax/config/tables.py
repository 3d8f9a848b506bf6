"""The `[embeddings]` table, and the feature specs that it describes."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from recjax.config.optimizers import OptimizerConfig, TableOptimizerConfig
from recjax.config.schedule import ScheduleConfig
from recjax.data import DataConfig, Feature
from recjax.data.schema import SparseColumn
from recjax.embeddings.specs import Eviction, FeatureSpec, TableKind, TableSpec
from recjax.errors import InputError, suggest
from recjax.tasks.model_config import ModelConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableConfig:
    """Settings for one table, or for the wide ones, that replace those of `[embeddings]`."""

    dim: PositiveInt | None = None
    combiner: Literal["sum", "mean", "sqrtn"] | None = None
    init_scale: NonNegativeFloat | None = None
    optimizer: TableOptimizerConfig | None = None
    initial_rows: PositiveInt | None = None
    admit_after: PositiveInt | None = None
    expire_after: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    eviction: Eviction | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class EmbeddingsConfig:
    """Each feature has a table of its own name; its wide weights are the table `<name>:wide`.

    Attributes:
        optimizer: By default the run's `[optimizer]`.
        kind: `hash` keeps every feature's raw keys. A feature with raw keys has a hash table.
        initial_rows: The room that a hash table starts with; by default the stated vocabulary size.
        admit_after: As in `TableSpec`, like the next three; by default the frequency threshold.
        max_rows: By default the feature's `max_vocabulary_size`.
        cache_fraction: As in `plan_tables`.
        offload_dir: Keeps offloaded rows on disk there, not in memory.
        wide: For all wide tables, which have width 1 and start at 0 unless stated.
        tables: For single tables, by name.
    """

    dim: PositiveInt = 16
    combiner: Literal["sum", "mean", "sqrtn"] = "sum"
    init_scale: NonNegativeFloat | None = None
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

    def __post_init__(self) -> None:
        if "://" in (self.offload_dir or ""):
            raise InputError("embeddings.offload_dir must be a folder on a local disk.")
        if self.offload_dir is not None and self.cache_fraction == 1:
            raise InputError("embeddings.offload_dir needs an embeddings.cache_fraction below 1.")

    @property
    def raw_keys(self) -> bool:
        """What to give `prepare`."""
        return self.kind == "hash"


_WIDE_DEFAULTS = TableConfig(dim=1, init_scale=0.0)
_HASH_KEYS = ("initial_rows", "admit_after", "expire_after", "max_rows", "eviction")
_DEFAULT_INITIAL_ROWS = 2**14


def feature_specs(
    config: EmbeddingsConfig,
    features: Sequence[Feature],
    *,
    model: ModelConfig,
    data: DataConfig,
    optimizer: OptimizerConfig,
    schedule: ScheduleConfig,
) -> tuple[list[FeatureSpec], list[FeatureSpec]]:
    """Returns the specs of the deep features and of the wide ones."""

    def spec(name: str, feature: Feature, *layers: TableConfig) -> FeatureSpec:
        settings = {f.name: getattr(config, f.name) for f in dataclasses.fields(TableConfig)}
        for layer in (*layers, config.tables.get(name, TableConfig())):
            settings |= {key: value for key, value in vars(layer).items() if value is not None}
        form: dict[str, Any] = {"vocabulary_size": feature.vocabulary_size}
        if config.raw_keys or feature.vocabulary_size is None:
            form = _hash_fields(settings, columns[feature.name])
        table = TableSpec(
            name,
            **form,
            embedding_dim=settings["dim"],
            optimizer=(settings["optimizer"] or optimizer).row_rule(schedule),
            init_scale=settings["init_scale"],
        )
        return FeatureSpec(
            name,
            table,
            combiner=settings["combiner"],
            bag_size=feature.bag_size,
            ids_from=feature.name,
        )

    by_name = {feature.name: feature for feature in features}
    columns = {column.name: column for column in data.schema().sparse}
    deep_names, wide_names = _deep_and_wide(model, list(by_name), data.cross_names)
    if config.wide != TableConfig() and not wide_names:
        raise InputError("embeddings.wide is set, but the model has no wide features.")
    deep = [spec(name, by_name[name]) for name in deep_names]
    wide = [spec(f"{name}:wide", by_name[name], _WIDE_DEFAULTS, config.wide) for name in wide_names]
    _check_names("embeddings.tables", list(config.tables), [each.name for each in deep + wide])
    _check_hash_keys("embeddings", config, deep + wide)
    _check_hash_keys("embeddings.wide", config.wide, wide)
    for each in deep + wide:
        settings = config.tables.get(each.name, TableConfig())
        _check_hash_keys(f"embeddings.tables.{each.name}", settings, [each])
    return deep, wide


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
    prefix: str, settings: EmbeddingsConfig | TableConfig, features: Sequence[FeatureSpec]
) -> None:
    given = [key for key in _HASH_KEYS if getattr(settings, key) is not None]
    if given and all(feature.table.kind == "static" for feature in features):
        raise InputError(
            f'{prefix}.{given[0]} is for hash tables. Set embeddings.kind = "hash", or give '
            'single features encoding = "raw".'
        )


def _deep_and_wide(
    model: ModelConfig, names: list[str], crosses: Sequence[str]
) -> tuple[Sequence[str], Sequence[str]]:
    if model.kind != "wide_deep":
        return names, []

    def chosen(key: str, default: Sequence[str]) -> Sequence[str]:
        value = getattr(model, key)
        selection = default if value is None else names if value == "all" else value
        _check_names(f"model.{key}", selection, names)
        return selection

    return chosen("deep", [name for name in names if name not in crosses]), chosen("wide", crosses)


def _check_names(key: str, given: Sequence[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            raise InputError(f"{key} names {name!r}, which does not exist. {suggest(name, known)}")
