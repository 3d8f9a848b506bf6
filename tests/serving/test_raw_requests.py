"""Small requests, a context, and what `publish` accepts."""

import dataclasses

import polars as pl
import pytest

from recjax import InputError, Predictor
from recjax.data import SideTable, prepare
from tests.serving import shop as shops
from tests.serving.samples import assert_close
from tests.serving.shop import make_rows, split


@pytest.fixture(scope="module")
def predictor(shop_export):
    with Predictor(shop_export, max_batch_size=8) as predictor:
        yield predictor


def test_a_row_alone_scores_as_in_a_large_batch(predictor, shop):
    rows = make_rows(50, seed=1)
    expected = shop.scores(rows)
    assert_close(predictor.predict(rows), expected)
    for i, row in enumerate(rows):
        assert_close(predictor.predict(row), expected[i : i + 1])


@pytest.mark.parametrize("shared", [shops.USER, ("age",), ("city", "item"), ("seen", "price")])
@pytest.mark.parametrize("count", [1, 5, 45])
def test_a_context_scores_as_its_columns_do_in_every_row(predictor, shop, shared, count):
    rows, context = split(make_rows(count, seed=count), shared)
    expected = shop.scores([context | row for row in rows])
    assert_close(predictor.predict(rows, context=context), expected)
    upper = {name.upper(): value for name, value in context.items()}
    assert_close(predictor.predict(pl.DataFrame(rows), context=upper | {"trace": 1}), expected)


def test_a_context_may_hold_a_side_tables_key_or_a_bag_without_its_weights(tmp_path):
    rows = [row | {"liking": [0.5, 2, 3][: len(row["seen"])]} for row in make_rows(60)]
    log = pl.DataFrame(rows).with_columns(label=pl.int_range(60) % 2)
    (data := tmp_path / "data").mkdir()
    log.drop("age", "city").write_parquet(data / "log.parquet")
    log.select("user", "age", "city").unique("user").write_parquet(data / "users.parquet")
    *others, seen = shops.CONFIG.categorical
    config = dataclasses.replace(
        shops.CONFIG,
        categorical=(*others, dataclasses.replace(seen, weights=("liking",))),
        side_tables=(SideTable("users.parquet", "user", ("age", "city")),),
    )
    transform = prepare(config, data, tmp_path / "fit", seed=0).transform
    rows = [row for row in log.drop("age", "city").to_dicts() if len(row["seen"]) == 2][:4]
    with Predictor(shops.make_shop(transform).export(tmp_path / "model")) as predictor:
        for shared in [("user",), ("seen",), ("user", "seen", "liking")]:
            own, context = split(rows, shared)
            whole = transform.encode([context | row for row in own])
            expected = predictor.predict_arrays(whole.dense, whole.ids)
            assert_close(predictor.predict(own, context=context), expected)


def test_a_context_is_looked_up_once(predictor):
    rows, context = split(make_rows(8))
    before = predictor.stats
    predictor.predict(rows, context=context | {"user": 3, "seen": ["item1", "item2"]})
    after = predictor.stats
    # The user, the city and two seen items; then each row's item, and its cross with the city.
    assert after.hits + after.misses - before.hits - before.misses == 4 + 2 * 8


def test_a_bad_context_is_named(predictor, tmp_path):
    whole = make_rows(3)
    rows, context = split(whole)
    assert len(predictor.predict([], context=context)) == 0
    for given, shared, message in [
        (rows, context | {"age": "old"}, "The context, column age: 'old' is not a finite"),
        ([rows[0], rows[1] | {"price": -4}], context, "row 2, column price"),
        ([rows[0], rows[1] | {"age": 4}], context, "'age' is in the context and in the rows"),
        (rows, {"age": 4}, "there is no column 'user'"),
        ([{}], whole[0], "holds every column"),
        (rows, [context], "one row's dict"),
        (tmp_path, context, "not with files"),
    ]:
        with pytest.raises(InputError, match=message):
            predictor.predict(given, context=shared)


def test_a_model_with_other_inputs_is_published_only_when_allowed(shop, shop_export, tmp_path):
    config = dataclasses.replace(shops.CONFIG, dense=shops.CONFIG.dense[:1])
    other, rows = shops.make_shop(shops.fit(tmp_path / "fit", config)), make_rows(1)
    with Predictor(shop_export) as predictor:
        with pytest.raises(InputError, match=r"lacks the column price \(number\)"):
            predictor.publish(other.export(tmp_path / "v2"))
        assert_close(predictor.predict(rows), shop.scores(rows))
        predictor.publish(tmp_path / "v2", allow_other_inputs=True)
        assert_close(predictor.predict(rows), other.scores(rows))
