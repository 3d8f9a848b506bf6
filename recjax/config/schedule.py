"""The learning rate over time: a linear warm-up and a polynomial or cosine decay."""

import dataclasses
from typing import Annotated, Literal

import jax
import jax.numpy as jnp
from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from recjax.errors import InputError


@dataclasses.dataclass(frozen=True, kw_only=True)
class ScheduleConfig:
    """The `[schedule]` table, which scales every optimizer's rate as HugeCTR does.

    Update `t`, counted from 1, has `t / warmup_steps` of the rate during the warm-up. In the
    `decay_steps` after `decay_start` it has the share of them still to come, to the `decay_power`,
    but never less than `end_rate`, where it then stays. A rate that is below that does not decay.

    Attributes:
        warmup_steps: The steps over which the rate rises from 0.
        decay_start: The last step before the decay; by default the end of the warm-up.
        decay_steps: The length of the decay; 0 means none.
        decay_power: The shape of a polynomial decay; 1 is a straight line.
        end_rate: The least rate. At 0, the steps after the decay learn nothing.
        plateau: The most of the rate that an update before `decay_start` gets. DLRM waits there at
            the rate of its warm-up's last step but one.
        decay: `cosine` goes down to `end_rate` along half a cosine wave instead.
        cut_factor: Multiplies every rate after `cut_patience` evaluations in a row that do not
            improve `checkpoint.best_metric`, at most `max_cuts` times.
        cut_patience: See `cut_factor`.
        max_cuts: The most cuts; by default there is no limit.
    """

    warmup_steps: NonNegativeInt = 0
    decay_start: NonNegativeInt | None = None
    decay_steps: NonNegativeInt = 0
    decay_power: PositiveFloat = 2.0
    end_rate: NonNegativeFloat = 0.0
    plateau: Annotated[float, Field(gt=0, le=1)] = 1.0
    decay: Literal["polynomial", "cosine"] = "polynomial"
    cut_factor: Annotated[float, Field(gt=0, lt=1)] | None = None
    cut_patience: PositiveInt = 1
    max_cuts: PositiveInt | None = None

    def __post_init__(self) -> None:
        if self.decay == "cosine" and (not self.decay_steps or self.decay_power != 2):
            raise InputError("A cosine decay needs decay_steps, and has no decay_power.")
        if self.plateau != 1 and self.decay_start is None:
            raise InputError("plateau is the share of the rate until decay_start; set that too.")
        if self.decay_start is not None and self.decay_start < self.warmup_steps:
            raise InputError(
                f"decay_start is {self.decay_start}, before the warm-up ends at step "
                f"{self.warmup_steps}. Start the decay at that step or later."
            )
        if self.start + self.decay_steps >= 2**31:
            raise InputError("Steps are counted in 32 bits, so a schedule ends before step 2**31.")

    @property
    def start(self) -> int:
        """The last update before the decay."""
        return self.warmup_steps if self.decay_start is None else self.decay_start

    @property
    def zero_from(self) -> int | None:
        """The update from which on the rate is 0, if there is one."""
        return self.start + self.decay_steps if self.decay_steps and not self.end_rate else None


@dataclasses.dataclass(frozen=True)
class Schedule:
    """An Optax schedule that compares by value, so that tables with equal ones can be stacked."""

    peak_rate: float
    config: ScheduleConfig

    def __call__(self, count: jax.Array) -> jax.Array:
        config, start, t = self.config, self.config.start, jnp.asarray(count, jnp.int32) + 1
        most = jnp.where(t < start, config.plateau, 1.0)
        warmed = t.astype(jnp.float32) / max(config.warmup_steps, 1)
        rate = self.peak_rate * jnp.minimum(warmed, most)
        if not config.decay_steps:
            return rate
        left = jnp.maximum(start + config.decay_steps - t, 0).astype(jnp.float32)
        share, least = left / config.decay_steps, min(config.end_rate, self.peak_rate)
        if config.decay == "cosine":
            decayed = least + (self.peak_rate - least) * jnp.sin(share * (jnp.pi / 2)) ** 2
        else:
            decayed = self.peak_rate * share**config.decay_power
        return jnp.where(t > start, jnp.maximum(decayed, least), rate)
