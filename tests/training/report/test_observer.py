"""The report of a real run that is interrupted and resumed, with markup for names."""

import json

import numpy as np
import pytest
from sklearn.metrics import auc

from recjax.config.loading import load_config
from recjax.training.loop import train
from recjax.training.observers import Observer
from tests.training.report.pages import Page

NAMES = ["<script>", '"><img src=x onerror=alert(1)>', "</title></svg>&amp; größe"]
SETTINGS = (
    f"data.categorical=[{{columns={json.dumps(NAMES)}, vocabulary_size=20}}]",
    "data.synthetic.eval_rows=2000",
    "eval.batch_size=1000",
    "eval.every=20",
    "checkpoint.every=20",
    "train.steps=60",
    "train.log_every=5",
    "sharding.strategy=round_robin",
)


class Crash(Observer):
    def on_step(self, step, loss, samples_per_second):
        if step == 36:
            raise RuntimeError("crash")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("report") / "<i>run"


@pytest.fixture(scope="module")
def crashed(folder):
    with pytest.raises(RuntimeError, match="crash"):
        train(load_config("demo", SETTINGS), "synthetic", folder, observers=[Crash()])
    return Page((folder / "report.html").read_text("utf-8"))


@pytest.fixture(scope="module")
def result(folder, crashed):
    return train(load_config("demo", SETTINGS), "synthetic", folder)


@pytest.fixture(scope="module")
def page(folder, result):
    return Page((folder / "report.html").read_text("utf-8"))


def test_a_run_that_crashed_has_a_report(crashed):
    assert "Stopped at step 35 of 60" in crashed.text
    assert "2,000 held-out rows at step 20" in crashed.figure("ROC curve")


def test_names_show_as_text(page):
    for name in NAMES:
        assert page.texts.count(name) == 3  # In the placement, and as feature and table.
        assert any(text.startswith(f"{name}: ") for text in page.texts)  # A bar's hint.
    assert "<i>run" in page.texts


def test_the_plots_hold_the_whole_history_once(page, folder):
    records = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    for title, split, name, every in ("Loss", "train", "loss", 5), ("AUC", "eval", "auc", 20):
        logged = {record["step"]: record[name] for record in records if record["split"] == split}
        steps, values = page.line(title, split).T
        assert steps.round().tolist() == list(range(every, 61, every))
        np.testing.assert_allclose(values, [logged[step] for step in steps.round()], atol=1e-3)
    assert len(page.line("Throughput", "train")) == 12


def test_the_page_agrees_with_the_result(page, result):
    assert {f"{result['auc']:.4f}", f"{result['logloss']:.4f}"} <= set(page.texts)
    assert auc(*page.line("ROC curve", "eval").T) == pytest.approx(result["auc"], abs=2e-3)
    assert page.line("AUC", "guide")[0, 1] == pytest.approx(result["best_possible_auc"], abs=1e-3)
    predicted, observed = page.line("Calibration", "eval").T
    assert predicted.sum() / observed.sum() == pytest.approx(result["calibration"], abs=5e-3)
    assert "Finished after 60 steps" in page.text and "Synthetic data." in page.texts
