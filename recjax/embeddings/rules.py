"""Row optimizers: what one step does to a row, given the sum of its gradients.

In the formulas `w` is the row, `g` its summed gradient and `t` the step, counted from 1. Unlike
their Optax namesakes, these rules leave a row and its state alone in a step that does not look it
up; `EveryRowAdam` is the exception. That holds for their two regularisers too:

- `l2` adds `l2 * w` to `g`, once for each row however often the batch has it.
- `weight_decay` takes `rate * weight_decay * w` off the row, beside the rule's own move, as in
  AdamW (Loshchilov and Hutter, 2019). FTRL works a row out from its state, so it has none.
"""

import abc
import dataclasses
import math
import numbers
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from recjax.embeddings.layout import RowLayout
from recjax.errors import InputError

LearningRate = float | Callable[[jax.Array], ArrayLike]
"""A constant, or an Optax schedule: a function of the number of steps already taken."""

State = tuple[jax.Array, ...]
Coefficients = Sequence[jax.Array] | jax.Array


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """One `float32` array of a `RowRule`'s state: a number per element or, if `per_row`, a row."""

    name: str
    initial_value: float = 0.0
    per_row: bool = dataclasses.field(default=False, kw_only=True)


def _option(default: float, *, below: float = math.inf) -> Any:
    """Declares a keyword of a built-in rule, which takes numbers from 0 up to `below`."""
    return dataclasses.field(default=default, kw_only=True, metadata={"below": below})


