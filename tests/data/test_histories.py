"""Histories, packed sequences and the catalogue, against a plain loop over the log."""

import collections
import itertools
from unittest import mock

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.config.loading import config_from_dict
from recjax.data import encode_dataset, prepare
from recjax.data.preprocessing import exchange, histories
from recjax.data.sources import formats
from recjax.tasks.catalogue import Catalogue
from recjax.training.evaluation import saved_run

LENGTH = 4


@pytest.fixture(scope="module")
def log():
    """Each event has an item of its own, so that a history shows which events it holds."""
    rng = np.random.default_rng(0)
    return pl.DataFrame(
        {
            "user": rng.zipf(1.3, 600) % 90,
            "item": np.arange(1, 601),
            "other": np.arange(1001, 1601),
            "time": 1_700_000_000 + rng.integers(300, size=600),
            "label": (rng.random(600) < 0.8).astype(int),
        }
    )


def config(history=None, **data):
    data = {
        "categorical": [{"columns": ["item"], "encoding": "identity"}],
        "group": "user",
        "time": "time",
        "history": {"features": ["item"], "length": LENGTH} | (history or {}),
    } | data
    return config_from_dict({"data": data}).data


def rows_of(dataset):
    with recjax.Loader(dataset, dataset.num_rows) as loader:
        batch = loader.batch(0)
    bags = batch.ids["item_history"]
    earlier = [ids[:length].tolist() for ids, length in zip(bags.ids, bags.lengths, strict=True)]
    return batch, list(zip(batch.ids["item"].tolist(), earlier, strict=True))


def events_by_user(log):
    users = collections.defaultdict(list)
    for event in log.sort("time", maintain_order=True).iter_rows(named=True):
        users[event["user"]].append(event)
    return users.values()


@pytest.mark.parametrize(
    "split",
    [
        {"split": "last_two"},
        {"split": "time", "eval_fraction": 0.2, "test_fraction": 0.1},
        {"split": "random", "eval_fraction": 0.2, "test_fraction": 0.1},
    ],
    ids=lambda split: split["split"],
)
def test_no_later_and_no_held_out_event_is_in_a_history(log, split, tmp_path):
    data = prepare(config(**split), log, tmp_path, seed=0)
    found = [dict(rows_of(each)[1]) for each in (data.train, data.eval, data.test)]
    part_of = {item: part for part, rows in enumerate(found) for item in rows}
    assert sum(map(len, found)) == len(part_of) == len(log)
    for events in events_by_user(log):
        for index, event in enumerate(events):
            part = part_of[event["item"]]
            earlier = [
                e["item"] for e in events[:index] if e["label"] and part_of[e["item"]] <= part
            ]
            assert found[part][event["item"]] == earlier[-LENGTH:]
            if split["split"] == "last_two":
                assert part == (max(index - len(events) + 3, 0) if len(events) > 2 else 0)


def test_packed_rows_hold_every_transition_once_with_its_gap(log, tmp_path):
    data = prepare(config({"packed": True}, split="last", label=""), log, tmp_path, seed=0)
    batch, rows = rows_of(data.train)
    found = []
    for (item, earlier), gaps in zip(rows, batch.dense, strict=True):
        pairs = zip(earlier, [*earlier[1:], item], gaps.tolist(), strict=False)
        found += [pair for pair in pairs if pair[2] != -1]
    assert sorted(found) == sorted(
        (a["item"], b["item"], b["time"] - a["time"])
        for events in events_by_user(log)
        for a, b in itertools.pairwise(events[:-1])
    )
    assert np.mean([len(earlier) for _, earlier in rows]) > 0.9 * LENGTH

    held_out, (row, *_) = rows_of(data.eval)
    gaps = held_out.dense[0, : len(row[1])].tolist()
    request = {
        "item": [row[0]],
        "item_history": [[7] * 9 + row[1]],
        "history_gaps": [[1] * 9 + gaps],
    }
    if len(row[1]) < LENGTH:
        request = {"item": [row[0]], "item_history": [row[1]], "history_gaps": [gaps]}
    np.testing.assert_array_equal(data.transform.encode(request).dense[0], held_out.dense[0])
    whole = encode_dataset(data.transform, log, tmp_path)
    assert whole.num_rows == len(log) - log["user"].n_unique()


