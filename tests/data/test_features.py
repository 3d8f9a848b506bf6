"""Vectors, means, exact numbers, cut bags, and the row for unseen values."""

import logging

import numpy as np
import polars as pl
import pytest

from recjax.data import Categorical, DataConfig, Dense, Loader, encode_dataset, prepare
from recjax.errors import InputError
from tests.data.samples import assert_same, whole

A = (Categorical(("a",)),)


def fit(x, cache, *, key_rules=None, **settings):
    rows = pl.DataFrame({"label": [0] * len(x), "a": range(len(x)), "x": x})
    config = DataConfig(**{"categorical": A, "shuffle": False} | settings)
    data = prepare(config, rows, cache, seed=0, key_rules=key_rules)
    assert_same(data.transform.encode(rows[: data.train.num_rows]), whole(data.train))
    return data


@pytest.mark.parametrize(
    ("x", "group"),
    [
        ([[1.0, 2.0], None, [3.0, None]], {}),
        (["[1, 2]", "", "[3, null]"], {}),
        (["1|2", None, "3|"], {"size": 2, "separator": "|"}),
    ],
)
def test_vectors(x, group, tmp_path):
    data = fit(x, tmp_path, dense=(Dense(("x",), fill=-1.0, **group),))
    assert whole(data.train).dense.tolist() == [[1, 2], [-1, -1], [3, -1]]
    with pytest.raises(InputError, match=r"row 1, column x: .* not a vector of 2 numbers"):
        data.transform.encode([{"a": 0, "x": [1, 2, 3]}])


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("standardize", [False, True])
def test_the_mean_of_the_training_rows_fills_gaps(log, standardize, tmp_path):
    group = Dense(("x",), fill="mean", clip_max=2010.0, log=log, standardize=standardize)
    data = fit([1990, None, 2020, 1997, 5], tmp_path, dense=(group,), eval_fraction=0.2)
    known = (np.log1p if log else np.array)([1990, 2010, 1997])
    expected = np.insert(known, 1, known.mean())
    if standardize:
        expected = (expected - known.mean()) / known.std(ddof=1)
    np.testing.assert_allclose(whole(data.train).dense[:, 0], expected, rtol=2e-7, atol=2e-7)


def test_a_column_without_values_is_filled_with_zero(tmp_path):
    group = Dense(("x",), fill="mean", standardize=True)
    assert not whole(fit([None, None], tmp_path, dense=(group,)).train).dense.any()


@pytest.mark.parametrize(
    ("offset", "step", "log"),
    [
        (1.7e9, 1, False),
        (-1.7e15, 3, False),
        (59.9, 1e-7, False),
        (1.7e9, 60, True),
        (0.3, 1, True),
    ],
)
def test_standardizing_keeps_small_differences(offset, step, log, tmp_path):
    x = offset + step * np.arange(24.0)
    data = fit(x, tmp_path, dense=(Dense(("x",), log=log, standardize=True),))
    x = np.log1p(x) if log else x
    x -= x[0]
    np.testing.assert_allclose(
        whole(data.train).dense[:, 0], (x - x.mean()) / x.std(ddof=1), atol=1e-6
    )


def test_buckets_compare_exactly_except_under_the_first_rules(tmp_path):
    x = [0.7, 1_700_000_000, 1_700_000_001]
    groups = (Categorical(("x",), boundaries=(0.7, 1_700_000_001)),)
    for rules, expected in [(2, [2, 2, 3]), (1, [2, 3, 3])]:
        data = fit(x, tmp_path, categorical=groups, key_rules=rules)
        assert whole(data.train).ids["x_bucket"].tolist() == expected
        assert data.transform.encode({"x": np.float32([0.7])}).ids["x_bucket"] == 2


