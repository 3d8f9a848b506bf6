import collections
import concurrent.futures
import dataclasses
import errno
import functools
import gzip
import itertools
import json
import os
import statistics
import threading
import types
from unittest import mock

import numpy as np
import polars as pl
import pyarrow.parquet as pq
import pytest

from recjax.data import (
    Categorical,
    Cross,
    DataConfig,
    Dense,
    Label,
    SideTable,
    encode_dataset,
    load_preprocessed,
    prepare,
    prepared,
    preprocess,
    store,
)
from recjax.data.conversion import hashing, native_functions
from recjax.data.preprocessing import exchange, pipeline, spill, workers
from recjax.data.sources import frames
from recjax.errors import InputError
from recjax.storage import Lease, Path
from tests import processes
from tests.data import samples, test_histories
from tests.data.samples import CRITEO, assert_same, join, whole

NUM_ROWS, NUM_TRAIN = 21_000, 18_000
CONFIG = DataConfig(
    dense=(Dense(("x", "constant"), standardize=True),),
    categorical=(
        Categorical(("row",), encoding="raw"),
        Categorical(("user",), frequency_threshold=2),
        Categorical(("item",), max_vocabulary_size=5000),
        Categorical(("tags",), bag_size=3, separator="|", weights=("scores",)),
    ),
    crosses=(Cross(("user", "item")),),
    eval_fraction=1 / 7,
)
JOINED = dataclasses.replace(
    CONFIG,
    labels=(Label("label"), Label("stay", kind="soft", optional=True)),
    dense=(Dense(("at",), standardize=True), Dense(("year",), fill="mean")),
    side_tables=(SideTable("../items.csv", "item", ("year",)),),
    group="user",
    keep_negatives=0.5,
    time="at",
    split="time",
    test_fraction=0.1,
)
SMALL = DataConfig(categorical=(Categorical(("a",)),))


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    tags = [random.integers(40, size=n).tolist() for n in random.integers(4, size=NUM_ROWS)]
    columns = {
        "label": random.integers(2, size=NUM_ROWS),
        "row": np.arange(NUM_ROWS),
        "x": (random.normal(size=NUM_ROWS) * 10.0 ** random.integers(-9, 9, NUM_ROWS)),
        "constant": np.full(NUM_ROWS, 3),
        "user": [f"user {i}" for i in random.zipf(1.2, NUM_ROWS)],
        "item": random.integers(-9000, 9000, NUM_ROWS),
        "tags": ["|".join(map(str, bag)) for bag in tags],
        "at": random.integers(1_700_000_000, 1_700_000_500, NUM_ROWS),
        "stay": pl.Series(random.random(NUM_ROWS)).scatter(range(0, NUM_ROWS, 3), None),
        "scores": ["|".join(str(tag / 8) for tag in bag) for bag in tags],
    }
    return pl.DataFrame(columns)


@pytest.fixture(scope="module")
def folder(frame, tmp_path_factory):
    folder = tmp_path_factory.mktemp("preprocessing")
    frame.write_csv(folder / "one.csv")
    (folder / "many").mkdir()
    frame[:5].write_csv(folder / "many/part1.tsv", separator="\t")
    frame[5:9000].write_parquet(folder / "many/part2.parquet", row_group_size=1000)
    (folder / "many/part3.csv").touch()
    (folder / "many/part10.gz").write_bytes(gzip.compress(frame[9000:].write_csv().encode(), 1))
    items = np.arange(-8000, 9000)
    pl.DataFrame({"item": items, "year": 1900 + items % 99}).write_csv(folder / "items.csv")
    return folder


@pytest.fixture(scope="module")
def joined(folder):
    return preprocess(JOINED, folder / "many", folder / "joined", seed=1)


@pytest.fixture(scope="module")
def reference(folder):
    return preprocess(CONFIG, folder / "one.csv", folder / "reference", seed=1)


