"""Lists, maps and structs, as types and as text."""

import dataclasses
import json

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from recjax.data import Categorical, DataConfig, Dense, prepare
from recjax.data.sources import discovery, frames
from recjax.data.sources.chunk import Request
from recjax.errors import InputError
from tests.data.samples import assert_same
from tests.data.test_text import read


def bag(**settings):
    return DataConfig(categorical=(Categorical(("a",), bag_size=3, **settings),))


def column(values, config, **changes):
    schema = dataclasses.replace(config.schema(), **changes)
    rows = pa.table({"a": values}) if isinstance(values, pa.Array) else {"a": values}
    return frames.read(rows, Request(schema, labelled=False)).columns["a"].to_pylist()


@pytest.mark.parametrize("separator", [None, ",", "|"])
def test_lists_saved_as_text(separator):
    cases = {
        "[11, 12]": ["11", "12"],
        " [11 12\n 13]": ["11", "12", "13"],
        "[1.  2.5]": ["1.", "2.5"],
        "[np.int64(11), None]": ["11", None],
        "{11,12}": ["11", "12"],
        "[]": [],
        "[New York, Oslo]": ["New York", "Oslo"],
        "['a, b' \"it's\"]": ["a, b", "it's"],
        json.dumps(['"é"', "[😀]"]): ['"é"', "[😀]"],
        "": None,
    }
    assert column(list(cases), bag(separator=separator)) == list(cases.values())


def test_other_texts_stay_as_they_are():
    texts = ["(no genres listed)", "[a]|[b]"]
    assert column(texts, bag(separator="|")) == texts
    assert column([*texts, "[c|d]"], bag(separator="|")) == [texts[:1], ["[a]", "[b]"], ["c", "d"]]
    assert column(["(11,)", "('a', 'b')"], bag()) == [["11"], ["a", "b"]]
    assert column(["[1, 2]"], bag(separator=","), key_rules=1) == ["[1, 2]"]
    assert column(["[1]"], DataConfig(categorical=(Categorical(("a",)),))) == ["[1]"]
    with pytest.raises(InputError, match="in place of some of its items"):
        column(["[1 2 3 ... 8 9]"], bag())


def test_maps_and_pairs_are_weighted_bags(tmp_path, caplog):
    maps = [{"11": 0.5, "x:y": 2.0}, None, {}, {"12": 1.0}]
    table = pa.table({"label": [1] * 4, "a": pa.array(maps, pa.map_(pa.string(), pa.float32()))})
    rows = [{"label": 1, "a": each} for each in maps]
    pq.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv")
    pairs = {"label": [1] * 4, "a": ["11:0.5|x:y:2", "", None, "12:1"]}
    apart = {"label": [1] * 4, "a": ["11|x:y", "", "", "12"], "w": [".5|2", "", "", "1"]}
    expected = read(apart, bag(separator="|", weights=("w",)))
    forms = [table, table.to_pandas(), pl.from_arrow(table), rows, *tmp_path.iterdir()]
    for form in (*forms, pairs):
        assert_same(read(form, bag(separator="|", weights=("a:weights",))), expected)
    assert prepare(bag(), table, tmp_path / "cache", seed=0).features[0].weighted
    assert not caplog.messages
    read(pairs, bag(separator="|"))
    assert 'weights = ["a:weights"]' in caplog.text
    with pytest.raises(InputError, match="weight per id"):
        read({"label": [1], "a": ["11|12:1"]}, bag(separator="|", weights=("a:weights",)))


def test_fields_of_structs(tmp_path):
    rows = [
        {"label": 1, "u": {"id": 2**60, "home": {"city": "Oslo"}}, "seen": [{"id": 3, "n": 1}] * 2},
        {"label": 0, "u": None, "seen": []},
    ]
    flat = {"label": [1, 0], "u.id": [2**60, None], "u.home.city": ["Oslo", None]}
    groups = Categorical(("u.id", "u.home.city")), Categorical(("seen.id",), bag_size=2)
    config, table = DataConfig(categorical=groups), pa.Table.from_pylist(rows)
    pq.write_table(table, tmp_path / "a.parquet")
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    expected = read(flat | {"seen.id": [[3, 3], []]}, config)
    for form in (rows, table, pl.from_arrow(table), pd.DataFrame(rows), *tmp_path.iterdir()):
        assert_same(read(form, config), expected)
    [kept] = discovery.kept_columns(tmp_path / "a.parquet", config.schema(), ["seen.n"])
    assert kept["seen.n"].to_pylist() == ["[1, 1]", "[]"]
    for name, message in [("u", r"such as 'u\."), ("u.idd", r"Did you mean 'u\.id'")]:
        with pytest.raises(InputError, match=message):
            read(table, DataConfig(categorical=(Categorical((name,)),)))


def test_repeated_columns_of_bigquery_and_vectors_of_spark():
    repeated = pa.array([{"list": [{"element": 1}, {"element": 2}]}, None, {"list": []}])
    assert column(repeated, bag()) == [[1, 2], None, []]
    coded = pa.ListArray.from_arrays([0, 1, 3], pa.array(["x", "y", "x"]).dictionary_encode())
    assert column(coded[1:], bag()) == [["y", "x"]]
    config = DataConfig(dense=(Dense(("a",)),), categorical=(Categorical(("a",), boundaries=(1,)),))
    sparse = {"type": 0, "size": 3, "indices": [2], "values": [5.0]}
    dense = {"type": 1, "size": None, "indices": None, "values": [1.0, 2.0, 3.0]}
    assert column(pa.array([dense, None, sparse]), config) == [[1, 2, 3], None, [0, 0, 5]]
    assert column(["(3.5)", "(1,234.5)"], config) == ["(3.5)", "(1,234.5)"]
    assert column(["[1.5 2. ]"], config) == [["1.5", "2."]]
