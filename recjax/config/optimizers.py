"""Optimizers as a config names them, for rows and for dense parameters alike."""

import dataclasses
from typing import Any, Literal

import jax
import jax.numpy as jnp
import optax

from recjax.config.schedule import Schedule, ScheduleConfig
from recjax.embeddings import rules
from recjax.errors import InputError

Kind = Literal["sgd", "adagrad", "rowwise_adagrad", "adam", "every_row_adam", "ftrl"]

_RULES: dict[str, type[rules.RowRule]] = {
    "sgd": rules.SGD,
    "adagrad": rules.Adagrad,
    "rowwise_adagrad": rules.RowwiseAdagrad,
    "adam": rules.Adam,
    "every_row_adam": rules.EveryRowAdam,
    "ftrl": rules.FTRL,
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class OptimizerConfig:
    """An optimizer and its options. Those left out keep the defaults of its class, such as `Adam`.

    For the dense model, `rowwise_adagrad` means `adagrad`.

    Attributes:
        kind: The row optimizer.
        learning_rate: The rate, which the schedule scales.
        eps: What Adagrad and Adam add to their divisor.
        initial_accumulator: The start of the sum of squared gradients, in Adagrad and FTRL.
        b1: Adam's decay of the mean gradient.
        b2: Adam's decay of the mean squared gradient.
        l1: FTRL's L1 penalty.
        l2: The L2 penalty. In a table it reaches only the rows of the batch.
        beta: What FTRL adds to the root of its accumulator.
        weight_decay: As in AdamW, for any kind but FTRL. In a table it reaches only the rows of the
            batch.
    """

    kind: Kind = "sgd"
    learning_rate: float = 0.01
    eps: float | None = None
    initial_accumulator: float | None = None
    b1: float | None = None
    b2: float | None = None
    l1: float | None = None
    l2: float | None = None
    beta: float | None = None
    weight_decay: float | None = None

    def __post_init__(self) -> None:
        known = [field.name for field in dataclasses.fields(_RULES[self.kind])]
        for name in self._options():
            if name not in known:
                raise InputError(f"{self.kind} has no {name}; it takes {', '.join(known)}.")
        _RULES[self.kind](**self._options())

    def _options(self) -> dict[str, Any]:
        return {k: v for k, v in dataclasses.asdict(self).items() if k != "kind" and v is not None}

    def row_rule(self, schedule: ScheduleConfig) -> rules.RowRule:
        options = self._options() | {"learning_rate": Schedule(self.learning_rate, schedule)}
        return _RULES[self.kind](**options)

    def dense_transformation(self, schedule: ScheduleConfig) -> optax.GradientTransformation:
        """Returns the same formula for dense parameters; row-wise Adagrad becomes Adagrad."""
        kind = "adagrad" if self.kind == "rowwise_adagrad" else self.kind
        return _as_optax(dataclasses.replace(self, kind=kind).row_rule(schedule))


@dataclasses.dataclass(frozen=True, kw_only=True)
class TableOptimizerConfig(OptimizerConfig):
    """Replaces `[optimizer]` for tables. It takes nothing from there, so give a kind and a rate."""

    kind: Kind = dataclasses.field()
    learning_rate: float = dataclasses.field()


def _as_optax(rule: rules.RowRule) -> optax.GradientTransformation:
    """Wraps an element-wise rule. Optax's own Adagrad puts `eps` elsewhere than our peers do."""

    def init(params: Any) -> dict[str, Any]:
        states = {s.name: optax.tree.full_like(params, s.initial_value) for s in rule.state_specs}
        return {"count": jnp.zeros((), jnp.int32), **states}

    def update(grads: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
        coefficients = rules.scaled(rule, extra.get("rate_scale")).coefficients(state["count"])
        names = [spec.name for spec in rule.state_specs]

        def update_leaf(param: jax.Array, grad: jax.Array, *old: jax.Array) -> list[jax.Array]:
            param_after, new = rule.finish_step(
                *rule.update(param, old, grad, coefficients), coefficients
            )
            return [param_after - param, *new]

        results = jax.tree.map(update_leaf, params, grads, *(state[name] for name in names))
        updates, *states = jax.tree.transpose(jax.tree.structure(params), None, results)
        return updates, {"count": state["count"] + 1, **dict(zip(names, states, strict=True))}

    return optax.GradientTransformationExtraArgs(init, update)
