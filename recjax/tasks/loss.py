"""The training loss of each sample."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import optax
from pydantic import NonNegativeFloat, PositiveFloat

from recjax.data.columns.schema import LabelColumn
from recjax.errors import InputError, suggest


@dataclasses.dataclass(frozen=True, kw_only=True)
class LabelLoss:
    """A table of `[loss.labels]`.

    Attributes:
        weight: The factor of this label's loss in the sum over labels.
        follows: An earlier label without which this one cannot happen, as in ESMM (Ma et al.,
            2018). The model then gives this one's chance given that one, and the product of the
            two chances is trained on all rows.
        huber_delta: For a numeric label, the error beyond which its square goes on in a line.
    """

    weight: NonNegativeFloat = 1.0
    follows: str | None = None
    huber_delta: PositiveFloat | None = None


@dataclasses.dataclass(frozen=True, kw_only=True)
class LossConfig:
    """The `[loss]` table. Its first three keys are for binary and soft labels.

    Attributes:
        kind: `bce` is binary cross-entropy; `mse` is the squared error of the probability.
        class_weights: Factors for the loss of a sample whose label is below 1, and of one whose
            label is 1. The batch's mean is still over samples, not weights.
        clip_probability: The loss sees probabilities clipped to this distance from 0 and from 1,
            so a sample beyond it has no gradient.
        labels: For single labels, by name.
    """

    kind: Literal["bce", "mse"] = "bce"
    class_weights: tuple[NonNegativeFloat, NonNegativeFloat] = (1.0, 1.0)
    clip_probability: float = 0.0
    labels: Mapping[str, LabelLoss] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        if not 0 <= self.clip_probability < 0.5:
            raise InputError(
                f"clip_probability is {self.clip_probability}; it must be at least 0 and below 0.5."
            )

    def of(self, label: str) -> LabelLoss:
        return self.labels.get(label, LabelLoss())

    def check(self, labels: Sequence[LabelColumn]) -> None:
        """Raises `InputError` for a setting that does not suit the data's labels."""
        by_name = {label.name: label for label in labels}
        for name, settings in self.labels.items():
            for each in filter(None, (name, settings.follows)):
                if each not in by_name:
                    raise InputError(
                        f"loss.labels names {each!r}, which is no label. {suggest(each, by_name)}"
                    )
            if settings.huber_delta and by_name[name].kind != "numeric":
                raise InputError(f"loss.labels.{name}.huber_delta is for a numeric label.")
            if settings.follows:
                before, label = by_name[settings.follows], by_name[name]
                is_later = labels.index(before) < labels.index(label)
                if not is_later or {before.kind, label.kind} != {"binary"}:
                    raise InputError(
                        f"For {name!r} to follow {before.name!r}, both must be binary, and it must "
                        "come after it in data.labels."
                    )
        if not any(self.of(name).weight for name in by_name):
            raise InputError("Every weight in loss.labels is 0, so nothing would be learned.")
        is_plain = dataclasses.replace(self, labels={}) == LossConfig()
        if not is_plain and all(label.kind == "numeric" for label in labels):
            raise InputError(
                "loss.kind, class_weights and clip_probability are for probabilities. A numeric "
                "label's loss is its squared error."
            )


def label_losses(
    config: LossConfig, label: LabelColumn, outputs: jax.Array, targets: jax.Array
) -> jax.Array:
    """Returns a label's `float32[batch]` losses, times its weight."""
    settings = config.of(label.name)
    if label.kind != "numeric":
        losses = sample_losses(config, outputs, targets)
    elif settings.huber_delta:
        losses = 2 * optax.huber_loss(outputs, targets, delta=settings.huber_delta)
    else:
        losses = (outputs - targets) ** 2
    return losses if settings.weight == 1 else settings.weight * losses


def joint_logits(first: jax.Array, second: jax.Array) -> jax.Array:
    """Returns the logit of `sigmoid(first) * sigmoid(second)`, with no probability in between."""
    return -jnp.logaddexp(jnp.logaddexp(-first, -second), -first - second)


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
