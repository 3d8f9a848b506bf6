import concurrent.futures
import dataclasses
import decimal
import json

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

from recjax.data import Categorical, Cross, DataConfig, Dense, Transform, prepare
from recjax.data.conversion import hashing
from recjax.errors import InputError
from tests.data import samples
from tests.data.samples import CRITEO, CRITEO_COLUMNS, assert_same, join, whole


def stated(*categorical, **settings):
    return Transform.stated(DataConfig(categorical=categorical, **settings))


def keys(values, kind="text", **settings):
    transform = stated(Categorical(("a",), type=kind, encoding="raw"), **settings)
    rows = pa.table({"a": values}) if isinstance(values, pa.Array) else {"a": values}
    return transform.encode(rows).ids["a"].tolist()


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, rows = tmp_path_factory.mktemp("fitted"), samples.criteo_rows(300)
    config = dataclasses.replace(
        CRITEO,
        dense=(Dense(clip_min=0, log=True, standardize=True),),
        crosses=(Cross(("C1", "C2")),),
        frequency_threshold=2,
        shuffle=False,
    )
    data = prepare(config, samples.write(folder / "raw.tsv", rows), folder / "cache", seed=0)
    return data.transform, rows, join([whole(data.train), whole(data.eval)]), folder / "raw.tsv"


def test_served_equals_trained_in_every_form(fitted):
    transform, rows, trained, path = fitted
    records = [
        {
            k: None if not v else v if k[0] == "C" else int(v)
            for k, v in zip(CRITEO_COLUMNS, row, strict=True)
        }
        for row in rows
    ]
    frame = pl.DataFrame(records)
    texts = [dict(zip(CRITEO_COLUMNS, row, strict=True)) for row in rows]
    forms = [records, texts, frame, frame.to_arrow(), frame.to_dict(as_series=False)]
    forms += [pd.DataFrame(records), pd.DataFrame(records, dtype=object), frame.rename(str.lower)]
    forms += [frame.with_columns(pl.col("C1").cast(pl.Categorical))]
    for form in forms:
        assert_same(transform.encode(form), trained)
    assert_same(join(list(transform.encode_chunks(path))), trained)
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        assert_same(join(list(pool.map(transform.encode, records))), trained)
    unlabelled = transform.encode(frame.drop("label"))
    assert_same(unlabelled, dataclasses.replace(trained, labels=0 * trained.labels))
    assert transform.encode([]).dense.shape == (0, 13)


def test_moved_folder_and_damage(fitted, tmp_path):
    transform, _, trained, path = fitted
    transform.save(tmp_path / "a")
    folder = (tmp_path / "a").rename(tmp_path / "b")
    loaded = Transform.load(folder)
    loaded.save(folder)
    assert loaded.fingerprint == transform.fingerprint
    assert_same(join(list(loaded.encode_chunks(path))), trained)
    content = json.loads((folder / "transform.json").read_text())
    hashes = (folder / "hashes.bin").read_bytes()
    for name, data, message in [
        ("hashes.bin", hashes[::-1], "are damaged"),
        ("hashes.bin", hashes[:8], "cut short"),
        ("transform.json", json.dumps(content | {"moments": {}}).encode(), "was changed"),
        ("transform.json", json.dumps(content | {"version": 9}).encode(), "format version 9"),
        ("transform.json", b"{", "not a recjax transform"),
    ]:
        (folder / name).write_bytes(data)
        with pytest.raises(InputError, match=message):
            Transform.load(folder)


@pytest.mark.parametrize("kind", ["text", "integer"])
def test_spellings_of_an_integer_agree(kind):
    assert keys([7, "7", 7.0, "7.0", " 7 ", np.int32(7), b"7"], kind) == [7] * 7
    assert keys(np.array(7), kind) == [7]
    for array in (pa.array([7.0]), pa.array([7], pa.uint8()), pa.array([decimal.Decimal("7.00")])):
        assert keys(array, kind) == [7]
    assert keys([True, "True", "FALSE"], kind) == [1, 1, 0] == keys(pa.array([True, True, False]))


def test_ids_keep_all_their_bits():
    wide = [5, 2**32 + 5, 2**53 + 1, -(2**63), 2**63 - 1, 0, -1]
    for values in (wide, list(map(str, wide))):
        assert keys([*values, None]) == [*wide, hashing.MISSING_KEY]
    assert keys([2**64 - 2]) == keys(pa.array([2**64 - 2], pa.uint64())) == [-2]
    assert keys(["1234e567", "fffffffffffffffe", "1F", " a"], "hex") == [0x1234E567, -2, 31, 10]


def test_texts_stay_distinct_and_missing_is_one_value():
    texts = ["7", "007", "+7", "7.5", "7e0", "a", "A", "9" * 30, "é"]
    assert len(set(keys(texts))) == len(texts)
    assert keys([7.5]) == keys(["7.5"])
    assert keys(["Sa\u0303o\xa0Paulo\xa0", "\xa07", "a"]) == [
        *keys(["S\xe3o Paulo"]),
        7,
        *keys(["a"]),
    ]
    missing = keys(["", None, float("nan"), pd.NA, "?", -1, "-1.0"], missing=("?", "-1"))
    assert set(missing) == {hashing.MISSING_KEY}


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([1.0, 2.0**53], "text"),
        ([1, 2.0**53], "text"),
        (["a", 1e18], "text"),
        (["1.0", "9007199254740992.0"], "integer"),
        (pa.array([1, 2**24], pa.float32()), "integer"),
        (["1", "2.87E+05"], "integer"),
        ([1.0, 1.5], "integer"),
        ([1, 2**64], "integer"),
        (["a", "0x1"], "hex"),
        (["a", "1" * 17], "hex"),
        ([None, 12345678], "hex"),
        (["a", 12345678], "hex"),
        (["a", ["b", "c"]], "text"),
    ],
)
def test_damaged_ids_are_refused(values, kind):
    with pytest.raises(InputError, match="row 2, column a"):
        keys(values, kind)


