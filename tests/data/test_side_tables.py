import dataclasses
import shutil

import numpy as np
import polars as pl
import pytest

import recjax
from recjax.data import Categorical, Cross, DataConfig, Dense, SideTable, Transform, prepare
from recjax.errors import InputError
from tests.data.samples import assert_same, whole
from tests.storage import emulator

ITEMS = pl.DataFrame(
    {
        "id": ["10", "11", "b12", "13"],
        "year": [1990, None, 2000, 2020],
        "genres": [["drama", "war"], [], ["drama"], ["noir"]],
        "shares": [[0.75, 0.25], [], [1.0], [1.0]],
        "vector": [[1.0, 2.0], None, [3.0, 4.0], [5.0, 6.0]],
    }
)
USERS = pl.DataFrame({"user": [1, 2], "age": [25, 61], "city": ["Oslo", "Lima"]})
LOG = pl.DataFrame(
    {
        "label": [1, 0, 1, 0, 1],
        "user": [1, 2, 3, None, 1],
        "item": ["10", "11", "b12", "10", "99"],
        "price": [1.0, 2.0, 3.0, 4.0, 5.0],
    }
)
FLAT = DataConfig(
    dense=(Dense(("year",), fill="mean", standardize=True), Dense(("price", "vector"))),
    categorical=(
        Categorical(("city", "item")),
        Categorical(("genres",), bag_size=2, weights=("shares",)),
        Categorical(("age",), boundaries=(30,)),
    ),
    crosses=(Cross(("item", "age_bucket")),),
    shuffle=False,
)
TABLES = (
    SideTable("items.parquet", "id", ("year", "genres", "shares", "vector"), on="item"),
    SideTable("users.dat", "user", ("age", "city"), header=("user", "age", "city"), delimiter="|"),
)
CONFIG = dataclasses.replace(FLAT, side_tables=TABLES)


def write(folder, items=ITEMS):
    (raw := folder / "raw").mkdir(exist_ok=True)
    items.write_parquet(raw / "items.parquet")
    USERS.write_csv(raw / "users.dat", separator="|", include_header=False)
    LOG.write_csv(raw / "log.csv")
    return raw


def joined():
    rows = LOG.join(ITEMS, how="left", left_on="item", right_on="id", maintain_order="left")
    return rows.join(USERS, on="user", how="left", maintain_order="left")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("side_tables")
    return prepare(CONFIG, write(folder), folder / "cache", seed=0)


def test_the_join_equals_that_of_polars(data, tmp_path):
    assert_same(whole(data.train), whole(prepare(FLAT, joined(), tmp_path, seed=0).train))
    assert data.profile.unmatched == {"items.parquet": 1, "users.dat": 2}


def test_a_moved_transform_needs_only_the_logs_columns(data, tmp_path):
    data.transform.save(tmp_path / "a")
    transform = Transform.load(shutil.move(tmp_path / "a", tmp_path / "b"))
    assert set(transform.schema.inputs) == {"price", "item", "user"}
    assert_same(transform.encode(LOG.to_dicts()), whole(data.train))
    rows = recjax.data.encode_dataset(transform, write(tmp_path), tmp_path / "cache")
    assert_same(whole(rows), whole(data.train))
    path = tmp_path / "b/side_tables/rows-1.bin"
    path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"side tables in .* are damaged"):
        Transform.load(tmp_path / "b")


def test_a_bucket_gives_the_same(data, tmp_path):
    with emulator.serve(tmp_path) as bucket:
        for path in write(tmp_path).iterdir():
            bucket.put(f"raw/{path.name}", path.read_bytes())
        found = prepare(CONFIG, f"{bucket.url}/raw", f"{bucket.url}/cache", seed=0)
        assert found.fingerprint == data.fingerprint
        assert_same(whole(found.train), whole(data.train))
        assert_same(found.transform.encode(LOG), whole(data.train))
        assert not [name for name in bucket.contents() if "_scratch" in name or "_unfin" in name]


