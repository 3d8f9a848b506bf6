import math

import numpy as np
import polars as pl
import pytest

from recjax.data import Categorical, DataConfig, Label, Loader, prepare
from recjax.errors import InputError
from tests.data.samples import assert_same, whole

ROW = (Categorical(("row",), encoding="raw"),)
SEVERAL = (
    Label("rating", name="liked", at_least=0.7),
    Label("seconds", kind="numeric", optional=True),
    Label("share", kind="soft"),
    Label("paid", positive=("yes",), negative=("no",), optional=True),
)
ROWS = {
    "row": [0, 1, 2],
    "rating": [0.7, 0.69, 5.0],
    "seconds": [-12.5, None, 0.0],
    "share": [0.25, 1.0, 0.0],
    "paid": ["NA", "yes", "no"],
    "w": [2.0, 0.5, 0.0],
    "user": [7, None, 7],
}


def fit(rows, cache, **settings):
    return prepare(DataConfig(categorical=ROW, shuffle=False, **settings), rows, cache, seed=0)


@pytest.mark.parametrize("form", ["dict", "float32", "csv"])
def test_several_labels_with_weights_and_groups(form, tmp_path):
    source = ROWS if form == "dict" else pl.DataFrame(ROWS)
    if form == "float32":
        source = source.with_columns(pl.col(pl.Float64).cast(pl.Float32))
    elif form == "csv":
        source.write_csv(source := tmp_path / "rows.csv")
    data = fit(
        source, tmp_path / "cache", labels=SEVERAL, weight="w", group="user", missing=("NA",)
    )
    batch = whole(data.train)
    assert [label.kind for label in data.labels] == ["binary", "numeric", "soft", "binary"]
    assert {name: values.tolist() for name, values in batch.targets.items()} == dict(
        liked=[1, 0, 1], seconds=[-12.5, 0, 0], share=[0.25, 1, 0], paid=[0, 1, 0]
    )
    assert {name: values.tolist() for name, values in batch.weights.items()} == dict(
        liked=[2, 0.5, 0], seconds=[2, 0, 0], share=[2, 0.5, 0], paid=[0, 0.5, 0]
    )
    assert batch.labels.tolist() == [1, 0, 1]
    assert batch.groups[0] == batch.groups[2] == 7 != batch.groups[1]
    assert_same(data.transform.encode(ROWS), batch)
    scored = data.transform.encode({"row": [0], "rating": ["unknown"]})
    assert not any(weights.any() for weights in scored.weights.values())
    with Loader(data.train, 4) as loader:
        assert loader.batch(0).weights["liked"].tolist() == [2, 0.5, 0, 0]


def test_one_plain_label_adds_nothing_to_a_batch(tmp_path):
    batch = whole(fit({"row": [0], "label": [1]}, tmp_path).train)
    assert (batch.targets, batch.weights, batch.groups) == ({}, {}, None)


@pytest.mark.parametrize(
    ("column", "value", "message"),
    [
        ("rating", None, "an empty value .* optional = true"),
        ("seconds", "long", "'long' is not a number"),
        ("seconds", 1e39, "float32 can hold"),
        ("share", 1.5, "from 0 to 1"),
        ("paid", "maybe", "neither a positive nor a negative of label 'paid'"),
        ("w", -1, "not a weight"),
        ("w", None, "not a weight"),
    ],
)
def test_bad_values_are_named(column, value, message, tmp_path):
    row = {name: values[1:2] for name, values in ROWS.items()} | {column: [value]}
    with pytest.raises(InputError, match=f"row 1, column {column}: .*{message}"):
        fit(row, tmp_path, labels=SEVERAL, weight="w")


def test_common_fractions_are_soft_labels_and_a_stray_one_is_a_mistake(tmp_path):
    data = fit({"row": [0] * 4, "label": [0, 0.25, 0.5, 1]}, tmp_path)
    assert (data.labels[0].kind, whole(data.train).labels.tolist()) == ("soft", [0, 0.25, 0.5, 1])
    with pytest.raises(InputError, match=r"0\.5'? is not a label of 0 or 1"):
        fit({"row": [0] * 4, "label": [0, 0, 0.5, 1]}, tmp_path)


def test_down_sampling_is_undone_by_the_offset_and_the_weights(tmp_path):
    random, row = np.random.default_rng(0), np.arange(40_000)
    click = random.random(len(row)) < 0.1
    rows = {"row": row, "click": click, "stay": random.random(len(row)) < np.where(click, 0.9, 0.2)}
    labels = (Label("click"), Label("stay"))
    data = fit(rows, tmp_path, labels=labels, keep_negatives=0.25, eval_fraction=0.25)
    train, held_out = whole(data.train), whole(data.eval)
    assert held_out.ids["row"].tolist() == row[30_000:].tolist()
    assert (held_out.weights["stay"] == 1).all() and "click" not in train.weights
    assert train.labels.sum() == click[:30_000].sum() and (np.diff(train.ids["row"]) > 0).all()
    assert [label.logit_offset for label in data.labels] == [math.log(0.25), 0]
    odds = train.labels.mean() / (1 - train.labels.mean()) * math.exp(data.labels[0].logit_offset)
    assert odds / (1 + odds) == pytest.approx(click[:30_000].mean(), rel=0.03)
    stay = np.average(train.targets["stay"], weights=train.weights["stay"])
    assert stay == pytest.approx(rows["stay"][:30_000].mean(), abs=0.015)


def test_synthetic_rows_have_every_label():
    groups = (Categorical(("a",), vocabulary_size=5),)
    data = prepare(
        DataConfig(categorical=groups, labels=SEVERAL, group="a"), "synthetic", "", seed=0
    )
    batch = whole(data.train.head(100))
    assert list(batch.targets) == [label.name for label in data.labels]
    assert set(batch.targets["paid"]) == {0, 1} and (batch.weights["paid"] == 1).all()
    assert len(set(batch.groups)) > 1


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: dict(labels=SEVERAL, label="rating"), "set only one"),
        (lambda: dict(labels=(Label("a"), Label("b", name="A"))), "name 'a' twice"),
        (lambda: dict(labels=(Label("row", name="odd", at_least=1),)), "name 'row' twice"),
        (lambda: dict(labels=(Label("a", kind="soft", at_least=1),)), "only one of"),
        (lambda: dict(labels=(Label("a", positive=("y",)),)), "both positive and negative"),
        (lambda: dict(labels=SEVERAL[1:], keep_negatives=0.5), "first label to be binary"),
        (lambda: dict(keep_negatives=0.0), "must be in"),
    ],
)
def test_mistakes_in_the_config(make, message):
    with pytest.raises(InputError, match=message):
        DataConfig(categorical=ROW, **make())
