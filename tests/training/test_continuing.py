"""A run that continues another on a new day. Promise 6 has its own test."""

import dataclasses
import pathlib
import shutil
import types

import jax
import jax.numpy as jnp
import numpy as np
import polars as pl
import pytest
from flax import nnx

import recjax
from recjax.cli import main
from recjax.config.loading import config_from_dict
from recjax.data import Transform
from recjax.tasks.ranking import Ranking
from recjax.training.resume import restoring
from recjax.training.resume.trained_run import load_run
from recjax.training.workdir import Workdir
from tests.promises.cases import CASES, write_rows
from tests.promises.test_promises import on_devices
from tests.training.checkpoints.runs import assert_same_model, contents, figures

pytestmark = pytest.mark.slow

SETTINGS = {
    "data": {
        "dense": [{"columns": ["x"], "standardize": True}],
        "categorical": [{"columns": ["item"], "type": "integer"}],
        "frequency_threshold": 2,
        "expire_after_runs": 1,
        "eval_fraction": 0.25,
    },
    "embeddings": {"dim": 2, "kernel": "xla", "init_scale": 0.5},
    "model": {"kind": "tests.training.test_continuing:Linear"},
    "optimizer": {"kind": "adagrad", "learning_rate": 0.1, "initial_accumulator": 0.1},
    "train": {"batch_size": 4},
}
# The last quarter of each day is held out. On Tuesday 2 expires, and 4 and 5 gain an id.
MONDAY = [1, 1, 2, 2, 3, 3, 3, 3, 4, 1, 2, 3], [1, 2, 3, 4]
TUESDAY = [1, 1, 4, 5, 5, 6, 3, 3, 1, 1, 5, 5, 1, 3, 5, 1, 1, 3], [1, 3, 4, 5, 6, 7]


class Linear(nnx.Module):
    def __init__(self, num_dense, feature_dims, *, rngs):
        self.layer = nnx.Linear(num_dense + sum(feature_dims.values()), 1, rngs=rngs)

    def __call__(self, dense, activations):
        return self.layer(jnp.concatenate([dense, *activations.values()], axis=1))[:, 0]


@dataclasses.dataclass(frozen=True, kw_only=True)
class WithItemBias(Ranking):
    """Its dense model has an array with an entry for each item."""

    def build(self, data, features, rngs):
        model = super().build(data, features, rngs)
        model.biases = nnx.Param(rngs.uniform((data.features["item"].vocabulary_size,)))
        return model


def config(*overrides):
    return config_from_dict(SETTINGS, overrides)


def rows(day):
    items = np.concatenate(day)
    return pl.DataFrame({"label": np.arange(len(items)) % 2, "x": items * 1.5, "item": items})


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module", autouse=True)
def one_device():
    with on_devices(1):
        yield


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("days")
    monday, tuesday, data = folder / "monday", folder / "tuesday", folder / "tuesday.csv"
    recjax.train(config(), rows(MONDAY), monday)
    rows(TUESDAY).write_csv(data)
    before, settings = files(monday), config("checkpoint.every=2", "eval.every_epochs=1")
    result = recjax.train(settings, data, tuesday, continue_from=monday)
    return types.SimpleNamespace(**locals())


def test_it_trains_on_every_new_row_and_leaves_the_parent_alone(runs):
    assert (runs.result["first_step"], runs.result["steps"]) == (3, 8)
    assert [line["step"] for line in figures(runs.tuesday) if line.get("split") == "eval"] == [8]
    assert files(runs.monday) == runs.before


def test_the_old_model_first_scores_the_new_rows(runs):
    expected = vars(recjax.evaluate(runs.monday, runs.data))
    assert runs.result["next_day"] == pytest.approx(expected, abs=1e-6)
    [link] = restoring.describe(Workdir(runs.tuesday).checkpoint()).progress.chain
    assert vars(link.total) == {"gained": 2, "expired": 1, "unseen": 11 / 24}
    assert link.held_out["logloss"] == figures(runs.monday)[-1]["logloss"]
    page = (runs.tuesday / "report.html").read_text()
    assert "Next-day quality" in page and "Drift" in page and f"{expected['logloss']:.4f}" in page


