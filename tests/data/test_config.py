import dataclasses
import pathlib

import pydantic
import pytest

from recjax.data import Categorical, Cross, DataConfig, Dense, Feature, Label, SideTable, Synthetic
from recjax.errors import InputError

ONE = {"categorical": [{"columns": ["a"]}]}


def load(table):
    return pydantic.TypeAdapter(DataConfig).validate_python(table)


def test_features_need_no_data():
    config = load(
        {
            "dense": [{"count": 512}],
            "categorical": [{"count": 3, "vocabulary_size": [5, 6, 7], "bag_size": [1, 1, 100]}],
            "crosses": [{"columns": ["C1", "C2"], "vocabulary_size": 9}],
        }
    )
    expected = (Feature("C1", 5), Feature("C2", 6), Feature("C3", 7, 100), Feature("C1_C2", 9))
    assert (config.num_dense, config.features(), config.cross_names) == (512, expected, ("C1_C2",))
    assert {feature.vocabulary_size for feature in config.features(raw_keys=True)} == {None}
    with pytest.raises(InputError, match="size of feature 'C1' is unknown"):
        DataConfig(preset="criteo").features()


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({}, "no features"),
        ({"categorical": [{}]}, "either columns or a count"),
        ({"categorical": [{"count": 2, "bag_size": [1]}]}, "1 of bag_size for 2 columns"),
        ({"categorical": [{"count": 1, "bag_size": 5000}]}, "from 1 to 4096"),
        ({"categorical": [{"count": 1, "vocabulary_size": 2**31}]}, "vocabulary_size of"),
        ({"categorical": [{"count": 1, "encoding": "hash"}]}, "give its vocabulary_size"),
        ({"categorical": [{"count": 1, "encoding": "raw", "frequency_threshold": 2}]}, "not go"),
        ({"categorical": [{"count": 1, "boundaries": [2, 1]}]}, "must rise"),
        ({"categorical": [{"count": 1, "boundaries": [1], "bag_size": 2}]}, "with bag_size"),
        ({"categorical": [{"count": 1, "separator": "|"}]}, "give its bag_size"),
        (ONE | {"dense": [{"columns": ["A"]}]}, "'a' twice"),
        (ONE | {"label": "a"}, "'a' twice"),
        (ONE | {"crosses": [{"columns": ["a", "aa"]}]}, "Did you mean 'a'"),
        (ONE | {"columns": ["label", "b"]}, "data.columns lacks 'a'"),
        (ONE | {"eval_fraction": 1}, "eval_fraction"),
        (ONE | {"eval_fraction": 0.1, "eval_data": "x"}, "not both"),
        (ONE | {"split": "random"}, "needs data.eval_fraction"),
        (ONE | {"positive_labels": ["yes"]}, "negative_labels"),
    ],
)
def test_mistakes(table, message):
    with pytest.raises(ValueError, match=message):
        load(table)


def test_every_key_is_documented():
    page = (pathlib.Path(__file__).parents[2] / "docs/data.md").read_text()
    for table in (DataConfig, Label, Dense, Categorical, Cross, SideTable, Synthetic):
        assert [f.name for f in dataclasses.fields(table) if f"`{f.name}`" not in page] == []
