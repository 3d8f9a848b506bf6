"""Naming a model or a task in a config or passing it to `train`, and the mistakes in either."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.config.loading import config_from_dict
from recjax.sharding.hardware import Hardware
from recjax.tasks import classes
from recjax.tasks.objective import mean_losses
from recjax.training.sizing.bench import bench
from recjax.training.state import Blueprint

HERE = "tests.tasks.test_own_classes"
DATA = {
    "dense": [{"count": 2}],
    "categorical": [{"count": 2, "vocabulary_size": 9}],
    "synthetic": {"planted": True, "train_rows": 64, "eval_rows": 32},
}


def config(*overrides):
    settings = {
        "data": DATA,
        "train": {"batch_size": 32},
        "embeddings": {"dim": 2, "kernel": "xla"},
    }
    return config_from_dict(settings, overrides)


class Linear(nnx.Module):
    def __init__(
        self,
        num_dense,
        feature_dims,
        *,
        rngs,
        scales: Sequence[float] = (1.0,),
        mistake: Literal["wide", "fails", "bare"] | None = None,
    ):
        self.scale, self.mistake = scales[0], mistake
        self.logit = nnx.Linear(num_dense + sum(feature_dims.values()), 1, rngs=rngs)
        if mistake == "bare":
            self.constant = jnp.ones(3)

    def __call__(self, dense, activations):
        x = jnp.concatenate([dense, *activations.values()], axis=1)
        if self.mistake == "fails":
            return activations["absent"]
        return x if self.mistake == "wide" else self.scale * self.logit(x)


@dataclasses.dataclass(frozen=True)
class Squares(recjax.Task):
    """Has a loss for each position, a scalar penalty, and an array that all rows share."""

    penalty: float
    mistake: str = ""
    couples_rows = True

    def build(self, data, features, rngs):
        return nnx.Linear(2, 2, use_bias=False, rngs=rngs)

    def sample(self, batch, draw):
        return dataclasses.replace(batch, shared={"target": np.float32([[1, 2]])})

    def losses(self, model, inputs, batch):
        errors = (model(inputs.vectors["C1"]) - batch.shared["target"]) ** 2
        penalty = self.penalty * (model.kernel[...] ** 2).sum()
        return {"errors": errors.T if self.mistake == "axes" else errors, "penalty": penalty}

    def signatures(self):
        features = ["C3" if self.mistake == "feature" else "C1"]
        return {"map": recjax.Signature(lambda m, x: {"y": m(x.vectors["C1"])}, features)}

    def metrics(self):
        return {"size": recjax.Metric(lambda rows: np.abs(rows["y"]).mean(), False)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("model.kind=dlmr", "Did you mean 'dlrm'"),
        ("model.kind=no_such_module:Mine", "no_such_module cannot be imported"),
        (f"model.kind={HERE}:Linar", "has no Linar. Did you mean 'Linear'"),
        (f"model.kind={HERE}:config", "not a subclass of Module"),
        (f"task.kind={HERE}:Linear", "not a subclass of Task"),
        (f"model.kind={HERE}:Linear model.settings.scale=2", "Did you mean 'scales'"),
        (f"model.kind={HERE}:Linear model.settings.scales=2", "model.settings.scales is 2"),
        (f"model.kind={HERE}:Linear model.settings.rngs=2", "rngs is not a setting"),
        (f"model.kind={HERE}:Linear model.top=[4,1]", "move it to model.settings"),
        (f"model.kind={HERE}:Linear model.settings.mistake=wide", r"gave \(7, 6\) for 7 rows"),
        (f"model.kind={HERE}:Linear model.settings.mistake=bare", "constant is a bare array"),
        (
            f"model.kind={HERE}:Linear model.settings.mistake=fails",
            r"Linear.__call__ \(.*test_own_classes.py, line \d+\) fails: KeyError: 'absent'",
        ),
        (f"task.kind={HERE}:Squares", "task.settings.penalty is missing"),
        (f"task.kind={HERE}:Squares task.settings.penalty=1 model.dropout=0.1", "no field 'model'"),
        (f"task.kind={HERE}:Squares task.settings.penalty=1 train.microbatches=2", "other rows"),
        (f"task.kind={HERE}:Squares task.settings={{penalty=1,mistake='axes'}}", r"shape \(2, 7\)"),
        (f"task.kind={HERE}:Squares task.settings={{penalty=1,mistake='feature'}}", "reads 'C3'"),
        ("checkpoint.best_metric=acu", "Did you mean 'auc'"),
        ("model.bottom=[2] embeddings.features.C9.combiner=mean", "names 'C9'"),
    ],
)
def test_a_mistake_is_named_before_the_data_is_opened(tmp_path, settings, message):
    with pytest.raises(recjax.InputError, match=message):
        recjax.train(config(*settings.split()), tmp_path / "absent.csv", tmp_path / "run")


def test_none_is_a_combiner_and_otherwise_brings_back_the_default():
    assert config("embeddings.combiner=none").embeddings.combiner == "none"
    assert config("train.steps=3", "train.steps=none").train.steps is None
    assert not config(
        "model.kind=a:B", "model.settings.x=1", "model.settings.x=none"
    ).model.settings


def test_a_task_from_a_notebook_trains_logs_and_is_served(tmp_path):
    settings = config("train.steps=4", "eval.every=2", "checkpoint.best_metric=size")
    result = recjax.train(settings, "synthetic", tmp_path / "run", task=Squares(0.5))
    saved = json.loads((tmp_path / "run/config.json").read_text())["task"]
    assert saved == {"kind": f"{HERE}:Squares", "settings": {"penalty": 0.5, "mistake": ""}}
    lines = [*map(json.loads, (tmp_path / "run/metrics.jsonl").read_text().splitlines())]
    assert lines[0]["loss"] == pytest.approx(lines[0]["errors"] + lines[0]["penalty"])
    assert lines[0]["errors"] == pytest.approx((1 + 4) / 2, rel=0.3)
    assert "auc" not in result and result["best_size"] == min(x.get("size", 9) for x in lines)
    assert "<dt>size</dt>" in (tmp_path / "run/report.html").read_text()

    recjax.export(tmp_path / "run", tmp_path / "model")
    rows = {"I1": [0.0], "I2": [0.0], "C1": [3]}
    assert recjax.Predictor(tmp_path / "model").predict(rows).shape == (1, 2)
    with pytest.raises(recjax.InputError, match=r"no signature 'mop'\. Did you mean 'map'"):
        recjax.Predictor(tmp_path / "model").predict(rows, signature="mop")


def test_a_model_instance_must_be_passed_again_in_another_process(tmp_path, monkeypatch):
    def make(scale):
        return Linear(2, {"C1": 2, "C2": 2}, rngs=nnx.Rngs(0), scales=[scale])

    result = recjax.train(config(), "synthetic", tmp_path, model=make(2.0))
    monkeypatch.setattr(classes, "_GIVEN", {})
    for other in None, make(3.0):
        with pytest.raises(recjax.InputError, match="Pass it again in Python, as model="):
            recjax.evaluate(tmp_path, "synthetic", model=other)
    assert recjax.evaluate(tmp_path, "synthetic", model=make(2.0)).auc == result["auc"]


def test_plan_and_bench_take_a_task():
    settings = config(f"task.kind={HERE}:Squares", "task.settings.penalty=1")
    assert Blueprint.stated(settings).plan(Hardware.named("v5e-8")).hardware.num_devices == 8
    (step,) = bench(settings, repeats=1)["steps"]
    assert step["failure"] is None and step["step_ms"] > 0


def test_draws_are_even_and_do_not_depend_on_the_hosts_share():
    table = recjax.TableSpec("t", 10, 2, optimizer=recjax.SGD(0.1))

    def draw(step, rows):
        return recjax.Draw(1, step, rows, {"f": recjax.FeatureSpec("f", table)}).ids("f", 50)

    whole = draw(3, range(400))
    np.testing.assert_array_equal(whole.ids[150:], draw(3, range(150, 400)).ids)
    assert (whole.ids == draw(4, range(400)).ids).mean() == pytest.approx(0.1, abs=0.01)
    np.testing.assert_allclose(np.bincount(whole.ids.ravel()) / whole.ids.size, 0.1, atol=0.01)
    np.testing.assert_allclose(whole.log_probabilities, np.log(0.1), rtol=1e-6)


def test_batch_norm_and_the_mean_loss_leave_padding_out():
    class Normed(recjax.Task):
        def losses(self, model, inputs, batch):
            return {"square": model(inputs.dense)[:, 0] ** 2}

    model = nnx.BatchNorm(1, momentum=0.0, epsilon=0.0, rngs=nnx.Rngs(0))
    dense, mask = jnp.array([[1.0], [5.0], [99.0]]), jnp.array([True, True, False])
    batch = recjax.Batch(dense, {}, jnp.zeros(3), mask)
    with jax.numpy_dtype_promotion("standard"):
        result = mean_losses(Normed(), model, recjax.Inputs(dense, {}), batch, batch)
    assert (model.mean[0], model.var[0], result["loss"]) == (3, 4, 1)

    class Summed(recjax.Task):
        def losses(self, model, inputs, batch):
            return {"sum": model(inputs.dense).sum()}

    padding = dataclasses.replace(batch, mask=jnp.zeros(3, bool))
    with jax.numpy_dtype_promotion("standard"):
        result = mean_losses(Summed(), model, recjax.Inputs(dense, {}), padding, batch)
    assert (model.mean[0], model.var[0]) == (3, 4)
    assert np.isfinite(result["loss"])


def test_rows_that_pad_a_batch_for_the_mesh_draw_nothing_new():
    whole, last = (
        recjax.Draw(1, 0, rows, {}, batch_size=3).uniform("f") for rows in (range(3), range(2, 5))
    )
    assert last.tolist() == [whole[2].tolist()] * 3
    assert len(np.unique(whole)) == 3


def test_an_annotation_that_is_not_imported_is_named():
    class Lazy:
        def __init__(self, width: "Absent" = 1): ...  # noqa: F821

    with pytest.raises(recjax.InputError, match="annotations of Lazy: name 'Absent'"):
        classes.checked_settings("model.settings", Lazy, {"width": 2}, ())