@pytest.mark.parametrize("cache_fraction", [1, 0.9])
def test_values_keep_their_rows_and_state_and_new_ones_start_anew(runs, cache_fraction, tmp_path):
    vectors = pl.DataFrame({"key": [1, 5], "vector": [[9.0, 9.0], [7.0, 8.0]]})
    vectors.write_parquet(file := tmp_path / "vectors.parquet")
    settings = f"embeddings.cache_fraction={cache_fraction}", "train.steps=0"
    settings += (f"embeddings.tables.item.init_from='{file}'",)
    recjax.train(config(*settings), runs.data, tmp_path / "run", continue_from=runs.monday)

    def values(run, items):
        ids, state = run.transform.encode({"item": items, "x": items}).ids["item"], run.state
        sums = state.row_optimizer.read_state(state.embed, "item", "accumulator", ids)
        return ids, np.hstack([state.embed.read_rows("item", ids), sums])

    old, new = load_run(runs.monday), load_run(tmp_path / "run")
    np.testing.assert_equal(values(new, [1, 3, 99]), values(old, [1, 3, 99]))
    ids, found = values(new, [4, 5])
    assert set(ids) == {*values(old, [2])[0], 4}
    np.testing.assert_array_equal(found[:, 2:], np.float32(0.1))
    np.testing.assert_array_equal(found[1, :2], [7, 8])
    assert not np.isin(found[0, :2], values(old, [2])[1]).any()


def test_it_resumes_without_the_flag_the_parent_or_its_cache(runs, tmp_path):
    shutil.copytree(runs.tuesday, workdir := tmp_path / "run")
    for name in "checkpoints/8", "data":
        shutil.rmtree(workdir / name)
    recjax.train(runs.settings, runs.data, workdir)
    assert_same_model(contents(workdir, 8), contents(runs.tuesday, 8))
    assert figures(workdir) == figures(runs.tuesday)


def test_the_commands_lengthen_a_chain(runs, tmp_path, capsys):
    output, workdir = tmp_path / "rows", tmp_path / "run"
    rows(([6, 1, 1], [1])).write_csv(data := tmp_path / "wednesday.csv")
    flags = f"--config={runs.tuesday}/config.json", f"--continue_from={runs.tuesday}"
    assert main.run(["preprocess", *flags, f"--data={data}", f"--output={output}"]) == 0
    assert main.run(["train", *flags, f"--data={output}", f"--workdir={workdir}"]) == 0
    printed = capsys.readouterr().out
    assert "1 value(s) gained, 3 expired" in printed and "Resuming" not in printed
    chain = restoring.describe(Workdir(workdir).checkpoint()).progress.chain
    assert [(link.step, link.total.gained, link.total.expired) for link in chain] == [
        (3, 2, 1),
        (8, 1, 3),
    ]
    assert str(runs.monday) in (workdir / "report.html").read_text()


def test_a_delta_serves_the_grown_vocabulary_and_holds_no_counts(runs, tmp_path):
    recjax.export(runs.monday, tmp_path / "v1")
    recjax.export(runs.tuesday, tmp_path / "v2", since=tmp_path / "v1")
    assert not (tmp_path / "v2" / "transform" / "counts").exists()
    held_out = rows(TUESDAY).tail(6)
    with recjax.Predictor(tmp_path / "v1") as predictor:
        predictor.publish(tmp_path / "v2")
        chances = predictor.predict(held_out)
    logloss = -np.log(np.where(held_out["label"], chances, 1 - chances)).mean()
    assert logloss == pytest.approx(runs.result["logloss"], abs=1e-5)


def test_the_cuts_of_the_rate_are_kept_and_the_best_is_found_anew(tmp_path):
    cutting = "checkpoint.best_metric=logloss", "eval.every=1", "schedule.cut_factor=0.5"
    settings = config(*cutting, "optimizer.learning_rate=5")
    first = recjax.train(settings, rows(MONDAY), tmp_path / "first")
    second = recjax.train(
        settings, rows(([1, 1, 1], [1])), tmp_path / "second", continue_from=tmp_path / "first"
    )
    assert second["rate_cuts"] == first["rate_cuts"] > 0 and second["best_step"] == 4


