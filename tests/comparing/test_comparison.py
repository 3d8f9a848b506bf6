"""Comparisons of work folders that hold made-up scores, measured as a run measures them."""

import json

import numpy as np
import pytest

import recjax
from recjax.cli.main import run
from recjax.config.loading import config_to_dict
from recjax.storage import Path
from recjax.tasks.metrics import auc
from recjax.training.evaluation.folds import Folds, margin
from recjax.training.evaluation.scoring import measure
from tests.training.checkpoints.runs import tiny
from tests.training.report.pages import Page

MARKUP = "<img src=x>[red]"


def scored(seed, *noises, size=2000):
    rng = np.random.default_rng(seed)
    truth = rng.normal(size=size)
    labels = (truth + rng.logistic(size=size) > 1).astype(np.float32)
    return [{"logits": truth - 1 + x * rng.normal(size=size), "labels": labels} for x in noises]


def write_run(folder, evaluations, *overrides, best=-1):
    config, steps = tiny(*overrides), [10 * (1 + i) for i in range(len(evaluations))]
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config_to_dict(config)))
    lines = [
        {"step": step, "split": "eval", **vars(measure(config.metrics(), rows))}
        for step, rows in zip(steps, evaluations, strict=True)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    Folds.of(steps[best], config.metrics(), evaluations[best]).write(Path(folder))
    return folder


def test_runs_are_set_against_the_first(tmp_path, capsys):
    base, alike, good, bad = scored(0, 0.8, 0.8, 0, 3)
    folders = [
        write_run(tmp_path / "base", [bad, base]),
        write_run(tmp_path / "alike", [alike], "seed=1"),
        write_run(tmp_path / MARKUP, [bad, good, bad], "checkpoint.best_metric=logloss", best=1),
        write_run(tmp_path / "bad", [good, bad], f"checkpoint.warm_start={MARKUP}"),
        write_run(tmp_path / "elsewhere", scored(1, 0)),
        write_run(tmp_path / "old", [good]),
    ]
    (tmp_path / "old/folds.json").unlink()
    comparison = recjax.compare(folders)
    expected = ["within sampling error", "better", "worse", "scored on other rows"]
    for metric in "auc", "logloss":
        verdicts = [comparison.difference(index, metric).verdict for index in range(1, 6)]
        assert verdicts == [*expected, "sampling error unknown"]
    settings = {row[0] for row in comparison.tables()[-1].rows}
    assert settings == {"seed", "checkpoint.best_metric", "checkpoint.warm_start"}

    assert run(["compare", *map(str, folders), "--output", f"{tmp_path}/page.html"]) == 0
    page, figure = (
        Page((tmp_path / "page.html").read_text()),
        auc(good["logits"], good["labels"] > 0),
    )
    assert {MARKUP, f'"{MARKUP}"', f"{figure:.4f} *"} <= set(page.texts)
    assert page.line("AUC", "run-2")[1] == pytest.approx([20, figure], rel=0.01)
    assert f"\n{MARKUP}   20 (unfinished)   {figure:.4f}" in capsys.readouterr().out


def test_the_margin_covers_the_truth_95_times_in_100():
    metrics, covered = {"auc": tiny().metrics()["auc"]}, []
    for seed in range(300):
        pair = scored(seed, 0.5, 0.5)  # Two models that are equally good.
        first, second = (Folds.of(0, metrics, rows).figures["auc"] for rows in pair)
        difference = np.subtract(*(metrics["auc"].compute(rows) for rows in pair))
        covered.append(abs(difference) <= margin(first, second))
    assert 0.92 <= np.mean(covered) <= 0.99


def test_the_rows_of_a_group_share_a_fold():
    rows = {"labels": np.ones(300), "groups": np.arange(300) // 3}
    sizes = Folds.of(0, {"rows": recjax.Metric(lambda x: len(x["labels"]))}, rows).figures["rows"]
    assert sum(filter(None, sizes)) == 300 and not any((size or 0) % 3 for size in sizes)


def test_a_metric_that_fails_on_a_part_is_undefined_there():
    metrics, rows = {"third": recjax.Metric(lambda x: x["labels"][2])}, {"labels": np.arange(4)}
    found = measure(metrics, rows, [("a=1", np.arange(4) < 2), ("a=2", np.arange(4) > 0)])
    assert (found["third"], found["a=1/third"], found["a=2/third"]) == (2, None, 3)
    assert not any(Folds.of(0, metrics, rows).figures["third"])


def test_folds_of_version_1_open():
    folds = Folds.read(Path(__file__).parent / "version_1")
    assert (folds.step, folds.goals["calibration"].ideal, len(folds.figures["auc"])) == (7, 1, 20)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a", "two or more"),
        ("a absent", "absent is not the folder of a run"),
        ("a a --metric=acu", "Did you mean 'auc'"),
        ("a a --output=a/config.json", "ends in .html"),
    ],
)
def test_mistakes(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(write_run(tmp_path / "a", scored(0, 1, size=50)).parent)
    assert run(["compare", *arguments.split()]) == 2 and message in capsys.readouterr().err
