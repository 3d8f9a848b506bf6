import importlib.metadata
import json

import pytest

from recjax.cli.main import run
from recjax.config.loading import config_to_dict, load_config

SHORT = "--config=demo", "--set=train.steps=60", "--set=eval.every=40", "--set=train.log_every=20"


def test_a_run_fills_its_work_folder_and_evaluates_again(tmp_path, capsys, caplog):
    assert run(["train", *SHORT, f"--workdir={tmp_path}"]) == 0
    printed, result = capsys.readouterr().out, json.loads((tmp_path / "result.json").read_text())
    assert "synthetic" in printed and f"{result['best_possible_auc']:.4f}" in printed
    assert (result["steps"], result["eval_rows"], result["synthetic"]) == (60, 50_000, True)
    assert 0.65 < result["auc"] < result["best_possible_auc"]
    assert (
        min(result[key] for key in ("train_loss", "logloss", "accuracy", "samples_per_second")) > 0
    )
    lines = [json.loads(line) for line in (tmp_path / "metrics.jsonl").read_text().splitlines()]
    assert [line["step"] for line in lines if line["split"] == "train"] == [20, 40, 60]
    assert [line["step"] for line in lines if line["split"] == "eval"] == [40, 60]
    assert json.loads((tmp_path / "config.json").read_text())["train"]["steps"] == 60
    assert (tmp_path / "checkpoints/60").is_dir() and list(tmp_path.rglob("events.out.tfevents*"))
    assert (tmp_path / "report.html").exists()

    assert f"{result['samples_per_second']:,.0f} samples/s" in printed and not caplog.text

    assert run(["evaluate", f"--workdir={tmp_path}", "--data=synthetic", "--step=60"]) == 0
    assert f"{result['auc']:.4f}" in capsys.readouterr().out


def test_a_run_that_outlasts_its_schedule_is_warned(tmp_path, caplog):
    assert run(["train", *SHORT, "--set=schedule.decay_steps=10", f"--workdir={tmp_path}"]) == 0
    assert "The learning rate is 0 from step 30 on" in caplog.text


@pytest.mark.parametrize(
    ("setting", "message"),
    [("model.bottom=[7]", "7"), ("embeddings.tables.C99.dim=4", "C99")],
)
def test_a_mistake_in_the_model_is_found_before_the_data_is_read(
    tmp_path, capsys, setting, message
):
    flags = "--config=criteo_small_dlrm", f"--data={tmp_path}/absent", f"--workdir={tmp_path}/run"
    assert run(["train", *flags, f"--set={setting}"]) == 2
    printed = capsys.readouterr().err
    assert message in printed and "absent" not in printed


def test_version_and_help(capsys):
    assert run(["--version"]) == 0
    assert capsys.readouterr().out.split() == ["recjax", importlib.metadata.version("recjax")]
    with pytest.raises(SystemExit, match="0"):
        run(["help", "train"])
    assert "of the config. It can be repeated.\n" in capsys.readouterr().out


def test_a_loss_that_is_not_finite_stops_the_run_and_is_not_saved(tmp_path, capsys):
    huge = "--set=optimizer={kind='sgd', learning_rate=1e30}"
    assert run(["train", *SHORT, huge, f"--workdir={tmp_path}"]) == 2
    assert "Lower optimizer.learning_rate" in capsys.readouterr().err
    assert not list(tmp_path.glob("checkpoints/*")) and not (tmp_path / "result.json").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "--config is required"),
        ("train --config=demo --wrokdir=x", "wrokdir"),
        ("train --config=demo extra", "Unexpected argument 'extra'"),
        ("train --config=dlrm_kaggle", "--data=synthetic"),
        ("train --config=dlrm_kaggle --data=absent.tsv", "absent.tsv"),
        ("train --config=demo --cpu_devices=2 --platform=tpu", "cannot go with"),
        ("train --config=demo --set embeddings.kernel=pallas_tpu", "pallas_tpu"),
        ("evaluate --workdir=absent --data=synthetic", "no checkpoint"),
        ("evaluate --workdir=absent --data=synthetic --step=-1", "a number or 'best'"),
        ("train --config=demo --train.steps=3", "--set KEY=VALUE"),
        ("train --config=demo --set train.steps=3 seed=1", "a --set for each"),
        ("train --config=demo --workdir=", "--workdir is empty"),
        ("train --config=demo --data=day_0 --data=day_1", "--data is given twice"),
        ("train --config=demo --workdir=run/config.json", "is a file"),
        ("train --config=run/config.json", "--workdir is required"),
    ],
)
def test_a_mistake_gives_one_message_and_status_2(
    arguments, message, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "run").mkdir()
    (tmp_path / "run/config.json").write_text(json.dumps(config_to_dict(load_config("demo"))))
    assert run(arguments.split()) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
@pytest.mark.parametrize("config", ["criteo_small_dlrm", "criteo_small_wide_deep"])
def test_the_criteo_sample_is_learned(config, data_dir, tmp_path):
    data = data_dir / "criteo_kaggle_sample.tsv.gz"
    assert run(["train", f"--config={config}", f"--data={data}", f"--workdir={tmp_path}"]) == 0
    result = json.loads((tmp_path / "result.json").read_text())
    assert result["eval_rows"] == 19_591 and result["auc"] >= 0.757


def test_an_evaluation_batch_is_no_larger_than_its_rows(tmp_path):
    assert run(["train", *SHORT, "--set=eval.batch_size=10000000000", f"--workdir={tmp_path}"]) == 0
    assert json.loads((tmp_path / "result.json").read_text())["eval_rows"] == 50_000
