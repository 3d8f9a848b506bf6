"""The training loss of each sample."""

import dataclasses
import math
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import NonNegativeFloat

from recjax.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The `[loss]` table.

    Attributes:
        kind: `bce` is binary cross-entropy; `mse` is the squared error of the probability.
        class_weights: Factors for the loss of a sample whose label is below 1, and of one whose
            label is 1. The batch's mean is still over samples, not weights.
        clip_probability: The loss sees probabilities clipped to this distance from 0 and from 1,
            so a sample beyond it has no gradient.
    """

    kind: Literal["bce", "mse"] = "bce"
    class_weights: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    clip_probability: float = 0.0

    def __post_init__(self) -> None:
        if not 0 <= self.clip_probability < 0.5:
            raise InputError(
                f"clip_probability is {self.clip_probability}; it must be at least 0 and below 0.5."
            )


def sample_losses(config: LossConfig, logits: jax.Array, labels: jax.Array) -> jax.Array:
    """Returns `float32[batch]` losses for `float32[batch]` logits and labels."""
    if margin := config.clip_probability:
        limit = math.log1p(-margin) - math.log(margin)
        logits = jnp.clip(logits, -limit, limit)
    if config.kind == "mse":
        losses = (jax.nn.sigmoid(logits) - labels) ** 2
    else:
        losses = optax.sigmoid_binary_cross_entropy(logits, labels)
    if config.class_weights == (1, 1):
        return losses
    negative, positive = map(float, config.class_weights)
    return losses * jnp.where(labels < 1, negative, positive)
