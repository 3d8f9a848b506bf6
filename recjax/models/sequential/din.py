"""DIN, the deep interest network (Zhou et al., 2018)."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.errors import InputError
from recjax.models.layers import Tower, linear

_HISTORY = "_history"


class Dice(nnx.Module):
    """A leaky ReLU whose bend follows the mean and the spread of its input."""

    def __init__(self, width: int, *, rngs: nnx.Rngs) -> None:
        self.norm = nnx.BatchNorm(width, epsilon=1e-9, use_bias=False, use_scale=False, rngs=rngs)
        self.alpha = nnx.Param(jnp.zeros((1, 1, width)))

    def __call__(self, x: jax.Array, present: jax.Array) -> jax.Array:
        # With no event in the whole batch, there would be no mean.
        gate = jax.nn.sigmoid(self.norm(x, mask=(present | ~present.any())[..., None]))
        return x * (gate + self.alpha[...] * (1 - gate))


class Interest(nnx.Module):
    """Sums a history, with each event weighted by an MLP of itself and the candidate."""

    def __init__(self, dim: int, hidden: Sequence[int], softmax: bool, *, rngs: nnx.Rngs) -> None:
        sizes, self.softmax = (4 * dim, *hidden), softmax
        self.layers = nnx.List(linear(*pair, rngs=rngs) for pair in itertools.pairwise(sizes))
        self.dices = nnx.List(Dice(width, rngs=rngs) for width in hidden)
        self.output = linear(sizes[-1], 1, rngs=rngs)

    def __call__(self, target: jax.Array, history: jax.Array, present: jax.Array) -> jax.Array:
        target = jnp.broadcast_to(target[:, None], history.shape)
        x = jnp.concatenate([target, history, target - history, target * history], axis=2)
        for layer, dice in zip(self.layers, self.dices, strict=True):
            x = dice(layer(x), present)
        weights = self.output(x)[..., 0]
        if self.softmax:
            weights = jax.nn.softmax(jnp.where(present, weights, -1e30))
        return jnp.einsum("bl,bld->bd", jnp.where(present, weights, 0), history)


class DIN(nnx.Module):
    """An MLP over all features, in which the history is pooled with regard to the candidate.

    Each feature `<name>_history` must be a sequence, and `<name>` is the candidate's.

    Args:
        attention: The hidden layers of the MLP that weighs each event.
        pooling: `softmax` normalises those weights, and `mean` does without them.
        hidden: The layers of the last MLP, which have `dropout` and perhaps `batch_norm`.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        attention: Sequence[int] = (36,),
        pooling: Literal["attention", "softmax", "mean"] = "attention",
        hidden: Sequence[int] = (200, 80),
        dropout: float = 0.0,
        batch_norm: bool = False,
        rngs: nnx.Rngs,
    ) -> None:
        self.targets = tuple(name for name in feature_dims if name + _HISTORY in feature_dims)
        if not self.targets:
            raise InputError("DIN needs features <name> and <name>_history; see data.history.")
        histories = [name + _HISTORY for name in self.targets]
        self.others = tuple(name for name in feature_dims if name not in histories)
        dim = sum(feature_dims[name] for name in self.targets)
        self.interest = (
            None if pooling == "mean" else Interest(dim, attention, pooling == "softmax", rngs=rngs)
        )
        size = num_dense + sum(feature_dims[name] for name in self.others) + 2 * dim
        self.top = Tower(
            size, hidden, num_labels, dropout=dropout, batch_norm=batch_norm, rngs=rngs
        )

    def __call__(
        self,
        dense: jax.Array,
        activations: Mapping[str, jax.Array],
        present: Mapping[str, jax.Array],
    ) -> jax.Array:
        """Returns `[batch, labels]` logits."""
        names = [name + _HISTORY for name in self.targets]
        for name in (name for name in names if name not in present):
            raise InputError(f'DIN needs embeddings.features.{name}.combiner = "none".')
        target = jnp.concatenate([activations[name] for name in self.targets], axis=1)
        history, mask = jnp.concatenate([activations[n] for n in names], axis=2), present[names[0]]
        if self.interest:
            interest = self.interest(target, history, mask)
        else:
            interest = history.sum(axis=1) / mask.sum(1, jnp.float32, keepdims=True).clip(1)
        others = [activations[name].reshape(len(dense), -1) for name in self.others]
        return self.top(jnp.concatenate([dense, *others, interest, interest * target], axis=1))