def test_crosses_tell_order_and_boundaries_apart():
    columns = Categorical(("a", "b"), encoding="raw")
    transform = stated(columns, crosses=(Cross(("a", "b"), encoding="raw"),))
    batch = transform.encode({"a": [1, 2, "a", "ab", "1"], "b": [2, 1, "bc", "c", 2.0]})
    assert len(set(batch.ids["a_b"])) == 4 and batch.ids["a_b"][0] == batch.ids["a_b"][4]


def test_encodings_and_buckets():
    transform = stated(
        Categorical(("h",), encoding="hash", vocabulary_size=10),
        Categorical(("m",), encoding="modulo", vocabulary_size=4),
        Categorical(("i",), encoding="identity", vocabulary_size=4, fill=2),
        Categorical(("x",), boundaries=(0.7, 10)),
    )
    rows = {"h": [0] * 4, "m": [-1, 4, 5, 2**40], "i": [0, 3, None, 1], "x": [None, 0.69, 0.7, 10]}
    assert {name: ids.tolist() for name, ids in transform.encode(rows).ids.items()} == {
        "h": [0xE220A8397B1DCDAF % 10] * 4,
        "m": [3, 0, 1, 0],
        "i": [0, 3, 2, 1],
        "x_bucket": [0, 1, 2, 3],
    }
    for outside in (4, -1):
        with pytest.raises(InputError, match=f"column i: {outside} is not an id from 0 to 3"):
            transform.encode(rows | {"i": [0, 0, 0, outside]})


def test_dense_steps():
    dense = (Dense(("x",), fill=5, clip_min=0, clip_max=9), Dense(("y",), log=True))
    transform = stated(Categorical(("a",), encoding="raw"), dense=dense, missing=("NA",))
    rows = {"a": [0] * 4, "x": [-3, None, "NA", 20], "y": [0, None, 1, "1e3"]}
    expected = [[0, 0], [5, 0], [5, np.log(2)], [9, np.log(1001)]]
    np.testing.assert_allclose(transform.encode(rows).dense, expected, rtol=1e-6)
    for value, cause in [(-1, "above -1 for log"), ("1,5", "finite number"), (np.inf, "finite")]:
        with pytest.raises(InputError, match=f"row 4, column y: .*{cause}"):
            transform.encode(rows | {"y": [0, 0, 0, value]})


def test_weighted_bags_from_lists_and_from_text():
    transform = stated(
        Categorical(("a",), encoding="raw", bag_size=3, separator="|", weights=("w",))
    )
    lists = {"a": [[1, 2, 3], [], None, [4, None, 5]], "w": [[1, 2, 0.5], [], None, [3, 9, 4]]}
    texts = {"a": ["1|2| 3", "", None, "4||5"], "w": ["1|2|.5", "", None, "3|9|4"]}
    for rows in (lists, texts, pa.table(lists), pl.DataFrame(texts), pd.DataFrame(lists)):
        bags = transform.encode(rows).ids["a"]
        assert bags.ids.tolist() == [[1, 2, 3], [0, 0, 0], [0, 0, 0], [4, 5, 0]]
        assert bags.lengths.tolist() == [3, 0, 0, 2]
        assert bags.weights.tolist() == [[1, 2, 0.5], [0, 0, 0], [0, 0, 0], [3, 4, 0]]
    for row, message in [
        ({"a": "1|2|3|4", "w": "1|1|1|1"}, "more than 3 ids"),
        ({"a": "1|2", "w": "1"}, "weight per id"),
        ({"a": "1|2", "w": "1|x"}, "weight per id"),
    ]:
        with pytest.raises(InputError, match=message):
            transform.encode(row)
    with pytest.raises(InputError, match="need their separator"):
        stated(Categorical(("a",), encoding="raw", bag_size=3)).encode({"a": "x y"})


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"aa": 1, "b": 1}, "no column 'a'"),
        ([{"a": 1, "b": 1}, {"a": 1}], "row 2 has no 'b'"),
        ({"a": [1], "b": [1, 2]}, "different lengths"),
        ({"a": {"x": 1}, "b": 1}, "Column 'a'"),
        (pl.DataFrame({"a": [1, 2], "b": [1, 2]}).to_dict(), "'a' holds a Series"),
        ({"a": pa.array([1, 2]), "b": pa.array([1, 2])}, "'a' holds a Int64Array"),
        ({"a": range(3), "b": 1}, "'a' holds a range"),
        ([{"a": [[1]], "b": 1}], "'a' holds a list"),
        (pd.DataFrame({"a": pd.Categorical([1, "x"]), "b": 1}), "not numbers, text or lists"),
        ({"a": "\ud800", "b": 1}, "not numbers, text or lists"),
        (np.zeros((2, 2)), "Cannot read rows"),
    ],
)
def test_malformed_requests(rows, message):
    with pytest.raises(InputError, match=message):
        stated(Categorical(("a", "b"), encoding="raw")).encode(rows)


def test_stated_equals_fitted(tmp_path):
    config = DataConfig(categorical=(Categorical(("a",), encoding="modulo", vocabulary_size=4),))
    data = prepare(config, {"a": [1], "label": [1]}, tmp_path, seed=0)
    assert data.transform.fingerprint == Transform.stated(config).fingerprint
    with pytest.raises(InputError, match="must be fitted"):
        Transform.stated(CRITEO)
