import datetime

import numpy as np
import polars as pl
import pytest

from recjax.data import Categorical, DataConfig, prepare
from recjax.errors import InputError
from tests.data.samples import whole

GROUPS = (Categorical(("row",), encoding="raw"), Categorical(("item",)))
DAY = 86_400


def frame(num_rows, **columns):
    row = np.arange(num_rows)
    return pl.DataFrame({"label": row % 2, "row": row, "item": row, **columns})


def parts(source, cache, **settings):
    data = prepare(DataConfig(categorical=GROUPS, **settings), source, cache, seed=0)
    rows = [whole(d).ids["row"].tolist() if d else [] for d in (data.train, data.eval, data.test)]
    assert set(data.transform.keys("item")) == set(rows[0])
    return sorted(rows[0]), *rows[1:]


def test_tail_random_and_interleaved(tmp_path):
    shares = {"eval_fraction": 0.1, "test_fraction": 0.2}
    assert parts(frame(10), tmp_path, **shares) == ([*range(7)], [7], [8, 9])
    _, held_out, test = parts(frame(20), tmp_path, split="interleaved", **shares)
    assert (held_out, test) == ([8, 18], [4, 9, 14, 19])
    drawn = parts(frame(100), tmp_path, split="random", **shares)
    assert [len(rows) for rows in drawn] == [70, 10, 20] and min(drawn[2]) < 50
    assert sorted(row for rows in drawn for row in rows) == [*range(100)]
    train, *same = parts(frame(100), tmp_path, split="random", keep_negatives=0.5, **shares)
    assert same == [sorted(rows) for rows in drawn[1:]] and set(train) < set(drawn[0])


def test_files_for_evaluation_and_test(tmp_path):
    for name, rows in [("a", frame(10)[:5]), ("b", frame(10)[5:9]), ("c", frame(10)[9:])]:
        (tmp_path / "raw").mkdir(exist_ok=True)
        rows.write_csv(tmp_path / f"raw/{name}.csv")
    found = parts(tmp_path / "raw", tmp_path / "cache", eval_data="b.csv", test_data="c.csv")
    assert found == ([0, 1, 2, 3, 4], [5, 6, 7, 8], [9])
    found = parts(tmp_path / "raw", tmp_path / "cache", eval_data="b.csv", test_data="b.csv")
    assert found == ([0, 1, 2, 3, 4, 9], [5, 7], [6, 8])
    settings = {"eval_data": "b.csv", "test_fraction": 0.5, "split": "random"}
    train, held_out, test = parts(tmp_path / "raw", tmp_path / "cache", **settings)
    assert (sorted(train + test), held_out, len(test)) == ([0, 1, 2, 3, 4, 9], [5, 6, 7, 8], 3)


def test_a_split_by_time_never_parts_equal_times(tmp_path):
    seconds = np.random.default_rng(0).integers(-50, 50, 500) + 1_700_000_000
    settings = {"time": "at", "split": "time", "eval_fraction": 0.2, "test_fraction": 0.1}
    found = parts(frame(500, at=seconds), tmp_path, **settings)
    test_from = np.sort(seconds)[450]
    eval_from = np.sort(seconds)[(seconds < test_from).sum() - 100]
    expected = (seconds >= eval_from).astype(int) + (seconds >= test_from)
    assert found == tuple(np.flatnonzero(expected == part).tolist() for part in range(3))
    with pytest.raises(InputError, match="equal times are never parted"):
        parts(frame(50, at=[5] * 50), tmp_path, **settings)


TIMES = [datetime.datetime(2024, 3, day, hour) for day, hour in [(4, 0), (10, 23), (2, 13)]]
SECONDS = [int(time.replace(tzinfo=datetime.UTC).timestamp()) for time in TIMES]


@pytest.mark.parametrize(
    ("times", "settings"),
    [
        (TIMES, {}),
        (TIMES, {"time_unit": "ms"}),
        (SECONDS, {}),
        ([str(1000 * each) for each in SECONDS], {"time_unit": "ms"}),
        ([10**9 * each for each in SECONDS], {"time_unit": "ns"}),
        (["2024-03-04", "2024-03-11T01:00:00+02:00", "2024-03-02 13:00"], {}),
        ([24030400, 24031023, 24030213], {"time_format": "%y%m%d%H"}),
        ([f"{time:%d/%m/%Y %H:%M}" for time in TIMES], {"time_format": "%d/%m/%Y %H:%M"}),
    ],
)
def test_every_form_of_a_time_gives_one_split_hour_and_weekday(times, settings, tmp_path):
    groups = (Categorical(("at",), time_parts=("hour", "weekday")),)
    starts = {"eval_from": "2024-03-04", "test_from": "2024-03-10 23:00:00"}
    config = DataConfig(categorical=groups, time="at", split="time", **starts, **settings)
    data = prepare(config, frame(3, at=times), tmp_path, seed=0)
    found = [whole(rows).ids for rows in (data.eval, data.test, data.train)]
    expected = [(1 + time.hour, 1 + time.weekday()) for time in TIMES]
    assert [(ids["at_hour"].item(), ids["at_weekday"].item()) for ids in found] == expected
    served = data.transform.encode({"at": [times[1], None]}).ids
    assert (served["at_hour"].tolist(), served["at_weekday"].tolist()) == ([24, 0], [7, 0])


@pytest.mark.parametrize(
    ("times", "settings", "message"),
    [
        ([1.7e12, 1.8e12], {"eval_fraction": 0.5}, "row 1, column at: .* data.time_unit"),
        ([DAY, None], {"eval_fraction": 0.5}, "row 2, column at: an empty value"),
        ([0, DAY], {"eval_from": "soon"}, "data.eval_from: 'soon' is neither"),
        ([0, DAY], {"eval_from": 2.0 * DAY}, "leaves it no rows"),
        ([0, DAY], {"eval_from": "1970-01-02", "eval_fraction": 0.5}, "replaces data.eval_data"),
        ([0, DAY], {"eval_fraction": 0.5, "test_fraction": 0.5}, "nothing to train on"),
        ([0, DAY], {"test_fraction": 0.1}, "too few rows, 2, .* data.test_fraction"),
        ([0, DAY], {}, "needs data.eval_fraction"),
    ],
)
def test_mistakes(times, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        parts(frame(2, at=times), tmp_path, time="at", split="time", **settings)
