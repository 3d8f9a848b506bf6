"""What the loop does around checkpoints: signals, changes, the best one, and failures."""

import dataclasses
import errno
import json
import os
import resource
import shutil
import signal

import pytest

from recjax.checkpoints import table_files
from recjax.checkpoints.manifest import Manifest
from recjax.config.loading import config_to_dict
from recjax.data import prepare
from recjax.errors import InputError
from recjax.tasks.metrics import Metrics
from recjax.training.loop import train
from recjax.training.observers import Observer
from recjax.training.resume import changes, restoring
from recjax.training.resume.best import Best
from recjax.training.resume.description import Progress
from recjax.training.resume.trained_run import load_run
from recjax.training.workdir import Workdir
from tests.training.checkpoints.runs import At, assert_same_model, contents, figures, names_in, tiny


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    workdir = tmp_path_factory.mktemp("finished")
    return workdir, train(tiny(), "synthetic", workdir)


@pytest.fixture
def copied(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def files_of(workdir):
    return {path: path.read_bytes() for path in workdir.rglob("*") if path.is_file()}


def send(number):
    return lambda: os.kill(os.getpid(), number)


def test_a_finished_run_gives_its_result_again(finished, copied):
    lines = (copied / "metrics.jsonl").read_text()
    assert train(tiny(), "synthetic", copied) == finished[1]
    assert finished[1]["train_loss"] > 0 and finished[1]["samples_per_second"] > 0
    assert (copied / "metrics.jsonl").read_text() == lines
    assert names_in(copied) == ["16", "20"]
    assert not (copied / "running.json").exists()


def test_saves_that_wait_copy_no_table_and_hold_the_same(finished, tmp_path, monkeypatch):
    monkeypatch.delattr(table_files, "copy_to_host")
    train(tiny("checkpoint.background=false"), "synthetic", tmp_path)
    assert_same_model(contents(tmp_path, 16), contents(finished[0], 16))


@pytest.mark.slow
def test_ctrl_c_and_sigterm_save_and_leave(finished, tmp_path):
    config, handler = tiny("checkpoint.every=0"), signal.getsignal(signal.SIGINT)
    with pytest.raises(KeyboardInterrupt):
        train(config, "synthetic", tmp_path, observers=[At(send(signal.SIGINT), step=1)])
    assert names_in(tmp_path) == ["2"]

    # This one is noticed in the first batch of the evaluation, which the next start makes up for.
    with pytest.raises(SystemExit, match="143"):
        train(config, "synthetic", tmp_path, observers=[At(send(signal.SIGTERM), step=10)])
    assert names_in(tmp_path) == ["2", "10"]
    assert signal.getsignal(signal.SIGINT) == handler

    with (tmp_path / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 12, "split": "train", "loss": 9}\n{"step": 1')
    train(tiny("checkpoint.every=0", "checkpoint.every_minutes=1e-9"), "synthetic", tmp_path)
    assert names_in(tmp_path) == ["19", "20"]
    assert_same_model(contents(tmp_path, 20), contents(finished[0], 20))
    assert figures(tmp_path) == figures(finished[0])


def test_a_changed_config_names_its_keys_and_touches_nothing(copied):
    before = files_of(copied)
    config = tiny(
        "optimizer.learning_rate=0.5", "embeddings.tables.C1.init_scale=1", "train.steps=30"
    )
    with pytest.raises(InputError) as caught:
        train(config, "synthetic", copied)
    assert (
        "settings: embeddings.tables.C1.init_scale was unset and is 1.0; optimizer.learning_rate "
        "was 0.1 and is 0.5. Put them back" in str(caught.value)
    )
    assert files_of(copied) == before


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        (["sharding.strategy=column", "embeddings.kernel=auto", "train.steps=none"], None),
        (["eval.max_rows=5", "checkpoint.keep=9", "train.log_every=1", "train.epochs=9"], None),
        (["embeddings.cache_fraction=0.5", "embeddings.tables.C1.initial_rows=9"], None),
        (
            ["optimizer.learning_rate=1", "checkpoint.allow_changes=['optimizer.learning_rate']"],
            None,
        ),
        (["schedule.warmup_steps=5", "checkpoint.allow_changes=['schedule']"], None),
        (["seed=1", "checkpoint.allow_changes=['see']"], "seed"),
        (["train.batch_size=8"], "train.batch_size"),
        (["checkpoint.keep=1"], "checkpoint.keep"),
        (["checkpoint.keep=1", "checkpoint.allow_changes=['checkpoint.keep']"], None),
        (["checkpoint.best_metric=auc"], None),
        (["data.dense=[{count=3}]"], "data.dense.0.count"),
        (["model.top=[4, 4, 1]"], "model.top"),
    ],
)
def test_which_changes_are_allowed(finished, settings, key):
    path = Workdir(finished[0]).checkpoint()
    arguments = path, restoring.describe(path), tiny(*settings)
    if key is None:
        assert changes.check_config(*arguments) is None
    else:
        with pytest.raises(InputError, match=f"settings: {key} was"):
            changes.check_config(*arguments)


