"""The settings of a run. The docstrings become `docs/reference/config.md`."""

import dataclasses
from typing import Annotated, Any, Literal, Self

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
from recjax.tasks.metrics import Goal
from recjax.tasks.model_config import ModelConfig
from recjax.tasks.task import Metric, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainConfig:
    """The `[train]` table.

    Attributes:
        batch_size: Samples per update, over all devices. Their number need not divide it.
        steps: The number of updates. When set, it wins over `epochs`.
        epochs: Passes over the training rows. The schedule counts steps, and does not stretch with
            them.
        microbatches: Computes a batch's gradient in this many parts, to save memory.
        clip_norm: The most that the joint norm of dense and row gradients may be.
        log_every: Steps between lines of `metrics.jsonl`.
        cpu_matmul: The library for matrix products on a CPU. `eigen` is often faster than XLA's
            default on batches of thousands of rows, and rounds differently.
    """

    batch_size: PositiveInt = 256
    steps: NonNegativeInt | None = None
    epochs: PositiveInt = 1
    microbatches: PositiveInt = 1
    clip_norm: PositiveFloat | None = None
    log_every: PositiveInt = 100
    cpu_matmul: Literal["auto", "eigen"] = "auto"


@dataclasses.dataclass(frozen=True, kw_only=True)
class EvalConfig:
    """The `[eval]` table. A run is always evaluated at its end.

    Attributes:
        every: Steps between evaluations; 0 means none by steps.
        every_epochs: Epochs between evaluations; 0 means none by epochs.
        max_batches: Evaluates only the first so many batches.
        max_rows: Evaluates only the first so many rows.
        batch_size: By default that of training.
        slices: Features whose commonest values each get metrics of their own, or `feature=value`.
    """

    every: NonNegativeInt = 0
    max_batches: PositiveInt | None = None
    max_rows: PositiveInt | None = None
    batch_size: PositiveInt | None = None
    every_epochs: NonNegativeInt = 0
    slices: tuple[str, ...] = ()


@dataclasses.dataclass(frozen=True, kw_only=True)
class RunConfig:
    """A whole config file.

    Attributes:
        data: The columns, and which rows are held out.
        seed: Decides initial values, the order of batches, a random split and dropout.
        model: The network on top of the tables.
        embeddings: The tables.
        optimizer: How the dense model and the tables learn.
        schedule: The learning rate over time.
        loss: The loss of a ranking model.
        train: The batches, and the length of the run.
        eval: When and how the held-out rows are scored.
        checkpoint: Saving, early stopping and warm starts.
        sharding: Where the tables are placed.
        task: What is learned.
    """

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
        features = [each.name for each in self.data.schema().sparse] if self.eval.slices else []
        for name in (entry.partition("=")[0] for entry in self.eval.slices):
            if name not in features:
                raise InputError(
                    f"eval.slices names {name!r}, which is not a categorical feature; a column of "
                    f"numbers becomes one with boundaries. {suggest(name, features)}"
                )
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
        task = self.task.create(self.model, self.loss, self.data.schema())
        if task.couples_rows and self.train.microbatches > 1:
            raise InputError(
                f"In {type(task).__name__} a row's loss depends on the other rows of its batch, so "
                "train.microbatches would change the result. Set it to 1."
            )
        if metric := self.checkpoint.best_metric:
            self._find(task, metric, "checkpoint.best_metric")
        return task

    def metrics(self) -> dict[str, Metric]:
        """Returns those of the task's metrics that this data allows."""
        return {name: x for name, x in self.create_task().metrics().items() if self._allows(x)}

    def goal(self, metric: str, *, key: str = "The metric") -> Goal:
        """Returns which way a metric gets better, also one of a slice."""
        return Goal.of(self._find(self.create_task(), metric, key))

    def _allows(self, metric: Metric) -> bool:
        return self.data.group is not None or not getattr(metric, "needs_groups", False)

    def _find(self, task: Task, name: str, key: str) -> Metric:
        metrics = task.metrics()
        is_slice = name.startswith(tuple(f"{x.partition('=')[0]}=" for x in self.eval.slices))
        found = [x for x in metrics if name == x or (is_slice and name.endswith(f"/{x}"))]
        if not found:
            raise InputError(
                f"{key} is {name!r}, which the task does not have. {suggest(name, metrics)}"
            )
        if not self._allows(metric := metrics[max(found, key=len)]):
            raise InputError(f"{key} is {name!r}, which needs a data.group, such as the user.")
        return metric
