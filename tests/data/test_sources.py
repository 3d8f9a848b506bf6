import dataclasses
import socket
import subprocess
import sys

import numpy as np
import pandas as pd
import polars as pl
import pytest

from recjax.data import Categorical, DataConfig, Dense, Feature, encode_dataset, prepare, read_keys
from recjax.errors import InputError
from tests.data import samples
from tests.data.samples import CRITEO, CRITEO_COLUMNS, assert_same, join, whole

ROWS = samples.criteo_rows(70)
IN_ORDER = dataclasses.replace(CRITEO, shuffle=False, eval_fraction=0)
LABELS = np.array([int(row[0]) for row in ROWS], np.int32)
COUNTS = np.array([[max(int(v or 0), 0) for v in row[1:14]] for row in ROWS], np.int32)
KEYS = np.array([[int(v or "0", 16) for v in row[14:]] for row in ROWS])


@pytest.fixture
def load(tmp_path):
    return lambda source, config=IN_ORDER: prepare(config, source, tmp_path / "cache", seed=0)


@pytest.fixture
def clean(tmp_path, load):
    return load(samples.write(tmp_path / "clean.tsv", ROWS))


def test_keys_and_dense_values_are_as_python_reads_them(tmp_path):
    batch = join(list(read_keys(CRITEO, samples.write(tmp_path / "a.tsv", ROWS))))
    np.testing.assert_array_equal(np.stack([batch.ids[n] for n in CRITEO_COLUMNS[14:]], 1), KEYS)
    np.testing.assert_allclose(batch.dense, np.log1p(COUNTS), rtol=1e-6)
    np.testing.assert_array_equal(batch.labels, LABELS)


def test_tables_parquet_folders_and_globs(tmp_path, load, clean):
    frame = pl.DataFrame(ROWS, CRITEO_COLUMNS, orient="row")
    for day, part in zip((2, 10), (frame[:30], frame[30:]), strict=True):
        (folder := tmp_path / "spark" / f"day={day}").mkdir(parents=True)
        part.write_parquet(folder / "part-0", row_group_size=7)
        (folder / "_SUCCESS").touch()
    table = frame.to_arrow()
    for source in (frame, table, table.to_pandas(), tmp_path / "spark", f"{tmp_path}/spark/*/p*"):
        assert load(source).fingerprint == clean.fingerprint
    (folder / "part-0").write_bytes(b"PAR1 and no more")
    with pytest.raises(InputError, match=r"day=10/part-0 as Parquet"):
        load(tmp_path / "spark")
    with pytest.raises(InputError, match="no file or folder"):
        load(tmp_path / "absent*")
    with pytest.raises(InputError, match="path on this machine"):
        load(f"file://{tmp_path}/spark")


@pytest.mark.parametrize("order", "CF")
def test_dlrm_npz(order, tmp_path, load, clean):
    ids = np.asarray(KEYS, np.float64, order=order)
    np.savez_compressed(path := tmp_path / "a.npz", X_int=COUNTS, X_cat=ids, y=LABELS)
    assert_same(whole(load(path).train), whole(clean.train))
    with pytest.raises(InputError, match="hex digits"):
        encode_dataset(clean.transform, path, tmp_path / "cache")
    np.savez(path, X_int=COUNTS[:, 1:], X_cat=ids, y=LABELS)
    with pytest.raises(InputError, match=r"it has \(1, 12, 26\)"):
        load(path)


def test_torchrec_days_and_multi_hot(tmp_path, load):
    (days := tmp_path / "days").mkdir()
    logs = np.log(COUNTS + 3).astype(np.float32)
    bags = [KEYS[:, [i]] + np.arange(1 + i % 3) for i in range(26)]
    for day, rows in enumerate((slice(40), slice(40, None))):
        np.save(days / f"day_{day}_dense.npy", logs[rows])
        np.save(days / f"day_{day}_sparse.npy", KEYS[rows])
        np.save(days / f"day_{day}_labels.npy", LABELS[rows, None])
        members = {str(i): bag[rows] for i, bag in enumerate(bags)}
        np.savez(days / f"day_{day}_sparse_multi_hot.npz", **members)
    group = Categorical(encoding="modulo", vocabulary_size=1000)
    batch = whole(load(days, dataclasses.replace(IN_ORDER, categorical=(group,))).train)
    np.testing.assert_array_equal(batch.dense, logs)
    np.testing.assert_array_equal(batch.ids["C3"], KEYS[:, 2] % 1000)
    group = dataclasses.replace(group, bag_size=tuple(bag.shape[1] for bag in bags))
    batch = whole(load(days, dataclasses.replace(IN_ORDER, categorical=(group,))).train)
    np.testing.assert_array_equal(batch.ids["C3"].ids, bags[2] % 1000)
    np.testing.assert_array_equal(batch.labels, LABELS)
    (days / "day_1_labels.npy").unlink()
    with pytest.raises(InputError, match=r"day_1_labels\.npy is missing"):
        load(days)


def test_a_config_with_bags_takes_single_ids(tmp_path, load, clean):
    config = dataclasses.replace(IN_ORDER, categorical=(Categorical(bag_size=100),))
    assert load(tmp_path / "clean.tsv", config).fingerprint == clean.fingerprint


