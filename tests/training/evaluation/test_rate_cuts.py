import dataclasses

import pytest

from recjax.config.schedule import ScheduleConfig
from recjax.errors import InputError
from recjax.tasks.ranking import Ranking
from recjax.tasks.task import Metric
from recjax.training import step
from recjax.training.loop import train
from recjax.training.observers import Observer
from recjax.training.resume.best import Cuts
from tests.training.checkpoints.runs import assert_same_model, contents, figures, tiny

STALLING = (
    "eval={every_epochs=1}",
    "checkpoint={best_metric='flat'}",
    "optimizer={kind='adam', learning_rate=0.125, weight_decay=0.1}",
)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Stalling(Ranking):
    def metrics(self):
        return {"flat": Metric(lambda rows: 1.0)}


class Heard(Observer):
    def __init__(self):
        self.cuts = []

    def on_rate_cut(self, step, rate_scale):
        self.cuts.append((step, rate_scale))


def test_cuts_follow_patience_and_stop_at_their_limit():
    schedule, cuts, counts = ScheduleConfig(cut_factor=0.5, cut_patience=2, max_cuts=2), Cuts(), []
    for index, score in enumerate([1, 1, 2, 2, None, 0, 1, 1, 1, 1]):
        cuts = cuts.after(index, score, schedule).after(index, score, schedule)
        counts.append(cuts.count)
    assert (counts, cuts.scale) == ([0, 0, 0, 0, 0, 1, 1, 2, 2, 2], 0.25)


def test_a_cut_is_a_lower_rate_for_all_weights_and_lasts_through_a_resume(tmp_path, monkeypatch):
    def run(name, *overrides, observers=()):
        config = tiny(*STALLING, *overrides)
        return train(config, "synthetic", tmp_path / name, task=Stalling, observers=observers)

    traces, take_step, heard = [], step.take_step, Heard()
    monkeypatch.setattr(step, "take_step", lambda *a, **k: traces.append(1) or take_step(*a, **k))
    result = run("whole", "schedule.cut_factor=0.5", "train.steps=26", observers=[heard])
    assert (heard.cuts, result["rate_cuts"], len(traces)) == ([(18, 0.5)], 1, 1)
    lines = figures(tmp_path / "whole")
    assert [line["step"] for line in lines if line.get("split") == "eval"] == [9, 18, 26]

    for steps in 21, 26:  # The evaluation at step 21 is off the schedule, and must not cut.
        run("parts", "schedule.cut_factor=0.5", f"train.steps={steps}")
    assert_same_model(contents(tmp_path / "parts", 26), contents(tmp_path / "whole", 26))

    run("by hand", "train.steps=18")
    halved = "optimizer.learning_rate=0.0625", "checkpoint.allow_changes=['optimizer']"
    run("by hand", "train.steps=26", *halved)
    assert_same_model(contents(tmp_path / "by hand", 26), contents(tmp_path / "whole", 26), 1e-6)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["schedule.cut_factor=0.1"], "needs a checkpoint.best_metric"),
        (["schedule.max_cuts=2"], "set schedule.cut_factor"),
        (["schedule.cut_factor=0.1", "checkpoint.best_metric=auc", "eval={}"], "every_epochs"),
    ],
)
def test_a_cut_that_could_never_happen_is_refused(overrides, message):
    with pytest.raises(InputError, match=message):
        tiny(*overrides)
