"""The NNX module that holds embedding tables and looks them up."""

import dataclasses
import os
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from numpy.typing import ArrayLike

from recjax.embeddings import access, pooling
from recjax.embeddings.dynamic import batch_keys
from recjax.embeddings.dynamic.tables import DynamicTables
from recjax.embeddings.gradient_guard import refuse_table_gradients, refuse_weight_gradients
from recjax.embeddings.gradients import RowGradients
from recjax.embeddings.kernels.interface import Kernel, Workload
from recjax.embeddings.kernels.selection import select_kernel
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.planning import check_plan, device_features, needs_packing, plan_tables
from recjax.embeddings.route import Route, activation_shape, join_by_stack, split_by_feature
from recjax.embeddings.specs import FeatureSpec, TableSpec, tables_of
from recjax.embeddings.stacked import StackedTables
from recjax.embeddings.storage import Storage
from recjax.errors import InputError, suggest
from recjax.sharding.estimate import check_fit, create_exchange
from recjax.sharding.mesh import create_mesh
from recjax.sharding.plan import Piece, Plan, Stack

_DEFAULT_LOCAL_BATCH_SIZE = 1024


class Table(nnx.Variable):
    """Embedding rows. It is not an `nnx.Param`, so dense optimizers and `nnx.grad` pass it by."""


