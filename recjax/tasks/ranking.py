"""The default task: a score for each label of each row."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from flax import nnx

from recjax.data import Batch
from recjax.data.columns.schema import LabelColumn
from recjax.embeddings.bags import Array
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError, suggest
from recjax.tasks import classes, label_metrics
from recjax.tasks.loss import LossConfig, joint_logits, label_losses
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

    def __post_init__(self) -> None:
        if self.labels:
            self.loss.check(self.labels)
        for each in self.outputs[len(self.labels) :]:
            if any(each.name == label.name for label in self.labels):
                raise InputError(f"A label and a chance are both named {each.name!r}; rename it.")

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

    @functools.cached_property
    def outputs(self) -> tuple[LabelColumn, ...]:
        """What is scored: the labels, and `<label>_given_<other>` for one that follows another."""
        given = (
            dataclasses.replace(label, name=_given(label.name, before.name))
            for label, before in self._pairs
        )
        return (*self.labels, *given)

    def predictions(self, model: nnx.Module, inputs: Inputs) -> dict[str, jax.Array]:
        """Returns the logits or numbers of `outputs`, corrected for down-sampling."""
        return self._corrected(self.logits(model, inputs))

    def targets(self, batch: Batch) -> dict[str, Array]:
        """Returns the true values of `outputs`. A label that follows another is 0 where that is."""
        targets = {each.name: batch.targets.get(each.name, batch.labels) for each in self.labels}
        for label, before in self._pairs:
            targets[label.name] = targets[label.name] * targets[before.name]
            targets[_given(label.name, before.name)] = targets[label.name]
        return targets

    def row_weights(self, batch: Batch, *, training: bool = False) -> dict[str, Array]:
        """Returns the weights of those `outputs` whose rows do not all weigh 1.

        A label that follows another is known wherever that one is 0, even if it is missing.
        """
        weights, targets = dict(batch.weights), self.targets(batch)
        for label, before in self._pairs:
            own = weights.get(label.name, 1.0) * targets[before.name]
            others = weights.get(before.name, 1.0) * (1 - targets[before.name])
            weights[label.name] = own + others * (math.exp(-before.logit_offset) if training else 1)
            weights[_given(label.name, before.name)] = own
        return weights

    def weights(self, batch: Batch) -> Mapping[str, Array]:
        rows = self.row_weights(batch, training=True)
        weights = {
            self._prefix(label) + "loss": rows[label.name]
            for label in self.labels
            if label.name in rows
        }
        return weights | {name: weights["loss"] for name in self.logged() if weights}

    def losses(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, jax.Array]:
        losses, trained, truth = {}, self.logits(model, inputs), self.targets(batch)
        corrected = self._corrected(trained)
        for label, logits in zip(self.labels, trained, strict=True):
            logits = corrected[label.name] if self.loss.of(label.name).follows else logits
            targets = jnp.asarray(truth[label.name])
            losses[self._prefix(label) + "loss"] = label_losses(self.loss, label, logits, targets)
            if self.logged():
                losses["accuracy"] = (logits >= 0) == (targets >= 0.5)
        return losses

    def logged(self) -> Sequence[str]:
        return ["accuracy"] if self._has_one_probability else []

    def signatures(self) -> Mapping[str, Signature]:
        return {"score": Signature(self._scores)}

    def collect(self, model: nnx.Module, inputs: Inputs, batch: Batch) -> Mapping[str, Array]:
        targets, weights = self.targets(batch), self.row_weights(batch)
        batch = dataclasses.replace(batch, targets=targets, weights=weights)
        return label_metrics.collect(
            self.outputs, [*self.predictions(model, inputs).values()], batch
        )

    def metrics(self) -> Mapping[str, Metric]:
        return label_metrics.metrics(self.outputs)

    @property
    def _has_one_probability(self) -> bool:
        return len(self.labels) == 1 and self.labels[0].kind != "numeric"

    def _prefix(self, label: LabelColumn) -> str:
        return f"{label.name}/" if len(self.labels) > 1 else ""

    @property
    def _pairs(self) -> list[tuple[LabelColumn, LabelColumn]]:
        """Each label that follows another, with that one."""
        pairs = itertools.product(self.labels, repeat=2)
        return [(a, b) for a, b in pairs if self.loss.of(a.name).follows == b.name]

    def _corrected(self, logits: Sequence[jax.Array]) -> dict[str, jax.Array]:
        values = {
            label.name: each + label.logit_offset if label.logit_offset else each
            for label, each in zip(self.labels, logits, strict=True)
        }
        for label, before in self._pairs:
            given = values[_given(label.name, before.name)] = values[label.name]
            values[label.name] = joint_logits(values[before.name], given)
        return values

    def _scores(self, model: nnx.Module, inputs: Inputs) -> Mapping[str, jax.Array]:
        scores = self.predictions(model, inputs)
        for name in (each.name for each in self.outputs if each.kind != "numeric"):
            scores[name] = jax.nn.sigmoid(scores[name])
        return {"probability": scores[self.labels[0].name]} if self._has_one_probability else scores


def _given(label: str, before: str) -> str:
    return f"{label}_given_{before}"


def _chosen(
    key: str, value: Sequence[str] | None, default: list[str], names: list[str]
) -> list[str]:
    chosen = default if value is None else names if value == "all" else list(value)
    for name in chosen:
        if name not in names:
            raise InputError(f"{key} names {name!r}, which does not exist. {suggest(name, names)}")
    return chosen
