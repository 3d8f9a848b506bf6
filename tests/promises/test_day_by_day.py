"""Promise 6: days that continue one another give the model of one run over them all."""

import polars as pl
import pytest

import recjax
from tests.promises.cases import CASES
from tests.promises.test_promises import on_devices, rows  # noqa: F401
from tests.training.checkpoints.runs import assert_same_model, contents, figures

pytestmark = pytest.mark.slow

# Whole batches in order, and a rate that changes throughout.
COMMON = (
    "data.shuffle=false",
    "train.batch_size=8",
    "schedule={warmup_steps=4, decay_steps=30}",
    "eval.batch_size=70",
)
BUCKETS = (
    "data.categorical=[{columns=['user'], encoding='hash', vocabulary_size=23}, {columns=['item', "
    "'history'], encoding='hash', vocabulary_size=31, table='item', bag_size=[1, 3], "
    "separator='|'}]"
)
TABLES = {"hash": ("dlrm", "embeddings.expire_after=6"), "buckets": ("own_task", BUCKETS)}
# Each day's steps, devices and settings.
DAYS = (
    (7, 4, "sharding.strategy=uniform"),
    (8, 3, "embeddings.cache_fraction=0.6"),
    (5, 2, "sharding.strategy=column"),
)


@pytest.mark.parametrize("kind", TABLES)
def test_day_by_day_on_changing_meshes_equals_all_at_once(kind, rows, tmp_path):  # noqa: F811
    name, setting = TABLES[kind]

    def train(data, workdir, num_devices, steps, *overrides, parent=None):
        config = CASES[name].config(*COMMON, setting, f"train.steps={steps}", *overrides)
        with on_devices(num_devices):
            recjax.train(config, data, workdir, continue_from=parent)

    train(rows / "train.csv", whole := tmp_path / "whole", 1, 20)
    left, parent = pl.read_csv(rows / "train.csv"), None
    for day, (steps, num_devices, placement) in enumerate(DAYS):
        left.head(8 * steps).write_csv(data := rows / f"{kind}-{day}.csv")
        train(data, workdir := tmp_path / str(day), num_devices, steps, placement, parent=parent)
        left, parent = left.slice(8 * steps), workdir

    # With the optimizer's state and, for hash tables, each key's count and last step.
    assert_same_model(contents(parent, 20), contents(whole, 20), atol=1e-5)
    expected = figures(whole)[-1]
    assert {key: figures(parent)[-1][key] for key in expected} == pytest.approx(expected, abs=1e-5)
