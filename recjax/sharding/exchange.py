"""What the exchanges have in common.

An exchange takes ids to the rows of one stack and brings vectors back, and later takes gradients to
the rows' owners. Its methods run inside `shard_map`, so every array here is one device's.
"""

import abc
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from recjax.sharding.distinct import find_distinct
from recjax.sharding.mesh import MODEL
from recjax.sharding.plan import Piece, Stack, WireDtype

Carry = TypeVar("Carry")
Residuals = Any
"""The arrays that an exchange keeps from a lookup to send the gradients the same way."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class BagGradients:
    """Gradients as kernels take them: row `ids[b, k]` gets its bag's times `weights[b, k]`.

    Attributes:
        ids: `int32[batch, sum(bag_sizes)]`, rows of one shard; -1 is skipped.
        weights: `float32[batch, sum(bag_sizes)]`.
        grads: `float32[batch, len(bag_sizes), width]`.
    """

    ids: jax.Array
    weights: jax.Array
    grads: jax.Array
    bag_sizes: tuple[int, ...] = dataclasses.field(metadata={"static": True})

    @staticmethod
    def of_rows(ids: jax.Array, grads: jax.Array) -> "BagGradients":
        """Wraps one `float32[n, width]` gradient for each of `int32[n]` ids."""
        weights = jnp.ones((len(ids), 1), jnp.float32)
        return BagGradients(ids[:, None], weights, grads[:, None], (1,))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PartialSums:
    """One device's share of the gradients of a stack, by row.

    Attributes:
        shards: `int32[n]`, the position that owns each row.
        rows: `int32[n]`, the row within that shard; -1 is padding.
        sums: `float32[n, width]`.
    """

    shards: jax.Array
    rows: jax.Array
    sums: jax.Array


class RowOps(Protocol):
    """The arithmetic on rows, which exchanges leave to a kernel."""

    def lookup(
        self, shard: jax.Array, ids: jax.Array, weights: jax.Array, bag_sizes: tuple[int, ...]
    ) -> jax.Array:
        """Returns `float32[batch, len(bag_sizes), width]`, pooled from a stored shard."""

    def store(self, rows: jax.Array) -> jax.Array:
        """Returns `[n, width]` rows in the form and dtype of a shard."""

    def sum_by_row(self, gradients: BagGradients, num_rows: int) -> jax.Array:
        """Returns `float32[num_rows, width]`, each row's sum of gradients."""


@dataclasses.dataclass(frozen=True)
class Costs:
    """What one step of an exchange asks of each device, if it takes one round.

    Attributes:
        exchange_bytes: The sizes of its collectives' results, added up.
        temporary_bytes: Its buffers at their peak.
        num_row_visits: How many rows its lookups and updates go over, skipped ones included.
        num_sorted_ids: How many ids it sorts before sending them.
    """

    exchange_bytes: int
    temporary_bytes: int
    num_row_visits: int
    num_sorted_ids: int = 0


@dataclasses.dataclass(frozen=True)
class SumCosts:
    """What the `PartialSums` of one update ask of each device.

    Attributes:
        num_held: The rows that it has sums for, padding included.
        num_delivered: The rows that reach its kernel at once.
        exchange_bytes: As in `Costs`, for the whole update.
    """

    num_held: int
    num_delivered: int
    exchange_bytes: int


@dataclasses.dataclass(frozen=True)
class Exchange(abc.ABC):
    """The traffic of one stack for one shape of batch.

    Attributes:
        bags: For each vector that a sample gets, the index of its piece and its number of ids.
        batch_size: Samples per device.
    """

    stack: Stack
    bags: tuple[tuple[int, int], ...]
    batch_size: int
    data_size: int
    model_size: int
    wire_dtype: WireDtype

    @abc.abstractmethod
    def lookup(
        self, ops: RowOps, shard: jax.Array, ids: jax.Array, weights: jax.Array
    ) -> tuple[jax.Array, Residuals]:
        """Returns this device's `float32[batch, len(bags), width]` vectors.

        Args:
            ids: `int32[batch, sum(bag_sizes)]`, rows of each bag's own table, or -1.
            weights: `float32[batch, sum(bag_sizes)]`.
        """

    @abc.abstractmethod
    def partial_sums(self, ops: RowOps, residuals: Residuals, grads: jax.Array) -> PartialSums:
        """Sums the gradients of a lookup's vectors by row, as far as this device can."""

    @abc.abstractmethod
    def deliver(
        self,
        ops: RowOps,
        gradients: tuple[Residuals, jax.Array] | PartialSums,
        consume: Callable[[Carry, BagGradients], Carry],
        carry: Carry,
    ) -> Carry:
        """Brings gradients to each replica of their rows' owner, which folds them into `carry`.

        `consume` may be called several times, but all gradients of one row come in one call.
        """

    @abc.abstractmethod
    def costs(self) -> Costs: ...

    @abc.abstractmethod
    def sum_costs(self, microbatches: int, deliveries: int) -> SumCosts:
        """Returns the costs of delivering the partial sums of several lookups, several times."""

    @property
    def owner_shape(self) -> tuple[int, tuple[int, ...]]:
        """The batch size and bag sizes that the kernel reads a shard with."""
        return self.batch_size, self.bag_sizes

    @functools.cached_property
    def bag_sizes(self) -> tuple[int, ...]:
        return tuple(size for _, size in self.bags)

    @functools.cached_property
    def pieces(self) -> tuple[Piece, ...]:
        """The piece behind each bag."""
        return tuple(self.stack.pieces[index] for index, _ in self.bags)

    @property
    def wire_bytes_per_vector(self) -> int:
        return self.stack.width * jnp.dtype(self.wire_dtype).itemsize

    def per_column(self, per_bag: list[int]) -> np.ndarray:
        """Repeats one number per bag into `int32[1, sum(bag_sizes)]`."""
        return np.repeat(np.array(per_bag, np.int32), self.bag_sizes)[None]

    def send(self, collective: Callable[[jax.Array], jax.Array], vectors: jax.Array) -> jax.Array:
        """Runs `collective` on `float32` vectors in the wire's dtype."""
        return collective(vectors.astype(self.wire_dtype)).astype(jnp.float32)

    def gather(self, gradients: BagGradients, axes: tuple[str, ...]) -> BagGradients:
        """Concatenates the gradients of all devices along `axes`, in one order on each."""
        if jax.lax.axis_size(axes) == 1:
            return gradients
        gather = functools.partial(jax.lax.all_gather, axis_name=axes, tiled=True)
        with jax.named_scope("exchange"):
            return BagGradients(
                gather(gradients.ids),
                gather(gradients.weights),
                self.send(gather, gradients.grads),
                gradients.bag_sizes,
            )


def sum_distinct(
    ops: RowOps, gradients: BagGradients, num_rows: int
) -> tuple[jax.Array, jax.Array]:
    """Returns the distinct rows among `num_rows`, padded with -1, and each one's gradient sum."""
    (rows,), places = find_distinct((gradients.ids,), limit=num_rows)
    return rows, ops.sum_by_row(dataclasses.replace(gradients, ids=places), len(rows))


def all_to_all(array: jax.Array) -> jax.Array:
    """Sends `array[i]` to position `i`; entry `i` of the result came from position `i`."""
    with jax.named_scope("exchange"):
        return jax.lax.all_to_all(array, MODEL, 0, 0, tiled=True)
