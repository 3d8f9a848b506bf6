import json
import shlex
from unittest import mock

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.cli.main import run
from tests.compat import peers


@pytest.fixture
def weights_flag(tmp_path):
    np.savez(tmp_path / "model.npz", **peers.torchrec_weights())
    return f"--weights={tmp_path / 'model.npz'}"


@pytest.mark.slow
def test_an_import_evaluates_exports_and_trains_on(tmp_path, weights_flag, capsys):
    random, weights = np.random.default_rng(1), peers.torchrec_weights()
    dense, labels = random.normal(size=(24, 2)), random.integers(2, size=24)
    ids = {name: random.integers(4, size=24) for name in ("user", "item", "city")}
    expected = peers.torchrec_probabilities(weights, dense, ids)
    rows = pl.DataFrame({"label": labels, "I1": dense[:, 0], "I2": dense[:, 1], **ids})
    rows.write_csv(data := tmp_path / "rows.csv")
    workdir, served, scores = tmp_path / "run", tmp_path / "served", tmp_path / "scores.csv"
    assert run(["import", weights_flag, f"--workdir={workdir}", "--set=train.batch_size=8"]) == 0
    assert "3 table(s) with 18 rows and the dense layers" in capsys.readouterr().out

    logloss = -np.log(np.where(labels, expected, 1 - expected)).mean()
    assert recjax.evaluate(workdir, data).logloss == pytest.approx(logloss, abs=1e-5)
    assert run(["export", f"--workdir={workdir}", f"--output={served}"]) == 0
    assert run(["predict", f"--model={served}", f"--input={data}", f"--output={scores}"]) == 0
    np.testing.assert_allclose(pl.read_csv(scores)["probability"], expected, atol=1e-5)

    assert run(["import", weights_flag, f"--workdir={workdir}"]) == 2
    flags = [f"--config={workdir}/config.json", f"--workdir={workdir}", f"--data={data}"]
    assert run(["train", *flags]) == 0
    assert json.loads((workdir / "result.json").read_text())["steps"] == 3
    before, after = weights[f"{peers.BAGS}.t_city.weight"], recjax.export_weights(workdir)["city"]
    assert (before != after).any(axis=1).tolist() == [True] * 4 + [False] * 3


def test_an_import_that_was_interrupted_can_be_repeated(tmp_path, weights_flag):
    argv = ["import", weights_flag, f"--workdir={tmp_path / 'run'}"]
    (tmp_path / "run/data").mkdir(parents=True)
    with mock.patch("recjax.checkpoints.folder.commit", side_effect=KeyboardInterrupt):
        assert run(argv) == 130
    assert [each.name for each in (tmp_path / "run").iterdir()] == ["data"]
    assert run(argv) == 0


def test_the_printed_config_is_one_that_import_takes(tmp_path, weights_flag, capsys):
    assert run(["import", weights_flag, "--print_config"]) == 0
    (config := tmp_path / "model.toml").write_text(capsys.readouterr().out)
    workdir = tmp_path / "it's a run"
    assert run(["import", weights_flag, f"--config={config}", f"--workdir={workdir}"]) == 0
    assert f"--workdir={workdir}" in shlex.split(capsys.readouterr().out.splitlines()[-1])
    assert run(["import", weights_flag, f"--workdir={config}"]) == 2
    assert "is not an empty folder" in capsys.readouterr().err
    exported = recjax.export_weights(workdir, layout="torchrec")
    peers.assert_equal_weights(exported, peers.torchrec_weights())


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--config=dlrm_kaggle", "numbers the values of 'C1' anew"),
        ("--set=data.dense=[{count=2, standardize=true}]", "Or give --data"),
        ("--slot_size_array=1,2,3", "for HugeCTR's tables"),
        ("--slot_size_array=1,x", "whole numbers"),
        ("--weights=other.npz", "one state dict's file"),
        ("--print_config", "does not take --workdir"),
    ],
)
def test_a_refused_import_writes_nothing(tmp_path, weights_flag, capsys, flag, message):
    assert run(["import", weights_flag, flag, f"--workdir={tmp_path / 'run'}"]) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run").exists()
