"""The single steps of `recjax launch`, against the stand-in gcloud."""

import json
import shlex
import shutil

import pytest

from recjax.cli import main
from recjax.config.loading import load_config
from tests.launch.cloud import JOB, ROUTES, ZONE, wait_for

TPU_VM = ROUTES["tpu_vm"]
UNTIL_SIGTERM = """
    trap 'echo saved; exit 143' TERM
    echo "hello from $WORKER"; touch "$STAND_IN_CLOUD/up-$WORKER"
    sleep 600 & wait"""


def bring_up(cloud, flags, *job):
    assert cloud.launch("create", *flags) == 0
    assert cloud.launch("install", *flags) == 0
    assert cloud.launch("run", *flags, *(job or JOB)) == 0


def printed(cloud, capsys, *command):
    capsys.readouterr()
    assert cloud.launch(*command) == 0
    return capsys.readouterr().out


def test_only_the_stand_in_can_be_found(cloud):
    assert shutil.which("gcloud") == str(cloud.bin / "gcloud")
    assert not any(map(shutil.which, ("sudo", "apt-get", "pip", "ssh", "curl")))


@pytest.mark.parametrize("route", ROUTES)
def test_every_step_can_be_repeated_by_the_user_and_by_gcloud(cloud, capsys, route):
    flags, num_workers = ROUTES[route], 1 if route == "instance" else 2
    last = num_workers - 1
    cloud.set(ssh_runs=2)
    cloud.program(UNTIL_SIGTERM)
    bring_up(cloud, flags)
    num_creations = len(cloud.calls("create"))
    bring_up(cloud, flags)
    wait_for(lambda: len(list(cloud.root.glob("up-*"))) == num_workers)
    assert len(cloud.calls("create")) == num_creations
    assert len((cloud.root / "installs").read_text()) == num_workers
    assert cloud.num_starts(0) == cloud.num_starts(last) == 1
    assert printed(cloud, capsys, "status", *flags).endswith(f"{last}: running.\n")

    assert cloud.launch("stop", *flags) == cloud.launch("stop", *flags) == 0
    assert f"{last}: stopped" in printed(cloud, capsys, "status", *flags)
    log = printed(cloud, capsys, "logs", *flags, f"--worker={last}")
    assert log.startswith(f"hello from {last}\n") and "saved\n" in log
    assert cloud.launch("logs", *flags, f"--worker={num_workers}") == 2

    assert cloud.launch("delete", *flags) == cloud.launch("delete", *flags) == 0
    assert cloud.resources() == []
    assert "does not exist" in printed(cloud, capsys, "status", *flags)


def test_a_run_that_ended_before_gcloud_repeated_the_command_is_not_started_again(cloud, capsys):
    bring_up(cloud, TPU_VM)
    wait_for(lambda: "0, 1: finished" in printed(cloud, capsys, "status", *TPU_VM))
    (start,) = [call for call in cloud.calls("ssh") if " run " in " ".join(call)]
    again = [arg for arg in start if not arg.startswith("--output-directory")]
    assert cloud.gcloud(*again) == 0
    assert "0, 1: finished" in printed(cloud, capsys, "status", *TPU_VM)
    assert cloud.num_starts() == 1


@pytest.mark.parametrize("route", ["tpu_vm", "group"])
def test_user_text_arrives_as_it_was_typed(cloud, route):
    text = 'it\'s  "my" $(touch hacked) `touch hacked`; touch hacked &\n*\\ ~ größe'
    paths = [f"--data=gs://bucket/{text}", f"--workdir=/mnt/{text}"]
    setting = f"data.label={json.dumps(text)}"
    more = f"--train_flag=--platform={text}"
    bring_up(cloud, ROUTES[route], "--config=demo", f"--set={setting}", *paths, more)
    wait_for(lambda: cloud.num_starts(1))
    command, config, *rest = cloud.arguments(1)
    assert [command, *rest[:3]] == ["train", *paths, f"--platform={text}"]
    uploaded = cloud.root / "machines/ads-w1" / config.removeprefix("--config=")
    assert load_config(uploaded) == load_config("demo", [setting])
    assert not list(cloud.root.rglob("hacked"))


def test_members_of_a_group_are_told_their_peers(cloud):
    bring_up(cloud, ROUTES["group"])
    wait_for(lambda: cloud.num_starts(0) and cloud.num_starts(1))
    with cloud.state() as state:
        coordinator = f"--coordinator={state['address']}:8482"
    for worker in 0, 1:
        expected = [coordinator, "--num_processes=2", f"--process_id={worker}"]
        assert cloud.arguments(worker)[-3:] == expected


def test_a_gcloud_that_has_bulk_mode_is_not_sent_to_the_alpha_track(cloud):
    cloud.set(help="[--target-size-policy-mode=MODE]")
    assert cloud.launch("create", *ROUTES["group"]) == 0
    assert cloud.calls("--target-size-policy-mode=bulk") and not cloud.calls("alpha")


