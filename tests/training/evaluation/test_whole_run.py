"""One run with two labels, weights, groups, slices, a side table and test rows, against sklearn."""

import json

import numpy as np
import polars as pl
import pytest
from sklearn import metrics

import recjax
from recjax.cli.main import run
from recjax.cli.progress import TerminalProgress
from recjax.config.loading import config_from_dict
from recjax.errors import InputError
from recjax.training.evaluation.health import Health
from tests.training.report.pages import Page

CITIES = ["<b>Köln</b>", "[red]a/b", "Oslo"]
SETTINGS = {
    "data": {
        "labels": [{"column": "click"}, {"column": "stars", "kind": "numeric"}],
        "weight": "weight",
        "group": "user",
        "dense": [{"columns": ["signal", "noise"]}],
        "categorical": [
            {"columns": ["user", "city", "maker"]},
            {"columns": ["tags"], "bag_size": 2, "separator": "|"},
            {"columns": ["age"], "boundaries": [30]},
        ],
        "side_tables": [{"data": "items.csv", "key": "item", "columns": ["maker"]}],
        "eval_data": "eval.csv",
        "test_data": "test.csv",
    },
    "model": {"kind": "shared_bottom"},
    "embeddings": {"dim": 4, "kernel": "xla"},
    "optimizer": {"kind": "adam", "learning_rate": 0.02},
    "train": {"batch_size": 50, "epochs": 10},
    "eval": {"every_epochs": 1, "slices": ["city", "maker", "tags=new", "age_bucket", "city=Rom"]},
    "checkpoint": {"best_metric": "city=Oslo/click/auc"},
}


def rows(seed, count):
    rng = np.random.default_rng(seed)
    signal, noise, luck = rng.normal(size=(3, count)).round(3)
    columns = {
        "click": (2 * signal + luck > 0).astype(int),
        "stars": (1 + luck).round(1),
        "weight": rng.choice([0.5, 2], count),
        "signal": signal,
        "noise": noise,
        "user": rng.integers(40, size=count),
        "city": rng.choice(CITIES, count),
        "item": rng.integers(3, size=count),
        "tags": rng.choice(["", "new", "old|new", "old"], count),
        "age": rng.integers(20, 40, size=count),
    }
    return pl.DataFrame(columns)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    for seed, name in enumerate(["train", "eval", "test"]):
        rows(seed, 200).write_csv(folder / f"{name}.csv")
    (folder / "items.csv").write_text("item,maker\n0,Acme\n1,Bolt\n")
    return folder


@pytest.fixture(scope="module")
def terminal():
    return TerminalProgress(config_from_dict(SETTINGS))


@pytest.fixture(scope="module")
def result(folder, terminal):
    config = config_from_dict(SETTINGS)
    return recjax.train(config, folder / "train.csv", folder / "run", observers=[terminal])


def test_the_test_rows_are_scored_at_the_best_step_for_each_label_and_slice(folder, result):
    assert result["test_step"] == result["best_step"] < result["steps"]
    assert result["validation"]["city=Oslo/click/auc"] == result["best_city=Oslo/click/auc"]
    recjax.export(folder / "run", folder / "model", step="best")
    test = rows(2, 200)
    with recjax.Predictor(folder / "model") as predictor:
        outputs = predictor.predict(test)
    test = test.with_columns(p=np.asarray(outputs["click"]), guess=np.asarray(outputs["stars"]))
    slices = {f"city={city}/": pl.col("city") == city for city in CITIES} | {
        "": True,
        "maker=Bolt/": pl.col("item") == 1,
        "tags=new/": pl.col("tags").str.contains("new"),
        "age_bucket=30../": pl.col("age") >= 30,
    }
    for prefix, condition in slices.items():
        own = test.filter(condition)
        by = {"sample_weight": own["weight"]}
        users = [each for each in own.partition_by("user") if each["click"].n_unique() == 2]
        areas = [
            metrics.roc_auc_score(x["click"], x["p"], sample_weight=x["weight"]) for x in users
        ]
        expected = {
            "eval_rows": len(own),
            "click/logloss": metrics.log_loss(own["click"], own["p"].cast(float), **by),
            "click/auc": metrics.roc_auc_score(own["click"], own["p"], **by),
            "click/gauc": np.average(areas, weights=[x["weight"].sum() for x in users]),
            "stars/rmse": metrics.root_mean_squared_error(own["stars"], own["guess"], **by),
        }
        assert {x: result[prefix + x] for x in expected} == pytest.approx(expected, abs=1e-4)
    assert (result["city=Rom/eval_rows"], result["city=Rom/click/auc"]) == (0, None)


def test_the_report_and_the_terminal_show_it_all_as_text(folder, result, terminal, capsys):
    page = Page((folder / "run/report.html").read_text())
    for name in ("click/pr_auc", "stars/rmse", f"city={CITIES[0]}/click/ne"):
        assert {f"{each[name]:.4f}" for each in (result, result["validation"])} <= set(page.texts)
    assert {"Label: click", "Label: stars", f"city={CITIES[0]}"} <= set(page.texts)
    assert f"Test, step {result['test_step']}" in page.texts
    unmatched = sum((rows(seed, 200)["item"] == 2).sum() for seed in range(3))
    assert f"<td>items.csv</td><td>{unmatched}</td>" in page.source
    assert "<td>city</td><td>0.0%</td><td>3</td><td>0.0%</td>" in page.source

    terminal.close()
    printed = capsys.readouterr().out
    assert "Test rows, by slice" in printed and all(f"city={x} " in printed for x in CITIES)


def test_evaluate_knows_trained_rows_and_what_features_are_worth(folder, result, capsys, caplog):
    flags = "evaluate", f"--workdir={folder}/run", "--step=best"
    assert run([*flags, f"--data={folder}/test.csv", "--json", "--importance"]) == 0
    printed = json.loads(capsys.readouterr().out)
    importance = printed.pop("importance")
    assert printed == pytest.approx({name: result[name] for name in printed})
    assert "trained on" not in caplog.text
    first, *others = importance
    assert first == "signal" and len(others) == 6
    assert importance[first]["click/auc"] > 0.2 > 2 * abs(importance["noise"]["click/auc"])
    assert importance[first]["click/logloss"] > 0

    pl.concat([rows(0, 200)[:50], rows(5, 150)]).write_parquet(folder / "mixed.parquet")
    assert run([*flags, f"--data={folder}/mixed.parquet"]) == 0
    assert "About 25% of these rows were trained on" in caplog.text
    assert "city=Oslo" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["eval.slices=['signal']"], "not a categorical feature"),
        (["data.group=none", "checkpoint.best_metric=click/gauc"], "needs a data.group"),
        (["checkpoint.best_metric=auc"], "Did you mean|Choose from"),
    ],
)
def test_what_cannot_be_measured_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        config_from_dict(SETTINGS, overrides).create_task()


def test_calibration_is_best_near_one():
    goal = config_from_dict(SETTINGS).goal("city=Oslo/click/calibration")
    assert max([0.5, 0.95, 1.2], key=goal.score) == 0.95


def test_each_trouble_is_told_once(caplog):
    health = Health()
    health.on_step(1, 0.7, None)
    for step, loss in enumerate([0.9, 300, 400], 1):
        health.on_log(step, {"loss": loss})
        health.on_rows(step, {"logits": np.zeros(2), "labels": np.arange(2)})
    constant, blown = caplog.messages
    assert "same score" in constant and "step 2: The training loss has blown up" in blown