def test_a_negative_column_adds_a_row_with_the_same_history(log, tmp_path):
    history = {"negative": "other", "min_length": 1}
    batch, rows = rows_of(
        prepare(config(history, split="last", label=""), log, tmp_path, seed=0).eval
    )
    assert batch.labels.tolist() == [1, 0] * (len(rows) // 2)
    assert [(item + 1000, earlier) for item, earlier in rows[::2]] == rows[1::2]


@pytest.mark.parametrize("packed", [False, True])
def test_the_result_does_not_depend_on_files_or_memory(log, packed, tmp_path, monkeypatch):
    monkeypatch.setattr(histories, "_EVENTS_PER_BUCKET", 100)
    settings = config({"packed": packed}, split="last", catalogue=["item"])
    whole = prepare(settings, log, tmp_path, seed=0)
    (tmp_path / "log").mkdir()
    for number, part in enumerate(log.iter_slices(70)):
        part.write_parquet(tmp_path / f"log/{number}.parquet")
    monkeypatch.setattr(histories, "_BYTES_PER_SPILL", 2**11)
    monkeypatch.setattr(formats, "_MAX_FILES_IN_PIECE", 1)
    monkeypatch.setattr(histories, "runs", lambda spills, _: ([each] for each in spills))
    for limit in 80, 1:
        monkeypatch.setattr(exchange, "MAX_DIRECT_FILES", limit)
        found = prepare(settings, tmp_path / "log", tmp_path / str(limit), seed=0)
        assert found.fingerprint == whole.fingerprint


def test_the_catalogue_has_the_training_items_own_ids_counts_and_last_columns(tmp_path):
    (tmp_path / "log.csv").write_text(
        "label,item,price\n1,Zürich,1\n0,007,2\n1,Zürich,3\n1,,4\n1,new,5\n"
    )
    data = {"categorical": [{"columns": ["item"]}], "dense": [{"columns": ["price"]}]}
    data |= {"catalogue": ["item", "price"], "eval_fraction": 0.2}
    settings = config_from_dict({"data": data}).data
    catalogue = prepare(
        settings, tmp_path / "log.csv", tmp_path / "cache", seed=0
    ).transform.catalogue
    rows = zip(*catalogue.rows.to_pydict().values(), catalogue.counts.tolist(), strict=True)
    assert sorted(rows) == [("007", "2", 0), ("Zürich", "3", 2)]


def test_the_catalogue_takes_nothing_from_a_skipped_row_and_is_never_empty(tmp_path):
    def catalogue(rows, **data):
        (tmp_path / "log.csv").write_text("label,item,price\n" + rows)
        data |= {"categorical": [{"columns": ["item"]}], "dense": [{"columns": ["price"]}]}
        data |= {"catalogue": ["item", "price"], "eval_fraction": 0.0}
        settings = config_from_dict({"data": data}).data
        return Catalogue.of(
            prepare(settings, tmp_path / "log.csv", tmp_path / "c", seed=0).transform
        )

    assert catalogue("1,a,1\n1,a,2\n1,a,dear\n", skip_bad_rows=True).items.dense.tolist() == [[2]]
    with pytest.raises(recjax.InputError, match="No training row has a value of 'item'"):
        catalogue("1,,1\n")
    with pytest.raises(recjax.InputError, match="Lower its frequency_threshold"):
        catalogue("1,a,1\n", frequency_threshold=2)


def test_a_log_without_a_second_event_of_any_user_is_refused(log, tmp_path):
    settings, lone = config({"packed": True}, split="last", label=""), log.unique("user")
    with pytest.raises(recjax.InputError, match="no user has enough events"):
        prepare(settings, lone, tmp_path, seed=0)
    transform = prepare(settings, log, tmp_path, seed=0).transform
    run = mock.Mock(transform=transform, **{"blueprint.config.data": settings})
    with (
        mock.patch.object(saved_run, "load_run", return_value=run),
        pytest.raises(recjax.InputError, match="No row has the earlier events"),
    ):
        recjax.evaluate(tmp_path, lone)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ({"group": None}, "needs data.group"),
        ({"history": {"features": ["itme"]}}, "Did you mean 'item'"),
        ({"split": "last", "eval_fraction": 0.1}, "replaces the fractions"),
        (
            {
                "categorical": [{"columns": ["item", "shelf"]}],
                "history": {"features": ["item", "shelf"], "negative": "other"},
            },
            "replaces only 'item'",
        ),
        ({"eval_data": "x.csv"}, "all events in one log"),
        ({"catalogue": ["item", "price"]}, "no column of the log"),
    ],
)
def test_mistakes_are_named(data, message):
    with pytest.raises(recjax.InputError, match=message):
        config(**data)