def test_a_dense_array_grows_with_its_vocabulary(runs, tmp_path):
    settings, old, new = config("train.steps=0"), tmp_path / "old", tmp_path / "new"
    recjax.train(settings, rows(MONDAY), old, task=WithItemBias)
    recjax.train(settings, runs.data, new, task=WithItemBias, continue_from=old)
    then, now = (contents(each, 0)["model.biases"] for each in (old, new))
    assert (len(then), len(now)) == (4, 5) and now[:4].tolist() == then.tolist()


def test_a_run_of_the_first_release_is_a_parent(tmp_path):
    parent = pathlib.Path(__file__).parent / "checkpoints" / "run_v1"
    saved = restoring.describe(Workdir(parent).checkpoint()).blueprint.config
    result = recjax.train(saved, "synthetic", tmp_path, continue_from=parent)
    assert (result["first_step"], result["steps"]) == (4, 4 + saved.train.steps)


def test_mistakes_are_named(runs, tmp_path):
    def refused(message, *overrides, data=runs.data, workdir=tmp_path / "run", parent=runs.monday):
        with pytest.raises(recjax.InputError, match=message):
            recjax.train(config(*overrides), data, workdir, continue_from=parent)

    refused("holds no checkpoint", parent=tmp_path / "none")
    refused("is empty", parent="")
    refused("never changed", workdir=runs.monday)
    refused("continues no other", workdir=runs.monday, parent=runs.tuesday)
    refused("no checkpoint of step 1", "checkpoint.continue_from_step=1")
    refused("learning_rate was 0.1 and is 0.2.*allow_changes", "optimizer.learning_rate=0.2")
    refused(
        "dense.0.standardize", "data.dense=[{columns=['x']}]", "checkpoint.allow_changes=['data']"
    )
    recjax.preprocess(config().data, runs.data, tmp_path / "rows")
    refused("preprocess it with --continue_from", data=tmp_path / "rows")
    assert files(runs.monday) == runs.before


def test_a_resume_and_a_warm_start_name_the_flag(runs, tmp_path, caplog):
    shutil.copytree(runs.monday, tmp_path / "copy")
    with pytest.raises(recjax.InputError, match=r"other vocabularies.*--continue_from="):
        recjax.train(config(), runs.data, tmp_path / "copy")
    other = rows(MONDAY).with_columns(label=1 - pl.col("label"))
    recjax.train(config("checkpoint.allow_changes=['data']"), other, tmp_path / "copy")
    assert "skips some: it takes 0 step(s)" in caplog.text and "--continue_from" in caplog.text

    warm = config(f"checkpoint.warm_start='{runs.monday}'", "train.steps=0")
    recjax.train(warm, runs.data, tmp_path / "warm")
    assert "drops 1 trained row(s)" in caplog.text
    assert f"--continue_from={runs.monday}" in caplog.text


def test_retrieval_continues_with_a_catalogue_that_grows(tmp_path):
    write_rows(tmp_path)
    settings = CASES["sasrec"].config(
        "train.steps=none", "embeddings.kind=static", "embeddings.admit_after=none"
    )
    log, day = pl.read_csv(tmp_path / "train.csv"), tmp_path / "day.csv"
    is_early = pl.col("item").str.len_chars() == 2
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # For Flax.
        log.with_columns(item=pl.when(is_early).then("item").otherwise(pl.lit("old"))).write_csv(
            day
        )
        recjax.train(settings, day, tmp_path / "first")
        result = recjax.train(
            settings, tmp_path / "train.csv", tmp_path / "second", continue_from=tmp_path / "first"
        )
    old, new = (Transform.load(tmp_path / name / "transform") for name in ("first", "second"))
    assert set(old.catalogue.keys) < set(new.catalogue.keys)
    assert "old" in new.catalogue.rows["item"].to_pylist()
    assert 0 < result["next_day"]["recall@5"] < 0.4  # Most of the items were new.
    assert result["steps"] > result["first_step"] > 0
