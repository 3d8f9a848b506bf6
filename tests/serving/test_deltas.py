"""A chain of deltas serves, and folds into, what a full export of the same model is."""

import concurrent.futures
import dataclasses
import json
import os
import shutil
import threading

import numpy as np
import pytest
from flax import nnx

import recjax
from recjax import FeatureSpec, InputError, Predictor, TableSpec
from recjax.config.loading import config_from_dict
from recjax.data import Transform
from recjax.serving.deltas import Layers
from recjax.serving.folder import Export
from tests.serving.samples import KEYS, make_request, make_trained

REQUEST = make_request(64)
NEW_KEYS = np.arange(10, 30)


@pytest.fixture(scope="module")
def chain(tmp_path_factory):
    """Has `full0` to `full2`, and `delta1` on `full0` and `delta2` on that."""
    folder, trained, rng = (
        tmp_path_factory.mktemp("chain"),
        make_trained(1),
        np.random.default_rng(0),
    )
    trained.export(folder / "full0")
    for day, since in (1, "full0"), (2, "delta1"):
        items = np.arange(day, 700, 7 * day)
        keys = np.concatenate([KEYS[: 20 * day], NEW_KEYS[: 10 * day]])
        trained.embed.write_rows("item", rng.normal(size=(len(items), 4)).astype("f4"), items)
        trained.embed.write_rows("user", rng.normal(size=(len(keys), 4)).astype("f4"), keys)
        trained.model.out.bias[...] += 0.25
        trained.model.norm.mean[...] += 0.25
        trained.export(folder / f"full{day}")
        trained.export(folder / f"delta{day}", since=folder / since)
    return folder


@pytest.fixture(scope="module")
def scores(chain):
    return [Predictor(chain / f"full{day}").predict_arrays(*REQUEST) for day in range(3)]


