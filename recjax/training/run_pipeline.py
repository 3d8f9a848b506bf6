"""The pipeline of a configured run, around its compiled steps."""

from collections.abc import Iterator
from typing import Any

import jax

from recjax.config.run import RunConfig
from recjax.data import Batch
from recjax.pipeline.pipeline import Pipeline
from recjax.pipeline.transfer import DeviceBatch
from recjax.training.state import TrainState
from recjax.training.step import CompiledSteps, StepResult

# On a CPU, the host's work for a dispatch takes its time from the step: a quarter of it at a batch
# of 128. Each dispatch also has its temporaries mapped and zeroed afresh. So batches go in groups.
_MAX_GROUP_SIZE = 16
_MAX_GROUP_ROWS = 8192


class RunPipeline:
    """All that the loop and the evaluation ask of the devices. Batches are this host's rows.

    Attributes:
        group_size: The most steps that one call of `progress` should start.
    """

    def __init__(self, state: TrainState, config: RunConfig, *, lookahead: int = 2) -> None:
        self.state, self._config = state, config
        self._plan, self._compiled = state.embed.plan, CompiledSteps(state, config)
        self._pipeline = Pipeline(state.embed, self._train, lookahead=lookahead, transfer=self._put)
        self.group_size, devices = 1, state.embed.mesh.devices
        if devices.size == 1 and devices.item().platform == "cpu" and not state.embed.dynamic:
            fitting = _MAX_GROUP_ROWS // config.train.batch_size
            self.group_size = max(1, min(fitting, _MAX_GROUP_SIZE))

    def progress(self, batches: Iterator[Any]) -> StepResult:
        """Starts the update from the next batch and returns its result, without waiting for it.

        With a `group_size` above 1, `batches` may yield lists of up to so many; see `train_group`.
        """
        return self._pipeline.progress(batches)

    def predict(self, batch: Batch) -> tuple[jax.Array, jax.Array, jax.Array]:
        """Returns the global batch's logits, labels and mask, whole on every host."""
        on_devices = self._pipeline.put(batch)
        return self._steps().eval(on_devices)

    def stats(self) -> dict[str, float]:
        """See `Pipeline.stats`."""
        return self._pipeline.stats()

    def close(self) -> None:
        self._pipeline.close()

    def _put(self, batch: Batch | list[Batch]) -> Any:
        if isinstance(batch, list):
            return DeviceBatch.put_group(batch, self.group_size, self.state.embed.mesh), len(batch)
        return DeviceBatch.put(batch, self.state.embed.mesh)

    def _train(self, batch: DeviceBatch | tuple[DeviceBatch, int]) -> StepResult:
        steps = self._steps()
        return steps.train_group(*batch) if isinstance(batch, tuple) else steps.train(batch)

    def _steps(self) -> CompiledSteps:
        if self._plan is not self.state.embed.plan:  # A pool has grown.
            self._plan = self.state.embed.plan
            self._compiled = CompiledSteps(self.state, self._config)
        return self._compiled
