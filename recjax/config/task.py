"""The `[task]` table, and the task that it describes."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Self

import pydantic_core

from recjax.data.columns.schema import Schema
from recjax.errors import InputError
from recjax.tasks import TASKS, classes
from recjax.tasks.loss import LossConfig
from recjax.tasks.model_config import ModelConfig
from recjax.tasks.task import Task

_FILLED = ("model", "loss", "labels", "schema")


@dataclasses.dataclass(frozen=True, kw_only=True)
class TaskConfig:
    """What is learned.

    Attributes:
        kind: A built-in task's name, or `module:Class`.
        settings: The fields of the class.
    """

    kind: str = "ranking"
    settings: Mapping[str, Any] = dataclasses.field(default_factory=dict, hash=False)

    def __post_init__(self) -> None:
        classes.check_kind("task.kind", self.kind, TASKS)

    def with_task(self, task: type[Task] | Task) -> Self:
        """Returns these settings for a class that may be in no module, or those of an instance."""
        if isinstance(task, type) and issubclass(task, Task):
            return dataclasses.replace(self, kind=classes.remember(task))
        if not isinstance(task, Task):
            raise InputError(f"task must be a recjax.Task or a subclass of it; got {task!r}.")
        names = [name for name in classes.parameters(type(task).__init__) if name not in _FILLED]
        try:
            settings = pydantic_core.to_jsonable_python(
                {name: getattr(task, name) for name in names}
            )
        except (AttributeError, pydantic_core.PydanticSerializationError) as error:
            raise InputError(
                f"The settings of {type(task).__name__} are saved with the run, so they must be "
                f"dataclass fields that hold numbers, text, lists or dicts: {error}"
            ) from error
        return type(self)(kind=classes.remember(type(task)), settings=settings)

    def create(self, model: ModelConfig, loss: LossConfig, schema: Schema) -> Task:
        """Returns the task, which gets those of the arguments that it has a field for."""
        kind = classes.find("task.kind", TASKS.get(self.kind, self.kind), Task)
        fields = classes.parameters(kind.__init__)
        for name, table in ("model", model), ("loss", loss):
            if name not in fields and table != type(table)():
                raise InputError(
                    f"[{name}] is set, but {kind.__name__} has no field {name!r} to take it. "
                    "Remove the table; the task's own settings go in [task.settings]."
                )
        filled = dict(zip(_FILLED, (model, loss, schema.labels, schema), strict=True))
        settings = classes.checked_settings("task.settings", kind, self.settings, filled)
        return kind(**settings, **{name: filled[name] for name in filled.keys() & fields.keys()})