def assert_same_data(data, reference):
    assert data.transform.fingerprint == reference.transform.fingerprint
    assert data.fingerprint == reference.fingerprint
    assert_same(whole(data.train), whole(reference.train))
    assert_same(whole(data.eval), whole(reference.eval))


@pytest.mark.parametrize(
    ("source", "memory", "limit"),
    [("many", "2GiB", 80), ("one.csv", "1MiB", 80), ("one.csv", "1MiB", 2)],
)
def test_chunked_equals_one_pass(source, memory, limit, folder, reference, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_DIRECT_FILES", limit)
    data = preprocess(CONFIG, folder / source, tmp_path / "out", seed=1, memory=memory)
    assert_same_data(data, reference)
    assert os.listdir(tmp_path) == ["out"]


def test_chunked_equals_one_pass_with_side_tables_times_and_sampling(folder, joined, tmp_path):
    data = preprocess(JOINED, folder / "many", tmp_path / "out", seed=1, memory="6MiB")
    assert_same_data(data, joined)
    assert data.profile == joined.profile
    assert_same(whole(data.test), whole(joined.test))


@pytest.mark.slow
def test_dask_equals_one_pass(folder, reference, joined, tmp_path, monkeypatch):
    monkeypatch.setattr(exchange, "MAX_DIRECT_FILES", 1)
    with processes.dask_cluster(threads_per_worker=1) as cluster:
        on_dask = {"seed": 1, "memory": "4MiB", "scheduler": cluster.scheduler_address}
        assert_same_data(preprocess(CONFIG, folder / "many", tmp_path / "a", **on_dask), reference)
        on_dask["scratch"] = tmp_path / "scratch"
        with (
            mock.patch.object(store, "write_listing", side_effect=KeyboardInterrupt),
            pytest.raises(KeyboardInterrupt),
        ):
            preprocess(JOINED, folder / "many", tmp_path / "c", **on_dask)
        with mock.patch.object(spill, "parse", side_effect=AssertionError):
            assert_same_data(preprocess(JOINED, folder / "many", tmp_path / "c", **on_dask), joined)
        log = pl.DataFrame(
            {"user": [1, 2] * 9, "item": [*"abc"] * 6, "time": range(18), "label": 1}
        )
        events = test_histories.config(
            categorical=[{"columns": ["item"]}], catalogue=["item"], split="last"
        )
        assert_same_data(
            preprocess(events, log, tmp_path / "d", **on_dask),
            preprocess(events, log, tmp_path / "e", seed=1),
        )
        assert not os.listdir(tmp_path / "scratch")
        with cluster.get_client() as client:
            executed = client.run(lambda dask_worker: dask_worker.state.executed_count)
        assert len(executed) == 2 and all(executed.values())
        bad = samples.write(tmp_path / "bad.tsv", [("label", "a"), ("1", "x"), ("2", "y")])
        with pytest.raises(InputError, match="line 3, column label"):
            preprocess(SMALL, bad, tmp_path / "b", **on_dask)


def test_rows_are_shuffled_and_split_whole(frame, reference):
    train, held_out = whole(reference.train), whole(reference.eval)
    assert held_out.ids["row"].tolist() == list(range(NUM_TRAIN, NUM_ROWS))
    assert sorted(train.ids["row"]) == list(range(NUM_TRAIN))
    assert abs(np.corrcoef(train.ids["row"], np.arange(NUM_TRAIN))[0, 1]) < 0.05
    rows = join([train, held_out])
    assert_same(rows, reference.transform.encode(frame[rows.ids["row"]]))


def test_vocabularies_and_moments_against_plain_python(frame, reference):
    train, batch = frame[:NUM_TRAIN], reference.transform.encode(frame)
    users = collections.Counter(train["user"])
    id_of = dict(zip(frame["user"], batch.ids["user"], strict=True))
    kept = sorted(id_of[user] for user, count in users.items() if count >= 2)
    assert kept == list(range(1, reference.features[1].vocabulary_size))
    assert {id_of[user] for user in id_of if users[user] < 2} == {0}

    items = collections.Counter(train["item"])
    ranked = sorted(items, key=lambda item: (-items[item], hashing.mix(np.array([item]))[0]))
    keys = reference.transform.keys("item")
    assert set(keys) == set(ranked[:4999])
    known = batch.ids["item"] > 0
    np.testing.assert_array_equal(known, np.isin(frame["item"], keys))
    np.testing.assert_array_equal(keys[batch.ids["item"][known] - 1], frame["item"].filter(known))
    assert sorted(reference.transform.keys("tags")) == list(range(40))

    x = train["x"].to_list()
    expected = (frame["x"].to_numpy() - statistics.fmean(x)) / statistics.stdev(x)
    np.testing.assert_allclose(batch.dense[:, 0], expected, rtol=1e-6, atol=1e-8)
    assert not batch.dense[:, 1].any()


def test_random_split_fits_on_its_training_rows(frame, tmp_path):
    config = dataclasses.replace(CONFIG, split="random", eval_fraction=0.25)
    data = prepare(config, frame[:400], tmp_path, seed=0)
    train, held_out = (whole(dataset).ids["row"] for dataset in (data.train, data.eval))
    assert sorted([*train, *held_out]) == list(range(400))
    assert len(held_out) == 100 and 150 < held_out.mean() < 250
    assert set(data.transform.keys("item")) == set(frame["item"][train])


def test_the_same_without_the_native_library(folder, reference, tmp_path, monkeypatch):
    source = samples.write(tmp_path / "raw.tsv", samples.criteo_rows(200))
    criteo = preprocess(CRITEO, source, tmp_path / "a")
    monkeypatch.setattr(native_functions, "find", lambda name: None)
    assert_same_data(preprocess(CRITEO, source, tmp_path / "b"), criteo)
    assert_same_data(preprocess(CONFIG, folder / "one.csv", tmp_path / "c", seed=1), reference)


@pytest.mark.parametrize("native", [True, False])
def test_extreme_keys(native, tmp_path, monkeypatch):
    if not native:
        monkeypatch.setattr(native_functions, "find", lambda name: None)
    last = int(hashing.unmix(np.array([2**64 - 1], np.uint64))[0])
    extremes = [0, -1, -(2**63), 2**63 - 1]
    for keys in (extremes, [*extremes, last]):
        data = prepare(SMALL, {"a": keys, "label": [0] * len(keys)}, tmp_path, seed=0)
        ids = data.transform.encode({"a": [*extremes, last]}).ids["a"]
        assert sorted(ids[:4]) == [1, 2, 3, 4] and ids[4] == (5 if last in keys else 0)
    nothing_kept = dataclasses.replace(SMALL, frequency_threshold=9)
    data = prepare(nothing_kept, {"a": [1], "label": [0]}, tmp_path, seed=0)
    assert (data.features[0].vocabulary_size, whole(data.train).ids["a"].tolist()) == (1, [0])


def test_hugectr_files(tmp_path):
    source = samples.write(tmp_path / "raw.tsv", samples.criteo_rows(14))
    data = preprocess(CRITEO, source, tmp_path / "out", seed=0)
    count, path = (tmp_path / "out/train/_file_list.txt").read_text().splitlines()
    metadata = json.loads((tmp_path / "out/train/_metadata.json").read_text())
    assert (count, metadata["file_stats"]) == (
        "1",
        [{"file_name": os.path.basename(path), "num_rows": 12}],
    )
    table = pq.read_table(path)
    for role, size, kind in [("labels", 1, "float"), ("conts", 13, "float"), ("cats", 26, "int64")]:
        fields = [table.field(column["index"]) for column in metadata[role]]
        assert [field.name for field in fields] == [c["col_name"] for c in metadata[role]]
        assert [str(field.type) for field in fields] == [kind] * size
    np.testing.assert_array_equal(table["C26"], whole(data.train).ids["C26"])


def test_an_error_stops_the_other_readers_and_leaves_no_thread(tmp_path, monkeypatch):
    started, num_chunks = threading.Event(), itertools.count()

    def bad(request):
        assert started.wait(60)
        yield frames.read({"a": [1], "label": [2]}, request)

    def long(request):
        started.set()
        while next(num_chunks) < 5000:
            yield frames.read({"a": [1], "label": [0]}, request)

    monkeypatch.setattr(workers, "_num_cores", lambda: 2)
    monkeypatch.setattr(frames, "pieces", lambda table, request: [bad, long])
    monkeypatch.setattr(pipeline, "adapt", lambda schema, request, pieces: schema)
    threads = set(threading.enumerate())
    with pytest.raises(InputError, match="column label"):
        preprocess(SMALL, {"a": [1], "label": [0]}, tmp_path / "out")
    assert set(threading.enumerate()) <= threads
    assert next(num_chunks) < 5000
    assert os.listdir(tmp_path) == []


def test_an_empty_folder_is_filled_and_not_replaced(tmp_path):
    (disk := tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(disk)
    with pytest.raises(InputError, match="column label"):
        preprocess(SMALL, {"a": [1], "label": [2]}, tmp_path / "link")
    assert preprocess(SMALL, {"a": [1], "label": [0]}, tmp_path / "link").train.num_rows == 1
    assert sorted(os.listdir(disk)) == ["_recjax.json", "train", "transform"]


def test_cache_is_reused_until_source_or_config_change(tmp_path):
    def entries(config=SMALL, **options):
        prepare(config, path, tmp_path / "cache", seed=0, **options)
        return len(os.listdir(tmp_path / "cache"))

    path = samples.write(tmp_path / "a.tsv", [("label", "a"), ("1", "x")])
    with concurrent.futures.ThreadPoolExecutor(3) as hosts:
        list(hosts.map(entries, [SMALL] * 3))
    assert entries() == 1
    assert entries(dataclasses.replace(SMALL, frequency_threshold=2)) == 2
    assert entries(raw_keys=True) == 3
    samples.write(path, [("label", "a"), ("1", "yy")])
    assert entries() == 4


@pytest.mark.parametrize("fails", [False, True])
def test_one_host_preprocesses_while_the_others_wait(fails, tmp_path, monkeypatch):
    def write_once_all_wait(*arguments, write=pipeline.fit_and_write, **options):
        writers.append(threading.get_ident())
        assert waiting.wait(60)
        if fails and len(writers) == 1:
            raise KeyboardInterrupt
        write(*arguments, **options)

    def host():
        beat = functools.partial(beats.append, threading.get_ident())
        return prepare(SMALL, {"a": [1], "label": [0]}, tmp_path, seed=0, on_progress=beat)

    writers, beats, waiting = [], [], threading.Event()
    monkeypatch.setattr(pipeline, "fit_and_write", write_once_all_wait)
    monkeypatch.setattr(prepared, "time", types.SimpleNamespace(sleep=lambda _: waiting.set()))
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        hosts = [pool.submit(host) for _ in range(2)]
    assert sum(not each.exception() for each in hosts) == 2 - fails
    assert len(writers) == 1 + fails and set(beats) == {writers[-1]}


def test_what_a_killed_run_left_is_replaced(tmp_path):
    (tmp_path / "out/_scratch/old").mkdir(parents=True)
    (tmp_path / "out/eval").mkdir()
    with Lease(Path(tmp_path / "out/_unfinished.json")) as lease:
        lease.abandon()
    preprocess(SMALL, {"a": [1], "label": [0]}, tmp_path / "out")
    assert sorted(os.listdir(tmp_path / "out")) == ["_recjax.json", "train", "transform"]


def test_a_full_scratch_disk_is_named(tmp_path, monkeypatch):
    def fill_up(*arguments):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(spill, "_parse_piece", fill_up)
    with pytest.raises(OSError, match=r"Cannot write in .*scratch/.*: No space left"):
        preprocess(SMALL, {"a": [1], "label": [0]}, tmp_path / "out", scratch=tmp_path / "scratch")


def test_a_work_folders_data_opens(tmp_path):
    cache = tmp_path / "data"
    first = prepare(SMALL, {"a": [1], "label": [0]}, cache, seed=0)
    encode_dataset(first.transform, {"a": [1], "label": [1]}, cache)
    assert load_preprocessed(cache).fingerprint == first.fingerprint
    second = prepare(SMALL, {"a": [2], "label": [0]}, cache, seed=0)
    with pytest.raises(InputError, match="several sets of rows"):
        load_preprocessed(cache)
    second.transform.save(tmp_path / "transform")
    assert load_preprocessed(cache).fingerprint == second.fingerprint


def test_preprocessed_folder_as_a_source(folder, reference, tmp_path):
    source, other = folder / "reference", prepare(SMALL, {"a": [1], "label": [0]}, tmp_path, seed=0)
    assert prepare(CONFIG, source, "unused", seed=5).fingerprint == reference.fingerprint
    assert encode_dataset(reference.transform, source, "unused").num_rows == NUM_ROWS - NUM_TRAIN
    with pytest.raises(InputError, match="1 for frequency_threshold of feature item, but this run"):
        prepare(dataclasses.replace(CONFIG, frequency_threshold=3), source, "unused", seed=1)
    with pytest.raises(InputError, match="another transform"):
        encode_dataset(other.transform, source, "unused")
    with pytest.raises(InputError, match="not an empty folder"):
        preprocess(CONFIG, folder / "one.csv", source, seed=1)
    with pytest.raises(InputError, match="encoded already"):
        encode_dataset(reference.transform, source / "eval", "unused")


def test_evaluation_files(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    samples.write(raw / "train", [("label", "a"), ("yes", "x"), ("maybe", "z"), ("no", "x")])
    samples.write(raw / "test", [("A", "LABEL"), ("y", "no"), ("x", "yes")])
    labels = {"positive_labels": ("yes",), "negative_labels": ("no",)}
    config = dataclasses.replace(SMALL, eval_data="test", skip_bad_rows=True, **labels)
    for source in (raw, raw / "train"):
        data = prepare(config, source, tmp_path / "cache", seed=0)
        batch = whole(data.eval)
        assert (data.train.num_rows, data.num_skipped) == (2, 1)
        assert (batch.ids["a"].tolist(), batch.labels.tolist()) == ([0, 1], [0, 1])
    assert_same(whole(encode_dataset(data.transform, raw / "test", tmp_path / "cache")), batch)
    skipping = encode_dataset(data.transform, raw, tmp_path / "cache", skip_bad_rows=True)
    assert (skipping.num_rows, skipping.num_skipped) == (4, 1)


@pytest.mark.parametrize("encoding", ["vocabulary", "identity"])
def test_features_of_one_table_share_its_ids(encoding, tmp_path):
    threshold = 2 if encoding == "vocabulary" else None
    alike = {"encoding": encoding, "frequency_threshold": threshold}
    groups = (
        Categorical(("history",), bag_size=2, table="item", **alike),
        Categorical(("user", "item"), **alike),
    )
    rows = {"label": [0, 1, 0], "user": [1, 1, 1], "item": [5, 6, 7], "history": [[6, 9], [5], [9]]}
    data = prepare(DataConfig(categorical=groups), rows, tmp_path, seed=0)
    size = 4 if threshold else 10
    assert [(f.table, f.vocabulary_size) for f in data.features] == [
        ("item", size),
        (None, 2),
        ("item", size),
    ]
    ids = data.transform.encode({"user": [1] * 3, "item": [5, 6, 9], "history": [5, 6, 9]}).ids
    assert ids["item"].all() and ids["item"].tolist() == ids["history"].ids[:, 0].tolist()
