"""What `recjax launch train` does when things go wrong. Shell scripts stand for the training."""

import pytest

from recjax.launch import supervisor
from tests.launch.cloud import JOB, ROUTES, ZONE

TPU_VM = ROUTES["tpu_vm"]
TRAIN = "train", *TPU_VM, *JOB


def first_attempt(action, last_worker=1):
    """Returns a program whose first attempt does `action` once all workers have started."""
    return f"""
        if ((ATTEMPT > 1)); then echo resumed; exit 0; fi
        until [[ -e $HOME/.recjax/run/token && -e $STAND_IN_CLOUD/starts-0 ]]; do sleep 0.02; done
        if ((WORKER == {last_worker})); then {action}; fi
        sleep 600"""


PREEMPT = "setsid gcloud stand-in-preempt ads"


@pytest.mark.parametrize("route", ROUTES)
def test_a_preempted_slice_is_created_again_and_deleted_at_the_end(cloud, capsys, route):
    cloud.program(first_attempt(PREEMPT, last_worker=int(route != "instance")))
    assert cloud.launch("train", *ROUTES[route], *JOB, "--spot") == 0
    assert capsys.readouterr().out == "resumed\n"
    assert len(cloud.calls("create", "ads")) == cloud.num_starts() == 2
    assert cloud.resources() == []


def test_a_preemption_during_the_install_and_a_lack_of_capacity_are_waited_out(cloud):
    cloud.on_install(f"[[ -e $STAND_IN_CLOUD/hit ]] || {{ touch $STAND_IN_CLOUD/hit; {PREEMPT}; }}")
    cloud.fail("tpu-vm create", "no more capacity in the zone", [2, 3])
    assert cloud.launch(*TRAIN) == 0
    assert len(cloud.calls("create")) == 4 and cloud.num_starts() == 1


@pytest.mark.parametrize("action", ["exit 143", "exit 3", "exit 1", "kill -KILL 0"])
def test_when_one_host_ends_all_start_again_on_the_same_slice(cloud, action):
    cloud.program(first_attempt(action))
    assert cloud.launch(*TRAIN) == 0
    assert cloud.num_starts(0) == cloud.num_starts(1) == 2
    assert len(cloud.calls("create")) == 1


def test_a_mistake_is_shown_and_not_tried_again(cloud, capsys):
    cloud.program('((WORKER == 0)) && sleep 600; echo "recjax: no such column"; exit 2')
    assert cloud.launch(*TRAIN) == 2
    assert "The log of worker 1 ends:\n  recjax: no such column" in capsys.readouterr().err
    assert cloud.num_starts(1) == 1 and cloud.resources() == []


def test_two_crashes_in_a_row_end_the_launch(cloud):
    cloud.program("echo Segmentation fault; exit 139")
    assert "Segmentation fault" in cloud.launch(*TRAIN)
    assert cloud.num_starts() == 2 and cloud.resources() == []


def test_restarts_are_limited(cloud):
    cloud.program("exit 143")
    assert "Gave up after 2 restart(s)" in cloud.launch(*TRAIN, "--max_restarts=2")
    assert cloud.num_starts() == 3 and cloud.resources() == []


def test_a_failed_install_shows_its_output_and_leaves_nothing_billed(cloud):
    cloud.on_install("((WORKER == 0)) || { echo no solution found >&2; exit 1; }")
    message = cloud.launch(*TRAIN)
    assert "failed on 1 of the 2 worker(s)" in message and "no solution found" in message
    assert cloud.num_starts() == 0 and cloud.resources() == []


def test_a_refused_request_is_reported_and_removed(cloud):
    cloud.set(queue_outcome={"state": "FAILED", "failedData": {"error": {"message": "no quota"}}})
    assert "FAILED (no quota)" in cloud.launch("train", *ROUTES["queued"], *JOB)
    assert len(cloud.calls("create")) == 1 and cloud.resources() == []