@pytest.mark.parametrize(
    ("setting", "helps"),
    [
        ("model.dropout=0.2", True),
        ("optimizer.eps=0.1", True),
        ("model.top=[5, 1]", False),
        ("model.self_interaction=true", False),
        ("embeddings.tables.C1.dim=2", False),
        ("optimizer.kind=ftrl", False),
    ],
)
def test_allow_changes_is_offered_only_where_it_helps(finished, setting, helps):
    path = Workdir(finished[0]).checkpoint()
    with pytest.raises(InputError, match="warm_start") as caught:
        changes.check_config(path, restoring.describe(path), tiny(setting))
    assert ("allow_changes" in str(caught.value)) == helps


def test_the_best_is_not_compared_with_other_rows(finished):
    path = Workdir(finished[0]).checkpoint()
    saved, limited = restoring.describe(path), ("checkpoint.best_metric=auc", "eval.max_batches=2")
    progress = dataclasses.replace(saved.progress, best=Best("auc"))
    saved = dataclasses.replace(saved, config=config_to_dict(tiny(*limited)), progress=progress)
    with pytest.raises(InputError, match=r"eval\.batch_size was unset and is 6"):
        changes.check_config(path, saved, tiny(*limited, "eval.batch_size=6"))


@pytest.mark.parametrize("key", ["eval.every", "eval.every_epochs"])
def test_evaluations_that_cut_the_rate_keep_their_times(finished, key):
    path = Workdir(finished[0]).checkpoint()
    cutting = "checkpoint.best_metric=auc", "schedule.cut_factor=0.5", f"{key}=2"
    saved = dataclasses.replace(restoring.describe(path), config=config_to_dict(tiny(*cutting)))
    changes.check_config(path, saved, tiny(*cutting))
    with pytest.raises(InputError, match=f"{key} was 2 and is 3"):
        changes.check_config(path, saved, tiny(*cutting, f"{key}=3"))


def test_imported_weights_take_a_new_rate_but_no_new_accumulator(finished):
    path = Workdir(finished[0]).checkpoint()
    imported = dataclasses.replace(restoring.describe(path), progress=Progress())
    changes.check_config(path, imported, tiny("optimizer.learning_rate=1"))
    with pytest.raises(InputError, match=r"initial_accumulator was 0\.1 and is 1\.0"):
        changes.check_config(path, imported, tiny("optimizer.initial_accumulator=1"))


def test_a_users_own_config_json_is_not_written_over(tmp_path):
    (tmp_path / "config.json").write_text('{"theme": "dark"}')
    with pytest.raises(InputError, match="would write over it"):
        train(tiny(), "synthetic", tmp_path)
    assert files_of(tmp_path) == {tmp_path / "config.json": b'{"theme": "dark"}'}


def test_a_name_is_not_taken_for_a_config(tmp_path):
    with pytest.raises(InputError, match="load_config returns; got 'demo'"):
        train("demo", "synthetic", tmp_path)


def test_other_rows_are_refused_unless_allowed(copied):
    other = prepare(tiny().data, "synthetic", "", seed=1)
    with pytest.raises(InputError, match="trained on other rows"):
        train(tiny(), other, copied)
    assert train(tiny("checkpoint.allow_changes=['data']"), other, copied)["steps"] == 20


def test_real_and_synthetic_rows_never_continue_each_other(finished):
    path, config = Workdir(finished[0]).checkpoint(), tiny("checkpoint.allow_changes=['data']")
    real = dataclasses.replace(restoring.describe(path), transform="fingerprint")
    with pytest.raises(InputError, match="on real data, and these rows are synthetic"):
        changes.check_data(path, real, prepare(config.data, "synthetic", "", seed=0), config)


def test_a_checkpoint_under_another_number_is_not_resumed(copied):
    shutil.copytree(copied / "checkpoints" / "16", copied / "checkpoints" / "999")
    with pytest.raises(InputError, match="999 holds step 16"):
        train(tiny(), "synthetic", copied)


def test_a_second_run_is_refused_while_the_first_goes_on(finished, copied):
    def start_another():
        with pytest.raises(InputError, match=f"in use by process {os.getpid()}") as caught:
            train(tiny(), "synthetic", copied)
        refusals.append(caught.value)

    refusals = []
    assert (
        train(tiny(), "synthetic", copied, observers=[At(start_another, evaluation=20)])
        == finished[1]
    )
    assert len(refusals) == 1


