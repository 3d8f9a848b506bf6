"""Predicts each event of a history from those before it."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import PositiveFloat, PositiveInt

from recjax.data import Batch
from recjax.data.columns.schema import END, GAPS, HISTORY, History
from recjax.embeddings.bags import Array, Bags, as_bags
from recjax.embeddings.search import NO_ITEM
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError
from recjax.models.dropout import random_words
from recjax.models.sequential.sequences import Encoder, Sequences
from recjax.tasks.draw import Draw
from recjax.tasks.model_config import ModelConfig
from recjax.tasks.retrieval import softmax
from recjax.tasks.retrieval.base import Retrieval
from recjax.tasks.task import DataSpec, Inputs, Signature

_CANDIDATES = "next_item:candidates"


@dataclasses.dataclass(frozen=True, kw_only=True)
class NextItem(Retrieval):
    """Trains the `[model]`, a sequence encoder, on packed histories. Items have one table.

    Attributes:
        softmax: What each place's item competes with: the whole catalogue, or `negatives` even
            draws that a `row` shares or that each `position` has to itself.
        times: Whether the encoder gets the time between events. Requests then need `history_gaps`.
    """

    model: ModelConfig
    normalize: bool = True
    temperature: PositiveFloat = 0.05
    exclude_seen: bool = True
    softmax: Literal["full", "row", "position"] = "row"
    negatives: PositiveInt = 128
    times: bool = False

    def __post_init__(self) -> None:
        history = self.schema.history
        if not (history and history.packed and history.features[:1] == self.schema.catalogue[:1]):
            raise InputError(
                "next_item needs data.history with packed = true, and data.catalogue to name the "
                "first of its features."
            )
        super().__post_init__()

    @property
    def couples_rows(self) -> bool:  # type: ignore[override]
        return self.softmax != "row"

    @property
    def _events(self) -> History:
        assert self.schema.history
        return self.schema.history

    def features(self, data: DataSpec, spec: Callable[[str], FeatureSpec]) -> Sequence[FeatureSpec]:
        item, count = spec(self.item), self.negatives
        if self.couples_rows:
            if item.table.kind == "hash":
                raise InputError('A hash table of items needs task.settings.softmax = "row".')
            # The whole catalogue is one more lookup, a slice for each row. So its vectors are
            # sharded as the batch is, and their gradients join the others in one update.
            count = -(-item.table.vocabulary_size // data.batch_size)
        histories = [spec(name + HISTORY) for name in self._events.features]
        for each in histories:
            if each.table.embedding_dim != item.table.embedding_dim:
                raise InputError(
                    f"{each.name!r} is added to the items' vectors, so needs their dim."
                )
        return [
            item,
            *(dataclasses.replace(each, combiner="none") for each in histories),
            FeatureSpec(_CANDIDATES, item.table, combiner="none", bag_size=count, drawn=True),
        ]

    def build(self, data: DataSpec, features: Sequence[FeatureSpec], rngs: nnx.Rngs) -> nnx.Module:
        found = self.model.find()
        if not (self.model.takes("length") or isinstance(found, Encoder)):
            raise InputError('next_item needs a sequence encoder: model.kind = "sasrec" or "hstu".')
        if self.times and not self.model.takes("times"):
            raise InputError(f"A {self.model.kind} model makes no use of task.settings.times.")
        dims = {self.item: features[0].table.embedding_dim}
        return self.model.build(0, dims, rngs, length=self._events.length, times=self.times)

    def sample(self, batch: Batch, draw: Draw) -> Batch:
        catalogue = draw.catalogue
        assert catalogue
        batch, count = super().sample(batch, draw), draw.features[_CANDIDATES].bag_size
        if draw.step is None:
            numbers = np.full((len(batch.mask), 1), NO_ITEM, np.int32)
        elif self.couples_rows:
            numbers = np.array(draw.rows, np.int32)[:, None] * count + np.arange(count, dtype="i4")
            numbers[numbers >= len(catalogue)] = NO_ITEM
        else:
            numbers = draw.items("negatives", count)
        lengths = np.count_nonzero(numbers != NO_ITEM, axis=1).astype(np.int32)
        candidates = Bags(catalogue.items.ids[self.item][numbers], lengths)  # type: ignore[index]

        history = as_bags(batch.ids[self.history])
        places = np.arange(history.ids.shape[1])[None]
        stops = places.size if history.lengths is None else np.asarray(history.lengths)[:, None]
        is_last = np.broadcast_to(places == stops - 1, history.ids.shape)
        following = np.roll(catalogue.find(history), -1, axis=1)
        following = np.where(is_last, batch.targets["item"][:, None], following)
        has_next = (places < stops) & (np.asarray(batch.dense)[:, -places.size :] != END)
        targets = {
            "next": np.where(has_next, following, np.int32(NO_ITEM)),
            "is_last": np.ascontiguousarray(is_last),
            "candidates": numbers,
        }
        return dataclasses.replace(
            batch,
            ids=batch.ids | {_CANDIDATES: candidates},
            targets=batch.targets | targets,
            shared={"num_items": np.array(len(catalogue), np.uint32)},
        )

    def weights(self, batch: Batch) -> Mapping[str, Array]:
        return {"loss": batch.targets["next"] != NO_ITEM}

    def losses(self, model: Any, inputs: Inputs, batch: Batch) -> Mapping[str, jax.Array]:
        assert inputs.key is not None
        following, numbers = (jnp.asarray(batch.targets[name]) for name in ("next", "candidates"))
        queries = self._encode(model, inputs) / self.temperature
        items = jnp.where(
            batch.targets["is_last"][..., None],
            inputs.vectors[self.item][:, None],
            jnp.roll(inputs.vectors[self.history], -1, axis=1),
        )
        positives = (queries * self.scaled(items)).sum(axis=2)
        arguments = queries, positives, following, self.scaled(inputs.vectors[_CANDIDATES]), numbers
        if self.softmax == "row":
            return {"loss": softmax.against_own(*arguments)}
        chosen = None
        if self.softmax == "position":
            words = random_words(inputs.key, (*following.shape, self.negatives))
            chosen = (words % batch.shared["num_items"]).astype(jnp.int32)
        return {"loss": softmax.against_all(*arguments, chosen=chosen)}

    def query(self, model: Any, inputs: Inputs) -> jax.Array:
        present = inputs.present[self.history]
        last = jnp.where(present, jnp.arange(present.shape[1])[None], 0).max(axis=1)
        return jnp.take_along_axis(self._encode(model, inputs), last[:, None, None], axis=1)[:, 0]

    def signatures(self) -> Mapping[str, Signature]:
        return {
            "query": Signature(
                lambda model, inputs: {"vector": self.query(model, inputs)},
                [name + HISTORY for name in self._events.features],
                [GAPS] if self.times else False,
            ),
            "item": Signature(
                lambda _, inputs: {"vector": self.scaled(inputs.vectors[self.item])},
                [self.item],
                False,
            ),
        }

    def _encode(self, model: Encoder, inputs: Inputs) -> jax.Array:
        """Returns the query after each place."""
        present = inputs.present[self.history]
        gaps = inputs.dense[:, -present.shape[1] :] if inputs.dense.shape[1] else None
        first, *others = (inputs.vectors[name + HISTORY] for name in self._events.features)
        return self.scaled(model(sum(others, first), Sequences.of(present, gaps), inputs.key))
