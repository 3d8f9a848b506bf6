"""The page, from figures that are made up."""

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

from recjax.config.loading import load_config
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.training.report.charts import Axis, Line
from recjax.training.report.curves import compute_curves
from recjax.training.report.history import History
from recjax.training.report.memory import Part, parts_by_position
from recjax.training.report.page import RunSummary, render
from recjax.training.state import Blueprint
from tests.training.report.pages import Page


def plan_for(target, *settings):
    return Blueprint.stated(load_config("demo", settings)).plan(Hardware.named(target))


@pytest.fixture(scope="module")
def plan():
    return plan_for("v5e-4", "sharding.strategy=round_robin")


@pytest.fixture
def run(plan):
    sizes = {"train_rows": 1000, "eval_rows": 100, "step": 0, "last_step": 10}
    names = {"name": "run", "model": "DLRM", "settings": {}, "features": ()}
    return RunSummary(**names, **sizes, plan=plan, is_synthetic=False, history=History())


def test_a_history_holds_only_finite_numbers():
    history = History()
    history.add("train", 2, {"loss": 7, "samples_per_second": float("nan"), "split": "train"})
    history.add("train", 1, {"loss": 9, "samples_per_second": None})
    assert history.series("train", "loss").tolist() == [[1, 9], [2, 7]]
    assert history.series("train", "samples_per_second").shape == (0, 2)


def test_a_run_without_figures_says_why(run):
    page = Page(render(run))
    assert "Last seen running at step 0 of 10" in page.text and "ynthetic" not in page.text
    assert "next evaluation" in page.figure("ROC curve")
    run.curves = {"": compute_curves(0, np.zeros(5), np.zeros(5))}
    page = Page(render(run))
    assert "Undefined" in page.figure("AUC") and "Undefined" in page.figure("ROC curve")
    run.eval_rows, run.curves, run.has_ended, run.peak_bytes = 0, {}, True, 3 * 2**29
    page = Page(render(run))
    assert "No rows are held out" in page.figure("Calibration")
    assert "Stopped at step 0 of 10" in page.text and "first host is 1.50 GiB" in page.text


def test_a_long_run_is_drawn_to_scale_on_a_small_page(run):
    run.step = run.last_step = 5_000_000
    for step in range(100, run.step + 1, 100):
        run.history.add("train", step, {"loss": 1 - step / 1e7, "samples_per_second": 2 * step})
    page = Page(render(run))
    steps, losses = page.line("Loss", "train").T
    np.testing.assert_allclose(losses, 1 - steps / 1e7, atol=1e-3)
    steps, speeds = page.line("Throughput", "train").T
    np.testing.assert_allclose(speeds, 2 * steps, atol=1e4)
    assert steps[0] < 20_000 and steps[-1] > 4_980_000 and len(page.source) < 50_000


@hypothesis.given(st.lists(st.floats(0, 2.0**100, width=32), min_size=1, max_size=3))
def test_an_axis_holds_its_values_and_has_a_few_distinct_labels(values):
    axis = Axis.around("loss", [Line("loss", "train", np.array([[0, v] for v in values]))])
    assert all(0 <= axis.place(value, 0, 200) <= 200 for value in values)
    assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 9


def test_each_device_shows_its_own_tables(plan):
    positions = parts_by_position(plan)
    for placement in plan.placements:
        part = Part("sharded", placement.table.name, placement.table.num_bytes)
        holders = tuple(index for index, parts in enumerate(positions) if part in parts)
        assert (holders,) == placement.positions


@pytest.mark.parametrize("strategy", ["replicated", "round_robin", "uniform", "column"])
def test_the_parts_of_a_device_add_up_to_the_estimate(run, strategy):
    run.plan = plan_for("v5e-256", f"sharding.strategy={strategy}", "sharding.model_parallel=64")
    for parts in parts_by_position(run.plan):
        sizes = [part.num_bytes for part in parts]
        assert min(sizes) > 0 and sum(sizes) == estimate(run.plan).hbm_bytes
    if strategy != "column":  # Positions that hold the same share a bar.
        assert Page(render(run)).source.count("Memory by use") <= 7
