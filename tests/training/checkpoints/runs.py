"""The tiny run of these tests, and a reader of its files that needs no device."""

import json
import pathlib

import numpy as np
import orbax.checkpoint as ocp
from etils import epath

from recjax.config.loading import load_config
from recjax.embeddings.dynamic.saved_format import read_parts
from recjax.embeddings.dynamic.vocabulary import RECORD
from recjax.storage import Path
from recjax.training.observers import Observer

CONFIG = pathlib.Path(__file__).with_name("tiny.toml")
HASH = "embeddings.kind=hash", "embeddings.admit_after=2", "embeddings.expire_after=4"
OFFLOADED = ("embeddings.cache_fraction=0.15",)


def tiny(*overrides):
    return load_config(CONFIG, overrides)


class At(Observer):
    """Calls `action` when a step is done, or has been evaluated."""

    def __init__(self, action, *, step=None, evaluation=None):
        self.action, self.step, self.evaluation = action, step, evaluation

    def on_step(self, step, *figures):
        if step == self.step:
            self.action()

    def on_eval(self, step, metrics):
        if step == self.evaluation:
            self.action()


def names_in(workdir):
    return sorted(
        (path.name for path in (workdir / "checkpoints").iterdir()), key=lambda x: (len(x), x)
    )


def contents(workdir, step):
    """Returns what a checkpoint says of the model, whatever its plan, as the docs describe it."""
    folder = workdir / "checkpoints" / str(step)
    arrays = dict(ocp.PyTreeCheckpointHandler().restore(epath.Path(folder)))
    forms = json.loads((folder / "checkpoint.json").read_text())["tables"]
    for index in (folder / "tables").glob("host-*.json"):
        for chunk in json.loads(index.read_text())["chunks"]:
            form, count, width = forms[chunk["table"]], chunk["count"], chunk["width"]
            shape = (
                form["vocabulary_size"],
                form["states"].get(chunk["state"], form["embedding_dim"]),
            )
            whole = arrays.setdefault(
                (chunk["table"], chunk["state"]), np.full(shape, np.nan, "f4")
            )
            values = np.fromfile(
                index.parent / chunk["file"],
                chunk.get("dtype", "<f4"),
                count * width,
                offset=chunk["offset"],
            )
            rows = whole[chunk["first_id"] :: chunk["stride"]][:count]
            rows[:, chunk["column"] : chunk["column"] + width] = values.reshape(count, width)
    parts = read_parts(dynamic) if (dynamic := Path(folder / "dynamic")).exists() else []
    for name, table in parts[0].tables.items() if parts else ():
        for kind, record in ("rows", table.record), ("waiting", RECORD):
            found = [
                c for p in parts for c in p.read(dynamic, getattr(p.tables[name], kind), record)
            ]
            records = np.concatenate([np.zeros(0, record), *found])
            records = records[records["key"].argsort()]
            for field in set(record.names) - {"row", "slot", "last_used"}:
                is_values = field == "values"
                arrays[name, kind, field] = table.values(records) if is_values else records[field]
    return arrays


def figures(workdir):
    """Returns the lines of metrics.jsonl and then result.json, without what a clock decides."""
    texts = [
        *(workdir / "metrics.jsonl").read_text().splitlines(),
        (workdir / "result.json").read_text(),
    ]
    return [{k: v for k, v in json.loads(text).items() if "second" not in k} for text in texts]


def assert_same_model(actual, expected, atol=0.0):
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if atol and values.dtype.kind == "f":
            np.testing.assert_allclose(
                actual[name], values, 0, atol, equal_nan=False, err_msg=str(name)
            )
        else:
            assert actual[name].tobytes() == values.tobytes(), name
