import concurrent.futures
import sys
import tomllib

import pytest
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution

import recjax
from recjax.cli.main import run
from recjax.config.loading import builtin_configs, config_from_dict, load_config
from recjax.storage import Path
from recjax.tuning import journal, space
from recjax.tuning.best_config import to_toml


@pytest.mark.parametrize(
    ("entry", "expected"),
    [
        ("optimizer.learning_rate=log:1e-4..0.1", FloatDistribution(1e-4, 0.1, log=True)),
        ("optimizer.learning_rate=0..1", FloatDistribution(0, 1)),
        ("train.batch_size = 8 .. 64", IntDistribution(8, 64)),
        ("optimizer.kind=sgd, adam", CategoricalDistribution(["sgd", "adam"])),
        ("train.steps=[8, 16]", CategoricalDistribution(["8", "16"])),
        ("model.top=[8, 1],[1]", CategoricalDistribution(["[8, 1]", "[1]"])),
        ("data.delimiter=',',\"]\"", CategoricalDistribution(["','", '"]"'])),
    ],
)
def test_spaces(entry, expected):
    assert list(space.parse([entry], load_config("demo")).values()) == [expected]


@pytest.mark.parametrize(
    ("search", "message"),
    [
        ("seed", "is not KEY=SPACE"),
        ("seed=3", "is not KEY=SPACE"),
        ("seed=3..1", "must rise"),
        ("model.dropout=log:0..0.5", "above 0"),
        ("seed=1,2 seed=3,4", "searched twice"),
        ("optimizer.learning_rat=0.1,0.2", "Did you mean 'learning_rate'"),
        ("train.batch_size=0.5..8", "whole number"),
        ("seed=1,2 --metric=acu", "Did you mean 'auc'"),
    ],
)
def test_a_mistake_is_found_before_any_file_is_written(search, message, tmp_path, capsys):
    flags = "--config=demo", f"--workdir={tmp_path}", "--trials=2", "--search", *search.split()
    assert run(["tune", *flags]) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_without_optuna_the_extra_is_named(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "optuna", None)
    monkeypatch.delitem(sys.modules, "recjax.tuning.search", raising=False)
    with pytest.raises(recjax.InputError, match=r"recjax\[tune\]"):
        recjax.tune(load_config("demo"), "synthetic", tmp_path, trials=1, search=["seed=1,2"])


@pytest.mark.parametrize("name", builtin_configs())
def test_a_written_config_reads_back_the_same(name):
    config = load_config(name)
    assert config_from_dict(tomllib.loads(to_toml(config, "A\ncomment"))) == config


def test_writers_agree_on_one_log_also_after_one_was_killed(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "PATIENCE_S", 0.1)
    (tmp_path / "000000.json").write_text('[{"op_co')
    assert journal.Journal(Path(tmp_path)).read_logs(0) == []
    monkeypatch.undo()

    def write(writer):
        own = journal.Journal(Path(tmp_path))
        for index in range(20):
            own.append_logs([{"writer": writer, "index": index}])
        return own

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        first, *others = [each.read_logs(0) for each in list(pool.map(write, range(4)))]
    assert all(each == first for each in others)
    for writer in range(4):
        assert [x["index"] for x in first if x["writer"] == writer] == list(range(20))