@dataclasses.dataclass(frozen=True)
class RowRule(abc.ABC):
    """The `optimizer` of a `TableSpec`, which a `RowOptimizer` applies.

    For one of your own, subclass this as a frozen dataclass, and write `update` and, if it keeps
    any state, `state_specs`. Tables whose rules are equal can share a stack, so give them the same
    schedule object.

    Attributes:
        learning_rate: A number, or an Optax schedule: a function of the steps already taken.
    """

    learning_rate: LearningRate = dataclasses.field(metadata={"below": math.inf})

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, limit = getattr(self, field.name), field.metadata.get("below")
            if limit is None or (field.name == "learning_rate" and callable(value)):
                continue
            if not isinstance(value, numbers.Real) or not 0 <= float(value) < limit:
                found = value if isinstance(value, numbers.Real) else type(value).__name__
                raise InputError(
                    f"{type(self).__name__}'s {field.name} must be in [0, {limit}); got {found}."
                )

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        """The state that each row carries."""
        return ()

    def coefficients(self, step: jax.Array) -> jax.Array:
        """Returns the `float32[n]` numbers that `update` needs after `step` earlier steps.

        Kernels receive them at run time, so a schedule compiles once. Override it if your rule
        depends on the step.
        """
        rate = self.learning_rate(step) if callable(self.learning_rate) else self.learning_rate
        values = self._coefficients(jnp.asarray(rate, jnp.float32), step.astype(jnp.float32) + 1)
        return jnp.stack([jnp.asarray(value, jnp.float32) for value in values])

    def _coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        return (rate,)

    @abc.abstractmethod
    def update(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        """Returns the new rows and a tuple of their new states. Each row must be treated alone.

        Args:
            rows: `float32[n, dim]`.
            state: For each of `state_specs`, `float32[n, dim]`, or `[n, 1]` if it is per row.
            grads: `float32[n, dim]`, summed over features, samples and devices.
            coefficients: From `coefficients`; by default only the learning rate.
        """

    def finish_step(
        self, table: jax.Array, state: State, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        """Runs once a step, after all updates, on a whole shard; it must work element-wise."""
        return table, state


@dataclasses.dataclass(frozen=True)
class _Regularised(RowRule):
    """A rule with `l2` and `weight_decay`. If either is set, their two coefficients come last."""

    l2: float = _option(0.0)
    weight_decay: float = _option(0.0)

    @property
    def is_regularised(self) -> bool:
        return bool(self.l2 or self.weight_decay)

    def _coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        own = self._own_coefficients(rate, t)
        return (*own, self.l2, rate * self.weight_decay) if self.is_regularised else own

    def _own_coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        return (rate,)

    def update(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        if self.is_regularised:
            *coefficients, l2, shrinkage = coefficients
            rows, grads = rows - shrinkage * rows, grads + l2 * rows
        return self._move(rows, state, grads, coefficients)

    @abc.abstractmethod
    def _move(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]: ...


@dataclasses.dataclass(frozen=True)
class SGD(_Regularised):
    """`w -= rate * g`. `SGD(0)` freezes a table: its update is left out of the step."""

    def _move(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        return rows - coefficients[0] * grads, ()


@dataclasses.dataclass(frozen=True)
class _Accumulating(_Regularised):
    eps: float = _option(1e-8)
    initial_accumulator: float = _option(0.0)

    def _own_coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        return rate, self.eps

    @abc.abstractmethod
    def _squares(self, grads: jax.Array) -> jax.Array: ...

    def _move(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        rate, eps = coefficients
        accumulator = state[0] + self._squares(grads)
        return rows - rate * grads / (jnp.sqrt(accumulator) + eps), (accumulator,)


@dataclasses.dataclass(frozen=True)
class Adagrad(_Accumulating):
    """`s += g**2; w -= rate * g / (sqrt(s) + eps)` (Duchi, Hazan and Singer, 2011).

    As in FBGEMM and PyTorch, `eps` is outside the root; Optax has it inside.
    """

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (StateSpec("accumulator", self.initial_accumulator),)

    def _squares(self, grads: jax.Array) -> jax.Array:
        return grads * grads


@dataclasses.dataclass(frozen=True)
class RowwiseAdagrad(_Accumulating):
    """Adagrad with one accumulator per row, as in FBGEMM: `s += mean(g**2)`."""

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return (StateSpec("accumulator", self.initial_accumulator, per_row=True),)

    def _squares(self, grads: jax.Array) -> jax.Array:
        return jnp.mean(grads * grads, axis=-1, keepdims=True)


@dataclasses.dataclass(frozen=True)
class _Moments(_Regularised):
    b1: float = _option(0.9, below=1)
    b2: float = _option(0.999, below=1)
    eps: float = _option(1e-8)

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return StateSpec("first_moment"), StateSpec("second_moment")

    @abc.abstractmethod
    def _eps(self, root_correction: jax.Array) -> ArrayLike: ...

    def _own_coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        def correction(decay: float) -> jax.Array:
            # 1 - decay**t, without the cancellation that costs float32 three digits at 0.999.
            return -jnp.expm1(t * (math.log(decay) if decay else -math.inf))

        root = jnp.sqrt(correction(self.b2))
        step_size = rate * root / correction(self.b1)
        return step_size, self._eps(root), self.b1, 1 - self.b1, self.b2, 1 - self.b2


@dataclasses.dataclass(frozen=True)
class Adam(_Moments):
    """Adam (Kingma and Ba, 2015) on the rows of the batch, with Optax's and FBGEMM's formula.

    `m = b1 * m + (1 - b1) * g; v = b2 * v + (1 - b2) * g**2`, then
    `w -= rate * (m / (1 - b1**t)) / (sqrt(v / (1 - b2**t)) + eps)`, with the global `t`.
    """

    def _eps(self, root_correction: jax.Array) -> ArrayLike:
        return self.eps * root_correction

    def _move(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        step_size, eps, b1, gain1, b2, gain2 = coefficients
        first = b1 * state[0] + gain1 * grads
        second = b2 * state[1] + gain2 * grads * grads
        return rows - step_size * first / (jnp.sqrt(second) + eps), (first, second)


@dataclasses.dataclass(frozen=True)
class EveryRowAdam(_Moments):
    """HugeCTR's Global Adam: every row decays and moves at every step, so a step reads the table.

    The moments are Adam's, and `w -= rate * sqrt(1 - b2**t) / (1 - b1**t) * m / (sqrt(v) + eps)`:
    `eps` meets the uncorrected `v`. Between steps the state holds `b1 * m` and `b2 * v`, already
    decayed for the next step, which lets one pass over the table serve instead of two.

    `l2` and `weight_decay` act on every row too. So `l2` is the term `l2 / 2 * sum(w**2)` in the
    loss, as the BARS benchmark has it.
    """

    def _eps(self, root_correction: jax.Array) -> ArrayLike:
        return self.eps

    def update(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        if not self.is_regularised:
            return self._move(rows, state, grads, coefficients)
        *own, l2, _ = coefficients
        _, (first, second) = self._move(rows, state, grads + l2 * rows, own)
        # Until `finish_step`, a negative second moment marks an element that has had its `l2`.
        return rows, (first, -second)

    def _move(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        _, _, _, gain1, _, gain2 = coefficients
        return rows, (state[0] + gain1 * grads, state[1] + gain2 * grads * grads)

    def finish_step(
        self, table: jax.Array, state: State, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        first, second = state
        if self.is_regularised:
            *coefficients, l2, shrinkage = coefficients
            owed = jnp.where(second < 0, 0, l2 * table)
            _, (first, second) = self._move(table, (first, jnp.abs(second)), owed, coefficients)
            table = table - shrinkage * table
        step_size, eps, b1, _, b2, _ = coefficients
        table = table - step_size * first / (jnp.sqrt(second) + eps)
        # XLA copies both moments on a CPU, unless their decay depends on the finished table.
        table = jax.lax.optimization_barrier(table)
        after = 0 * table[(0,) * table.ndim]
        return table, ((b1 + after) * first, (b2 + after) * second)


@dataclasses.dataclass(frozen=True)
class FTRL(RowRule):
    """FTRL-Proximal (McMahan et al., 2013), whose `l1` sets rarely useful weights to exactly 0.

    `z += rate * g - (sqrt(n + g**2) - sqrt(n)) * w; n += g**2`, then
    `w = (clip(z, -rate * l1, rate * l1) - z) / (beta + sqrt(n) + rate * l2)`.
    This `z` is the paper's times the rate, so that a schedule may pass through 0.
    """

    l1: float = _option(0.0)
    l2: float = _option(0.0)
    beta: float = _option(0.0)
    initial_accumulator: float = _option(0.1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.beta == 0 and self.initial_accumulator == 0:
            raise InputError("FTRL divides by zero unless beta or initial_accumulator is positive.")

    @property
    def state_specs(self) -> tuple[StateSpec, ...]:
        return StateSpec("accumulator", self.initial_accumulator), StateSpec("linear")

    def _coefficients(self, rate: jax.Array, t: jax.Array) -> tuple[ArrayLike, ...]:
        return rate, rate * self.l1, self.beta + rate * self.l2

    def update(
        self, rows: jax.Array, state: State, grads: jax.Array, coefficients: Coefficients
    ) -> tuple[jax.Array, State]:
        rate, threshold, damping = coefficients
        accumulator = state[0] + grads * grads
        root = jnp.sqrt(accumulator)
        linear = state[1] + rate * grads - (root - jnp.sqrt(state[0])) * rows
        rows = (jnp.clip(linear, -threshold, threshold) - linear) / (damping + root)
        return rows, (accumulator, linear)


def scaled(rule: RowRule, rate_scale: ArrayLike | None) -> RowRule:
    """Returns `rule` with its rate multiplied by a number, which may be traced."""
    if rate_scale is None:
        return rule
    rate = rule.learning_rate
    schedule = rate if callable(rate) else lambda step: rate
    return dataclasses.replace(rule, learning_rate=lambda step: schedule(step) * rate_scale)


def is_frozen(rule: RowRule) -> bool:
    """Returns whether `rule` is `SGD(0)`."""
    return rule == SGD(0)


def state_layouts(rule: RowRule, layout: RowLayout) -> tuple[RowLayout, ...]:
    """Returns the layout of each state array of a table that is stored as `layout`."""
    return tuple(
        RowLayout(1, layout.packed) if spec.per_row else layout.in_float32
        for spec in rule.state_specs
    )
