import json
import re

import pytest

import recjax
from recjax.config.loading import builtin_configs, config_to_dict
from recjax.sharding.hardware import Hardware
from recjax.training.state import Blueprint

DEMO = builtin_configs()["demo"].read_text()


@pytest.mark.parametrize("name", builtin_configs())
def test_a_builtin_config_survives_json(name, tmp_path):
    config = recjax.load_config(name)
    (tmp_path / "config.json").write_text(json.dumps(config_to_dict(config)))
    assert recjax.load_config(tmp_path / "config.json") == config


@pytest.mark.parametrize(
    ("name", "rows", "ids", "batch_size"),
    [
        ("dlrm_random", 8_000_000, 800, 2048),
        ("dlrm_kaggle", 33_762_577, 26, 128),
        ("dlrm_day0", 1_221_286, 26, 65_536),
        ("wide_deep_criteo", 2_138_588, 28, 2720),
        ("dlrm_dcnv2_mlperf", 204_184_588, 214, 65_536),
    ],
)
def test_reference_runs_have_their_published_sizes(name, rows, ids, batch_size):
    plan = Blueprint.stated(recjax.load_config(name)).plan(Hardware.named("v5p-32"))
    tables = [placement.table for placement in plan.placements]
    assert sum(table.num_rows for table in tables) == rows
    assert (sum(table.ids_per_sample for table in tables), plan.batch_size) == (ids, batch_size)


def test_overrides_are_toml_or_bare_words():
    overrides = [
        "train.steps=7",
        "model.top=[3, 1]",
        "sharding.strategy=uniform",
        "eval.every=none",
    ]
    config = recjax.load_config("demo", [*overrides, "embeddings.tables.C1.combiner = 'mean'"])
    assert (config.train.steps, config.model.top, config.eval.every) == (7, (3, 1), 0)
    assert (config.sharding.strategy, config.embeddings.tables["C1"].combiner) == (
        "uniform",
        "mean",
    )


@pytest.mark.parametrize("name", ["2024", "2024-01-02T10:00:00", "1e3", "true", "1#2"])
def test_a_name_that_looks_like_another_value_stays_text(name):
    for text in name, f"'{name}'":
        config = recjax.load_config("demo", [f"checkpoint.warm_start={text}"])
        assert config.checkpoint.warm_start == name


def test_a_tables_name_may_be_quoted():
    names = "'a.b'", '"C1:wide"', "C2:wide"
    config = recjax.load_config("demo", [f"embeddings.tables.{name}.dim=2" for name in names])
    assert list(config.embeddings.tables) == ["a.b", "C1:wide", "C2:wide"]


@pytest.mark.parametrize(
    "overrides",
    [
        ["embeddings.optimizer.learning_rate=none"],
        ["embeddings.tables.C1.dim=2", "embeddings.tables.C1=none"],
        ["sharding.placements.C1=replicated", "sharding.placements.C1=none"],
    ],
)
def test_none_leaves_nothing_behind(overrides):
    assert recjax.load_config("demo", overrides) == recjax.load_config("demo")


@pytest.mark.parametrize("overrides", ["train.steps=1", {"train.steps": 1}])
def test_overrides_are_a_list(overrides):
    with pytest.raises(recjax.InputError, match="Overrides are a list"):
        recjax.load_config("demo", overrides)


def test_a_tilde_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "run.toml").write_text(DEMO)
    assert recjax.load_config("~/run.toml") == recjax.load_config("demo")


def test_json_that_is_no_table_and_a_folder_are_named(tmp_path):
    (tmp_path / "config.json").write_text("[1]")
    with pytest.raises(recjax.InputError, match="does not hold a table of settings"):
        recjax.load_config(tmp_path / "config.json")
    with pytest.raises(recjax.InputError, match=r"is a folder.*config\.json"):
        recjax.load_config(tmp_path)


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    (tmp_path / "run.toml").write_text(DEMO, encoding="utf-8-sig", newline="\r\n")
    assert recjax.load_config(tmp_path / "run.toml") == recjax.load_config("demo")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.stpes=1", "unknown key train.stpes. Did you mean 'steps'?"),
        ("trian.steps=1", "Did you mean 'train'?"),
        ("embeddings.tables.C1.dimm=1", "Did you mean 'dim'?"),
        ("train.steps", "--set takes KEY=VALUE"),
        ("train.steps=true", "train.steps is True"),
        ("train.batch_size=0", "train.batch_size is 0"),
        ("optimizer.learning_rate=nan", "optimizer.learning_rate is nan"),
        ("optimizer.l1=0.1", "adam has no l1"),
        ("model.cross_rank=4", "A dlrm model has no cross_rank"),
        ("sharding.strategy=rows", "sharding.strategy is 'rows'"),
        ("train.batch_size.x=1", "batch_size is not a table"),
        ("steps=1", "unknown key steps. Did you mean 'train.steps'?"),
        ("train.seed=1", "seed belongs to no table"),
        ("train.stpes=none", "unknown key train.stpes"),
        (".=1", "unknown key"),
        ("optimizer.learning_rate=.01", "is '.01'. It should be a number such as 0.01"),
        ("data.shuffle=False", "It should be true or false."),
        ("optimizer=adam", "It should be a table with keys such as optimizer.kind."),
        ("embeddings.cache_fraction=half", "1e-3, or 'auto'."),
        ("embeddings.optimizer.learning_rate=0.1", "embeddings.optimizer.kind is missing"),
        ("embeddings.wide.optimizer.kind=ftrl", "wide.optimizer.learning_rate is missing"),
        ("schedule.decay_steps=10000000000", "before step 2**31"),
    ],
)
def test_a_mistake_is_named(override, message):
    with pytest.raises(recjax.InputError, match=re.escape(message)):
        recjax.load_config("demo", [override])


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"[data", "Cannot read .*run.toml"),
        (b"", "data is missing"),
        (DEMO.encode("utf-16"), "run.toml.*utf-8"),
    ],
)
def test_a_bad_file_is_named(content, message, tmp_path):
    (tmp_path / "run.toml").write_bytes(content)
    with pytest.raises(recjax.InputError, match=message):
        recjax.load_config(tmp_path / "run.toml")


def test_an_unknown_name_suggests_the_nearest():
    with pytest.raises(recjax.InputError, match="Did you mean 'dlrm_kaggle'"):
        recjax.load_config("dlrm_kagle")