def test_a_view_asks_only_for_the_columns_of_its_features(data):
    full = whole(data.train)
    for features, dense, join, columns in [
        (["genres"], False, True, ["item"]),
        (["item_age_bucket"], False, True, ["item", "user"]),
        ([], True, True, ["item", "price"]),
        (["city", "genres"], False, False, ["city", "genres", "shares"]),
    ]:
        batch = data.transform.only(features, dense=dense, join=join).encode(joined()[columns])
        assert_same(batch.ids, {name: full.ids[name] for name in features})
        assert_same(batch.dense, full.dense[:, : 4 * dense])


def test_a_table_from_a_spreadsheet(data, tmp_path):
    raw = write(tmp_path)
    (raw / "users.dat").write_text("Our users\nUser;Age;City\n1;25;Oslo\n;;\n2;61;Lima\n;;\n")
    users = SideTable("users.dat", "user", ("age", "city"))
    config = dataclasses.replace(FLAT, side_tables=(TABLES[0], users))
    with pytest.raises(InputError, match="the side table's skip_lines = 1"):
        prepare(config, raw, tmp_path / "cache", seed=0)
    users = dataclasses.replace(users, skip_lines=1)
    config = dataclasses.replace(FLAT, side_tables=(TABLES[0], users))
    assert_same(whole(prepare(config, raw, tmp_path / "cache", seed=0).train), whole(data.train))


def test_a_changed_table_is_read_again(tmp_path):
    first = prepare(CONFIG, write(tmp_path), tmp_path / "cache", seed=0)
    second = prepare(CONFIG, write(tmp_path, ITEMS[:3]), tmp_path / "cache", seed=0)
    assert first.transform.fingerprint != second.transform.fingerprint


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (pl.Series("id", ["10", "11", "12", "11.0"]), "row 2 and .*row 4 both have id '11'"),
        (pl.Series("id", ["10", "", "12", None]), "items.parquet, row 2 has no id"),
        (pl.Series("year", ["1", "2", "old", "4"]), "items.parquet, row 3, column year: 'old'"),
    ],
)
def test_a_bad_table_is_named(column, message, tmp_path):
    with pytest.raises(InputError, match=message):
        prepare(CONFIG, write(tmp_path, ITEMS.with_columns(column)), tmp_path / "cache", seed=0)


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (SideTable("users.csv", "user", ("ages",)), "'ages', which no dense or categorical group"),
        (SideTable("users.csv", "age", ("age",)), "leave out its key"),
        (SideTable("users.csv", "user", ("genres",)), "weights must come from one table"),
        (SideTable("absent.csv", "user", ("age",)), "data.side_tables: .*absent.csv"),
    ],
)
def test_mistakes_in_the_config(table, message, tmp_path):
    joined().write_parquet(source := tmp_path / "log.parquet")
    with pytest.raises(InputError, match=message):
        prepare(dataclasses.replace(FLAT, side_tables=(table,)), source, tmp_path, seed=0)


@pytest.mark.slow
def test_movielens_trains_from_its_tables_and_is_served_from_ids(data_dir, tmp_path):
    config = recjax.load_config("movielens_ranking", ["train.epochs=1"])
    result = recjax.train(config, data_dir / "ml100k", tmp_path / "run")
    recjax.export(tmp_path / "run", tmp_path / "model")
    held_out = whole(recjax.load_preprocessed(tmp_path / "run/data").eval)
    ratings = pl.read_parquet(data_dir / "ml100k/ratings.parquet")
    first, last = np.sort(ratings["timestamp"])[[80_000, 90_000]]
    rows = ratings.filter(pl.col("timestamp").is_between(first, last, closed="left"))
    with recjax.Predictor(tmp_path / "model") as predictor:
        assert_same(predictor.predict(rows["user_id", "item_id"]), predictor.predict(held_out))
    assert result["auc"] > 0.68
