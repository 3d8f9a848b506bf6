"""The default task: a score for each label of each row."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.data import Batch
from recjax.data.schema import LabelColumn
from recjax.embeddings.bags import Array
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
from recjax.tasks import classes, label_metrics
from recjax.tasks.loss import LossConfig, sample_losses
from recjax.tasks.model_config import ModelConfig
from recjax.tasks.task import WIDE, DataSpec, Inputs, Metric, Signature, Task


@dataclasses.dataclass(frozen=True, kw_only=True)
class Ranking(Task):
    """Trains the `[model]` on the data's labels.

    The model is called as `model(dense, activations)`, and gives `[batch]` or `[batch, labels]`
    logits. If its `__call__` takes `present` or `dropout_key`, it gets those of `Inputs`. If its
    constructor takes `num_labels` or `wide`, it gets their number or the wide features' names.
    """

    model: ModelConfig = dataclasses.field(default_factory=ModelConfig)
    loss: LossConfig = dataclasses.field(default_factory=LossConfig)
    labels: tuple[LabelColumn, ...] = ()

    def features(self, data: DataSpec, spec: Callable[[str], FeatureSpec]) -> Sequence[FeatureSpec]:
        names, model = list(data.features), self.model
        if not model.takes("wide"):
            if model.wide is not None or model.deep is not None:
                raise InputError(f"A {model.kind} model takes no model.wide or model.deep.")
            return [spec(name) for name in names]
        if getattr(model.find(), "wide_by_default", None) == "all":
            deep, wide = names, names
        else:
            deep, wide = [name for name in names if name not in data.crosses], list(data.crosses)
        deep = _chosen("model.deep", model.deep, deep, names)
        wide = _chosen("model.wide", model.wide, wide, names)
        return [spec(name) for name in (*deep, *(name + WIDE for name in wide))]

    def build(self, data: DataSpec, features: Sequence[FeatureSpec], rngs: nnx.Rngs) -> nnx.Module:
        wide = [each.name for each in features if each.name == each.ids_key + WIDE]
        dims = {each.name: each.table.embedding_dim for each in features if each.name not in wide}
        return self.model.build(data.num_dense, dims, rngs, wide=wide, num_labels=len(self.labels))

    def logits(self, model: nnx.Module, inputs: Inputs) -> list[jax.Array]:
        """Returns `float32[batch]` for each label, as trained: not corrected for down-sampling."""
        offered = {"present": inputs.present, "dropout_key": inputs.key}
        taken = offered.keys() & classes.parameters(type(model).__call__).keys()
        logits = model(inputs.dense, inputs.vectors, **{name: offered[name] for name in taken})
        rows, count = len(inputs.dense), len(self.labels)
        shapes = [(rows,)] * (count == 1) + [(rows, count)]
        if (shape := getattr(logits, "shape", type(logits).__name__)) not in shapes:
            raise InputError(
                f"{type(model).__name__} gave {shape} for {rows} rows, and must give one logit for "
                f"each row and label: an array of shape {' or '.join(map(str, shapes))}."
            )
        logits = logits.astype(jnp.float32)
        return [logits] if logits.ndim == 1 else list(logits.T)

    def weights(self, batch: Batch) -> Mapping[str, Array]:
        weights = {
            self._prefix(label) + "loss": batch.weights[label.name]
            for label in self.labels
            if label.name in batch.weights
        }
        return weights | {name: weights["loss"] for name in self.logged() if weights}

    def losses(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, jax.Array]:
        losses = {}
        for label, logits in zip(self.labels, self.logits(model, inputs), strict=True):
            targets = jnp.asarray(batch.targets.get(label.name, batch.labels))
            losses[self._prefix(label) + "loss"] = (
                (logits - targets) ** 2
                if label.kind == "numeric"
                else sample_losses(self.loss, logits, targets)
            )
            if self.logged():
                losses["accuracy"] = (logits >= 0) == (targets >= 0.5)
        return losses

    def logged(self) -> Sequence[str]:
        return ["accuracy"] if self._has_one_probability else []

    def signatures(self) -> Mapping[str, Signature]:
        return {"score": Signature(self._scores)}

    def collect(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, Array]:
        return label_metrics.collect(self.labels, self._corrected(model, inputs), batch)

    def metrics(self) -> Mapping[str, Metric]:
        return label_metrics.metrics(self.labels)

    @property
    def _has_one_probability(self) -> bool:
        return len(self.labels) == 1 and self.labels[0].kind != "numeric"

    def _prefix(self, label: LabelColumn) -> str:
        return f"{label.name}/" if len(self.labels) > 1 else ""

    def _corrected(self, model: nnx.Module, inputs: Inputs) -> list[jax.Array]:
        pairs = zip(self.labels, self.logits(model, inputs), strict=True)
        return [
            logits + each.logit_offset if each.logit_offset else logits for each, logits in pairs
        ]

    def _scores(self, model: nnx.Module, inputs: Inputs) -> Mapping[str, jax.Array]:
        scores = {
            label.name: logits if label.kind == "numeric" else jax.nn.sigmoid(logits)
            for label, logits in zip(self.labels, self._corrected(model, inputs), strict=True)
        }
        return {"probability": scores[self.labels[0].name]} if self._has_one_probability else scores


def _chosen(
    key: str, value: Sequence[str] | None, default: list[str], names: list[str]
) -> list[str]:
    chosen = default if value is None else names if value == "all" else list(value)
    for name in chosen:
        if name not in names:
            raise InputError(f"{key} names {name!r}, which does not exist. {suggest(name, names)}")
    return chosen
