"""Data that the first release preprocessed must stay readable, and mean the same."""

import pathlib

import numpy as np

import recjax
from recjax.data import Transform, prepare
from recjax.storage import Path, manifest
from tests.data.samples import assert_same, join, whole

FOLDER = pathlib.Path(__file__).parent / "version_1"


def test_the_folder_opens_with_its_values():
    data = recjax.load_preprocessed(FOLDER / "preprocessed")
    sizes = {feature.name: feature.vocabulary_size for feature in data.features}
    assert sizes == dict(user=None, city=3, ad=100, tags=4, age_bucket=4, city_age_bucket=6)
    train, held_out = whole(data.train), whole(data.eval)
    assert sorted(train.ids["user"]) == [-4, 7, 7, 12, 13, 2**53 + 1]
    assert held_out.labels.tolist() == [0, 1]
    assert held_out.ids["age_bucket"].tolist() == [2, 1]
    assert (held_out.ids["city"] > 0).tolist() == [False, True]
    assert held_out.ids["tags"].weights.tolist() == [[4, 5, 0], [1, 0, 0]]
    logs = np.log1p([3, 0, 0, 15, 0, 7])
    expected = (np.log1p([1, 3]) - logs.mean()) / logs.std(ddof=1)
    np.testing.assert_allclose(held_out.dense[:, 0], expected, atol=1e-6)


def test_its_transform_and_config_still_give_its_rows(tmp_path):
    config = recjax.load_config(FOLDER / "config.toml").data
    old = prepare(config, FOLDER / "preprocessed", tmp_path, seed=0)
    new = recjax.preprocess(config, FOLDER / "rows.csv", tmp_path / "new")
    encoded = old.transform.encode_chunks(FOLDER / "rows.csv")
    assert_same(join(list(encoded)).ids, next(new.transform.encode_chunks(FOLDER / "rows.csv")).ids)
    # Dense values are left out: a logarithm's last bit depends on the processor.
    assert_same(whole(new.train).ids, whole(old.train).ids)
    assert_same(whole(new.eval).ids, whole(old.eval).ids)


def test_a_transform_keeps_its_fingerprint_when_the_schema_gains_a_field(tmp_path):
    recjax.load_preprocessed(FOLDER / "preprocessed").transform.save(tmp_path / "old")
    path = tmp_path / "old/transform.json"
    content = manifest.Format("a transform").read(Path(path)).content
    del content["schema"]["decimal_mark"]
    manifest.Format("a transform").write(Path(path), content)
    Transform.load(tmp_path / "old").save(tmp_path / "copy")
    assert Transform.load(tmp_path / "copy").fingerprint == manifest.digest(content)
