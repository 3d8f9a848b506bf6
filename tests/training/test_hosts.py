"""Two real processes of two devices each, on loopback."""

import json
import signal
import time
from unittest import mock

import numpy as np
import pytest

import recjax
from recjax.sharding import hosts
from recjax.training import stall
from recjax.training.resume.trained_run import load_run
from tests import processes

# Neither the hosts nor the devices divide a batch, and the 21st batch is short.
SETTINGS = [
    "train.batch_size=5601",
    "eval.batch_size=5001",
    "optimizer={kind='adagrad', learning_rate=0.05, initial_accumulator=0.1}",
    "embeddings.optimizer=none",
    "schedule.decay_steps=0",
    "model.top=[16, 1]",
    "sharding.strategy=uniform",
]
ENDLESS = "train", "--config=demo", "--set=train.steps=10000000", "--set=eval.every=0"


@pytest.mark.slow
def test_two_hosts_equal_one_on_the_criteo_sample(data_dir, tmp_path):
    data = data_dir / "criteo_kaggle_sample.tsv.gz"
    flags = "--config=criteo_small_dlrm", f"--data={data}", *(f"--set={s}" for s in SETTINGS)
    with processes.hosts("train", *flags, f"--workdir={tmp_path}/two") as both:
        first, second = map(processes.finish, both)
    assert "AUC" in first and "AUC" not in second
    config = recjax.load_config("criteo_small_dlrm", SETTINGS)
    expected = recjax.train(config, data, tmp_path / "one")

    result = json.loads((tmp_path / "two/result.json").read_text())
    assert (result["steps"], result["eval_rows"]) == (21, 19_591)
    for key in ("train_loss", "auc", "logloss"):
        assert result[key] == pytest.approx(expected[key], abs=1e-5)
    one, two = (load_run(tmp_path / name).state.embed for name in ("one", "two"))
    for table in ("C1", "C3", "C26"):
        np.testing.assert_allclose(two.read_rows(table), one.read_rows(table), atol=1e-5, rtol=0)


def wait_for_training(workdir, both):
    metrics = workdir / "metrics.jsonl"
    while not (metrics.exists() and metrics.read_text()):
        assert all(process.poll() is None for process in both)
        time.sleep(0.1)


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 1])
def test_killing_one_host_ends_the_other_with_an_error(victim, tmp_path):
    with processes.hosts(*ENDLESS, f"--workdir={tmp_path}") as both:
        wait_for_training(tmp_path, both)
        both[victim].kill()
        both[1 - victim].communicate(timeout=600)
        assert both[1 - victim].returncode != 0
    assert not (tmp_path / "result.json").exists()


@pytest.mark.slow
def test_a_stalled_host_ends_the_other(tmp_path):
    program = """
import sys, recjax.cli.main
from recjax.training import stall
# Only once training runs, since compiling may take longer on a busy machine.
tick, ticks = stall.StallWatch.tick, iter(range(10**9))
def tick_and_hurry(watch):
    watch._timeout_s = 5 if next(ticks) > 200 else 900
    tick(watch)
stall.StallWatch.tick = tick_and_hurry
recjax.cli.main.main()
"""
    flags = *ENDLESS, "--set=train.log_every=300", f"--workdir={tmp_path}"
    with processes.hosts(*flags, program=("-c", program)) as both:
        wait_for_training(tmp_path, both)
        both[1].send_signal(signal.SIGSTOP)
        assert "a host has stalled" in processes.finish(both[0], stall.STALL_STATUS)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("127.0.0.1:1", 2, None), "together"),
        (("127.0.0.1", 2, 0), "HOST:PORT"),
        (("127.0.0.1:1", 2, 2), "from 0 to 1"),
    ],
)
def test_wrong_flags_are_refused(arguments, message):
    with pytest.raises(recjax.InputError, match=message):
        hosts.join_hosts(*arguments)


@pytest.mark.parametrize(
    ("variables", "joins"),
    [
        ({}, False),
        ({"SLURM_STEP_NUM_TASKS": "1"}, False),
        ({"SLURM_STEP_NUM_TASKS": "4"}, True),
        ({"TPU_ML_PLATFORM": "JAX"}, True),
        ({"TPU_ML_PLATFORM": "JAX", "TPU_SKIP_MDS_QUERY": "1"}, False),
    ],
)
def test_pods_and_slurm_jobs_are_recognised(variables, joins, monkeypatch):
    monkeypatch.setattr(hosts, "os", mock.Mock(environ=variables))
    monkeypatch.setattr(hosts, "jax", mock.Mock(config=mock.Mock(jax_platforms=None)))
    hosts.join_hosts()
    assert hosts.jax.distributed.initialize.call_count == joins
