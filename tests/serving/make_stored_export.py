"""Writes a tiny export from made-up rows, with the scores that its trainer gave.

    python -m tests.serving.make_stored_export tests/serving/export_v2

Run it once for each new format version, with the oldest supported JAX. Never replace one.
"""

import pathlib
import random
import sys
import tempfile

import polars as pl
from scipy.special import expit

import recjax
from recjax.config.loading import config_from_dict
from recjax.training.observers import Observer

SETTINGS = {
    "data": {
        "dense": [{"columns": ["price"], "log": True, "standardize": True}],
        "categorical": [
            {"columns": ["city"]},
            {"columns": ["user"], "encoding": "raw"},
            {"columns": ["tags"], "bag_size": 2, "separator": "|", "weights": ["strengths"]},
            {"columns": ["price"], "boundaries": [10, 30]},
        ],
        "crosses": [{"columns": ["city", "user"], "encoding": "hash", "vocabulary_size": 7}],
        "eval_fraction": 0.25,
    },
    "embeddings": {"dim": 2, "init_scale": 1.0, "combiner": "mean"},
    "model": {"bottom": [2], "top": [4, 1]},
    "train": {"batch_size": 16},
}


class Scores(Observer):
    def on_scores(self, step, logits, labels):
        self.probabilities, self.labels = expit(logits), labels


def made_up_rows(count):
    r = random.Random(0)
    return pl.DataFrame(
        {
            "label": r.randrange(2),
            "price": r.choice([None, *range(50)]),
            "city": r.choice(["Bern", "Zürich", "007", None]),
            "user": r.choice([str(r.randrange(index + 1) << 40), f"u{r.randrange(3)}"]),
            "tags": "|".join(r.sample(["red", "new", "sale"], size := r.randrange(3))),
            "strengths": "|".join(str(r.randint(1, 4)) for _ in range(size)),
        }
        for index in range(count)
    )


def main(folder):
    rows, trainer = made_up_rows(64), Scores()
    with tempfile.TemporaryDirectory() as run:
        recjax.train(config_from_dict(SETTINGS), rows, run, observers=[trainer])
        recjax.export(run, folder / "model")
    held_out = rows.tail(16).drop("label").with_columns(probability=trainer.probabilities)
    held_out.write_csv(folder / "rows.csv")


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
