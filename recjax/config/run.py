"""The settings of a run. `docs/configs.md` describes every key."""

import dataclasses
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from recjax.config.checkpoint import CheckpointConfig
from recjax.config.optimizers import OptimizerConfig
from recjax.config.schedule import ScheduleConfig
from recjax.config.tables import EmbeddingsConfig
from recjax.config.task import TaskConfig
from recjax.data import DataConfig
from recjax.errors import InputError, suggest
from recjax.sharding.config import ShardingConfig
from recjax.tasks.loss import LossConfig
from recjax.tasks.model_config import ModelConfig
from recjax.tasks.task import Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `[train]` table.

    Attributes:
        batch_size: Samples per update, over all devices.
        steps: When set, it wins over `epochs`.
        microbatches: Computes a batch's gradient in this many parts, to save memory.
        clip_norm: The most that the joint norm of dense and row gradients may be.
        log_every: Steps between lines of `metrics.jsonl`.
    """

    batch_size: PositiveInt = 256
    steps: NonNegativeInt | None = None
    epochs: PositiveInt = 1
    microbatches: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    log_every: PositiveInt = 100


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The `[eval]` table. A run is always evaluated at its end.

    Attributes:
        every: Steps between evaluations; 0 means none by steps.
        every_epochs: Epochs between evaluations; 0 means none by epochs.
        max_batches: Evaluates only the first so many batches.
        max_rows: Evaluates only the first so many rows.
        batch_size: By default that of training.
    """

    every: NonNegativeInt = 0
    max_batches: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    every_epochs: NonNegativeInt = 0


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A whole config file."""

    data: DataConfig
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    embeddings: EmbeddingsConfig = dataclasses.field(default_factory=EmbeddingsConfig)
    optimizer: OptimizerConfig = dataclasses.field(default_factory=OptimizerConfig)
    schedule: ScheduleConfig = dataclasses.field(default_factory=ScheduleConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    train: TrainConfig = dataclasses.field(default_factory=TrainConfig)
    eval: EvalConfig = dataclasses.field(default_factory=EvalConfig)
    checkpoint: CheckpointConfig = dataclasses.field(default_factory=CheckpointConfig)
    sharding: ShardingConfig = dataclasses.field(default_factory=ShardingConfig)
    task: TaskConfig = dataclasses.field(default_factory=TaskConfig)

    __pydantic_config__ = {"extra": "forbid", "allow_inf_nan": False}  # noqa: RUF012

    def __post_init__(self) -> None:
        schedule = self.schedule
        if not schedule.cut_factor and (schedule.max_cuts or schedule.cut_patience != 1):
            raise InputError("To cut the rate, set schedule.cut_factor too, such as 0.1.")
        if schedule.cut_factor and not self.checkpoint.best_metric:
            raise InputError('schedule.cut_factor needs a checkpoint.best_metric, such as "auc".')
        counts = self.checkpoint.patience or schedule.cut_factor
        if counts and not (self.eval.every or self.eval.every_epochs):
            key = "checkpoint.patience" if self.checkpoint.patience else "schedule.cut_factor"
            raise InputError(
                f"{key} counts evaluations, so it needs an eval.every or an eval.every_epochs."
            )

    def with_classes(self, model: Any = None, task: Any = None) -> Self:
        """Returns this config with a model or a task, as a class or an instance, in place."""
        return dataclasses.replace(
            self,
            model=self.model if model is None else self.model.with_model(model),
            task=self.task if task is None else self.task.with_task(task),
        )

    def create_task(self) -> Task:
        """Imports the task's class, and returns its instance for these settings."""
        task = self.task.create(self.model, self.loss, self.data.schema().labels)
        if task.couples_rows and self.train.microbatches > 1:
            raise InputError(
                f"In {type(task).__name__} a row's loss depends on the other rows of its batch, so "
                "train.microbatches would change the result. Set it to 1."
            )
        if (metric := self.checkpoint.best_metric) and metric not in task.metrics():
            raise InputError(
                f"checkpoint.best_metric is {metric!r}, which the task does not have. "
                + suggest(metric, task.metrics())
            )
        return task
