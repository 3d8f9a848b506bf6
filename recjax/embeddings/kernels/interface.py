"""What a back end provides: a pooled lookup and a fused row update, on one device's arrays.

Both take a sample's ids side by side. `bag_sizes` cuts those `sum(bag_sizes)` columns into
consecutive bags, and each bag has one vector of activations or gradients. An id below 0, or past
the rows that the array has room for, is skipped whatever its weight.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax

from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rounding import Rounding
from recjax.embeddings.rules import RowRule, State


class Lookup(Protocol):
    def __call__(
        self,
        table: jax.Array,
        ids: jax.Array,
        weights: jax.Array,
        *,
        bag_sizes: tuple[int, ...],
        layout: RowLayout,
    ) -> jax.Array:
        """Returns `float32[batch, len(bag_sizes), dim]`, the weighted sum of each bag's rows.

        Args:
            table: Stored as `layout` says.
            ids: `int32[batch, sum(bag_sizes)]`.
            weights: `float32[batch, sum(bag_sizes)]`. Mean and sqrtn pooling are folded in.
        """


class Update(Protocol):
    def __call__(
        self,
        table: jax.Array,
        state: State,
        ids: jax.Array,
        weights: jax.Array,
        grads: jax.Array,
        coefficients: jax.Array,
        *,
        bag_sizes: tuple[int, ...],
        layout: RowLayout,
        rule: RowRule,
        rounding: Rounding | None = None,
    ) -> tuple[jax.Array, State]:
        """Sums `weight * gradient of the bag` per distinct id and applies `rule.update` once.

        It works in place and changes no other row. `rule.finish_step` is the caller's to run.

        Args:
            table, ids, weights: As in the lookup.
            state: One array for each of `rule.state_specs`, stored as `state_layouts` says.
            grads: `float32[batch, len(bag_sizes), dim]`.
            coefficients: From `rule.coefficients`.
            rounding: For the new rows of a `bfloat16` table; not passed for any other.
        """


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A back end.

    Attributes:
        name: Its value of `embeddings.kernel`.
        objection: Given a platform (`cpu`, `gpu`, `tpu` or a plugin's name), a layout and a
            rule, the reason why it cannot run them, or `None` if it can.
    """

    name: str
    lookup: Lookup
    update: Update
    objection: Callable[[str, RowLayout, RowRule], str | None]


@dataclasses.dataclass(frozen=True)
class Workload:
    """What one device asks of the kernel in one step."""

    rule: RowRule
    layout: RowLayout
    num_rows: int
    batch_size: int
    bag_sizes: tuple[int, ...]
