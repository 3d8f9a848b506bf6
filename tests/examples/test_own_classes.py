"""The examples of a model and a task, through the commands, from the folder that holds them."""

import json
import shutil
import signal
import time

import numpy as np
import polars as pl
import pytest

from tests import processes
from tests.promises.cases import EXAMPLES

SMALL = (
    "--set=data.synthetic={planted=true, train_rows=20000, eval_rows=2000}",
    "--set=checkpoint.every=20",
    "--set=embeddings.kernel=xla",
)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "metric", "request_", "columns"),
    [
        (
            "own_model",
            "auc",
            [f"I{i}" for i in range(1, 5)] + [f"C{i}" for i in range(1, 7)],
            ["probability"],
        ),
        ("own_task", "wins", ["user", "item"], ["score", "item_norm"]),
    ],
)
def test_killed_resumed_on_another_mesh_and_served_without_its_source(
    tmp_path, name, metric, request_, columns
):
    def start(*arguments):
        return processes.start(*arguments, cwd=tmp_path)

    for suffix in ".py", ".toml":
        shutil.copy(EXAMPLES / (name + suffix), tmp_path)
    train = "train", f"--config={name}.toml", "--workdir=run", *SMALL
    with start(*train, "--set=train.steps=1000000", "--set=checkpoint.keep=3") as victim:
        while not (steps := [each for each in tmp_path.glob("run/checkpoints/*0")]):
            assert victim.poll() is None, victim.stdout.read()
            time.sleep(0.05)
        victim.send_signal(signal.SIGKILL)
    output = processes.finish(start(*train, "--set=train.steps=200", "--cpu_devices=3"))
    assert steps and "Resuming from step" in output and "on 3 x cpu" in output
    result = json.loads((tmp_path / "run/result.json").read_text())
    assert result["steps"] >= 200 and result[metric] > 0.65

    processes.finish(start("export", "--workdir=run", "--output=model"))
    (tmp_path / f"{name}.py").unlink()
    shutil.rmtree(tmp_path / "__pycache__", ignore_errors=True)
    pl.DataFrame({column: [1, 2, 3] for column in request_}).write_csv(tmp_path / "rows.csv")
    processes.finish(start("predict", "--model=model", "--input=rows.csv", "--output=scores.csv"))
    scores = pl.read_csv(tmp_path / "scores.csv")
    assert scores.columns == columns and np.unique(scores[columns[0]]).size == 3
