"""Tables, and the features that look them up."""

import contextlib
import dataclasses
import math
import numbers
import operator
from collections.abc import Collection
from typing import Literal, get_args

import jax.numpy as jnp

from recjax.embeddings.rule_check import check_rule
from recjax.embeddings.rules import RowRule
from recjax.errors import InputError, suggest
from recjax.sharding.plan import TableDtype

Combiner = Literal["sum", "mean", "sqrtn", "none"]
TableKind = Literal["static", "hash"]
Eviction = Literal["lru", "lfu"]

_HASH_INIT_SCALE = 0.01


def _normalise(spec: "TableSpec | FeatureSpec", *sizes: str) -> None:
    """Checks a spec's name, and makes plain integers of sizes such as `1e6` or `ids.max() + 1`."""
    kind = type(spec).__name__
    if not isinstance(spec.name, str):
        raise InputError(f"The first argument of a {kind} is its name; got {spec.name!r}.")
    for key in sizes:
        value = getattr(spec, key)
        is_whole = isinstance(value, float) and value.is_integer()
        try:
            object.__setattr__(spec, key, int(value) if is_whole else operator.index(value))
        except TypeError as error:
            raise InputError(
                f"{kind} {spec.name!r} has {key} {value!r}; use an integer."
            ) from error


@dataclasses.dataclass(frozen=True)
class TableSpec:
    """An embedding table.

    Attributes:
        name: Unique. Initial values and checkpoints go by it.
        vocabulary_size: Its number of rows; ids run from 0 to one less. A hash table takes any
            `int64` key, and starts with room for this many.
        embedding_dim: Its number of columns.
        optimizer: The rule that updates its rows.
        init_scale: Rows start uniform within this distance of 0; by default
            `sqrt(1 / vocabulary_size)`, as in DLRM and TorchRec, and for a hash table 0.01.
        dtype: Of its rows. `bfloat16` takes half the memory, and each update is then rounded
            stochastically. Activations, sums and optimizer state are `float32` either way.
        kind: A `hash` table gives each key a row of its own as it appears, and needs a `Pipeline`.
            A key that has no row counts as `NO_ID`. The remaining fields are for hash tables.
        admit_after: A key gets its row in the step in which training has seen it this often.
        expire_after: A key is forgotten once this many steps in a row have not seen it.
        max_rows: Beyond this many rows, keys that the step does not use are forgotten.
        eviction: Which keys those are: the least recently or the least frequently seen.
    """

    name: str
    vocabulary_size: int
    embedding_dim: int
    _: dataclasses.KW_ONLY
    optimizer: RowRule
    init_scale: float | None = None
    dtype: TableDtype = "float32"
    kind: TableKind = "static"
    admit_after: int = 1
    expire_after: int | None = None
    max_rows: int | None = None
    eviction: Eviction = "lru"

    def __post_init__(self) -> None:
        _normalise(self, "vocabulary_size", "embedding_dim")
        if not 1 <= self.vocabulary_size < 2**31 or self.embedding_dim < 1:
            raise InputError(
                f"Table {self.name!r} is {self.vocabulary_size} x {self.embedding_dim}; it needs "
                "from 1 to 2**31 - 1 rows and at least 1 column."
            )
        if not isinstance(self.optimizer, RowRule):
            found = self.optimizer if isinstance(self.optimizer, type) else type(self.optimizer)
            raise InputError(
                f"Table {self.name!r} needs a row optimizer with its learning rate, such as "
                f"recjax.Adagrad(0.05), not {found.__name__}. The rate can be an Optax schedule."
            )
        check_rule(self.optimizer, self.embedding_dim)
        if self.init_scale is not None and not 0 <= self.init_scale < math.inf:
            raise InputError(
                f"Table {self.name!r} has init_scale {self.init_scale}; use 0 or more."
            )
        if not isinstance(self.dtype, str):
            with contextlib.suppress(TypeError, ValueError):
                object.__setattr__(self, "dtype", jnp.dtype(self.dtype).name)
        for key, kind in ("dtype", TableDtype), ("kind", TableKind), ("eviction", Eviction):
            if (value := getattr(self, key)) not in (choices := get_args(kind)):
                raise InputError(
                    f"Table {self.name!r} has the unknown {key} {value!r}. "
                    + suggest(str(value), choices)
                )
        self._check_hash_fields()

    def _check_hash_fields(self) -> None:
        for key, default in ("admit_after", 1), ("expire_after", None), ("max_rows", None):
            if (value := getattr(self, key)) == default:
                continue
            if self.kind == "static":
                raise InputError(f"Table {self.name!r} has {key}, which needs kind 'hash'.")
            if not isinstance(value, numbers.Integral) or not 1 <= int(value) < 2**31:
                raise InputError(
                    f"Table {self.name!r} has {key} {value}; use an integer from 1 to 2**31 - 1."
                )
        if self.eviction != "lru" and self.max_rows is None:
            raise InputError(f"Table {self.name!r} has an eviction policy, which needs max_rows.")

    @property
    def scale(self) -> float:
        """`init_scale`, or its default."""
        if self.init_scale is not None:
            return self.init_scale
        return _HASH_INIT_SCALE if self.kind == "hash" else self.vocabulary_size**-0.5


