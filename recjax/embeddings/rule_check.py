"""Finds the mistakes in a user's own row rule that would otherwise train wrongly or fail late."""

import jax
import jax.numpy as jnp

from recjax.embeddings.rules import RowRule, StateSpec
from recjax.errors import InputError

_NUM_ROWS = 8


def check_rule(rule: RowRule, dim: int) -> None:
    """Raises `InputError` unless `rule` keeps the contract of `RowRule` on rows of width `dim`."""
    kind, specs = type(rule), rule.state_specs
    if kind.__module__ == RowRule.__module__:
        return
    if "__init__" in vars(kind) and "__dataclass_fields__" not in vars(kind):
        raise InputError(
            f"{kind.__name__} must be a @dataclasses.dataclass(frozen=True) with its options as "
            "fields, not have an __init__: tables whose rules have equal fields share one rule."
        )
    try:
        hash(rule)
    except TypeError as error:
        raise InputError(
            f"The fields of {kind.__name__} must be hashable, as numbers and tuples are: {error}."
        ) from error
    is_sequence = isinstance(specs, tuple | list) and all(isinstance(s, StateSpec) for s in specs)
    if not is_sequence or len({spec.name for spec in specs}) < len(specs):
        raise InputError(
            f"{kind.__name__}.state_specs must be an attribute or a property that gives a tuple of "
            f"StateSpecs with distinct names; got {specs!r}."
        )

    rows, column = (jax.ShapeDtypeStruct((_NUM_ROWS, width), jnp.float32) for width in (dim, 1))
    state = tuple(column if spec.per_row else rows for spec in specs)
    coefficients = jax.eval_shape(rule.coefficients, jax.ShapeDtypeStruct((), jnp.int32))
    found = _describe(jax.eval_shape(rule.update, rows, state, rows, coefficients))
    if found != (expected := _describe((rows, state))):
        raise InputError(
            f"{kind.__name__}.update must return the rows and a tuple of their states. For "
            f"{_NUM_ROWS} rows that is {expected}, but it gave {found}."
        )


def _describe(result: object) -> str:
    if isinstance(result, tuple | list):
        return f"({', '.join(map(_describe, result))}{',' * (len(result) == 1)})"
    if isinstance(result, jax.ShapeDtypeStruct):
        return f"{result.dtype}{list(result.shape)}"
    return repr(result)
