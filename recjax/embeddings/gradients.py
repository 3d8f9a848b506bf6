"""Row gradients as values, to clip, accumulate and inspect."""

import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from recjax.embeddings.rules import is_frozen
from recjax.embeddings.stacked import StackedTables
from recjax.errors import InputError
from recjax.sharding.exchange import Exchange, PartialSums


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RowGradients:
    """The gradient of a loss with respect to the rows that a batch looked up.

    It holds each device's distinct ids and partial sums, and nothing of a table's size. The sums
    are finished at the rows' owners, by `global_norm` and by `RowOptimizer.apply`. `a + b`, `sum`,
    `a * factor` and `a / count` act as they would on dense gradients.

    It is a pytree, so that `jit` and `scan` can return it. Arithmetic through `jax.tree.map` or
    Optax would change its ids too, and so raises an error, about the dtype `key`.

    Attributes:
        partial_sums: For each stack, `shards` and `rows` as `int32[devices, n]` and `sums` as
            `float32[devices, n, width]`.
        seal: A random key that is never used, because JAX refuses all arithmetic on one.
    """

    partial_sums: tuple[PartialSums, ...]
    stacks: tuple[StackedTables, ...] = dataclasses.field(metadata={"static": True})
    exchanges: tuple[Exchange, ...] = dataclasses.field(metadata={"static": True})
    seal: jax.Array = dataclasses.field(default_factory=lambda: jax.random.key(0), repr=False)

    def __add__(self, other: Self) -> Self:
        check_row_gradients(self)
        check_row_gradients(other, self.stacks)
        joined = jax.tree.map(
            lambda a, b: jnp.concatenate([a, b], axis=1), self.partial_sums, other.partial_sums
        )
        return dataclasses.replace(self, partial_sums=joined)

    def __radd__(self, start: int) -> Self:
        return self if isinstance(start, int) and start == 0 else NotImplemented

    def __mul__(self, factor: ArrayLike) -> Self:
        factor = jnp.asarray(factor, jnp.float32)
        scaled = tuple(dataclasses.replace(p, sums=p.sums * factor) for p in self.partial_sums)
        return dataclasses.replace(self, partial_sums=scaled)

    __rmul__ = __mul__

    def __truediv__(self, divisor: ArrayLike) -> Self:
        return self * (1 / jnp.asarray(divisor, jnp.float32))

    def sum_steps(self) -> Self:
        """Adds up the gradients that `jax.lax.scan` stacked along a new first axis."""
        if self.seal.ndim != 1:
            raise InputError("sum_steps is for row gradients that one jax.lax.scan has stacked.")

        def merge(array: jax.Array) -> jax.Array:
            return array.swapaxes(0, 1).reshape(array.shape[1], -1, *array.shape[3:])

        merged = jax.tree.map(merge, self.partial_sums)
        return dataclasses.replace(self, partial_sums=merged, seal=self.seal[0])

    def global_norm(self) -> jax.Array:
        """Returns the norm that the dense gradients of the trained tables would have together."""
        check_row_gradients(self)
        parts = zip(self.stacks, self.exchanges, self.partial_sums, strict=True)
        squares = (s.squared_norm(e, sums) for s, e, sums in parts if not is_frozen(s.rule))
        return jnp.sqrt(sum(squares, jnp.float32(0)))

    def of_table(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """Returns a table's touched ids, ascending, and their `float32[n, dim]` gradients.

        It is for inspection: it runs outside `jit`, needs all devices on this host, and knows
        neither hash nor offloaded tables.
        """
        check_row_gradients(self)
        found = []
        for stacked, partial in zip(self.stacks, jax.device_get(self.partial_sums), strict=True):
            for piece in stacked.storage.stack.pieces:
                if piece.table.name != name:
                    continue
                for rank, position in enumerate(piece.positions):
                    rows = partial.rows - piece.offsets[rank]
                    own = (partial.shards == position) & (rows >= 0) & (rows < piece.rows_per_shard)
                    found.append(
                        (piece, rows[own] * len(piece.positions) + rank, partial.sums[own])
                    )
        if not found:
            raise InputError(f"These gradients hold no resident static table {name!r}.")
        ids = np.unique(np.concatenate([some_ids for _, some_ids, _ in found]))
        grads = np.zeros((len(ids), found[0][0].table.width), np.float32)
        for piece, some_ids, sums in found:
            np.add.at(grads[:, piece.start : piece.stop], np.searchsorted(ids, some_ids), sums)
        return ids, grads


def check_row_gradients(
    row_grads: RowGradients, stacks: tuple[StackedTables, ...] | None = None
) -> None:
    """Raises `InputError` unless `row_grads` are one step's, and those of `stacks` if given."""
    if not isinstance(row_grads, RowGradients):
        raise InputError(
            f"Expected RowGradients, not {type(row_grads).__name__}. Make them with "
            "embed.row_gradients(route, activation_grads)."
        )
    if row_grads.seal.ndim:
        raise InputError("These row gradients were stacked by a scan; call sum_steps() first.")
    if stacks and row_grads.stacks != stacks:
        raise InputError("These row gradients belong to another EmbeddingCollection.")


def clip_by_global_norm(
    grads: Any, row_grads: RowGradients, max_norm: float
) -> tuple[Any, RowGradients, jax.Array]:
    """Scales dense and row gradients by one factor, so that their joint norm is at most `max_norm`.

    Args:
        grads: The dense model's, as any pytree; `None` if there is no dense model.
        row_grads: From `EmbeddingCollection.row_gradients`.
        max_norm: Above 0. With `math.inf` it only measures.

    Returns:
        Both gradients, and their joint norm before clipping.
    """
    check_row_gradients(row_grads)
    if isinstance(max_norm, int | float) and not max_norm > 0:
        raise InputError(f"max_norm must be above 0; got {max_norm}.")
    norm = jnp.hypot(optax.tree.norm(grads), row_grads.global_norm())
    factor = jnp.minimum(1, max_norm / norm)
    return optax.tree.scale(factor, grads), row_grads * factor, norm
