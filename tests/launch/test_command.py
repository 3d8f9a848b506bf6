"""What `recjax launch` checks and prints before it needs gcloud. There is none on PATH here."""

import shlex

import pytest

from recjax.cli import main
from recjax.cli.commands.launch import STEPS
from tests.launch.api import ZONE
from tests.launch.cloud import JOB, ROUTES

TPU_VM = ROUTES["tpu_vm"]


@pytest.mark.parametrize("route", ROUTES)
def test_every_step_has_a_dry_run(launch, capsys, route):
    for step in STEPS:
        assert launch(step, *ROUTES[route], *JOB, "--project=my project", "--dry_run") == 0
        commands = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
        assert {(words[0], words[-1]) for words in commands} == {("gcloud", "--project=my project")}


@pytest.mark.parametrize(
    ("target", "num_workers"), [("v3-8", 1), ("v5e-8", 1), ("v6e-16", 4), ("tpu7x-8", 1)]
)
def test_a_dry_run_shows_the_host_flags(launch, capsys, target, num_workers):
    assert launch("run", f"--target={target}", *JOB, "--dry_run") == 0
    assert f":8476 --num_processes={num_workers} " in capsys.readouterr().out


@pytest.mark.parametrize("step", ["train", "create"])
def test_a_model_that_does_not_fit_creates_nothing(launch, capsys, step):
    flags = "--config=dlrm_dcnv2_mlperf", "--data=synthetic", "--workdir=gs://bucket/run"
    assert launch(step, "--target=v5e-4", *flags) == 2
    message = capsys.readouterr().err
    assert "does not fit on v5e-4" in message and "The smallest slice that fits is v5e-" in message


@pytest.mark.parametrize("minutes", [0, 10])
def test_spot_capacity_without_checkpoints_draws_a_warning(launch, capsys, minutes):
    flags = *TPU_VM, *JOB, "--spot", f"--set=checkpoint.every_minutes={minutes}", "--dry_run"
    assert launch("train", *flags) == 0
    assert ("may lose the whole run" in capsys.readouterr().err) == (minutes == 0)


def test_sizes_that_come_from_the_data_are_reported_as_unchecked(launch, capsys):
    flags = *TPU_VM, "--config=criteo_small_dlrm", "--workdir=gs://bucket/run", "--dry_run"
    assert launch("train", *flags, "--data=gs://bucket/day_0") == 0
    assert "Cannot check that the model fits v4-16" in capsys.readouterr().err
    assert launch("train", *flags, "--data=synthetic") == 2


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--name=My_TPU", "small letters, digits and hyphens"),
        ("--zone=us-east5", "Name a zone"),
        ("--target=v5e-12", "Unknown slice"),
        ("--target=gpu-8", "TPU slices only"),
        ("--target=tpu7x-16 --queued", "has no tpu7x"),
        ("--workdir=runs/a", "lost with the slice"),
        ("--workdir=/mnt/../tmp/a", "lost with the slice"),
        ("--data=day_0.tsv", "cannot see this machine's files"),
        ("--config=dlrm_kaggle", "Name the data"),
        ("--set=train.stepz=1", "unknown key train.stepz"),
        ("--create_flag=network", "looks like --name=value"),
        ("--train_flag=--workdir=/tmp", "does not have itself"),
        ("--train_flag=--stall_timout=9", "Did you mean: stall_timeout"),
        ("--train_flag=--stall_timeout=soon", "--stall_timeout=soon"),
        ("--train_flag=--continue_from=runs/old", "--continue_from is 'runs/old', but"),
        ("--set=checkpoint.warm_start=runs/old", "checkpoint.warm_start is 'runs/old', but"),
        ("--set=data.eval_data=/home/test.tsv --data=gs://b/d", "cannot see this machine's"),
        ("--coordinator_port=0", "not an integer in the range"),
        ("--package=/nowhere", "--package takes a folder"),
        ("--source=/nowhere", "is not a checkout of recjax"),
    ],
)
def test_mistakes_are_caught_before_anything_is_created(launch, capsys, flag, message):
    assert launch("train", *TPU_VM, *JOB, *flag.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("argv", "message"),
    [
        ([], "Name the step first"),
        (["statsu"], "Did you mean 'status'?"),
        (["status"], "--name is required"),
        (["status", "--name=ads", f"--zone={ZONE}", *TPU_VM], "gcloud is not on PATH"),
    ],
)
def test_an_incomplete_command_or_machine(capsys, argv, message):
    assert main.run(["launch", *argv]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("section", ["model", "task"])
def test_a_class_that_the_workers_would_lack_is_refused(
    launch, capsys, monkeypatch, pytestconfig, section
):
    monkeypatch.chdir(pytestconfig.rootpath / "examples")
    assert launch("train", *TPU_VM, *JOB, f"--config=own_{section}.toml") == 2
    assert f"the workers would not get own_{section}.py" in capsys.readouterr().err


def test_a_missing_class_is_refused_though_the_fit_is_unknown(launch, capsys, pytestconfig):
    flags = "--config=criteo_small_dlrm", "--data=gs://bucket/day_0", "--workdir=gs://bucket/run"
    own = f"--package={pytestconfig.rootpath / 'examples'}", "--set=task.kind=own_task:Pairwize"
    assert launch("train", *TPU_VM, *flags, *own) == 2
    assert "Did you mean 'Pairwise'?" in capsys.readouterr().err
