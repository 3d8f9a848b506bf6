"""`metrics.jsonl` and the events, which TensorBoard's own reader checks."""

import errno
import json
import math

import pytest

from recjax.storage import background, paths
from recjax.training.report.metrics_files import MetricsFiles
from recjax.training.workdir import Workdir


def record(folder, first, last, loss):
    files = MetricsFiles(Workdir(folder))
    files.on_start(None, None, first, last)
    for step in range(first + 100, last + 1, 100):
        files.on_log(step, {"loss": loss, "größe/recall@10": 1e300, "auc": None})
        files.on_save(step)
    files.close()


def test_a_resumed_run_replaces_the_steps_after_its_checkpoint(root, hurry, tmp_path):
    reader = pytest.importorskip("tensorboard.backend.event_processing.plugin_event_accumulator")
    record(root, 0, 400, 0.5)
    record(root, 200, 300, 0.25)
    expected = [(100, 0.5), (200, 0.5), (300, 0.25)]
    lines = map(json.loads, (root / "metrics.jsonl").read_text().splitlines())
    assert [(line["step"], line["loss"]) for line in lines] == expected

    (copy := tmp_path / "copy").mkdir()
    for file in (root / "tensorboard").iterdir():
        (copy / file.name).write_bytes(file.read_bytes())
    events = reader.EventAccumulator(str(copy)).Reload()
    found = {
        tag: [(each.step, *each.tensor_proto.float_val) for each in events.Tensors(tag)]
        for tag in events.Tags()["tensors"]
    }
    large = [(step, math.inf) for step, _ in expected]
    assert found == {"train/loss": expected, "train/größe/recall@10": large}


def test_a_full_disk_ends_nothing(tmp_path, hurry, monkeypatch, caplog):
    def fail_to_write(operation, *arguments):
        if operation.__name__ in ("write", "append"):
            raise OSError(errno.ENOSPC, "No space left on device")
        return operation(*arguments)

    monkeypatch.setattr(paths, "_perform", fail_to_write)
    monkeypatch.setattr(background, "PATIENCE_S", 0.05)
    record(tmp_path, 0, 100_000, 0.5)
    assert f"{tmp_path}/metrics.jsonl could not be brought up to date" in caplog.text
    assert len(caplog.records) <= 4