@pytest.mark.parametrize(("keep", "first"), [("first", [1, 2]), ("last", [3, 4])])
def test_bags_are_cut_with_their_weights(keep, first, tmp_path):
    group = Categorical(("x",), encoding="raw", bag_size=2, weights=("w",), keep=keep)
    rows = {"label": [0] * 3, "x": [[1, None, 2, 3, 4], [5], []], "w": [[1, 9, 2, 3, 4], [5], []]}
    data = prepare(DataConfig(categorical=(group,), shuffle=False), rows, tmp_path, seed=0)
    bags = whole(data.train).ids["x"]
    assert bags.ids.tolist() == bags.weights.tolist() == [first, [5, 0], [0, 0]]
    assert bags.lengths.tolist() == [2, 1, 0]


def test_training_meets_the_row_for_unseen_values(tmp_path):
    rows = {"label": [0] * 5000, "a": [*range(4000), *range(1000)], "b": [1] * 5000}
    groups = (*A, Categorical(("b",), unseen_rate=0.0))
    config = DataConfig(categorical=groups, unseen_rate=0.1, eval_fraction=0.2)
    data = prepare(config, rows, tmp_path, seed=0)
    with Loader(data.train, 4000, seed=1) as loader, Loader(data.train, 4000, seed=1) as host:
        epochs = [loader.batch(step).ids for step in range(2)]
        assert_same(host.batch(1, 2000).ids["a"], epochs[1]["a"][2000:])
    assert all(350 < (ids["a"] == 0).sum() < 450 and ids["b"].all() for ids in epochs)
    assert len({*epochs[0]["a"], *epochs[1]["a"]}) > 3900
    assert whole(data.eval).ids["a"].all() and data.transform.encode(rows).ids["a"].all()
    assert whole(encode_dataset(data.transform, rows, tmp_path)).ids["a"].all()


def test_the_profile_and_the_count_of_unseen_values(tmp_path, monkeypatch):
    rows = {
        "label": [0] * 6,
        "x": [1.0, None, None, 2.0, 3.0, 4.0],
        "a": ["p", "p", "q", None, "q", "p"],
        "b": [1, 2, 2, 3, 3, 4],
        "c": [[1, 2], [], [2], [1], [1, 7], [8, 9]],
    }
    groups = (
        Categorical(("a",), frequency_threshold=2),
        Categorical(("b",), encoding="hash", vocabulary_size=2),
        Categorical(("c",), bag_size=2),
    )
    config = DataConfig(
        dense=(Dense(("x",), fill="mean"),), categorical=groups, eval_fraction=1 / 3
    )
    data = prepare(config, rows, tmp_path / "a", seed=0)
    assert [tuple(vars(column).values()) for column in data.profile.columns] == [
        ("x", 2 / 6, 2, True, None),
        ("a", 1 / 6, 3, True, 0.5),
        ("b", 0, 3, True, 0.5),
        ("c", 1 / 6, 2, True, 0.75),
    ]
    assert data.transform.count_unseen(data.transform.encode(rows).ids) == {
        "a": (3, 6),
        "c": (3, 8),
    }
    with Loader(data.eval, 5) as loader:
        assert data.transform.count_unseen(loader.batch(0).ids) == {"a": (1, 2), "c": (3, 4)}
    monkeypatch.setattr("recjax.data.preprocessing.profiling.SAMPLE_VALUES", 3)
    column = prepare(config, rows, tmp_path / "b", seed=0).profile.columns[2]
    assert (column.distinct, column.distinct_is_exact, column.unseen) == (2, False, None)


def test_times_that_would_mislead_a_model_get_a_warning(tmp_path, caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("recjax"), "propagate", True)
    data = fit(["2038-01-19 03:14:08"], tmp_path, dense=(Dense(("x",)),))
    assert whole(data.train).dense == 2**31 and "Set standardize or log" in caplog.text
    fit([20240501], tmp_path, categorical=(Categorical(("x",), time_parts=("weekday",)),))
    assert "lying in 1970 to 1972" in caplog.text
