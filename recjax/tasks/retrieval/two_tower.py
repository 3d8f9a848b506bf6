"""Two towers, trained by a softmax over the items of the global batch."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from pydantic import NonNegativeInt, PositiveInt

from recjax.data import Batch
from recjax.data.columns import events
from recjax.embeddings.bags import Array
from recjax.embeddings.search import NO_ITEM
from recjax.embeddings.specs import FeatureSpec
from recjax.errors import InputError
from recjax.models.two_tower import Side, Towers
from recjax.tasks.draw import Draw
from recjax.tasks.retrieval import softmax
from recjax.tasks.retrieval.base import Retrieval
from recjax.tasks.task import DataSpec, Inputs, Signature


@dataclasses.dataclass(frozen=True, kw_only=True)
class TwoTower(Retrieval):
    """The item's tower reads all that the catalogue's columns decide, and the query's the rest.

    Attributes:
        hidden: The hidden layers of each tower.
        log_q: Corrects each logit for how often its item is a candidate.
        negatives: Further candidates for each row of the batch, drawn evenly from the catalogue.
    """

    hidden: tuple[PositiveInt, ...] = ()
    dropout: float = 0.0
    log_q: bool = True
    negatives: NonNegativeInt = 0

    couples_rows: ClassVar[bool] = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.schema.history and self.schema.history.packed:
            raise InputError("A packed row holds several users. Unset data.history.packed.")

    @functools.cached_property
    def _sides(self) -> dict[str, tuple[tuple[str, ...], tuple[str, ...]]]:
        """The features and the dense columns of each tower."""
        features, dense = events.of_items(self.schema)
        others = [each for each in self.schema.sparse if each.name not in features]
        for each in others:
            if set(each.crossed) & set(features):
                raise InputError(f"The cross {each.name!r} belongs to neither tower; remove it.")
        columns = dict.fromkeys(c.column for c in self.schema.dense if c.column not in dense)
        if not others:
            raise InputError("TwoTower needs a categorical feature of the query, such as the user.")
        return {"query": (tuple(c.name for c in others), tuple(columns)), "item": (features, dense)}

    def features(self, data: DataSpec, spec: Callable[[str], FeatureSpec]) -> Sequence[FeatureSpec]:
        features = [spec(name) for name in data.features]
        for each in features:
            if each.combiner == "none":
                raise InputError(f"A tower needs {each.name!r} pooled; give it another combiner.")
        return features + [
            dataclasses.replace(spec(name), name=f"{name}:{n}", ids_from=None, drawn=True)
            for n in range(self.negatives)
            for name in self._sides["item"][0]
        ]

    def build(self, data: DataSpec, features: Sequence[FeatureSpec], rngs: nnx.Rngs) -> nnx.Module:
        dims = {each.name: each.table.embedding_dim for each in features}
        options: dict[str, Any] = {"hidden": self.hidden, "dropout": self.dropout, "rngs": rngs}
        query, item = (
            Side(data.dense_places(dense), {n: dims[n] for n in names}, dims[self.item], **options)
            for names, dense in self._sides.values()
        )
        return Towers(query, item)

    def sample(self, batch: Batch, draw: Draw) -> Batch:
        catalogue = draw.catalogue
        assert catalogue
        batch, drawn = super().sample(batch, draw), draw.items("negatives", self.negatives)
        ids, targets = dict(batch.ids), dict(batch.targets)
        for n in range(self.negatives):
            items = catalogue.take(drawn[:, n])
            ids |= {f"{name}:{n}": each for name, each in items.ids.items()}
            targets[f"dense:{n}"] = items.dense
        numbers = np.concatenate([targets["item"][:, None], drawn], axis=1)
        counts = np.where(numbers == NO_ITEM, 1, catalogue.counts[numbers].clip(1))
        chances = counts / catalogue.num_positives + self.negatives / len(catalogue)
        # The chances are those of positives, so no other row brings candidates.
        is_positive = np.asarray(batch.mask & (self.row_weights(batch) > 0))
        targets["candidates"] = np.where(is_positive[:, None], numbers, np.int32(NO_ITEM))
        targets["log_q"] = (np.log(chances) * self.log_q).astype(np.float32)
        return dataclasses.replace(batch, ids=ids, targets=targets)

    def weights(self, batch: Batch) -> Mapping[str, Array]:
        return {"loss": self.row_weights(batch)}

    def query(self, model: Towers, inputs: Inputs) -> jax.Array:
        dense = inputs.dense[:, np.array(model.query.dense_places, int)]
        return self.scaled(model.query(dense, inputs.vectors))

    def losses(self, model: Any, inputs: Inputs, batch: Batch) -> Mapping[str, jax.Array]:
        dense = inputs.dense[:, np.array(model.item.dense_places, int)]
        items = [model.item(dense, inputs.vectors)]
        for n in range(self.negatives):
            vectors = {name: inputs.vectors[f"{name}:{n}"] for name in model.item.names}
            items.append(model.item(batch.targets[f"dense:{n}"], vectors))
        candidates = self.scaled(jnp.stack(items, axis=1))
        queries = self.query(model, inputs)[:, None] / self.temperature
        numbers, log_q = (jnp.asarray(batch.targets[name]) for name in ("candidates", "log_q"))
        positives = (queries * candidates[:, :1]).sum(axis=2) - log_q[:, :1]
        losses = softmax.against_all(queries, positives, numbers[:, :1], candidates, numbers, log_q)
        return {"loss": losses[:, 0]}

    def signatures(self) -> Mapping[str, Signature]:
        def vector(side: str, model: nnx.Module, inputs: Inputs) -> Mapping[str, jax.Array]:
            return {"vector": self.scaled(getattr(model, side)(inputs.dense, inputs.vectors))}

        return {
            side: Signature(functools.partial(vector, side), features, dense)
            for side, (features, dense) in self._sides.items()
        }
