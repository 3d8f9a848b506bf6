"""A task of your own: Bayesian personalised ranking (Rendle et al., 2009).

Each clicked item should outscore random ones. Run this in the folder of `own_task.toml`:

recjax train --config=own_task.toml
"""

import dataclasses

import jax.numpy as jnp
import numpy as np
from flax import nnx

import recjax


@dataclasses.dataclass(frozen=True)
class Pairwise(recjax.Task):
    negatives: int = 1

    def features(self, data, spec):
        item = spec("item")
        # With the item's table, a negative has the same vector as that item has when clicked.
        drawn = recjax.FeatureSpec("drawn", item.table, combiner="none", bag_size=self.negatives)
        return [spec("user"), item, drawn]

    def build(self, data, features, rngs):
        user, item, _ = (feature.table.embedding_dim for feature in features)
        return nnx.Linear(user, item, rngs=rngs)

    def sample(self, batch, draw):
        drawn = draw.ids("drawn", self.negatives)
        return dataclasses.replace(batch, ids=batch.ids | {"drawn": drawn.ids})

    def weights(self, batch):
        return {"pairs": batch.labels}  # Only clicked rows count.

    def losses(self, model, inputs, batch):
        return {"pairs": -nnx.log_sigmoid(margins(model, inputs)).mean(axis=1)}

    def collect(self, model, inputs, batch):
        return {"margins": margins(model, inputs), "clicked": batch.labels > 0}

    def metrics(self):
        return {"wins": recjax.Metric(lambda rows: np.mean(rows["margins"][rows["clicked"]] > 0))}

    def signatures(self):
        return {
            "score": recjax.Signature(score, ["user", "item"], dense=False),
            "user": recjax.Signature(user_vector, ["user"], dense=False),
        }


def user_vector(model, inputs):
    return {"vector": model(inputs.vectors["user"])}


def score(model, inputs):
    user, item = model(inputs.vectors["user"]), inputs.vectors["item"]
    return {"score": (user * item).sum(axis=1), "item_norm": jnp.linalg.norm(item, axis=1)}


def margins(model, inputs):
    """Returns by how much each row's item outscores each of its negatives."""
    differences = inputs.vectors["item"][:, None] - inputs.vectors["drawn"]
    return jnp.einsum("bd,bnd->bn", model(inputs.vectors["user"]), differences)
