"""Data that the first release preprocessed must stay readable, and mean the same."""

import dataclasses
import os
import pathlib
import shutil

import numpy as np
import pydantic
import pytest

import recjax
from recjax.data import Dense, Transform, encode_dataset, folders, prepare
from recjax.data.columns import schema
from recjax.data.fitted import transform
from recjax.data.preprocessing import pipeline
from recjax.data.sources import discovery
from recjax.storage import manifest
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


@pytest.mark.parametrize(
    ("raw_keys", "digests"),
    [
        (
            False,
            """e574d0033c0469cfaf97c4a00acfeee3 e24dddcffea3e2db53dcfb3cea07cb25
            bd46725773eb0f2ac24383b101a1c456 0fbfb3ac0c8f317af97568e195f4f47e""",
        ),
        (
            True,
            """9a13b975bda117a4bced70d4f01a21be 8653cf31f457a28e187dd3a6ee892611
            e616cbbc875bd2959a1422e44b87dd18 d821f3ba68e0c70e30ca91d1835fcb86""",
        ),
    ],
)
@pytest.mark.parametrize("key_rules", [None, 1])
def test_cache_names_and_fingerprints_are_the_first_releases(
    raw_keys, digests, key_rules, tmp_path, monkeypatch
):
    def find_anywhere(*arguments, **options):
        found, stat = find(*arguments, **options), os.stat(source)
        assert found.identity == [[str(source), stat.st_size, stat.st_mtime_ns]]
        return dataclasses.replace(found, identity=[["rows.csv", 1, 2]])

    find, source = discovery.find, FOLDER / "rows.csv"
    monkeypatch.setattr(discovery, "find", find_anywhere)
    config = recjax.load_config(FOLDER / "config.toml").data
    config = dataclasses.replace(config, dense=(Dense(("price",), standardize=True),))
    data = prepare(config, source, tmp_path / "a", seed=3, raw_keys=raw_keys, key_rules=key_rules)
    encode_dataset(data.transform, source, tmp_path / "b")
    names = os.listdir(tmp_path / "a") + os.listdir(tmp_path / "b")
    assert [*names, data.transform.fingerprint, data.fingerprint] == digests.split()
    assert data.transform.schema.key_rules == (key_rules or 2)


@pytest.mark.parametrize(
    ("name", "settings", "synthetic"),
    [
        ("demo", "34737c038e17afe7abe3e03426f64858", "09e83bca335b1dd75b222e6ba414c65f"),
        ("dlrm_kaggle", "908c4b5f57831c200e7522c8a106ef63", "46d6c1551bdb60f4c19a1344ed307d79"),
        (
            "dlrm_dcnv2_mlperf",
            "c1c53ba3a29ecbdd0b2abf2ad59e55d0",
            "f54946a7ffbb32508b846f07886f5997",
        ),
        (
            "wide_deep_criteo",
            "97520ccb9c25df3633dc4f06ecfd515c",
            "c25e9d2d5340a8c072177e98ea728a71",
        ),
    ],
)
def test_settings_and_synthetic_rows_have_the_first_releases_digests(name, settings, synthetic):
    config = recjax.load_config(name, ["data.synthetic.eval_rows=0"]).data
    assert manifest.digest(pipeline.settings(config, raw_keys=False)) == settings
    assert prepare(config, "synthetic", "unused", seed=0).fingerprint == synthetic


def test_a_transform_keeps_its_rules_when_it_is_copied(tmp_path):
    stored = FOLDER / "preprocessed/transform"
    Transform.load(stored).save(tmp_path)
    assert Transform.load(tmp_path).schema.key_rules == 1
    assert (tmp_path / "transform.json").read_bytes() == (stored / "transform.json").read_bytes()


def test_it_opens_and_refits_alike_when_the_formats_gain_a_field(tmp_path, monkeypatch):
    @dataclasses.dataclass(frozen=True)
    class Later(schema.Schema):
        flavour: str = "plain"

    old = recjax.load_preprocessed(FOLDER / "preprocessed")
    monkeypatch.setattr("recjax.data.columns.config.Schema", Later)
    monkeypatch.setattr(transform, "_schema_adapter", lambda: pydantic.TypeAdapter(Later))
    for module, name in [(transform, "_FORMAT"), (folders, "FORMAT")]:
        upgrades = [*getattr(module, name).upgrades, lambda content: content | {"added": 0}]
        monkeypatch.setattr(module, name, manifest.Format("a later format", upgrades))
    config = recjax.load_config(FOLDER / "config.toml").data
    opened = prepare(config, FOLDER / "preprocessed", "unused", seed=0)
    refitted = prepare(config, FOLDER / "rows.csv", tmp_path, seed=0)
    for data in (opened, refitted):
        assert data.transform.schema.flavour == "plain"
        assert data.transform.fingerprint == old.transform.fingerprint
        assert_same(whole(data.train).ids, whole(old.train).ids)


def test_damage_to_its_rows_is_found(tmp_path):
    folder = shutil.copytree(FOLDER / "preprocessed", tmp_path / "copy")
    path, key = folder / "train/part-00000.parquet", np.int64(2**53 + 1)
    path.write_bytes(path.read_bytes().replace(key.tobytes(), (key ^ 2).tobytes()))
    with pytest.raises(recjax.InputError, match="are damaged"):
        whole(recjax.load_preprocessed(folder).train)
