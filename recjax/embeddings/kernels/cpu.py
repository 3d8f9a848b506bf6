"""The C++ back end for CPUs, whose sources are in `native/`.

The lookup streams through the bags, prefetching rows. The update sorts the ids, then sums each
row's gradients in the order of the batch and applies the rule in the same pass. Its one large
temporary is the sorted list, 12 bytes an id, and no result depends on the number of threads.
Inside `shard_map`, it needs `check_vma=False`.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

from recjax.embeddings import native, rules
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rounding import Rounding
from recjax.embeddings.rules import RowRule, State

# In the order of `Rule` in native/rows.h.
_RULES: tuple[type[RowRule], ...] = (
    rules.SGD,
    rules.Adagrad,
    rules.RowwiseAdagrad,
    rules.Adam,
    rules.EveryRowAdam,
    rules.FTRL,
)


@functools.cache
def _register() -> None:
    for name in ("recjax_fill", "recjax_lookup", "recjax_update"):
        handler = jax.ffi.pycapsule(getattr(native.load(), name))
        jax.ffi.register_ffi_target(name, handler, platform="cpu")


def full(shape: tuple[int, int], value: float, dtype: str = "float32") -> jax.Array:
    """Like `jnp.full`, but on huge pages, which make access to random rows a third faster."""
    _register()
    call = jax.ffi.ffi_call("recjax_fill", jax.ShapeDtypeStruct(shape, dtype))
    return call(value=np.float32(value))


def lookup(
    table: jax.Array,
    ids: jax.Array,
    weights: jax.Array,
    *,
    bag_sizes: tuple[int, ...],
    layout: RowLayout,
) -> jax.Array:
    """See `interface.Lookup`."""
    _register()
    pooled = jax.ShapeDtypeStruct((len(ids), len(bag_sizes), layout.dim), jnp.float32)
    call = jax.ffi.ffi_call("recjax_lookup", pooled, vmap_method="sequential")
    return call(table, ids, weights, bag_sizes=np.array(bag_sizes, np.int32))


def update(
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
    """See `interface.Update`."""
    _register()
    read, written = (ids, weights, grads, coefficients), (table, *state)
    call = jax.ffi.ffi_call(
        "recjax_update",
        [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in written],
        input_output_aliases={len(read) + i: i for i in range(len(written))},
    )
    table, *new_state = call(
        *read,
        *written,
        *jax.tree.leaves(rounding),
        bag_sizes=np.array(bag_sizes, np.int32),
        rule=np.int32(_RULES.index(type(rule))),
    )
    return table, tuple(new_state)


def objection(platform: str, layout: RowLayout, rule: RowRule) -> str | None:
    """See `interface.Kernel`."""
    if platform != "cpu":
        return f"it runs on CPUs, and these devices are {platform}"
    if layout.packed:
        return "it does not read packed rows"
    if type(rule) not in _RULES:  # A subclass may change the formula.
        return f"it has only the built-in row optimizers, not {type(rule).__name__}"
    try:
        _register()
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return str(error)
    return None


KERNEL = Kernel("cpu", lookup, update, objection)
