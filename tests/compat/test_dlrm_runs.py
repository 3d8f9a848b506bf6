import contextlib
import gzip
import io
import json
import re

import numpy as np
import pytest
import sklearn.metrics

import recjax
from recjax.cli.main import run
from recjax.compat.dlrm.flags import parse_flags
from recjax.compat.dlrm.log import DLRMLog
from recjax.compat.dlrm.settings import Epoch
from recjax.tasks.loss import LossConfig
from tests import processes
from tests.compat import peers
from tests.data import samples

TRAINING = r"Finished training it (\d+)/(\d+) of epoch (\d+), (-?\d+\.\d\d) ms/it, loss (\d\.\d{6})"
PERCENT = r"(\d+\.\d{3}) %"
FORK_TRAINING = rf"^{TRAINING}, accuracy {PERCENT}, (\d+) samples, @ [\d :.-]+$"
FORK_TEST = rf"^Testing at - (\d+)/\d+ of epoch 0, loss (\d\.\d{{6}}), accuracy {PERCENT}, best "
TINY = (
    "--arch-embedding-size=5-6-7 --arch-sparse-feature-size=4 --arch-mlp-bot=2-4 "
    "--arch-mlp-top=6-1 --mini-batch-size=4 --data-size=18 --learning-rate=0.5"
)


def dlrm(flags, folder=""):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert run(["dlrm", *peers.arguments(flags, folder)]) == 0
    return output.getvalue()


def find(pattern, text):
    return re.findall(pattern, text, re.MULTILINE)


def result_of(workdir):
    return json.loads((workdir / "result.json").read_text())


@pytest.fixture(scope="module")
def two_epochs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dlrm")
    flags = f"{TINY} --nepochs=2 --print-freq=2 --test-freq=3"
    return flags, folder, dlrm(f"{flags} --save-model=DIR/run", folder)


def test_lines_are_counted_within_each_epoch(two_epochs):
    _, folder, log = two_epochs
    lines = find(f"^{TRAINING}$", log)
    assert [line[:4] for line in lines] == [(j, "5", k, "-1.00") for k in "01" for j in "2345"]
    tests = find(rf"^Testing at - (\d)/5 of epoch (\d),\n accuracy {PERCENT}, best {PERCENT}$", log)
    assert [test[:2] for test in tests] == [(j, k) for k in "01" for j in "35"]
    now, best = np.array([test[2:] for test in tests], float).T
    np.testing.assert_array_equal(best, np.maximum.accumulate(now))
    result = result_of(folder / "run")
    assert float(lines[-1][4]) == pytest.approx(result["train_loss"], abs=1e-6)
    assert now[-1] == pytest.approx(100 * result["accuracy"], abs=1e-3)


def test_the_printed_config_trains_the_same_weights(two_epochs):
    flags, folder, _ = two_epochs
    (folder / "run.toml").write_text(dlrm(f"{flags} --print-config"))
    recjax.train(recjax.load_config(folder / "run.toml"), "synthetic", folder / "again")
    peers.assert_equal_weights(
        *(recjax.export_weights(folder / name, layout="dlrm") for name in ("again", "run"))
    )


@pytest.mark.parametrize("source", ["run", "model.npz"])
def test_a_loaded_model_tests_as_it_did_when_it_was_saved(two_epochs, source, monkeypatch):
    _, folder, _ = two_epochs
    np.savez(folder / "model.npz", **recjax.export_weights(folder / "run", layout="dlrm"))
    seen = []
    monkeypatch.setattr(DLRMLog, "on_eval", lambda _, step, metrics: seen.append(metrics.logloss))
    log = dlrm(f"{TINY} --inference-only --load-model=DIR/{source}", folder)
    assert "Testing for inference only\n accuracy" in log and "Finished" not in log
    assert seen == [result_of(folder / "run")["logloss"]]


def test_a_threshold_stops_the_run(two_epochs):
    log = dlrm(f"{two_epochs[0]} --mlperf-logging --mlperf-acc-threshold=0.01")
    assert log.endswith("MLPerf testing accuracy threshold 0.01 reached, stop training\n")
    assert [line[0] for line in find(TRAINING, log)] == ["2", "3"]


def test_a_line_has_the_mean_over_rows_since_the_one_before(capsys):
    log = DLRMLog(parse_flags(["--print-freq=3"]), Epoch(num_rows=10, batch_size=4), LossConfig())
    log.on_start(None, None, 0, 3)
    log.on_log(2, {"loss": 1.0, "accuracy": 0.0})
    log.on_log(3, {"loss": 6.0, "accuracy": 0.0})
    assert find(TRAINING, capsys.readouterr().out) == [("3", "3", "0", "-1.00", "2.000000")]


