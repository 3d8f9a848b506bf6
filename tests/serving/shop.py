"""A small model of raw rows, with a user's and an item's columns, and the scores it should give."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
from flax import nnx

import recjax
from recjax.data import Categorical, Cross, DataConfig, Dense, Transform, prepare

CONFIG = DataConfig(
    dense=(Dense(("age",), standardize=True), Dense(("price",), log=True)),
    categorical=(
        Categorical(("user",), type="integer", encoding="raw"),
        Categorical(("city", "item")),
        Categorical(("seen",), bag_size=3, separator="|"),
    ),
    crosses=(Cross(("city", "item")),),
)
USER = ("age", "user", "city", "seen")


def make_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    items = [f"item{i}" for i in range(40)]
    return [
        {
            "age": int(rng.integers(18, 80)),
            "price": None if rng.random() < 0.1 else float(rng.integers(1, 400) / 4),
            "user": int(rng.integers(60)),
            "city": str(rng.choice(["Bern", "Oslo", "Rome"])),
            "item": str(rng.choice(items)),
            "seen": rng.choice(items, rng.integers(4)).tolist(),
        }
        for _ in range(count)
    ]


def split(rows, shared=USER):
    """Returns the rows without the `shared` columns, and the first row's values of those."""
    rest = [{name: value for name, value in row.items() if name not in shared} for row in rows]
    return rest, {name: rows[0][name] for name in shared}


class Model(nnx.Module):
    def __init__(self, width, seed):
        self.out = nnx.Linear(width, 1, rngs=nnx.Rngs(seed))

    def __call__(self, dense, activations):
        return self.out(jnp.tanh(jnp.hstack([dense, *map(activations.get, sorted(activations))])))


@dataclasses.dataclass
class Shop:
    transform: Transform
    embed: recjax.EmbeddingCollection
    model: Model
    tables: dict

    def export(self, path, **options):
        recjax.export_model(path, self.embed, self.model, transform=self.transform, **options)
        return path

    def scores(self, rows):
        """Returns the probabilities from the training's encoder and plain NumPy."""
        batch = self.transform.encode(rows)
        columns = [batch.dense]
        for name, ids in sorted(batch.ids.items()):
            bags = (
                ids if isinstance(ids, recjax.Bags) else recjax.Bags(ids[:, None], [1] * len(ids))
            )
            table = self.tables[name]
            pooled = [
                sum((table[i] for i in bag[:length] if i < len(table)), np.zeros(4))
                for bag, length in zip(bags.ids, bags.lengths, strict=True)
            ]
            columns.append(np.array(pooled))
        kernel, bias = jax.device_get((self.model.out.kernel[...], self.model.out.bias[...]))
        return 1 / (1 + np.exp(-(np.tanh(np.hstack(columns)) @ kernel + bias)[:, 0]))


def fit(folder, config=CONFIG):
    frame = pl.DataFrame(make_rows(200)).with_columns(label=pl.int_range(200) % 2)
    return prepare(config, frame, folder, seed=0).transform


def make_shop(transform, seed=0):
    """Returns a model of random weights. Its hash table has the users below 50."""
    features, sgd = [], recjax.SGD(0.1)
    for each in transform.features:
        size, kind = each.vocabulary_size or 128, "static" if each.vocabulary_size else "hash"
        table = recjax.TableSpec(each.name, size, 4, optimizer=sgd, kind=kind)
        features.append(
            recjax.FeatureSpec(each.name, table, combiner="sum", bag_size=each.bag_size)
        )
    embed = recjax.EmbeddingCollection(features, devices=jax.devices()[:1])
    rng, tables = np.random.default_rng(seed), {}
    for each in transform.features:
        rows = tables[each.name] = rng.normal(size=(each.vocabulary_size or 50, 4)).astype("f4")
        embed.write_rows(each.name, rows, np.arange(len(rows)))
    return Shop(transform, embed, Model(transform.num_dense + 4 * len(features), seed), tables)
