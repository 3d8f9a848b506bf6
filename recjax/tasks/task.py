"""What a run learns. The loop, the step, the planner and the export know a task only by this."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import ClassVar

import jax
import numpy as np
from flax import nnx

from recjax.data import Batch, Feature
from recjax.data.columns.schema import LabelColumn
from recjax.embeddings.bags import Array
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
from recjax.tasks.catalogue import Catalogue, ItemVectors
from recjax.tasks.draw import Draw

WIDE = ":wide"
"""What follows the name of a feature, or of its table, to name its wide weights."""

Rows = Mapping[str, np.ndarray]
"""What `Task.collect` gave, joined over all evaluated rows and without the padding."""


@dataclasses.dataclass(frozen=True)
class DataSpec:
    """What a batch holds.

    Attributes:
        features: The sparse features by name, in the config's order.
        crosses: The names of those that are crosses of others.
        weighted: The labels that are in `Batch.weights`.
        dense_columns: The column of each dense value.
        catalogue: If the data has one, an imagined one of the same form.
    """

    num_dense: int
    features: Mapping[str, Feature]
    crosses: tuple[str, ...]
    labels: tuple[LabelColumn, ...]
    weighted: tuple[str, ...] = ()
    has_groups: bool = False
    batch_size: int = 1
    dense_columns: tuple[str, ...] = ()
    catalogue: Catalogue | None = None

    def dense_places(self, columns: bool | Collection[str]) -> list[int]:
        """Returns where the values of some columns, or of all or none, are in `Batch.dense`."""
        if isinstance(columns, bool) or not columns:
            return list(range(self.num_dense if columns else 0))
        if len(self.dense_columns) != self.num_dense:
            raise InputError("A dense column holds vectors. State their size in data.dense.")
        for name in set(columns) - set(self.dense_columns):
            raise InputError(
                f"There is no dense column {name!r}. {suggest(name, self.dense_columns)}"
            )
        return [place for place, name in enumerate(self.dense_columns) if name in columns]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Inputs:
    """What a model computes from.

    Attributes:
        dense: `float32[batch, num_dense]`.
        vectors: Each feature's `float32[batch, dim]`, or `[batch, bag, dim]` for a sequence.
        present: For each sequence, `bool[batch, bag]` of the places that hold a known id.
        key: In training, a random key that depends only on the seed and the step; else `None`.
        catalogue: In evaluation, the items' vectors, if the task has the signature `item`.
    """

    dense: jax.Array
    vectors: Mapping[str, jax.Array]
    present: Mapping[str, jax.Array] = dataclasses.field(default_factory=dict)
    key: jax.Array | None = None
    catalogue: ItemVectors | None = None


@dataclasses.dataclass(frozen=True)
class Signature:
    """One function that an export serves. A row's outputs must not depend on the other rows.

    Attributes:
        outputs: Maps the model and its inputs to named arrays, each with a row for each sample.
        features: Those that it reads; by default all whose ids come from the data. A request needs
            only their columns.
        dense: Whether it reads the dense columns, or those that it reads. `Inputs.dense` has only
            these, in the order of `[data]`.
    """

    outputs: Callable[[nnx.Module, Inputs], Mapping[str, jax.Array]]
    features: Sequence[str] | None = None
    dense: bool | Sequence[str] = True


@dataclasses.dataclass(frozen=True)
class Metric:
    """One figure of an evaluation.

    Attributes:
        compute: Maps all evaluated rows to a number, or to `None` where it is undefined.
        higher_is_better: Which way `checkpoint.best_metric` looks.
    """

    compute: Callable[[Rows], float | None]
    higher_is_better: bool = True


@dataclasses.dataclass(frozen=True)
class Task:
    """The features, model, losses, outputs and metrics of a run.

    A subclass is a frozen dataclass whose fields are its `task.settings`; arrays live in its model.
    It must define `build`, `losses` and `signatures`. Fields named `model`, `loss` and `labels` are
    filled with the config's `[model]` table, its `[loss]` table and the data's labels.

    Attributes:
        couples_rows: True if a row's loss depends on other rows, which rules out microbatches.
    """

    couples_rows: ClassVar[bool] = False

    def features(self, data: DataSpec, spec: Callable[[str], FeatureSpec]) -> Sequence[FeatureSpec]:
        """Returns the lookups; by default one for each feature of the data.

        Args:
            spec: Gives a feature of the data as `[embeddings]` configures it, or for `<name>:wide`
                its wide weights. Two lookups that have the same table share its rows.
        """
        return [spec(name) for name in data.features]

    def build(self, data: DataSpec, features: Sequence[FeatureSpec], rngs: nnx.Rngs) -> nnx.Module:
        """Returns the dense model for `features`."""
        raise NotImplementedError(f"{type(self).__name__} has no build method")

    def sample(self, batch: Batch, draw: Draw) -> Batch:
        """Adds drawn ids, such as negatives, to a host's rows, for training and evaluation."""
        return batch

    def weights(self, batch: Batch) -> Mapping[str, Array]:
        """Returns the weights of the losses, in their shapes. A loss that has none weighs 1."""
        return batch.weights

    def losses(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, jax.Array]:
        """Returns named losses of shape `[batch]` or `[batch, position]`, or scalar penalties.

        The step minimises the sum of their weighted means over the real rows.
        """
        raise NotImplementedError(f"{type(self).__name__} has no losses method")

    def logged(self) -> Sequence[str]:
        """Returns the names among `losses` whose means are only logged, and not minimised."""
        return ()

    def signatures(self) -> Mapping[str, Signature]:
        """Returns what is exported. The first is what a predictor answers by default."""
        raise NotImplementedError(f"{type(self).__name__} has no signatures method")

    def collect(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, Array]:
        """Returns what the metrics need of a held-out batch, with a row for each sample.

        By default that is the outputs of all signatures, and `labels`.
        """
        rows: dict[str, Array] = {"labels": batch.labels}
        for signature in self.signatures().values():
            if signature.dense and signature.dense is not True:
                raise InputError("A task whose signatures name dense columns must define collect.")
            own = (
                inputs
                if signature.dense
                else dataclasses.replace(inputs, dense=inputs.dense[:, :0])
            )
            rows |= signature.outputs(model, own)
        return rows

    def metrics(self) -> Mapping[str, Metric]:
        """Returns the figures of an evaluation by name."""
        return {}
