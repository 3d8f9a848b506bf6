"""Interrupted preprocessing goes on after its finished stages, and ends as if it had not been."""

import contextlib
import dataclasses
import errno
import os
import shutil
import tempfile
import threading
from unittest import mock

import numpy as np
import polars as pl
import pytest

from recjax.config.loading import config_from_dict
from recjax.data import prepare, preprocess, store
from recjax.data.preprocessing import exchange, stages
from recjax.errors import InputError
from recjax.storage import Lease, Path, lease
from tests.storage import emulator

DATA = {
    "dense": [{"columns": ["price"], "standardize": True}],
    "categorical": [{"columns": ["item"], "frequency_threshold": 2}, {"columns": ["brand"]}],
    "side_tables": [{"data": "items.csv", "key": "item", "columns": ["brand"]}],
}
CONFIGS = {
    "plain": DATA | {"split": "interleaved", "eval_fraction": 1 / 7, "test_data": "test.csv"},
    "histories": DATA
    | {"group": "user", "time": "time", "split": "last", "catalogue": ["item"]}
    | {"history": {"features": ["item"], "length": 3}},
}
PLAIN = config_from_dict({"data": CONFIGS["plain"]}).data
LAST = ["splitting", "fitting", "encoding", "regrouping"]
ALL = ["reading side tables", "reading", "reading", *LAST]


@pytest.fixture(autouse=True)
def hurried_and_in_two_levels(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.01)
    monkeypatch.setattr(Lease, "_keep", lambda _: None)
    monkeypatch.setattr(exchange, "MAX_DIRECT_FILES", 0)


@pytest.fixture
def source(tmp_path):
    random = np.random.default_rng(0)
    sizes = {"label": 2, "user": 9, "item": 90, "price": 50, "time": 10**9}
    log = pl.DataFrame({name: random.integers(size, size=200) for name, size in sizes.items()})
    log.write_csv(tmp_path / "log.csv")
    log[:20].write_csv(tmp_path / "test.csv")
    pl.DataFrame({"item": range(80), "brand": [*"abcd"] * 20}).write_csv(tmp_path / "items.csv")
    return tmp_path / "log.csv"


@contextlib.contextmanager
def watched(after_stage=lambda: None):
    """Yields the titles of the stages that are really run."""

    def run(self, title, kind, stage, *rest, run=stages.Stages.run):
        def noted(folder):
            result = stage(folder)
            titles.append(title)
            after_stage()
            return result

        return run(self, title, kind, noted, *rest)

    titles = []
    with mock.patch.object(stages.Stages, "run", run):
        yield titles


@contextlib.contextmanager
def interrupted():
    """Interrupts the last step, which writes the output."""
    patch = mock.patch.object(store, "write_file", side_effect=KeyboardInterrupt)
    with patch, pytest.raises(KeyboardInterrupt):
        yield


def files_in(folder):
    return {p.relative_to(folder): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.mark.parametrize("name", CONFIGS)
def test_after_a_kill_in_any_stage_the_rest_gives_the_same_bytes(name, source, tmp_path):
    def copy(*_):
        with lock:  # The output is written on several threads, and the first block stops them all.
            if len(killed) <= len(titles):
                killed.append(shutil.copytree(output, tmp_path / f"killed-{len(killed)}"))

    config, output, killed = config_from_dict({"data": CONFIGS[name]}).data, tmp_path / "out", []
    lock = threading.Lock()
    with watched(copy) as titles, mock.patch.object(store, "crc", lambda _: copy() or 0):
        preprocess(config, source, output)
    assert titles[-4:] == LAST
    shutil.rmtree(output)
    preprocess(config, source, output)
    clean = files_in(output)
    for number, folder in enumerate(killed):
        shutil.rmtree(output)
        folder.rename(output)
        with watched() as rest:
            preprocess(config, source, output)
        assert rest == titles[number:]
        assert files_in(output) == clean


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError(errno.ENOSPC, "No space left")])
def test_an_unfinished_stage_gives_its_space_back(error, source, tmp_path):
    def fail_in_encoding():
        if titles[-1] == "encoding":
            raise error

    output, scratch = tmp_path / "out", tmp_path / "scratch"
    with watched(fail_in_encoding) as titles, pytest.raises((KeyboardInterrupt, OSError)):
        preprocess(PLAIN, source, output, scratch=scratch)
    assert len([each for each in scratch.glob("*/*") if each.is_dir()]) == len(titles) - 1
    with watched() as rest:
        preprocess(PLAIN, source, output, scratch=scratch)
    assert rest == ["encoding", "regrouping"] and not os.listdir(scratch)