BUILD_TFDS = """
import sys, numpy as np, tensorflow_datasets as tfds
tfds.core.utils.gcs_utils._is_gcs_disabled = True

class Clicks(tfds.core.GeneratorBasedBuilder):
    VERSION = tfds.core.Version("1.0.0")
    def _info(self):
        features = dict(x=np.float32, id=np.int64, city=tfds.features.Text(), visit=np.bool_)
        return tfds.core.DatasetInfo(builder=self, features=tfds.features.FeaturesDict(features))
    def _split_generators(self, manager):
        return {"train": self._generate_examples(50), "test": self._generate_examples(9)}
    def _generate_examples(self, n):
        for i in range(n):
            yield i, {"x": i / 2, "id": 2**60 + i, "city": f"Zürich {i % 3}", "visit": i % 2 == 1}

Clicks(data_dir=sys.argv[1], file_format="array_record").download_and_prepare(
    download_config=tfds.download.DownloadConfig(try_download_gcs=False))
"""


@pytest.mark.slow
def test_tfds(tmp_path, load, monkeypatch):
    (script := tmp_path / "build.py").write_text(BUILD_TFDS, encoding="utf-8")
    subprocess.run([sys.executable, script, tmp_path / "tfds"], check=True)
    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    calls = []
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a, **k: calls.append(a) or [])
    monkeypatch.setattr(socket.socket, "connect", lambda *a: calls.append(a))
    config = DataConfig(
        label="visit",
        dense=(Dense(("x",)),),
        categorical=(Categorical(("id",), encoding="raw"), Categorical(("city",))),
        eval_data="tfds://clicks:1.0.0?split=test",
    )
    data = load("tfds://clicks", config)
    batch = whole(data.train)
    i = batch.ids["id"] - 2**60
    assert (sorted(i), data.eval.num_rows) == (list(range(50)), 9)
    rows = {"x": i / 2, "id": i + 2**60, "city": [f"Zürich {k % 3}" for k in i], "visit": i % 2}
    assert_same(data.transform.encode(rows), batch)
    assert "tensorflow" not in sys.modules
    for url, message in [("tfds://other", "not been prepared"), ("tfds://clicks?split=x", "split")]:
        with pytest.raises(InputError, match=message):
            load(url, config)
    assert calls == []


@pytest.mark.parametrize("name", ["header.csv", "windows.csv", "with_id.csv", "floats.csv"])
def test_real_awkward_files_equal_the_clean_one(name, data_dir, load):
    folder = data_dir / "awkward"
    assert load(folder / name).fingerprint == load(folder / "clean.tsv").fingerprint


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("short_row.tsv", "line 41 has 37 fields"),
        ("spreadsheet_hex.tsv", "line 12, column C2"),
        ("bad_label.tsv", "line 7, column label"),
        ("infinite.tsv", "line 99, column I5"),
        ("unlabelled.tsv", "the label is missing"),
        ("empty.tsv", "no rows"),
        ("truncated.tsv.gz", "cut short"),
    ],
)
def test_real_awkward_files_are_refused(name, message, data_dir, load):
    with pytest.raises(InputError, match=f"{name}.*{message}"):
        load(data_dir / "awkward" / name)


def test_real_unlabelled_file_is_encoded(data_dir, load):
    data = load(data_dir / "awkward/clean.tsv")
    [batch] = data.transform.encode_chunks(data_dir / "awkward/unlabelled.tsv")
    assert_same(batch, dataclasses.replace(whole(data.train), labels=np.zeros(350, np.float32)))


def test_real_criteo_in_other_forms(data_dir, load):
    assert load(data_dir / "criteo_terabyte_day0_sample.tsv.gz").train.num_rows == 10_000
    first = next(read_keys(CRITEO, data_dir / "criteo_kaggle_sample.tsv.gz"))
    spark = join(list(read_keys(CRITEO, data_dir / "criteo_spark")))
    np.testing.assert_array_equal(spark.ids["C3"], first.ids["C3"][: len(spark.labels)])
    np.testing.assert_array_equal(spark.dense, first.dense[: len(spark.labels)])
    path = data_dir / "peers/kaggleAdDisplayChallenge_processed.npz"
    config = dataclasses.replace(IN_ORDER, categorical=(Categorical(encoding="identity"),))
    data, original = load(path, config), np.load(path)
    assert [feature.vocabulary_size for feature in data.features] == original["counts"].tolist()
    np.testing.assert_array_equal(whole(data.train).ids["C3"], original["X_cat"][:, 2])


def test_real_nvtabular_folders(data_dir, load):
    group = Categorical(("features",), encoding="identity")
    data = load(data_dir / "nvtabular/multipart", DataConfig(label="labels", categorical=(group,)))
    assert data.train.num_rows == 3200 and 0 < whole(data.train).labels.mean() < 1
    # This folder has no label, so a column of few values stands in.
    original = pd.read_parquet(data_dir / "nvtabular/single/part_0.parquet")
    positive, *negative = map(str, original["user_gender"].unique())
    config = DataConfig(
        label="user_gender",
        positive_labels=(positive,),
        negative_labels=(*negative, "none"),
        categorical=(Categorical(("item_id",), encoding="identity"),),
        shuffle=False,
    )
    data = load(data_dir / "nvtabular/single", config)
    assert data.features == (Feature("item_id", original["item_id"].max() + 1),)
    np.testing.assert_array_equal(whole(data.train).ids["item_id"], original["item_id"])
