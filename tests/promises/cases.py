"""The tasks and models that are held to the promises. A new one adds a line to `CASES`."""

import dataclasses
import pathlib

import numpy as np
import polars as pl

from recjax.config.loading import config_from_dict

EXAMPLES = pathlib.Path(__file__).parents[2] / "examples"
HASH = ("embeddings.kind=hash", "embeddings.admit_after=2")
EVENTS = ("data.eval_data=none", "data.split=last", "data.group=user", "data.time=time")
ITEMS = "data.categorical=[{columns=['item']}]", "data.dense=none"
SEQUENCES = (*EVENTS, *ITEMS, "data.catalogue=['item']", "train.batch_size=7")
SEQUENCES += ("data.history={features=['item'], length=5, packed=true}",)


@dataclasses.dataclass(frozen=True)
class Case:
    """Overrides of `BASE`. A case that is not `thorough` is not resumed on its own mesh too."""

    settings: tuple[str, ...]
    thorough: bool = True

    def config(self, *overrides):
        return config_from_dict(BASE, [*self.settings, *overrides])


def case(*settings, thorough=True):
    return Case(settings, thorough)


CASES = {
    "dlrm": case("model={bottom=[8, 4], top=[8, 1], dropout=0.2}", *HASH),
    "own_model": case(
        "model={kind='own_model:Gated', settings={width=8, dropout=0.2}}", "train.microbatches=2"
    ),
    "own_task": case("task={kind='own_task:Pairwise', settings={negatives=3}}"),
    # Its static tables are offloaded on the second mesh, so both ways to the noise are compared.
    "bfloat16": case("model={bottom=[4], top=[1]}", "embeddings.dtype=bfloat16"),
    "sequence": case(
        "model.kind=tests.promises.models:LastSeen",
        "embeddings.features.history.combiner=none",
        *HASH,
    ),
    # One case holds every further built-in model, since a case's cost is mostly not its model's.
    "built_in": case(
        "model.kind=tests.promises.models:AllBuiltIn",
        "data.labels=[{column='label'}, {column='like'}, {column='stars', kind='numeric'}]",
        "loss.labels={like={follows='label', weight=2}, stars={weight=0.1, huber_delta=1}}",
        "optimizer.l2=0.01",
        "optimizer.weight_decay=0.01",
        "optimizer.learning_rate=0.03",
        thorough=False,
    ),
    "two_tower": case(
        "task={kind='two_tower', settings={hidden=[5], negatives=1, k=[5]}}",
        "data.catalogue=['item', 'y']",
        *HASH,
        thorough=False,
    ),
    "hstu": case(
        "task={kind='next_item', settings={negatives=6, times=true, temperature=1, k=[5]}}",
        "model={kind='hstu', settings={num_blocks=1}}",
        *SEQUENCES,
        *HASH,
    ),
    "sasrec": case(
        "task={kind='next_item', settings={softmax='full', temperature=1, k=[5]}}",
        "model={kind='sasrec', settings={num_blocks=1, num_heads=2}}",
        *SEQUENCES,
        thorough=False,
    ),
    "din": case(
        "model={kind='din', settings={attention=[3], hidden=[4]}}",
        "data.history={features=['item'], length=3}",
        "embeddings.features.item_history.combiner=none",
        *EVENTS,
        *ITEMS,
        thorough=False,
    ),
}

BASE = {
    "data": {
        "dense": [{"columns": ["x", "y"]}],
        "categorical": [
            {"columns": ["user"]},
            {"columns": ["item"], "table": "item"},
            {"columns": ["history"], "table": "item", "bag_size": 3, "separator": "|"},
        ],
        "eval_data": "eval.csv",
    },
    "embeddings": {"dim": 4, "init_scale": 0.3, "kernel": "xla"},
    # Adam would blow rounding up to a whole step wherever a gradient is zero.
    "optimizer": {"kind": "adagrad", "learning_rate": 0.1, "initial_accumulator": 0.1},
    # No mesh divides the batch, and each epoch ends in a short one.
    "train": {"batch_size": 25, "steps": 20, "log_every": 5},
    "eval": {"batch_size": 31},
    "checkpoint": {"every": 10},
}


def write_rows(folder):
    """Writes `train.csv` and `eval.csv`, which has users and items that training lacks."""
    rng = np.random.default_rng(0)
    for name, count, limit in ("train", 160, 40), ("eval", 70, 50):
        users, items = rng.integers(limit, size=(2, count))
        x, y = rng.normal(size=(2, count)).round(3)
        clicks = x + (users + items) % 2 + rng.normal(size=count) > 0.5
        columns = {
            "label": clicks.astype(int),
            "like": (clicks & (y > 0)).astype(int),
            "stars": (3 + y + clicks).round(1),
            "x": x,
            "y": y,
            "user": [f"u{user}" for user in users],
            "item": [f"i{item}" for item in items],
            "history": [
                "|".join(f"i{item}" for item in rng.integers(limit, size=rng.integers(4)))
                for _ in range(count)
            ],
        }
        columns["time"] = 1_700_000_000 + rng.integers(10**6, size=count)
        if name == "eval":  # A request brings the history that training takes from the log.
            columns["item_history"] = columns["history"]
            columns["history_gaps"] = [
                "|".join(["60"] * len(x.split("|"))) for x in columns["history"]
            ]
        pl.DataFrame(columns).write_csv(folder / f"{name}.csv")
