"""A transform that continues another, day after day."""

import collections
import pathlib

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.config.loading import config_from_dict
from recjax.data import Loader, Transform, preprocess
from recjax.data.preprocessing.growing import has_value

DATA = {
    "dense": [{"columns": ["x"], "standardize": True}],
    "categorical": [{"columns": ["item"], "type": "integer"}],
    "shuffle": False,
}


class Days:
    """Preprocesses each list of items as the day after the last."""

    def __init__(self, folder, **settings):
        self.folder, self.settings, self.count = folder, settings, 0

    def add(self, items, memory="2GiB", **columns):
        rows = pl.DataFrame({"label": 1, "item": items, "x": np.arange(len(items))} | columns)
        config = config_from_dict({"data": DATA | self.settings}).data
        before, self.count = self.count and self.folder / str(self.count), self.count + 1
        self.last = self.folder / str(self.count)
        return preprocess(config, rows, self.last, memory=memory, continue_from=before or None)


def ids_of(transform, items):
    return transform.encode({"item": list(items), "x": [0] * len(items)}).ids["item"].tolist()


@pytest.mark.parametrize(("threshold", "expiry"), [(1, None), (3, None), (1, 1), (2, 2)])
def test_vocabularies_follow_a_dictionary_of_counts(threshold, expiry, tmp_path):
    days = Days(tmp_path, frequency_threshold=threshold, expire_after_runs=expiry)
    rng, everything = np.random.default_rng(0), list(range(9000))
    counts, last_seen, before, most = collections.Counter(), {}, {}, 0
    for day, size in enumerate([4000, 6000, 50, 3000, 3000]):
        items = rng.integers(700 * day, 700 * day + 5000, size).tolist()
        data = days.add(items, memory="1MiB")  # So that the counts come in several ranges.
        counts.update(items)
        last_seen |= dict.fromkeys(items, day)
        for item in [x for x in counts if expiry and day - last_seen[x] >= expiry]:
            del counts[item]

        ids = {
            x: i for x, i in zip(everything, ids_of(data.transform, everything), strict=True) if i
        }
        assert set(ids) == {item for item, count in counts.items() if count >= threshold}
        assert all(ids[item] == before[item] for item in ids.keys() & before.keys())
        keys, most, before = data.transform.keys("item"), max(most, len(ids)), ids
        assert {int(keys[i]): i + 1 for i in np.flatnonzero(has_value(keys))} == ids
        assert data.features[0].vocabulary_size == 1 + most  # Free ids are used again.
        with Loader(data.train, size) as loader:
            assert loader.batch(0).ids["item"].tolist() == [ids.get(item, 0) for item in items]


def test_dense_statistics_stay_and_a_day_without_news_keeps_the_fingerprint(tmp_path):
    days = Days(tmp_path)
    first, second = days.add([1, 2, 3]), days.add([3, 1], x=[100, 200])
    assert second.transform.fingerprint == first.transform.fingerprint
    assert second.transform.encode({"item": 1, "x": 3}).dense.tolist() == [[2]]


def test_a_full_vocabulary_gives_its_room_to_the_most_frequent_new_values(tmp_path, caplog):
    days = Days(tmp_path, max_vocabulary_size=4)
    days.add([1, 2])
    ids = ids_of(days.add([7, 8, 8, 9]).transform, [1, 2, 7, 8, 9])
    assert sorted(ids[:2]) == [1, 2] and ids[2:] == [0, 3, 0]
    assert "'item' is full, so 2 new value(s)" in caplog.text


def test_identity_ids_gain_room_and_never_lose_it(tmp_path):
    days = Days(tmp_path, categorical=[{"columns": ["item"], "encoding": "identity"}])
    assert [days.add(x).features[0].vocabulary_size for x in ([4], [9], [2])] == [5, 10, 10]


def test_the_catalogue_is_the_union_less_what_has_expired(tmp_path):
    days = Days(tmp_path, catalogue=["item", "x"], expire_after_runs=2)
    days.add([1, 2, 2], x=[10, 20, 20])
    items = days.add([2, 3], x=[21, 30]).transform.catalogue
    assert items.rows.to_pydict() == {"item": [1, 2, 3], "x": [10, 21, 30]}
    assert items.counts.tolist() == [1, 3, 1]
    assert days.add([4]).transform.catalogue.keys.tolist() == [2, 3, 4]


def test_side_tables_are_read_anew_and_their_values_keep_their_ids(tmp_path):
    file, genre = tmp_path / "items.csv", {"columns": ["genre"]}
    table = {"data": str(file), "key": "item", "columns": ["genre"]}
    days = Days(tmp_path, side_tables=[table], categorical=[*DATA["categorical"], genre])
    rows = {"item": [1, 2, 3], "x": [0, 0, 0]}
    file.write_text("item,genre\n1,jazz\n2,folk\n")
    jazz, folk, _ = days.add([1, 2]).transform.encode(rows).ids["genre"]
    file.write_text("item,genre\n1,folk\n2,punk\n3,jazz\n")
    assert days.add([2]).transform.encode(rows).ids["genre"].tolist() == [folk, 3, jazz]


def test_a_saved_transform_has_its_ids_and_no_counts(tmp_path):
    days = Days(tmp_path, frequency_threshold=2)
    days.add([1, 1, 2, 2, 3])
    transform = days.add([3, *range(4, 20), *range(4, 20)]).transform
    transform.save(tmp_path / "saved")
    saved = Transform.load(tmp_path / "saved")
    assert ids_of(saved, range(21)) == ids_of(transform, range(21))
    assert transform.counts.files and not (tmp_path / "saved" / "counts").exists()


@pytest.mark.parametrize("name", ["ids.bin", "counts/0.bin"])
def test_damage_is_found(name, tmp_path):
    days = Days(tmp_path)
    days.add([1, 2])
    days.add(list(range(20)))
    file = days.last / "transform" / name
    file.write_bytes(file.read_bytes()[::-1])
    with pytest.raises(recjax.InputError, match="damaged"):
        days.add([1])


def test_a_transform_of_the_first_release_grows_under_its_own_rules(tmp_path):
    folder = pathlib.Path(__file__).parent / "version_1"
    config, earlier = recjax.load_config(folder / "config.toml").data, folder / "preprocessed"
    rows = pl.read_csv(folder / "rows.csv", infer_schema=False).with_columns(city=pl.lit("Ulm"))
    new = preprocess(config, rows, tmp_path / "next", continue_from=earlier).transform
    old = Transform.load(earlier / "transform")
    assert new.keys("city")[:-1].tolist() == old.keys("city").tolist()
    assert set(new.encode(rows).ids["city"]) == {3}
    assert (new.schema.key_rules, new.moments) == (1, old.moments)


def test_other_features_are_refused(tmp_path):
    days = Days(tmp_path)
    days.add([1])
    days.settings["categorical"] = [{"columns": ["item"], "encoding": "identity"}]
    with pytest.raises(recjax.InputError, match="'item' with encoding vocabulary where this"):
        days.add([1])