class EmbeddingCollection(nnx.Module):
    """Embedding tables, created on their shards and looked up together.

    Differentiate the loss with respect to the activations, and hand those gradients to a
    `RowOptimizer`. Donate the collection to the step, so that its tables are updated in place.

    With hash or offloaded tables, batches must come through a `Pipeline`. Those tables live partly
    on the host, so such a collection cannot be copied, and its `plan` and `stacks` change as they
    grow.

    Args:
        features: What to look up, in which tables.
        seed: With a table's name and a row's id, it decides the row's initial value.
        plan: From `plan_tables`; by default `auto`, for 1024 samples a device.
        devices: By default all devices of every host.
        kernel: `auto`, `xla`, `cpu`, `pallas_tpu` or `pallas_gpu`.
        packed: Whether rows are packed into 128 lanes; by default where the platform needs it.
        abstract: Describe the tables as `jax.ShapeDtypeStruct`s and allocate nothing.
        offload_dir: Keeps offloaded rows in a memory-mapped file in this folder, not in memory.

    Attributes:
        features: As given.
        plan: Where the tables are; print it.
        mesh: The devices, as `data` x `model`. A step that uses a mesh must use this one.

    Raises:
        InputError: If the plan does not suit the features or devices, or does not fit.
    """

    def __init__(
        self,
        features: Sequence[FeatureSpec],
        *,
        seed: int = 0,
        plan: Plan | None = None,
        devices: Sequence[jax.Device] | None = None,
        kernel: str | Kernel = "auto",
        packed: bool | None = None,
        abstract: bool = False,
        offload_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        if not isinstance(seed, int | np.integer):
            raise InputError(f"The seed must be an integer; got {type(seed).__name__}.")
        devices = list(create_mesh(devices).devices.flat)
        batch_size = _DEFAULT_LOCAL_BATCH_SIZE * len(devices)
        plan = plan or plan_tables(features, batch_size=batch_size, target=devices)
        check_plan(plan, features)
        if plan.hardware.num_devices != len(devices):
            raise InputError(
                f"The plan is for {plan.hardware.num_devices} device(s), but there are "
                f"{len(devices)}."
            )
        if not abstract:
            check_fit(plan)
        self.features = tuple(features)
        self.seed = seed
        self.plan = plan
        self._device_features = device_features(features, plan)
        self.mesh = create_mesh(devices, model_parallel=plan.model_size)
        if packed is None:  # The plan may have been made on, or for, another kind of machine.
            packed = needs_packing(plan.hardware.platform) or needs_packing(devices[0].platform)
        self.stacks = tuple(self._bind(stack, kernel, packed) for stack in plan.stacks)
        specs = tables_of(self._device_features)
        self.tables = nnx.List(
            Table(s.storage.abstract() if abstract else s.storage.initial(specs, seed))
            for s in self.stacks
        )
        # `nnx.grad` differentiates with respect to parameters only, so it takes one to notice it.
        self.gradient_guard = nnx.Param(jnp.zeros((), jnp.float32))
        self.dynamic = DynamicTables(self, offload_dir) if self.dynamic_stacks else None
        if self.dynamic and not abstract:
            self.dynamic.allocate()

    @property
    def dynamic_stacks(self) -> frozenset[int]:
        """The indices of the stacks that are pools of slots."""
        return frozenset(i for i, s in enumerate(self.plan.stacks) if s.pieces[0].table.members)

    @property
    def dynamic_tables(self) -> frozenset[str]:
        """The names of the hash and offloaded tables."""
        return frozenset(name for each in self.plan.placements for name in each.table.members)

    def grow_pool(self, index: int, num_rows: int) -> None:
        """Describes a stack as a pool of `num_rows` slots. `DynamicTables` resizes its arrays."""
        stacked = self.stacks[index]
        old = stacked.storage.stack.pieces[0].table
        new = dataclasses.replace(old, num_rows=num_rows)
        placements = tuple(
            dataclasses.replace(each, table=new) if each.table == old else each
            for each in self.plan.placements
        )
        plan = dataclasses.replace(self.plan, placements=placements)
        check_fit(
            plan,
            f"Table {old.members[0]!r} and those stored with it have outgrown {old.num_rows} "
            "slots. Bound them with max_rows, admit_after or expire_after, or lower "
            "cache_fraction.",
        )
        self.plan, self._device_features = plan, device_features(self.features, plan)
        grown = self._bind(plan.stacks[index], stacked.kernel, stacked.storage.layout.packed)
        self.stacks = (*self.stacks[:index], grown, *self.stacks[index + 1 :])

    def _bind(self, stack: Stack, kernel: str | Kernel, packed: bool) -> StackedTables:
        uses = [
            (feature, index)
            for feature in self._device_features
            for index, piece in enumerate(stack.pieces)
            if piece.table.name == feature.table.name
        ]
        # Kernels handle a run of equally long bags in one piece of code.
        uses.sort(key=lambda use: use[0].bag_sizes(use[0].bag_size)[0])
        rule, layout = uses[0][0].table.optimizer, RowLayout(stack.width, packed, stack.dtype)
        bags = tuple(
            (i, size) for feature, i in uses for size in feature.bag_sizes(feature.bag_size)
        )
        owner_shape = create_exchange(self.plan, stack, bags).owner_shape
        workload = Workload(rule, layout, stack.rows_per_shard, *owner_shape)
        chosen = select_kernel(kernel, workload, self.mesh)
        storage = Storage(stack, layout, self.mesh, huge_pages=chosen.name == "cpu")
        return StackedTables(self.plan, storage, workload, chosen, tuple(uses), self.seed)

    def __call__(self, ids: pooling.Ids) -> tuple[dict[str, jax.Array], Route]:
        """Looks up a batch.

        Args:
            ids: For each feature, `int32[batch]`, `int32[batch, bag]` or `Bags`. An id outside its
                table raises; inside `jit`, which cannot, it makes that sample's activations NaN.

        Returns:
            For each feature `float32[batch, dim]`, or `[batch, bag, dim]` if it is not pooled; and
            the route that the update needs.
        """
        _check_is_mapping(ids)
        for feature, seen in zip(self.features, self._device_features, strict=True):
            if seen.table.name != feature.table.name and seen.ids_key not in ids:
                raise InputError(
                    f"Table {feature.table.name!r} is a hash table or is offloaded, so the host "
                    "must map its keys first. Run the step through recjax.Pipeline."
                )
        if all(_is_on_this_host(leaf) for leaf in jax.tree.leaves(ids)):
            pooling.check_ids(self._device_features, ids)
        bags = pooling.feature_bags(self._device_features, ids)
        batch_size = len(bags[self.features[0].name].ids)
        num_ids = {name: each.ids.shape[1] for name, each in bags.items()}
        exchanges = tuple(stack.exchange(num_ids, batch_size) for stack in self.stacks)
        tables = [table.get_value() for table in self.tables]
        refuse_table_gradients((self.gradient_guard.get_value(), tables))
        refuse_weight_gradients([each.weights for each in bags.values()])
        vectors, residuals = zip(
            *(s.lookup(e, t, bags) for s, e, t in zip(self.stacks, exchanges, tables, strict=True)),
            strict=True,
        )
        shapes = tuple((f.name, activation_shape(f, bags[f.name].ids.shape)) for f in self.features)
        route = Route(residuals, exchanges, shapes)
        return split_by_feature(route, self.stacks, vectors), route

    def check_ids(self, ids: pooling.Ids) -> None:
        """Raises `InputError`, naming feature, value and limit, for an id outside its table.

        Call it on the host's arrays before a compiled step, which narrows `int64` without a word.
        """
        _check_is_mapping(ids)
        batch_keys.check_ids(self.features, ids)

    def row_gradients(
        self, route: Route, activation_grads: Mapping[str, jax.Array]
    ) -> RowGradients:
        """Turns the gradients of a lookup's activations into those of the rows that it read."""
        grads = join_by_stack(route, self.stacks, activation_grads)
        parts = zip(self.stacks, route.exchanges, route.residuals, grads, strict=True)
        sums = tuple(stack.partial_sums(exchange, t, g) for stack, exchange, t, g in parts)
        return RowGradients(sums, self.stacks, route.exchanges)

    def read_rows(self, table: str, ids: ArrayLike | None = None) -> np.ndarray:
        """Returns `float32[n, dim]` rows, by default those of all `keys`. Call it on every host.

        A key that has no row in a hash table reads as zeros.
        """
        return self._array(table).read(ids)

    def write_rows(self, table: str, rows: ArrayLike, ids: ArrayLike | None = None) -> None:
        """Sets the `[n, dim]` rows at distinct `ids`, by default all. Call it on every host.

        A hash table admits the keys that it lacks. A `bfloat16` table rounds to the nearest.
        """
        self._array(table).write(rows, ids)

    def stream_rows(self, table: str) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Yields a table's `keys` and `float32[n, dim]` rows in chunks. Call it on every host."""
        return self._array(table).stream()

    def keys(self, table: str) -> np.ndarray:
        """Returns the ascending `int64` ids or keys that have a row. Call it on every host."""
        return self._array(table).keys()

    def num_rows(self, table: str) -> int:
        """Returns the number of a table's `keys`. Call it on every host."""
        spec = self.table_spec(table)
        return len(self.keys(table)) if spec.kind == "hash" else spec.vocabulary_size

    def table_spec(self, name: str) -> TableSpec:
        """Returns the table called `name`."""
        for feature in self.features:
            if feature.table.name == name:
                return feature.table
        raise InputError(
            f"There is no table {name!r}. {suggest(str(name), tables_of(self.features))}"
        )

    def pieces(self, table: str) -> Iterator[tuple[int, Piece]]:
        """Yields each column piece of a resident static table, after the index of its stack."""
        for index, stack in enumerate(self.plan.stacks):
            yield from ((index, piece) for piece in stack.pieces if piece.table.name == table)

    def _array(self, table: str) -> access.TableArray:
        holdings = [(self.stacks[i].storage, self.tables[i], p) for i, p in self.pieces(table)]
        return access.TableArray(self.table_spec(table), None, holdings, self.dynamic)


def _is_on_this_host(array: Any) -> bool:
    return not isinstance(array, jax.core.Tracer) and getattr(array, "is_fully_addressable", True)


def _check_is_mapping(ids: object) -> None:
    if not isinstance(ids, Mapping):
        raise InputError(
            f"Give a dict of ids by feature, like batch.ids, not {type(ids).__name__}."
        )
