"""Makes it an error to differentiate through a lookup, on every kernel and exchange."""

from collections.abc import Callable
from typing import Any, NoReturn

import jax

from recjax.errors import InputError


def _guard(message: str) -> Callable[[Any], Any]:
    """Returns an identity that raises if its argument is being differentiated."""

    def refuse(primals: Any, tangents: Any) -> NoReturn:
        raise InputError(message)

    guard = jax.custom_jvp(lambda arrays: arrays)
    guard.defjvp(refuse)
    return guard


refuse_table_gradients = _guard(
    "Differentiating through an embedding lookup would train no table. Look up outside the "
    "loss, and differentiate with respect to the activations:\n\n"
    "    activations, route = embed(batch.ids)\n"
    "    loss, (grads, activation_grads) = nnx.value_and_grad(loss_fn, argnums=(0, 1))(\n"
    "        model, activations, batch)\n"
    "    optimizer.update(model, grads)\n"
    "    row_optimizer.update(embed, route, activation_grads)"
)
refuse_weight_gradients = _guard(
    "The weights of Bags have no gradient. To learn them, as attention does, give the feature "
    "combiner='none' and pool its activations in your model."
)
