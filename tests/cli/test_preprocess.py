import errno
import json
import os
from unittest import mock

import pytest

from recjax.cli.endings import Terminated
from recjax.cli.main import run
from recjax.data import store
from recjax.data.preprocessing import spill
from tests.data import samples

TINY = ["model.bottom=[4]", "model.top=[1]", "embeddings.dim=4", "eval.batch_size=256"]
CONFIG = ["--config=criteo_small_dlrm", *(f"--set={setting}" for setting in TINY)]


def test_preprocess_reports_mistakes_and_its_result(tmp_path, capsys):
    rows = samples.criteo_rows(141)
    rows[3][0] = "2"
    source, output = samples.write(tmp_path / "raw.tsv", rows), tmp_path / "out"
    command = ["preprocess", *CONFIG, f"--data={source}", f"--output={output}"]
    for flags, message in [([], "line 4, column label"), (["--memory=lots"], "such as 2GiB")]:
        assert run(command + flags) == 2
        assert message in capsys.readouterr().err and not output.exists()
    assert run([*command, "--set=data.skip_bad_rows=true"]) == 0
    printed = capsys.readouterr()
    assert "left out: 1" in printed.out and "120 training and 20 evaluation rows" in printed.out
    assert "Writing" in printed.err


def test_sigterm_leaves_only_the_finished_stages(tmp_path):
    source, output = samples.write(tmp_path / "raw.tsv", samples.criteo_rows(14)), tmp_path / "out"
    command = ["preprocess", *CONFIG, f"--data={source}", f"--output={output}"]
    with mock.patch.object(store, "write_file", side_effect=Terminated), pytest.raises(Terminated):
        run(command)
    assert sorted(os.listdir(output)) == ["_scratch", "_unfinished.json"]
    with mock.patch.object(spill, "parse", side_effect=AssertionError):
        assert run(command) == 0
    assert sorted(os.listdir(output)) == ["_recjax.json", "eval", "train", "transform"]


@pytest.mark.slow
def test_train_goes_on_with_its_preprocessing(tmp_path):
    source, workdir = (
        samples.write(tmp_path / "raw.tsv", samples.criteo_rows(140)),
        tmp_path / "run",
    )
    command = ["train", *CONFIG, f"--data={source}", f"--workdir={workdir}"]
    with mock.patch.object(store, "write_file", side_effect=OSError(errno.ENOSPC, "No space left")):
        assert run(command) == 2
    with mock.patch.object(spill, "parse", side_effect=AssertionError):
        assert run(command) == 0
    assert not [*workdir.rglob("_scratch"), *workdir.rglob("_unfinished.json")]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    source = samples.write(folder / "raw.tsv", samples.criteo_rows(140))
    assert run(["preprocess", *CONFIG, f"--data={source}", f"--output={folder / 'out'}"]) == 0
    source.unlink()
    assert run(["train", *CONFIG, f"--data={folder / 'out'}", f"--workdir={folder / 'run'}"]) == 0
    return folder / "run"


@pytest.mark.slow
def test_train_takes_the_output(trained):
    assert json.loads((trained / "result.json").read_text())["eval_rows"] == 20


@pytest.mark.slow
def test_real_unlabelled_file_is_scored_but_not_trained_on(data_dir, trained, tmp_path, capsys):
    assert run(["export", f"--workdir={trained}", f"--output={tmp_path / 'model'}"]) == 0
    scores = []
    for name in ("clean.tsv", "unlabelled.tsv"):
        files = [f"--input={data_dir / 'awkward' / name}", f"--output={tmp_path / name}.csv"]
        assert run(["predict", f"--model={tmp_path / 'model'}", *files]) == 0
        scores.append((tmp_path / f"{name}.csv").read_text().splitlines())
    assert scores[0] == scores[1] and len(scores[0]) == 1 + 350 and len(set(scores[0])) > 300
    flags = [f"--data={data_dir / 'awkward/unlabelled.tsv'}", f"--workdir={tmp_path / 'run'}"]
    assert run(["train", *CONFIG, *flags]) == 2
    assert "the label is missing" in capsys.readouterr().err


@pytest.mark.slow
def test_census_reaches_its_auc(data_dir, tmp_path):
    flags = [f"--data={data_dir / 'adult'}", f"--workdir={tmp_path}"]
    assert run(["train", "--config=census_wide_deep", *flags]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["eval_rows"] == 16_281 and result["auc"] >= 0.91
