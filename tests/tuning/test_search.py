"""Searches with real training where it matters, and with a formula for it where it does not."""

import concurrent.futures
import json
import math
import threading

import pytest

import recjax
from recjax.cli.main import run
from recjax.tasks.metrics import Metrics
from recjax.tuning import search, trial_run
from tests.promises.cases import case, write_rows
from tests.storage.conftest import bucket, root, served  # noqa: F401
from tests.training.checkpoints.runs import tiny

RATES = ["optimizer.learning_rate=log:1e-3..10"]


@pytest.fixture
def trained(monkeypatch):
    """Replaces training: logloss is least at a rate of 0.1, and a rate above 3 diverges."""
    calls = []

    def train(config, data, folder, *, observers, data_cache):
        calls.append(folder.name)
        [observer], rate = observers, config.optimizer.learning_rate
        if rate > 3:
            raise recjax.InputError("The loss is nan")
        observer.on_start(None, None, 0, 3)
        for step in 1, 2, 3:
            figures = {"logloss": abs(math.log10(rate) + 1) + 0.01 / step}
            observer.on_eval(step, Metrics.of(figures, 1))
            if step < 3 and observer.should_stop():
                break
        return {"logloss": -1, "validation": figures}

    monkeypatch.setattr(trial_run, "train", train)
    monkeypatch.setattr(search, "check_model", lambda config: None)
    monkeypatch.setattr(search.jax, "clear_caches", lambda: None)  # Other tests share them.
    return calls


def tune(folder, trials, spaces=RATES, *overrides, **options):
    config, options = tiny(*overrides), {"metric": "logloss"} | options
    return recjax.tune(config, "synthetic", folder, trials=trials, search=spaces, **options)


def test_a_search_prunes_outlives_failures_and_resumes_as_if_unbroken(tmp_path, trained):
    whole = tune(tmp_path / "whole", 20)
    assert {each.state for each in whole} == {"complete", "pruned", "failed"}
    assert whole[0].value == min(each.value for each in whole if each.value) < 0.2
    assert recjax.load_config(tmp_path / "whole/best.toml") == tiny(*whole[0].settings)

    tune(tmp_path / "parts", 12)
    parts = tune(tmp_path / "parts", 20)
    assert [(x.settings, x.state) for x in parts] == [(x.settings, x.state) for x in whole]


def test_settings_are_trained_once_and_a_changed_search_is_refused(tmp_path, trained):
    choices = ["optimizer.learning_rate=0.1,1"]
    assert len(tune(tmp_path, 6, choices)) == 6 and len(trained) == 2
    with pytest.raises(recjax.InputError, match=r"in train\.steps, the search"):
        tune(tmp_path, 7, RATES, "train.steps=5")
    with pytest.raises(recjax.InputError, match=r"All 2 trials failed.*The loss is nan"):
        tune(tmp_path / "other", 2, ["optimizer.learning_rate=4,5"])


def test_workers_share_the_trials(root, trained, monkeypatch):  # noqa: F811
    train, both_train = trial_run.train, threading.Barrier(2, timeout=120)

    def meet(config, data, folder, **options):
        if folder.name in ("0", "1"):
            both_train.wait()
        return train(config, data, folder, **options)

    monkeypatch.setattr(trial_run, "train", meet)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: tune(root, 5), range(2)))
    assert sorted(trained) == list("01234")
    best = tune(root, 5)[0]
    assert recjax.load_config(root / "best.toml") == tiny(*best.settings)


@pytest.mark.slow
def test_a_real_search_is_interrupted_resumed_and_compared(tmp_path, monkeypatch, capsys):
    write_rows(tmp_path)
    config = case("model={bottom=[4], top=[1]}", "checkpoint.every=5").config()
    (tmp_path / "c.toml").write_text(search.to_toml(config, ""))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(search.jax, "clear_caches", lambda: None)
    command = "tune --config=c.toml --data=train.csv --workdir=s --trials=2 --search"
    command = [
        *command.split(),
        "optimizer.learning_rate=log:0.01..1",
        "embeddings.init_scale=0.1..0.3",
    ]

    def interrupt(self, step, *figures):
        if step == 12:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(trial_run._Pruning, "on_step", interrupt)
        assert run(command) == 130
    steps = []
    monkeypatch.setattr(trial_run._Pruning, "on_step", lambda self, step, *_: steps.append(step))
    assert run(command) == 0
    assert steps == [*range(11, 21), *range(1, 21)]
    assert len(list(tmp_path.glob("s/**/_recjax.json"))) == 1

    results = [json.loads(each.read_text()) for each in tmp_path.glob("s/trials/*/result.json")]
    best = max(each["auc"] for each in results)
    assert f"auc {best:.4f}\nIts config is {tmp_path}/s/best.toml" in capsys.readouterr().out
    assert recjax.train(recjax.load_config("s/best.toml"), "train.csv", "again")["auc"] == best
    assert run(["compare", "again", "s/trials/0", "s/trials/1"]) == 0
    assert "+0.0000 +/- 0.0000   within sampling error" in capsys.readouterr().out