def test_an_interrupted_request_for_a_group_leaves_no_stale_template(cloud):
    cloud.fail("--size=2", "quota exceeded", [1])
    assert "quota exceeded" in cloud.launch("create", *ROUTES["group"])
    assert cloud.launch("create", *ROUTES["group"], "--spot") == 0
    with cloud.state() as state:
        assert state["templates"][f"ads-{ZONE}"]["flags"]["provisioning-model"] == "SPOT"


def test_an_instance_that_is_still_booting_is_tried_again(cloud):
    cloud.fail("compute scp", "connection refused", [1, 2])
    bring_up(cloud, ROUTES["instance"])
    wait_for(cloud.num_starts)


def test_another_run_is_left_alone(cloud, capsys):
    cloud.program(UNTIL_SIGTERM)
    bring_up(cloud, TPU_VM)
    for step in "run", "train":
        assert cloud.launch(step, *TPU_VM, *JOB, "--set=seed=1") == 2
        assert "busy with a run of other code or settings" in capsys.readouterr().err
    assert "0, 1: running" in printed(cloud, capsys, "status", *TPU_VM)


def test_steps_out_of_order_name_the_missing_one(cloud, capsys, tmp_path):
    assert cloud.launch("install", *TPU_VM) == 2
    assert "Run `recjax launch create` first" in capsys.readouterr().err
    assert cloud.launch("create", *TPU_VM) == 0
    assert cloud.launch("run", *TPU_VM, *JOB) == 2
    assert "Run `recjax launch install` first" in capsys.readouterr().err
    assert cloud.launch("install", *TPU_VM) == 0
    cloud.source = shutil.copytree(cloud.source, tmp_path / "edited")
    (cloud.source / "recjax/a.py").write_text("edited = True")
    assert "This version of the code is not installed" in cloud.launch("run", *TPU_VM, *JOB)


@pytest.mark.parametrize(("route", "other"), [("tpu_vm", "v4-8"), ("group", "tpu7x-32")])
def test_a_namesake_of_another_type_is_neither_used_nor_deleted(cloud, capsys, route, other):
    assert cloud.launch("create", *ROUTES[route]) == 0
    for step in "create", "delete":
        assert cloud.launch(step, f"--target={other}") == 2
        assert f"not a {other}" in capsys.readouterr().err
    assert not cloud.calls("delete")


def test_a_failed_look_up_is_not_taken_for_an_absent_slice(cloud):
    cloud.fail("list", "your credentials have expired", [1, 2])
    for step in "create", "delete":
        assert "your credentials have expired" in cloud.launch(step, *TPU_VM)
    assert cloud.calls() == cloud.calls("list")


def test_a_dry_run_prints_what_a_real_one_runs_and_runs_nothing(cloud, capsys):
    flags = *TPU_VM, *JOB, "--spot", "--project=my project", "--create_flag=--network=a b"
    lines = printed(cloud, capsys, "train", *flags, "--dry_run").splitlines()
    assert cloud.calls() == []
    assert cloud.launch("train", *flags) == 0
    shown = [shlex.split(line)[1:] for line in lines]
    assert {tuple(call[:4]) for call in shown} == {tuple(call[:4]) for call in cloud.calls()}
    (create,) = cloud.calls("create")
    assert create in shown
    assert {"--spot", "--project=my project", "--network=a b"} <= set(create)


@pytest.mark.parametrize("step", ["train", "create"])
def test_a_model_that_does_not_fit_creates_nothing(cloud, capsys, step):
    flags = "--config=dlrm_dcnv2_mlperf", "--data=synthetic", "--workdir=gs://bucket/run"
    assert cloud.launch(step, "--target=v5e-4", *flags) == 2
    message = capsys.readouterr().err
    assert "does not fit on v5e-4" in message and "The smallest slice that fits is v5e-" in message
    assert cloud.calls() == []


@pytest.mark.parametrize("minutes", [0, 10])
def test_spot_capacity_without_checkpoints_draws_a_warning(cloud, capsys, minutes):
    flags = *TPU_VM, *JOB, "--spot", f"--set=checkpoint.every_minutes={minutes}", "--dry_run"
    assert cloud.launch("train", *flags) == 0
    assert ("may lose the whole run" in capsys.readouterr().err) == (minutes == 0)


def test_sizes_that_come_from_the_data_are_reported_as_unchecked(cloud, capsys):
    flags = *TPU_VM, "--config=criteo_small_dlrm", "--workdir=gs://bucket/run", "--dry_run"
    assert cloud.launch("train", *flags, "--data=gs://bucket/day_0") == 0
    assert "Cannot check that the model fits v4-16" in capsys.readouterr().err
    assert cloud.launch("train", *flags, "--data=synthetic") == 2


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
        ("--set=checkpoint.warm_start=runs/old", "checkpoint.warm_start is 'runs/old', but"),
        ("--set=data.eval_data=/home/test.tsv --data=gs://b/d", "cannot see this machine's"),
        ("--source=/nowhere", "is not a checkout of recjax"),
    ],
)
def test_mistakes_are_caught_before_anything_is_created(cloud, capsys, flag, message):
    assert cloud.launch("train", *TPU_VM, *JOB, *flag.split()) == 2
    assert message in capsys.readouterr().err
    assert cloud.calls() == []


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