def test_a_full_disk_stops_the_run_and_keeps_its_checkpoints(finished, copied, caplog):
    class FillsDisk(Observer):
        def on_save(self, step):
            # Python ignores SIGXFSZ, so a write past this size fails as it does on a full disk.
            resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))

        def close(self):
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    limits, before = resource.getrlimit(resource.RLIMIT_FSIZE), files_of(copied / "checkpoints")
    fewer = "checkpoint.keep=1", "checkpoint.allow_changes=['checkpoint']"
    config = tiny("train.steps=21", "eval.every=0", *fewer)
    message = f"Cannot save step 21 .*{os.strerror(errno.EFBIG)}.*checkpoint of step 20 is intact"
    try:
        with pytest.raises(InputError, match=message):
            train(config, "synthetic", copied, observers=[FillsDisk()])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_of(copied / "checkpoints") == before


def test_a_run_that_diverges_keeps_its_last_finite_checkpoint(copied):
    settings = "optimizer.learning_rate=3e38", "checkpoint.allow_changes=['optimizer']"
    with pytest.raises(InputError, match=r"The loss is nan|holds NaN or infinity"):
        train(tiny(*settings, "train.steps=30"), "synthetic", copied)
    assert names_in(copied) == ["16", "20"]


def test_the_best_is_kept_and_patience_ends_the_run(tmp_path):
    """Nothing can be learned here, so the held-out loss soon rises."""
    config = tiny(
        "data.synthetic.planted=false",
        "optimizer.learning_rate=0.5",
        "train.steps=200",
        "eval.every=3",
        "checkpoint={every=10, keep=1, best_metric='logloss', patience=4}",
    )
    result = train(config, "synthetic", tmp_path)

    losses = {
        line["step"]: line["logloss"] for line in figures(tmp_path) if line.get("split") == "eval"
    }
    best = min(losses, key=losses.get)
    assert (result["best_step"], result["best_logloss"]) == (best, losses[best])
    assert result["stopped_early"] and result["steps"] == best + 4 * 3
    assert names_in(tmp_path) == [str(best), str(best + 12)]
    assert load_run(tmp_path, step="best").state.step == best
    (tmp_path / "result.json").unlink()
    assert Workdir(tmp_path).checkpoint("best").name == str(best)
    assert train(config, "synthetic", tmp_path) == result

    # Carrying on without the metric would remove the best checkpoint.
    forgetful = dataclasses.replace(config, checkpoint=tiny("checkpoint.keep=1").checkpoint)
    with pytest.raises(InputError, match=r'checkpoint\.best_metric was "logloss" and is unset'):
        train(forgetful, "synthetic", tmp_path)


def test_the_latest_checkpoint_can_be_the_best_without_a_result(copied):
    folder = Workdir(copied)
    saved = restoring.describe(path := folder.checkpoint())
    logloss = folder.read_metrics(20)[20, "eval"]["logloss"]
    folder.result.write_text("")
    for earlier, expected in (logloss + 0.1, "20"), (logloss - 0.1, "16"):
        progress = dataclasses.replace(saved.progress, best=Best("logloss", 16, earlier, 0, 16))
        run = dataclasses.replace(saved, progress=progress).to_run()
        dataclasses.replace(Manifest.read(path), run=run).write(path)
        assert folder.checkpoint("best").name == expected


def test_an_observer_adds_evaluations_and_stops_the_run(tmp_path):
    class Impatient(Observer):
        scored = ()

        def eval_steps(self, last_step):
            return [2, last_step - 13]

        def on_scores(self, step, logits, labels):
            self.scored += ((step, len(logits), len(labels)),)

        def should_stop(self):
            return len(self.scored) == 3

    observer, config = Impatient(), tiny("eval.max_rows=30")
    result = train(config, "synthetic", tmp_path, observers=[observer], save=False)
    assert observer.scored == ((2, 30, 30), (5, 30, 30), (7, 30, 30))
    assert result == json.loads((tmp_path / "result.json").read_text())
    assert result["steps"] == 7 and result["stopped_early"]
    assert Workdir(tmp_path).steps() == []


def test_best_counts_each_evaluation_once():
    best, metrics = Best("auc"), Metrics(None, 1.0, 0.5, 1.0, 10)
    for step, auc in (1, None), (2, 0.6), (3, 0.7), (4, 0.7), (4, 0.7), (5, 0.1):
        best = best.after(step, vars(metrics) | {"auc": auc})
    assert (best.step, best.value, best.num_since) == (3, 0.7, 2)


def test_settings_that_need_another_say_so(tmp_path):
    with pytest.raises(InputError, match=r"patience needs a checkpoint\.best_metric"):
        tiny("checkpoint.patience=2")
    with pytest.raises(InputError, match=r"in checkpoint\.warm_start"):
        tiny("checkpoint.warm_start_step=2")
    unevaluated = tiny("checkpoint.best_metric=auc", "eval.every=0", "data.synthetic.eval_rows=0")
    with pytest.raises(InputError, match=r"best_metric is set, but no rows .*\.eval_rows"):
        train(unevaluated, "synthetic", tmp_path)
    with pytest.raises(
        InputError, match=r"patience counts evaluations, so it needs an eval\.every"
    ):
        tiny("checkpoint={best_metric='auc', patience=2}", "eval.every=0")
