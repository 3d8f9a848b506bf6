"""From raw rows to served scores, in a bucket and under odd names."""

import gzip
import json
import os
import tempfile

import numpy as np
import pytest

from recjax.storage import Path
from tests import processes
from tests.storage import faults
from tests.storage.tiny import CONFIG, ODD, ROWS

pytestmark = pytest.mark.slow

SETTINGS = [
    "train.batch_size=6000",  # An epoch of 20 steps.
    "optimizer={kind='adagrad', learning_rate=0.05, initial_accumulator=0.1}",
    "schedule.decay_steps=0",
    "model.top=[16, 1]",
    "embeddings.kernel=xla",
]


def here(*argv):
    status, errors = faults.run(list(argv))
    assert status == 0, errors


def on_two_hosts(*argv):
    with processes.hosts(*argv) as hosts:
        assert "Traceback" not in "".join(map(processes.finish, hosts))


def scores(data, folder, run, *flags, store="memory"):
    """Trains, exports and predicts. Returns the score of each row."""
    run("train", *flags, f"--data={data}", f"--workdir={folder}/run")
    fill = [f"--store={store}"] * (store != "memory")
    run("export", f"--workdir={folder}/run", f"--output={folder}/model", *fill)
    output = folder / "scores [1]*?%#.csv"
    here("predict", f"--model={folder}/model", f"--input={data}", f"--output={output}", *fill)
    return np.array(output.read_text().split()[1:], np.float32)


def test_criteo_in_a_bucket_equals_the_local_run(bucket, data_dir, tmp_path):
    rows = gzip.decompress((data_dir / "criteo_kaggle_sample.tsv.gz").read_bytes())
    local, remote = Path(tmp_path) / ODD, Path(bucket.url) / ODD
    (local / "raw/day.tsv").write_bytes(rows)
    bucket.put(f"{ODD}/raw/", b"")
    bucket.put(f"{ODD}/raw/day.tsv", rows)
    flags = "--config=criteo_small_dlrm", *(f"--set={each}" for each in SETTINGS)

    expected = scores(local / "raw", local, here, *flags)
    assert len(expected) == rows.count(b"\n") and expected.std() > 0.01
    np.testing.assert_array_equal(scores(remote / "raw", remote / "one", here, *flags), expected)
    on_two = scores(remote / "raw/day.tsv", remote / "two", on_two_hosts, *flags)
    np.testing.assert_allclose(on_two, expected, rtol=0, atol=1e-5)


def test_every_path_may_have_odd_characters(tmp_path, monkeypatch):
    def run(folder):
        (folder / "day[1]/a b.csv").write_text(ROWS)
        (folder / "config.toml").write_text(CONFIG)
        (folder / "tmp").mkdir()
        monkeypatch.setattr(tempfile, "tempdir", f"{folder}/tmp")
        monkeypatch.setenv("XDG_CACHE_HOME", f"{folder}/cache")
        flags = [f"--config={folder}/config.toml", "--set=embeddings.cache_fraction=0.5"]
        flags += [f"--set=embeddings.offload_dir={folder}/rows"]
        data = folder / "day[1]/*.csv"
        here("train", *flags, f"--data={data}", f"--workdir={folder}/run", "--set=train.steps=1")
        found = scores(data, folder, here, *flags, store=f"rocksdb:{folder}/store")
        here("evaluate", f"--workdir={folder}/run", f"--data={data}")
        return found

    odd = run(Path(tmp_path) / f"{ODD} {{0}}'$x")
    assert len(os.listdir(tmp_path)) == 1
    np.testing.assert_array_equal(odd, run(Path(tmp_path) / "plain"))


def test_a_day_from_dask_continues_on_two_hosts_in_a_bucket(bucket, tmp_path):
    (config := tmp_path / "config.toml").write_text(CONFIG)
    (monday := tmp_path / "monday.csv").write_text(ROWS)
    (tuesday := tmp_path / "tuesday.csv").write_text(ROWS.replace("w1", "w9").replace("k2", "k8"))
    local, remote = Path(tmp_path), Path(bucket.url) / ODD
    for folder in local, remote:
        here("train", f"--config={config}", f"--data={monday}", f"--workdir={folder}/monday")
    flags = f"--config={config}", f"--continue_from={remote}/monday"
    with processes.dask_cluster(processes=False, protocol="tcp") as cluster:
        on_dask = f"--scheduler={cluster.scheduler_address}", f"--scratch={tmp_path}/scratch"
        here("preprocess", *flags, *on_dask, f"--data={tuesday}", f"--output={remote}/rows")
    on_two_hosts("train", *flags, f"--data={remote}/rows", f"--workdir={remote}/tuesday")
    flags = f"--config={config}", f"--continue_from={local}/monday"
    here("train", *flags, f"--data={tuesday}", f"--workdir={local}/tuesday")

    expected, found = (json.loads((f / "tuesday/result.json").read_text()) for f in (local, remote))
    assert (found["first_step"], found["steps"]) == (expected["first_step"], 4)
    assert found["next_day"] == pytest.approx(expected["next_day"], abs=1e-5)
    for key in "train_loss", "logloss":
        assert found[key] == pytest.approx(expected[key], abs=1e-5)
