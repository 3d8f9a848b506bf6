"""The steps of `recjax launch` through the installed gcloud. Shell scripts stand for training."""

import json
import shlex

import pytest

from recjax.config.loading import load_config
from recjax.launch.gcloud import Gcloud
from tests.launch.api import ZONE, Refusal
from tests.launch.cloud import JOB, ROUTES, wait_for

pytestmark = [pytest.mark.real_gcloud, pytest.mark.slow]

TPU_VM = ROUTES["tpu_vm"]
UNTIL_SIGTERM = """
    trap 'echo saved; exit 143' TERM
    echo "hello from $WORKER"; touch "$STAND_IN_CLOUD/up-$WORKER"
    sleep 600 & wait"""


@pytest.fixture
def calls(monkeypatch):
    """The arguments of each gcloud command so far."""
    calls, call = [], Gcloud.call
    monkeypatch.setattr(Gcloud, "call", lambda self, *args: calls.append(args) or call(self, *args))
    return calls


@pytest.mark.parametrize("route", ["queued", "group"])
def test_every_step_arrives_as_typed_and_can_be_repeated(api, machines, launch, capsys, route):
    text = 'it\'s  "my" $(touch hacked) `touch hacked`; touch hacked &\n*\\ ~ größe {0}'
    setting = f"data.label={json.dumps(text)}"
    typed = [f"--data=gs://bucket/{text}", f"--workdir=/mnt/{text}", f"--platform={text}"]
    flags = *ROUTES[route], "--config=demo", f"--set={setting}", *typed[:2]
    flags += f"--train_flag={typed[2]}", "--coordinator_port=9000"

    def printed(step, *more):
        capsys.readouterr()
        assert launch(step, *flags, *more) == 0
        return capsys.readouterr().out

    (machines.root / "flaky-ssh").touch()
    machines.program(train=UNTIL_SIGTERM)
    for step in "create", "create", "install", "run", "run":
        printed(step)
    wait_for(lambda: len(list(machines.root.glob("up-*"))) == 2)
    assert [name for _, _, name in api.changes].count("ads") == 1
    assert len((machines.root / "installs").read_text().splitlines()) == 2
    for worker, home in enumerate(machines.homes()):
        assert machines.num_starts(worker) == 1
        *hosts, config, workdir, platform, data = machines.arguments(worker)
        assert hosts == [
            f"--process_id={worker}",
            "--coordinator=127.0.1.1:9000",
            "--num_processes=2",
        ]
        assert [data, workdir, platform] == typed
        uploaded = home / config.removeprefix("--config=")
        assert load_config(uploaded) == load_config("demo", [setting])
    assert not list(machines.root.rglob("hacked"))

    printed("stop")
    assert "Workers 0, 1: stopped" in printed("status")
    log = printed("logs", "--worker=1")
    assert log.startswith("hello from 1\n") and "saved\n" in log
    assert launch("logs", *flags, "--worker=2") == 2

    assert printed("delete") == printed("delete") == ""
    assert api.resources() == []


def test_a_dry_run_prints_what_a_real_one_runs(api, launch, capsys, calls):
    flags = *TPU_VM, *JOB, "--spot", "--create_flag=--network=ml", "--connect_flag=--internal-ip"
    assert launch("train", *flags, "--dry_run") == 0
    shown = [tuple(shlex.split(line)[1:-1]) for line in capsys.readouterr().out.splitlines()]
    assert api.changes == []
    calls.clear()
    assert launch("train", *flags, "--keep") == 0
    node = api.items["nodes"]["ads"]
    assert node["schedulingConfig"]["spot"] and node["networkConfig"]["network"] == "ml"
    assert (node["acceleratorType"], node["runtimeVersion"]) == ("v4-16", "tpu-ubuntu2204-base")
    assert launch("delete", *flags) == 0
    assert {call[:4] for call in shown} == {call[:4] for call in calls}
    assert next(call for call in calls if "create" in call) in shown


def test_workers_on_two_networks_are_counted_once(api, machines, launch, capsys):
    assert launch("create", *TPU_VM) == 0
    node = api.items["nodes"]["ads"]
    first, second = node["networkEndpoints"]
    node["networkConfigs"] = [{"network": "a"}, {"network": "b"}]
    node["networkEndpoints"] = [
        first,
        {"ipAddress": "127.0.3.1"},
        second,
        {"ipAddress": "127.0.3.2"},
    ]
    assert launch("status", *TPU_VM) == 0
    assert capsys.readouterr().out.endswith("Workers 0, 1: recjax is not installed.\n")
    # gcloud tries a silent worker ten times, and the launcher then asks for that one alone.
    machines.homes()[1].rename(machines.root / "unplugged")
    assert launch("status", *TPU_VM) == 0
    assert capsys.readouterr().out.endswith("not installed. Worker 1: does not answer.\n")


@pytest.mark.parametrize("route", ["tpu_vm", "instance", "group"])
def test_a_preempted_slice_is_replaced(api, launch, capsys, route):
    assert launch("create", *ROUTES[route], "--spot") == 0
    api.preempt()
    assert launch("create", *ROUTES[route], "--spot") == 0
    changes = [change for change, _, name in api.changes if name == "ads"]
    assert changes == ["create", "delete", "create"]


def test_a_refused_group_leaves_no_stale_template(api, launch):
    def refuse(request):
        if request.method == "POST" and request.path.endswith("instanceGroupManagers"):
            api.before = lambda request: None
            api.items["instanceTemplates"][f"ads-{ZONE}"]["properties"] = {}
            raise Refusal(403, "quota exceeded")

    api.before = refuse
    assert launch("create", *ROUTES["group"], "--spot") == 0
    assert api.items["instances"]["ads-w0"]["scheduling"]["provisioningModel"] == "SPOT"
    assert launch("delete", "--target=tpu7x-32") == 2  # A namesake of another type.
    assert api.items["instanceGroupManagers"]


def test_a_failed_request_is_reported_and_removed(api, launch):
    api.queue_outcome = {"state": "FAILED", "failedData": {"error": {"message": "no quota"}}}
    assert "FAILED (no quota)" in launch("train", *ROUTES["queued"], *JOB)
    assert [change for change, _, _ in api.changes] == ["create", "delete"]


def test_a_namesake_of_another_type_is_neither_used_nor_deleted(api, launch, capsys):
    api.create("nodes", "ads", {"acceleratorType": "v4-8"})
    for step in "create", "delete":
        assert launch(step, *TPU_VM) == 2
        assert "is a v4-8, not a v4-16" in capsys.readouterr().err
    assert len(api.changes) == 1