@dataclasses.dataclass(frozen=True)
class FeatureSpec:
    """One lookup in a table. Features may share a table, and may share their ids.

    Attributes:
        name: Unique; the key of its activations.
        table: What it looks up.
        combiner: How a bag's rows `e`, with weights `w`, become one vector: `sum` is `sum(w * e)`,
            `mean` divides that by `sum(w)` and `sqrtn` by `sqrt(sum(w**2))`. An empty bag gives 0.
            `none` keeps each `w * e`, as `float32[batch, bag, dim]` with zeros for padding.
        bag_size: The ids per sample to plan for. Batches with another number work too.
        ids_from: The key of its ids in a batch; by default `name`.
        drawn: Whether its ids are drawn, as negatives are, and not observed. They then admit no key
            to a hash table and keep none from expiring, and a batch's padding rows may hold some.
    """

    name: str
    table: TableSpec
    _: dataclasses.KW_ONLY
    combiner: Combiner = "sum"
    bag_size: int = 1
    ids_from: str | None = None
    drawn: bool = False

    def __post_init__(self) -> None:
        _normalise(self, "bag_size")
        if not isinstance(self.table, TableSpec):
            raise InputError(f"Feature {self.name!r} needs a TableSpec, not {self.table!r}.")
        if self.combiner not in get_args(Combiner):
            raise InputError(
                f"Feature {self.name!r} has the unknown combiner {self.combiner!r}. "
                + suggest(str(self.combiner), get_args(Combiner))
            )
        if self.bag_size < 1:
            raise InputError(f"Feature {self.name!r} has bag_size {self.bag_size}; use 1 or more.")

    @property
    def ids_key(self) -> str:
        """`ids_from`, or its default."""
        return self.ids_from or self.name

    @property
    def slots_key(self) -> str:
        """The key of its ids in a batch from a `Pipeline`, if its table is hashed or offloaded."""
        return f"{self.name}:slots"

    def bag_sizes(self, num_ids: int) -> tuple[int, ...]:
        """Returns how many of a sample's `num_ids` ids go into each vector that it gets."""
        return (1,) * num_ids if self.combiner == "none" else (num_ids,)


def tables_of(features: Collection[FeatureSpec]) -> dict[str, TableSpec]:
    """Returns the tables of `features` by name, in order of first use."""
    if not isinstance(features, Collection) or not all(
        isinstance(f, FeatureSpec) for f in features
    ):
        raise InputError("The features must be a list of FeatureSpecs, each with its table.")
    if not features:
        raise InputError("There are no features; give at least one.")
    tables: dict[str, TableSpec] = {}
    names: set[str] = set()
    for feature in features:
        if feature.name in names:
            raise InputError(f"Two features are named {feature.name!r}; rename one.")
        names.add(feature.name)
        if tables.setdefault(feature.table.name, feature.table) != feature.table:
            raise InputError(
                f"Two different tables are named {feature.table.name!r}. Rename one, or give the "
                "features the same TableSpec to share it."
            )
    return tables
