"""Progressive layered extraction, PLE (Tang et al., 2020)."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.models.inputs import Concatenation, as_logits
from recjax.models.layers import DType, Tower, check_positive, linear
from recjax.models.mmoe import mix


class Level(nnx.Module):
    """Maps one stream for each label, and a shared one, to the next such streams.

    A label's gate mixes its own experts and the shared ones. The shared gate mixes all experts.

    Args:
        expert: Makes an expert for inputs of a width.
        last: The last level ends the shared stream, so it has no shared gate.
    """

    def __init__(
        self,
        width: int,
        expert: Callable[[int], Tower],
        *,
        num_labels: int,
        num_own: int,
        num_shared: int,
        last: bool,
        rngs: nnx.Rngs,
    ) -> None:
        counts = [num_own] * num_labels + [num_shared]
        self.experts = nnx.List(nnx.List(expert(width) for _ in range(n)) for n in counts)
        self.gates = nnx.List(
            linear(width, num_own + num_shared, rngs=rngs) for _ in range(num_labels)
        )
        self.shared_gate = None if last else linear(width, sum(counts), rngs=rngs)

    def __call__(self, streams: Sequence[jax.Array]) -> list[jax.Array]:
        """Takes and returns `[batch, width]` streams, the shared one last."""
        *own, shared = (
            [expert(x) for expert in experts]
            for experts, x in zip(self.experts, streams, strict=True)
        )
        mixed = [mix(gate(streams[i]), own[i] + shared) for i, gate in enumerate(self.gates)]
        if self.shared_gate:
            mixed.append(mix(self.shared_gate(streams[-1]), [*itertools.chain(*own), *shared]))
        return mixed


class PLE(nnx.Module):
    """An `MMoE` in levels, in which each label also has experts of its own.

    Args:
        num_levels: With one level, the paper calls it CGC.
        num_own_experts: Those of each label in each level.
        num_shared_experts: Those of all labels in each level.

    The other arguments and the call are as in `MMoE`.
    """

    def __init__(
        self,
        num_dense: int,
        feature_dims: Mapping[str, int],
        *,
        num_labels: int = 1,
        num_levels: int = 2,
        num_own_experts: int = 1,
        num_shared_experts: int = 1,
        expert_hidden: Sequence[int] = (128,),
        tower_hidden: Sequence[int] = (64,),
        dropout: float = 0.0,
        batch_norm: bool = False,
        dtype: DType = "float32",
        rngs: nnx.Rngs,
    ) -> None:
        check_positive(
            num_levels=num_levels,
            num_own_experts=num_own_experts,
            num_shared_experts=num_shared_experts,
        )
        tower = functools.partial(
            Tower, dropout=dropout, batch_norm=batch_norm, dtype=dtype, rngs=rngs
        )
        self.inputs = Concatenation(num_dense, feature_dims)
        width = expert_hidden[-1] if expert_hidden else self.inputs.width
        self.levels = nnx.List(
            Level(
                width if index else self.inputs.width,
                functools.partial(tower, hidden=expert_hidden),
                num_labels=num_labels,
                num_own=num_own_experts,
                num_shared=num_shared_experts,
                last=index == num_levels - 1,
                rngs=rngs,
            )
            for index in range(num_levels)
        )
        self.towers = nnx.List(tower(width, tower_hidden, 1) for _ in range(num_labels))

    def mixtures(self, x: jax.Array) -> list[jax.Array]:
        """Returns each tower's input."""
        streams = [x] * (len(self.towers) + 1)
        for level in self.levels:
            streams = level(streams)
        return streams

    def __call__(self, dense: jax.Array, activations: Mapping[str, jax.Array]) -> jax.Array:
        pairs = zip(self.towers, self.mixtures(self.inputs(dense, activations)), strict=True)
        return as_logits(jnp.concatenate([tower(x) for tower, x in pairs], axis=1))