def test_mlperf_figures_are_scikit_learns(capsys):
    random, m = np.random.default_rng(0), sklearn.metrics
    labels = random.integers(2, size=200)
    logits = (labels + random.normal(-0.5, 1, 200)).round(1) + 0.05
    DLRMLog(parse_flags(["--mlperf-logging"]), Epoch(1, 1), LossConfig()).on_scores(
        1, logits, labels
    )
    recall, precision, f1, accuracy = (
        score(labels, logits > 0)
        for score in (m.recall_score, m.precision_score, m.f1_score, m.accuracy_score)
    )
    ap, auc = m.average_precision_score(labels, logits), m.roc_auc_score(labels, logits)
    assert capsys.readouterr().out.splitlines()[1] == (
        f"recall {recall:.4f}, precision {precision:.4f}, f1 {f1:.4f}, ap {ap:.4f}, auc {auc:.4f}, "
        f"best auc {auc:.4f}, accuracy {100 * accuracy:.3f} %, best accuracy {100 * accuracy:.3f} %"
    )


@pytest.mark.slow
def test_kaggle_trains_on_six_days_and_tests_on_half_of_the_last(tmp_path, monkeypatch):
    rows, seen = samples.criteo_rows(150), []
    samples.write(tmp_path / "train.txt", rows)
    on_scores = DLRMLog.on_scores
    monkeypatch.setattr(DLRMLog, "on_scores", lambda *a: (seen.append(a[3]), on_scores(*a)))
    log = dlrm(
        "--data-generation=dataset --raw-data-file=DIR/train.txt --arch-mlp-bot=13-2 --use-tpu "
        "--tpu-cores=4 --tpu-model-parallel-group-len=2 --mini-batch-size=10 --print-freq=4 "
        "--test-freq=100 --loss-function=bce --print-time --save-model=DIR/run",
        tmp_path,
    )
    assert log.startswith("No TPU found. Using 4 CPU device(s)")
    lines = find(FORK_TRAINING, log)
    assert [(*line[:2], line[6]) for line in lines] == [("4", "6", "80"), ("6", "6", "40")]
    assert all(float(line[3]) > 0 for line in lines)
    assert seen[0].tolist() == [int(row[0]) for row in rows[129:140]]
    [(_, loss, _)] = find(FORK_TEST, log)
    assert float(loss) == pytest.approx(result_of(tmp_path / "run")["logloss"], abs=2e-6)


@pytest.mark.slow
def test_the_random_tutorial_runs_with_smaller_tables():
    flags = peers.RANDOM_COMMAND.replace("1000000", "1000").replace("batches=1000", "batches=2")
    log = processes.finish(processes.start("dlrm", *flags.split()))
    assert "No TPU found. Using 8 CPU device(s)" in log and "Testing" not in log
    [line] = find(FORK_TRAINING, log)
    assert (line[0], line[1], line[6]) == ("2", "2", "4096") and 1 / 13 < float(line[4]) < 1 / 3


@pytest.mark.slow
def test_the_kaggle_tutorial_scores_as_the_original_does(data_dir, tmp_path):
    raw = gzip.decompress((data_dir / "criteo_kaggle_sample.tsv.gz").read_bytes())
    (tmp_path / "train.txt").write_bytes(raw)
    # Eight simulated devices take several times as long, and differ only in rounding.
    flags = f"{peers.KAGGLE_COMMAND} --tpu-cores=1 --tpu-model-parallel-group-len=1 --drop-last"
    script = (
        "import sys; from recjax.cli.main import run\n"
        "for seed in 123, 124, 125:\n"
        "    assert not run([*sys.argv[1:], f'--numpy-rand-seed={seed}', f'--save-model={seed}'])"
    )
    arguments = peers.arguments(flags, tmp_path)
    process = processes.start("dlrm", *arguments, program=("-c", script), cwd=tmp_path)
    tests, results = find(FORK_TEST, processes.finish(process, timeout=1800)), []
    for seed, (steps, _, accuracy) in zip(("123", "124", "125"), tests, strict=True):
        result = result_of(tmp_path / seed)
        assert (steps, result["eval_rows"]) == ("918", 9796)
        results.append((float(accuracy), result["auc"]))
    # The middles of what facebookresearch/dlrm scored on these rows with three seeds.
    assert np.mean(results, axis=0).tolist() == [
        pytest.approx(75.7, abs=0.4),
        pytest.approx(0.729, abs=0.01),
    ]
