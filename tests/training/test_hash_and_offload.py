"""Whole runs with hash and offloaded tables, on the Criteo sample."""

import json

import jax
import numpy as np
import pytest

import recjax
from recjax.data import Loader, preprocess
from recjax.training.resume.trained_run import load_run
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps
from tests import processes

CONFIG = """
[data]
preset = "criteo"
frequency_threshold = 6

[embeddings]
dim = 8

[model]
bottom = [32, 8]
top = [64, 1]

[optimizer]
kind = "adam"
learning_rate = 0.003

[train]
batch_size = 256
"""
HASH = ["embeddings.kind=hash"]
SMALL = [*HASH, "embeddings.admit_after=1", "embeddings.initial_rows=16"]
STEADY = ["optimizer={kind='adagrad', learning_rate=0.05, initial_accumulator=0.1}"]
SHORT = [*STEADY, "train.steps=20", "eval.max_batches=4"]


class Sample:
    """The config's file, and the sample preprocessed with ids and with raw keys."""

    def __init__(self, folder, source):
        self.folder, self.path = folder, folder / "run.toml"
        self.path.write_text(CONFIG)
        data = self.config([]).data
        self.data = {
            kind: preprocess(data, source, folder / kind, seed=0, raw_keys=kind == "hash")
            for kind in ("static", "hash")
        }

    def config(self, settings):
        return recjax.load_config(self.path, settings)

    def train(self, settings, num_devices):
        """Returns the state after 20 steps, and the pipeline's figures."""
        config = self.config([*settings, *SHORT])
        data = self.data[config.embeddings.kind]
        blueprint = Blueprint(config, data.features, data.num_dense)
        state = blueprint.create_state(jax.devices()[:num_devices])
        pipeline = CompiledSteps(state, config).pipeline()
        with Loader(data.train, 256, seed=config.seed) as loader:
            batches = loader.batches(0, 20)
            for _ in range(20):
                pipeline.progress(batches)
            pipeline.close()
        return state, pipeline.stats()


@pytest.fixture(scope="module")
def sample(data_dir, tmp_path_factory):
    return Sample(tmp_path_factory.mktemp("criteo"), data_dir / "criteo_kaggle_sample.tsv.gz")


@pytest.fixture(scope="module")
def large(sample):
    state, stats = sample.train([*SMALL, "embeddings.initial_rows=10000"], 1)
    assert stats["growths"] == 0
    return state


def assert_same(found, expected):
    for feature in expected.embed.features:
        name = feature.table.name
        np.testing.assert_array_equal(found.embed.keys(name), expected.embed.keys(name))
        rows = (state.embed.read_rows(name) for state in (found, expected))
        sums = (s.row_optimizer.read_state(s.embed, name, "accumulator") for s in (found, expected))
        for pair in rows, sums:
            np.testing.assert_allclose(*pair, rtol=0, atol=1e-5, err_msg=name)
    for pair in zip(jax.tree.leaves(found.model), jax.tree.leaves(expected.model), strict=True):
        np.testing.assert_allclose(*pair, rtol=0, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("num_devices", [1, 4])
def test_sixteen_slots_equal_a_large_start(sample, large, num_devices):
    state, stats = sample.train(SMALL, num_devices)
    assert stats["growths"] >= 2
    assert_same(state, large)


@pytest.mark.slow
def test_sixteen_slots_on_two_processes_equal_a_large_start(sample, large, tmp_path):
    flags = f"--config={sample.path}", f"--data={sample.folder / 'hash'}", f"--workdir={tmp_path}"
    settings = [f"--set={each}" for each in SMALL + SHORT]
    # With one device each, nothing but recjax keeps the programs' collectives in order.
    with processes.hosts("train", *flags, *settings, devices=1) as hosts:
        for host in hosts:
            processes.finish(host)
    assert_same(load_run(tmp_path).state, large)
    lines = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    (logged,) = (line for line in lines if "table_rows" in line)
    assert logged["growths"] >= 2
    assert logged["table_rows"] == sum(map(large.embed.num_rows, large.embed.dynamic_tables))


@pytest.mark.slow
def test_admission_and_offload_reach_the_static_auc(sample, tmp_path):
    def auc(name, kind, *settings):
        config = sample.config(["eval.batch_size=4096", *settings])
        return recjax.train(config, sample.data[kind], tmp_path / name)["auc"]

    static = auc("static", "static")
    hashed = auc("hash", "hash", *HASH, "embeddings.admit_after=6", "embeddings.initial_rows=2000")
    offloaded = auc("offloaded", "static", "embeddings.cache_fraction=0.1", "eval.every=200")
    print(f"AUC: static {static:.4f}, hash {hashed:.4f}, offloaded {offloaded:.4f}")
    assert static > 0.74
    assert abs(hashed - static) < 0.01
    assert abs(offloaded - static) < 0.002


def tables(tmp_path, *settings):
    (tmp_path / "run.toml").write_text(CONFIG)
    deep = Blueprint.stated(recjax.load_config(tmp_path / "run.toml", settings)).specs
    return {feature.name: feature.table for feature in deep}


def test_settings_reach_the_tables(tmp_path):
    own = "embeddings.tables.C2={admit_after=2, max_rows=50, eviction='lfu'}"
    found = tables(tmp_path, *HASH, "embeddings.expire_after=9", own)
    forms = [(t.admit_after, t.expire_after, t.max_rows, t.eviction) for t in found.values()]
    assert forms[:2] == [(6, 9, None, "lru"), (2, 9, 50, "lfu")]
    assert found["C2"].vocabulary_size == 50


def test_static_and_hash_tables_mix(tmp_path):
    columns = "[{columns=['C1'], encoding='raw'}, {columns=['C2'], vocabulary_size=9}]"
    data = f"data={{label='y', dense=[{{count=1}}], categorical={columns}}}"
    found = tables(tmp_path, data, "embeddings.admit_after=3")
    assert [(t.kind, t.admit_after) for t in found.values()] == [("hash", 3), ("static", 1)]


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("admit_after=2", "is for hash tables"),
        ("offload_dir=rows", "cache_fraction below 1"),
        ("offload_dir='gs://bucket/rows'", "on a local disk"),
    ],
)
def test_setting_that_would_do_nothing_is_refused(setting, message):
    with pytest.raises(recjax.InputError, match=message):
        Blueprint.stated(recjax.load_config("demo", [f"embeddings.{setting}"])).check()
