"""Real training on two stand-in workers, through a preemption."""

import concurrent.futures
import json

import pytest

from recjax.config.loading import load_config
from recjax.training.loop import train
from tests.launch.cloud import JOB, REAL_TRAINING, ROUTES, wait_for
from tests.training.report.pages import Page

SETTINGS = (
    "train.steps=600",
    "train.batch_size=64",
    "checkpoint.every=200",
    "eval.every=0",
    "data.synthetic.eval_rows=4096",
    "embeddings.kernel=xla",
)


@pytest.fixture(scope="module")
def uninterrupted(tmp_path_factory):
    return train(load_config("demo", SETTINGS), "synthetic", tmp_path_factory.mktemp("run"))


@pytest.mark.slow
@pytest.mark.parametrize("route", ["tpu_vm", "group"])
def test_a_launch_trains_is_preempted_and_finishes(cloud, checkout, capsys, uninterrupted, route):
    cloud.source = checkout
    cloud.program(REAL_TRAINING)
    workdir = cloud.root / "bucket" / "run"
    flags = *ROUTES[route], *JOB, *(f"--set={setting}" for setting in SETTINGS)
    options = "--spot", "--poll_interval=2", "--max_restarts=1"
    with concurrent.futures.ThreadPoolExecutor() as pool:
        launch = pool.submit(cloud.launch, "train", *flags, *options)
        try:
            wait_for(lambda: (workdir / "checkpoints" / "200").exists() or launch.done())
            assert not launch.done(), launch.result()
            cloud.preempt()
            assert not (workdir / "result.json").exists()
            assert launch.result(timeout=600) == 0
        finally:
            if not launch.done():  # A launcher leaves when its slice is gone.
                cloud.set(nodes={}, groups={})

    assert "Resuming from step" in capsys.readouterr().out
    assert len(cloud.calls("create", "ads")) == cloud.num_starts(0) == cloud.num_starts(1) == 2
    assert cloud.resources() == []
    result = json.loads((workdir / "result.json").read_text())
    assert result["steps"] == 600
    assert result["auc"] == pytest.approx(uninterrupted["auc"], abs=0.002)
    assert result["logloss"] == pytest.approx(uninterrupted["logloss"], abs=0.002)
    steps = Page((workdir / "report.html").read_text()).line("Loss", "train")[:, 0]
    assert steps.round(-1).tolist() == [100, 200, 300, 400, 500, 600]
    print(f"AUC {result['auc']:.6f}, and {uninterrupted['auc']:.6f} without a preemption")
