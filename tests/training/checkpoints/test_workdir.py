"""The files of a work folder, apart from its checkpoints."""

from recjax.data import Categorical, DataConfig, Transform
from recjax.training.state import Blueprint
from recjax.training.workdir import Workdir
from tests.training.checkpoints.runs import tiny


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert str(Workdir("~/run").path) == str(tmp_path / "run")
    assert str(Workdir("gs://bucket/run").path) == "gs://bucket/run"


def test_an_unused_transform_is_replaced_and_the_users_files_stay(tmp_path):
    (tmp_path / "transform").mkdir()
    (tmp_path / "transform" / "clean.py").write_text("mine")
    for size in 5, 6:
        column = Categorical(("f",), encoding="hash", vocabulary_size=size)
        transform = Transform.stated(DataConfig(categorical=(column,)))
        Workdir(tmp_path).describe(Blueprint.stated(tiny()), transform)
        assert Transform.load(tmp_path / "transform").fingerprint == transform.fingerprint
    assert (tmp_path / "transform" / "clean.py").read_text() == "mine"


def test_metrics_survive_kills(tmp_path):
    (tmp_path / "metrics.jsonl").write_bytes(
        b"""{"step": 1, "split": "train", "loss": 9}
{"step": 2, "split": "train", "loss": 8}
{"step": 3, "split": "tra\x00\xff
[1]

{"step": 2, "split": "train", "loss": 7}\r
{"step": 4, "split": "train", "loss": 6}
{"step": 3, "sp"""
    )
    lines = Workdir(tmp_path).read_metrics(last_step=3)
    assert {key: line["loss"] for key, line in lines.items()} == {(1, "train"): 9, (2, "train"): 7}