def files(folder):
    return {p.relative_to(folder): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_delta_holds_only_what_changed_and_folds_into_the_full_export(chain, tmp_path):
    tables = Export.open(chain / "delta1").contents.tables
    assert {t.name: t.num_rows for t in tables} == {"item:wide": 0, "item": 100, "user": 30}
    recjax.fold_export(chain / "delta2", tmp_path / "folded")
    assert files(tmp_path / "folded") == files(chain / "full2")


def test_publishing_forward_and_back_gives_the_full_exports_bits_from_a_warm_cache(
    chain, scores, store
):
    recjax.fill_store(chain / "delta2", store)
    with Predictor(chain / "full0", store=store, cache_fraction=1) as predictor:
        np.testing.assert_array_equal(predictor.predict_arrays(*REQUEST), scores[0])
        for name, day in ("delta1", 1), ("delta2", 2), ("full0", 0), ("delta2", 2):
            before = predictor.stats
            predictor.publish(chain / name)
            np.testing.assert_array_equal(predictor.predict_arrays(*REQUEST), scores[day])
            # Only the keys that the version before did not have can miss.
            may_miss = np.isin(REQUEST[1]["user"], NEW_KEYS).sum()
            may_miss += np.isin(REQUEST[1]["friends"].ids, NEW_KEYS).sum()
            assert predictor.stats.misses - before.misses <= may_miss < 64
    with Predictor(chain / "delta1", store=store, cache_fraction=0) as older:
        np.testing.assert_array_equal(older.predict_arrays(*REQUEST), scores[1])
    assert not np.allclose(scores[1], scores[2])


@pytest.mark.parametrize("store", ["memory", "rocksdb:rows"])
def test_a_delta_holds_no_more_files_open_and_only_its_own_keys(
    chain, store, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    recjax.fill_store(chain / "delta2", store)
    layers, held, counts = Layers(store, 1, "float32"), [], []
    for name in "full0", "delta1", "delta2":
        held = layers.load(Export.open(chain / name))
        files = (os.path.realpath(f"/proc/self/fd/{each}") for each in os.listdir("/proc/self/fd"))
        counts.append(sum(each.startswith((str(chain), str(tmp_path))) for each in files))
    assert counts == counts[:1] * 3
    assert [len(each.changes["item"].keys) for each in held[1:]] == [100, 50, 150]


def test_a_delta_does_not_take_its_bases_rules_for_keys(tmp_path):
    config = config_from_dict(
        {"data": {"categorical": [{"columns": ["key"], "encoding": "raw"}]}}, source="the test"
    ).data
    table = TableSpec("key", 8, 1, optimizer=recjax.SGD(0), kind="hash")
    embed = recjax.EmbeddingCollection([FeatureSpec("key", table)], kernel="xla")
    old, new = (
        Transform.of_schema(dataclasses.replace(config.schema(), key_rules=rules))
        for rules in (1, 2)
    )
    assert old.fingerprint == new.fingerprint
    recjax.export_model(tmp_path / "old", embed, Sum(), transform=old)
    with pytest.raises(InputError, match="rules of another release"):
        recjax.export_model(tmp_path / "new", embed, Sum(), transform=new, since=tmp_path / "old")


def test_each_request_sees_one_version(chain, scores):
    predictor, done = Predictor(chain / "full0", cache_fraction=0.05), threading.Event()

    def ask():
        answers = [predictor.predict_arrays(*REQUEST)]
        while not done.is_set() and len(answers) < 2000:
            answers.append(predictor.predict_arrays(*REQUEST))
        return answers

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        clients = [pool.submit(ask) for _ in range(2)]
        for name in ["delta1", "delta2", "full0"] * 3:
            predictor.publish(chain / name)
        done.set()
    for answer in (answer for client in clients for answer in client.result()):
        assert any(np.array_equal(answer, each) for each in scores)


class Sum(nnx.Module):
    def __call__(self, dense, activations):
        return sum(each[:, 0] for each in activations.values())


def export_small(path, num_ids, rows, **options):
    features = [
        FeatureSpec("id", TableSpec("id", num_ids, 1, optimizer=recjax.SGD(0))),
        FeatureSpec("key", TableSpec("key", 8, 1, optimizer=recjax.SGD(0), kind="hash")),
    ]
    embed = recjax.EmbeddingCollection(features, kernel="xla")
    embed.write_rows("id", np.arange(num_ids, dtype="f4")[:, None] / 64)
    embed.write_rows("key", np.float32([*rows.values()])[:, None], np.int64([*rows]))
    recjax.export_model(path, embed, Sum(), **options)


def test_keys_go_and_come_back_and_a_static_table_grows(tmp_path):
    days = [(2, {1: 1, 2: 2, 3: 3}), (3, {3: 3, 4: 4}), (40, {1: -1, 3: 3})]
    for day, (num_ids, rows) in enumerate(days):
        options = {"since": tmp_path / str(day - 1)} if day else {}
        export_small(tmp_path / str(day), num_ids, rows, dtype="int8", **options)
    assert np.load(tmp_path / "1/tables/1/removed.npy").tolist() == [1, 2]
    predictor, keys = Predictor(tmp_path / "0", cache_fraction=1), np.arange(5)
    for day, (num_ids, rows) in enumerate(days):
        predictor.publish(tmp_path / str(day))
        ids = np.arange(num_ids - 5, num_ids) % num_ids
        logits = ids / 64 + np.array([rows.get(key, 0) for key in keys])
        served = predictor.predict_arrays(np.zeros((5, 0)), {"id": ids, "key": keys})
        np.testing.assert_allclose(served, 1 / (1 + np.exp(-logits)), 0, 1e-6)
        with pytest.raises(InputError, match=f"takes ids from 0 to {num_ids - 1}"):
            predictor.predict_arrays(np.zeros((5, 0)), {"id": ids * 0 + num_ids, "key": keys})
    # More rows miss at once than the full export had, twice over.
    served = predictor.predict_arrays(np.zeros((40, 0)), {"id": range(40), "key": [0] * 40})
    np.testing.assert_allclose(served, 1 / (1 + np.exp(-np.arange(40) / 64)), 0, 1e-6)
    export_small(tmp_path / "full", *days[-1], dtype="int8")
    recjax.fold_export(tmp_path / "2", tmp_path / "folded")
    assert files(tmp_path / "folded") == files(tmp_path / "full")
    with pytest.raises(InputError, match="holds int8 rows"):
        export_small(tmp_path / "other", *days[0], since=tmp_path / "2", dtype="float16")


def test_a_chain_can_be_moved_and_a_missing_or_wrong_base_is_named(chain, scores, tmp_path):
    moved = shutil.copytree(chain, tmp_path / "moved")
    assert json.loads((moved / "delta2/export.json").read_text())["parent"]["path"] == "../delta1"
    shutil.rmtree(moved / "full0")
    with pytest.raises(
        InputError, match=r"delta1 is a delta, and its base .*moved/full0 is missing"
    ):
        Predictor(moved / "delta2")
    (moved / "full1").rename(moved / "full0")
    with pytest.raises(InputError, match="moved/full0 is not its base"):
        Predictor(moved / "delta2")
    with pytest.raises(
        InputError, match="'item:wide' of width 1 where this model has the table 'id'"
    ):
        export_small(tmp_path / "other", 2, {1: 1}, since=chain / "full0")