def test_nothing_stays_if_no_stage_was_finished(source, tmp_path):
    with watched(mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        preprocess(PLAIN, source, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    "change",
    [
        "log.csv",
        "test.csv",
        "items.csv",
        "config",
        "seed",
        "raw_keys",
        "memory",
        "scratch",
        "earlier",
    ],
)
def test_stages_of_other_input_or_settings_are_not_used(change, source, tmp_path):
    options = {"config": PLAIN, "source": source, "scratch": tmp_path / "scratch"}
    with interrupted():
        preprocess(output=tmp_path / "out", **options)
    if change.endswith(".csv"):
        (path := tmp_path / change).write_text("".join(path.read_text().splitlines(True)[:-1]))
    elif change == "earlier":
        preprocess(PLAIN, source, tmp_path / "earlier")
        options["continue_from"] = tmp_path / "earlier"
    else:
        others = {"config": dataclasses.replace(PLAIN, skip_bad_rows=True), "scratch": None}
        options[change] = (others | {"seed": 1, "raw_keys": True, "memory": "1GiB"})[change]
    with watched() as titles:
        preprocess(output=tmp_path / "out", **options)
    assert titles == ALL and not os.listdir(tmp_path / "scratch")


@pytest.mark.parametrize("damage", ["zeros", "cut short", "removed", "record", "job"])
def test_damaged_stages_are_not_used(damage, source, tmp_path):
    with interrupted():
        preprocess(PLAIN, source, output := tmp_path / "out")
    [path] = output.rglob({"record": "3.json", "job": "job.json"}.get(damage, "0.rows"))
    data = path.read_bytes()
    path.unlink()
    if damage != "removed":
        path.write_bytes(bytes(64) + data[64:] if damage == "zeros" else data[:-4])
    with watched() as titles:
        data = preprocess(PLAIN, source, output)
    assert titles == ALL
    assert data.fingerprint == preprocess(PLAIN, source, tmp_path / "clean").fingerprint


def test_a_copy_leaves_the_stages_of_its_original_alone(source, tmp_path):
    with interrupted():
        preprocess(PLAIN, source, tmp_path / "out")
    preprocess(PLAIN, source, shutil.copytree(tmp_path / "out", tmp_path / "copy"))
    with watched() as titles:
        preprocess(PLAIN, source, tmp_path / "out")
    assert titles == []


def test_a_mistake_in_the_command_costs_no_stage(source, tmp_path):
    with interrupted():
        preprocess(PLAIN, source, tmp_path / "out")
    with pytest.raises(InputError, match="no column 'click'"):
        preprocess(dataclasses.replace(PLAIN, label="click"), source, tmp_path / "out")
    with watched() as titles:
        preprocess(PLAIN, source, tmp_path / "out")
    assert titles == []


def test_a_cache_goes_on_and_drops_only_what_is_abandoned(source, tmp_path):
    cache = tmp_path / "cache"
    with interrupted():
        prepare(PLAIN, source, cache, seed=1)
    [other] = cache.iterdir()
    with Lease(Path(other / "_unfinished.json")) as alive:
        with interrupted():
            prepare(PLAIN, source, cache, seed=0)
        assert (other / "_scratch/job.json").exists()
        alive.abandon()
    with watched() as titles:
        data = prepare(PLAIN, source, cache, seed=0)
    assert titles == [] and len(os.listdir(cache)) == 1 and not [*cache.rglob("_scratch")]
    assert data.fingerprint == preprocess(PLAIN, source, tmp_path / "clean").fingerprint


def test_an_output_in_a_bucket_goes_on(source, tmp_path, monkeypatch):
    (temporary := tmp_path / "temporary").mkdir()
    with emulator.serve(tmp_path) as bucket:
        monkeypatch.setattr(tempfile, "tempdir", str(temporary))
        with interrupted():
            preprocess(PLAIN, source, f"{bucket.url}/out")
        assert sorted(bucket.contents()) == ["out/_scratch/job.json", "out/_unfinished.json"]
        with watched() as titles:
            data = preprocess(PLAIN, source, f"{bucket.url}/out")
        assert not [name for name in bucket.contents() if "_scratch" in name or "_unfin" in name]
    assert titles == [] and not os.listdir(temporary)
    assert data.fingerprint == preprocess(PLAIN, source, tmp_path / "clean").fingerprint