def test_the_log_is_copied_once_through_an_outage(cloud, capsys):
    cloud.program("""
        for line in 1 2 3; do echo "line $line"; sleep 0.3; done""")
    cloud.fail(" log ", "network is unreachable", [2, 3])
    assert cloud.launch(*TRAIN) == 0
    assert capsys.readouterr().out == "line 1\nline 2\nline 3\n"
    assert cloud.num_starts() == 1


def test_the_log_comes_from_whichever_worker_reports_progress(cloud, capsys):
    cloud.program('((WORKER == 0)) || echo "step 1 of 1"')
    assert cloud.launch(*TRAIN, "--keep") == cloud.launch("logs", *TPU_VM) == 0
    assert capsys.readouterr().out == "step 1 of 1\n" * 2


def test_a_run_outlives_the_launcher_and_the_same_command_carries_on(cloud, capsys, monkeypatch):
    monkeypatch.setattr(supervisor, "_MAX_POLLS_WITHOUT_NEWS", 2)
    cloud.program("until [[ -e $STAND_IN_CLOUD/go ]]; do sleep 0.05; done; echo done")
    cloud.fail(" log ", "network is unreachable", [1, 2])
    assert "Lost contact" in cloud.launch(*TRAIN)
    assert (
        f"recjax launch delete --name=ads --zone={ZONE} --target=v4-16" in capsys.readouterr().err
    )

    follow = supervisor._follow
    monkeypatch.setattr(supervisor, "_follow", lambda *a: (cloud.root / "go").touch() or follow(*a))
    assert cloud.launch(*TRAIN) == 0
    assert capsys.readouterr().out == "done\n"
    assert cloud.num_starts() == 1 and cloud.resources() == []


@pytest.mark.parametrize("is_new", [True, False])
def test_without_ssh_only_a_new_slice_is_deleted(cloud, is_new):
    cloud.program("sleep 600")
    if not is_new:
        for step in "create", "install", "run":
            assert cloud.launch(step, *TPU_VM, *JOB) == 0
    for verb in "ssh", "scp":
        cloud.fail(f"tpu-vm {verb}", "SSH Key is not present in the SSH agent", [1, 2])
    assert "SSH agent" in cloud.launch(*TRAIN)
    assert cloud.resources() == ([] if is_new else ["nodes/ads"])


@pytest.mark.parametrize(("cause", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 2)])
def test_a_launcher_that_is_cut_off_leaves_the_run_going_and_says_so(
    cloud, capsys, monkeypatch, cause, status
):
    def interrupt(*_):
        raise cause

    monkeypatch.setattr(supervisor, "_judge", interrupt)
    cloud.program("sleep 600")
    assert cloud.launch(*TRAIN) == status
    assert "It is billed until you run: recjax launch delete" in capsys.readouterr().err
    assert cloud.launch("status", *TPU_VM) == 0
    assert "0, 1: running" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("action", "message", "left"),
    [
        ("bash recjax-worker.sh 1 stop", "Someone stopped the run", ["nodes/ads"]),
        ("gcloud compute tpus tpu-vm delete ads", "Someone took ads", []),
    ],
)
def test_what_a_user_stops_or_deletes_does_not_come_back(cloud, action, message, left):
    cloud.program(first_attempt(f"setsid {action} 8>&-"))
    assert message in cloud.launch(*TRAIN)
    assert len(cloud.calls("create")) == cloud.num_starts() == 1
    assert cloud.resources() == left


def test_keep(cloud, capsys):
    assert cloud.launch(*TRAIN, "--keep") == 0
    assert "It is billed until" in capsys.readouterr().err
    assert cloud.resources() == ["nodes/ads"]


def test_a_slice_that_someone_else_made_is_used_but_never_deleted(cloud, capsys):
    cloud.gcloud("compute", "tpus", "tpu-vm", "create", "ads", "--accelerator-type=v4-16")
    assert cloud.launch(*TRAIN) == 0
    cloud.preempt()
    assert cloud.launch(*TRAIN) == 2
    assert "recjax did not create it" in capsys.readouterr().err
    assert cloud.num_starts() == 1 and not cloud.calls("delete")
