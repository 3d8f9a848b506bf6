"""Data in format version 2 must stay readable, and mean the same."""

import pathlib

import recjax
from recjax.data import prepare
from tests.data.samples import assert_same, whole

FOLDER = pathlib.Path(__file__).parent / "version_2"


def test_the_folder_opens_with_its_values():
    data = recjax.load_preprocessed(FOLDER / "preprocessed")
    held_out, test = whole(data.eval), whole(data.test)
    assert held_out.dense.tolist() == [[1990, 1, 2, 86_400]]
    assert test.dense.tolist() == [[1995, 0, 0, 2 * 86_400]]
    assert (test.targets, test.weights) == ({"liked": 1, "seconds": 40}, {"liked": 3, "seconds": 3})
    assert (held_out.weights["seconds"], held_out.groups, test.ids["at_weekday"]) == (0, 8, 3)
    assert (test.ids["item"], test.ids["history"].ids[0, 0]) == (0, held_out.ids["item"])
    assert data.profile.unmatched == {"items.csv": 1}
    request = {"item": 2.5, "history": "c", "at": "2024-03-04 10:00:00"}
    assert data.transform.encode(request).dense.tolist() == [[2000, 3, 4, -1]]


def test_its_config_still_gives_its_rows(tmp_path):
    config = recjax.load_config(FOLDER / "config.toml").data
    old = prepare(config, FOLDER / "preprocessed", "unused", seed=0)
    new = prepare(config, FOLDER / "rows.csv", tmp_path, seed=0)
    assert new.fingerprint == old.fingerprint
    assert_same(whole(new.train), whole(old.train))
