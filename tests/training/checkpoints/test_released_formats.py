"""A checkpoint of every released format opens, and trains on as its own release did."""

import json
import shutil

import pytest

from recjax.training.loop import train
from recjax.training.resume.trained_run import load_run
from tests.training.checkpoints.make_fixture import FOLDER


def test_version_1(tmp_path):
    workdir = shutil.copytree(FOLDER, tmp_path / "run")
    run = load_run(workdir)
    assert run.state.step == 4
    assert run.state.embed.dynamic_tables == {"offloaded", "hash"}

    result = train(run.blueprint.config, "synthetic", workdir)
    expected = json.loads((FOLDER / "result_at_step_6.json").read_text())
    assert result["steps"] == 6
    assert {key: result[key] for key in expected} == pytest.approx(expected, abs=1e-5)
