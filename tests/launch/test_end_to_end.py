"""Real training on stand-in workers, through the installed gcloud."""

import concurrent.futures
import json

import pytest

from recjax.cli import main
from recjax.config.loading import load_config
from recjax.launch.supervisor import furthest_step
from recjax.training.loop import train
from tests.launch.cloud import ROUTES, wait_for
from tests.launch.machines import REAL_RECJAX

pytestmark = [pytest.mark.real_gcloud, pytest.mark.slow]

SETTINGS = (
    "train.steps=120",
    "train.batch_size=64",
    "checkpoint.every=40",
    "embeddings.kernel=xla",
)
CRITEO = ("--config=criteo_small_dlrm", *(f"--set={setting}" for setting in SETTINGS))


@pytest.fixture(scope="module")
def criteo(data_dir, tmp_path_factory):
    """The sample, preprocessed once."""
    folder = tmp_path_factory.mktemp("bucket") / "criteo"
    source = data_dir / "criteo_kaggle_sample.tsv.gz"
    assert main.run(["preprocess", *CRITEO, f"--data={source}", f"--output={folder}"]) == 0
    return folder


@pytest.fixture(scope="module")
def in_one_process(criteo, tmp_path_factory):
    return train(load_config("criteo_small_dlrm", SETTINGS), criteo, tmp_path_factory.mktemp("run"))


@pytest.fixture
def workdir(machines):
    return machines.root / "bucket" / "run"


@pytest.fixture
def launch_train(api, machines, launch, checkout, workdir):
    """A function that launches a run with the real `recjax train`, and returns `result.json`."""
    machines.program(train=REAL_RECJAX)
    workdir.parent.mkdir()

    def launch_train(*flags):
        paths = f"--source={checkout}", "--workdir=gs://bucket/run"
        options = "--poll_interval=3", "--max_restarts=1", "--train_flag=--cpu_devices=1"
        assert launch("train", *paths, *options, *flags) == 0
        assert api.resources() == []
        return json.loads((workdir / "result.json").read_text())

    return launch_train


@pytest.fixture
def train_criteo(launch_train, workdir, criteo, in_one_process):
    """A function that launches a run on the sample, and compares it with one process's."""
    (workdir.parent / "criteo").symlink_to(criteo)

    def train_criteo(*flags):
        result = launch_train(*CRITEO, "--data=gs://bucket/criteo", *flags)
        for key in "steps", "auc", "logloss":
            assert result[key] == pytest.approx(in_one_process[key], abs=0.002)

    return train_criteo


@pytest.mark.parametrize("route", ["tpu_vm", "group"])
def test_on_demand(machines, train_criteo, capsys, route):
    if route == "tpu_vm":
        machines.program(doctor=REAL_RECJAX)
    train_criteo(*ROUTES[route])
    assert machines.num_starts(1, "doctor") == machines.num_starts(1) == 1
    log = capsys.readouterr().out
    assert ("All is well." in log) == (route == "tpu_vm")
    assert furthest_step(log.encode()) == 120


def test_queued_spot_with_a_preemption(api, machines, train_criteo, workdir, capsys):
    with concurrent.futures.ThreadPoolExecutor() as pool:
        launch = pool.submit(train_criteo, *ROUTES["queued"], "--spot")
        try:
            wait_for(lambda: (workdir / "checkpoints" / "40").exists() or launch.done())
            assert not launch.done(), launch.result()
            api.preempt()
            assert not (workdir / "result.json").exists()
            launch.result(timeout=600)
        finally:
            for items in api.items.values():  # A launcher leaves when its slice is gone.
                items.clear()
            machines.power_off()
    assert "Resuming from step" in capsys.readouterr().out
    assert [change for change, _, _ in api.changes] == ["create", "delete"] * 2
    assert machines.num_starts(0) == machines.num_starts(1) == 2


def test_a_users_own_model(launch_train, pytestconfig):
    folder = pytestconfig.rootpath / "examples"
    flags = f"--package={folder}", f"--config={folder}/own_model.toml", *ROUTES["instance"]
    small = "data.synthetic.eval_rows=2000", "train.steps=200", "embeddings.kernel=xla"
    result = launch_train(*flags, *(f"--set={setting}" for setting in small))
    assert result["steps"] == 200 and result["auc"] > 0.65
