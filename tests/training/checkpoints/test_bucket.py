"""A whole run in a `gs://` work folder, on a stand-in for Cloud Storage."""

import json

import pytest

from recjax.training.loop import train
from tests import processes
from tests.training.checkpoints import bucket
from tests.training.checkpoints.runs import CONFIG, assert_same_model, contents, tiny

pytestmark = pytest.mark.slow

SETTINGS = (
    "data.categorical=[{columns=['word']}, {columns=['key'], encoding='raw'}]",
    "data.eval_fraction=0.25",
    "checkpoint.best_metric=logloss",
)


def test_one_host_saves_to_a_bucket_and_two_resume(tmp_path):
    rows = [f"{i % 3 % 2},{i / 99},{i % 7},w{i % 13},k{i % 17}" for i in range(160)]
    data, here = tmp_path / "rows.csv", tmp_path / "here"
    data.write_text("\n".join(["label,I1,I2,word,key", *rows]))
    here.mkdir()
    flags = ["train", f"--config={CONFIG}", f"--data={data}", "--workdir=gs://bucket/run"]
    flags += [f"--set={each}" for each in SETTINGS]

    with bucket.serve(here) as (objects, env):
        processes.finish(processes.start(*flags, "--set=train.steps=15", env=env, cwd=here))
        objects["run/checkpoints/16/tables/0-0-0.bin"] = b"of a save that was cut short"
        with processes.hosts(*flags, devices=1, env=env, cwd=here) as hosts:
            output = "".join(map(processes.finish, reversed(hosts)))
    assert "Resuming from step 15" in output and "Traceback" not in output
    assert not list(here.iterdir()) and "run/running.json" not in objects

    for name in (name for name in objects if not name.endswith("/")):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_bytes(objects[name])
    copy, local = tmp_path / "run", tmp_path / "local"
    expected = train(tiny(*SETTINGS), str(data), local)
    assert json.loads((copy / "result.json").read_text())["best_step"] == expected["best_step"]
    assert_same_model(contents(copy, 20), contents(local, 20), atol=1e-5)
    steps = {int(path.name) for path in (copy / "checkpoints").iterdir()}
    assert steps == {expected["best_step"], 16, 20}
    lines = ((each / "metrics.jsonl").read_text().splitlines() for each in (copy, local))
    assert [json.loads(line)["step"] for line in next(lines)] == [
        json.loads(line)["step"] for line in next(lines)
    ]
    assert len(list((copy / "tensorboard").iterdir())) == 2 and (copy / "report.html").exists()
