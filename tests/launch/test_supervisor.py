"""What `recjax launch train` decides when things go wrong.

Shell scripts stand for the training, and the slice is one that needs no gcloud.
"""

import shutil
import subprocess

import pytest

from recjax.launch import slices, supervisor, tpu_api
from recjax.launch.gcloud import Gcloud, GcloudError
from recjax.launch.slices import MARK, Found, Slice
from tests.launch.api import ZONE
from tests.launch.cloud import JOB, wait_for

READY, PREEMPTED = Found("ready", "READY", MARK), Found("lost", "PREEMPTED", MARK)


class LocalSlice(Slice):
    """Two stand-in machines. A program that touches `preempt` or `delete` has that done to it."""

    def __init__(self, machines):
        self.machines, self.found, self.changes = machines, None, []
        self.failures = {"find": [], "request": [], "read": []}  # Whether each next call fails.

    def __call__(self, spec, gcloud):
        super().__init__(spec, gcloud, 2)
        return self

    def find(self):
        self._meet_fate("find")
        return self.found

    def request(self):
        self._meet_fate("request")
        self.found = READY
        self.changes.append("create")
        for worker in 0, 1:
            self.machines.boot(worker)

    def delete(self):
        self.machines.power_off()
        self.changes += ["delete"] * bool(self.found)
        self.found = None

    def upload(self, files):
        for home in self.machines.homes():
            for file in files:
                shutil.copy(file, home)

    def read(self, worker, command):
        self._meet_fate("read")
        return self._ssh([worker], command)[worker].stdout

    def _ssh_to(self, worker):
        hosts = [home.name for home in self.machines.homes()] or ["gone", "gone"]
        return ["ssh", hosts[worker], "--"]

    def _ssh(self, workers, command):
        self._meet_fate("ssh")
        commands = {w: [*self._ssh_to(w), f"worker={w}; {command}"] for w in workers}
        return {w: subprocess.run(args, capture_output=True) for w, args in commands.items()}

    def _meet_fate(self, call):
        for name, found in ("preempt", PREEMPTED), ("delete", None):
            if (file := self.machines.root / name).exists():
                file.unlink()
                self.machines.power_off()
                self.found = found
        if self.failures.get(call) and self.failures[call].pop(0):
            raise GcloudError(f"{call} failed")


@pytest.fixture
def slice_(machines, monkeypatch):
    monkeypatch.setattr(tpu_api, "TpuVmSlice", slice_ := LocalSlice(machines))
    return slice_


@pytest.fixture
def step(slice_, launch):
    return lambda name, *flags: launch(name, "--target=v4-16", *JOB, "--poll_interval=0.01", *flags)


def attempts(*actions):
    """Returns a program whose worker 1 does the nth action in attempt n, once all have started."""
    cases = "".join(f"{n}) {action};; " for n, action in enumerate(actions, 1))
    return f"""
        if ((ATTEMPT > {len(actions)})); then echo resumed; exit 0; fi
        until [[ -e ~/.recjax/run/token && -e $STAND_IN_CLOUD/$1-starts-0 ]]; do sleep 0.02; done
        if ((WORKER == 1)); then case $ATTEMPT in {cases} esac; fi
        sleep 600"""


PREEMPT = "touch $STAND_IN_CLOUD/preempt"


def test_a_preemption_in_the_install_or_the_run_and_a_lack_of_capacity(machines, slice_, step):
    once = f"[[ -e $STAND_IN_CLOUD/hit ]] || {{ touch $STAND_IN_CLOUD/hit; {PREEMPT}; }}"
    machines.program(install=once, train=attempts(PREEMPT))
    slice_.failures["request"] = [False] + [True] * 6
    assert step("train") == 0
    assert slice_.changes == ["create", "delete"] * 3
    assert machines.num_starts() == machines.num_starts(command="doctor") == 2


def test_when_one_host_ends_all_start_again_on_the_same_slice(machines, slice_, step):
    endings = "exit 143", "exit 3", "exit 75", "exit 75", "exit 75", "exit 1", "kill -KILL 0"
    machines.program(train=attempts(*endings))
    assert step("train") == 0
    assert machines.num_starts(0) == machines.num_starts(1) == len(endings) + 1
    assert machines.num_starts(command="doctor") == 1
    assert slice_.changes == ["create", "delete"]


def test_a_mistake_is_shown_and_not_tried_again(machines, slice_, step, capsys):
    machines.program(train='((WORKER == 0)) && sleep 600; echo "recjax: no such column"; exit 2')
    assert step("train") == 2
    assert "The log of worker 1 ends:\n  recjax: no such column" in capsys.readouterr().err
    assert machines.num_starts(1) == 1 and not slice_.found


@pytest.mark.parametrize(
    ("steps", "num_starts"),
    [(["999", "1,000", "1,001", "1,001"], 4), (["999", "999"], 2)],
    ids=["further each time", "no further"],
)
def test_two_crashes_without_progress_end_the_launch(machines, slice_, step, steps, num_starts):
    crashes = [f"echo step {n} of 2,000; echo Segmentation fault; exit 139" for n in steps]
    machines.program(train=attempts(*crashes))
    assert "Segmentation fault" in step("train", "--max_restarts=1")
    assert machines.num_starts(1) == num_starts and not slice_.found


def test_restarts_are_limited(machines, slice_, step, capsys):
    machines.program(train=attempts("exit 143", "exit 75", "echo recjax: an outage; exit 75"))
    assert step("train", "--max_restarts=2") == 75
    assert "recjax: an outage\nGave up after 2 restart(s)" in capsys.readouterr().err
    assert machines.num_starts(1) == 3 and not slice_.found


def test_doctor_gets_the_flags_that_it_knows(machines, step):
    assert step("train", "--train_flag=--cpu_devices=2", "--train_flag=--stall_timeout=9") == 0
    for worker in 0, 1:
        *shared, own = machines.arguments(worker)
        assert machines.arguments(worker, "doctor") == shared and own == "--stall_timeout=9"


@pytest.mark.parametrize(("status", "num_tries"), [(75, 3), (2, 1)])
def test_a_launch_stops_with_the_answer_of_doctor(
    machines, slice_, step, capsys, status, num_tries
):
    machines.program(doctor=f"echo Open the port; exit {status}")
    assert step("train") == status
    assert capsys.readouterr().err.endswith("ends:\n  Open the port\n")
    assert machines.num_starts(command="doctor") == num_tries
    assert machines.num_starts() == 0 and not slice_.found
    assert step("train", "--nodoctor") == 0


def test_doctor_runs_again_on_all_when_it_failed_on_one(machines, step):
    machines.program(doctor="exit $((ATTEMPT == 1 && WORKER == 1 ? 75 : 0))")
    assert step("train") == 0
    assert machines.num_starts(0, "doctor") == machines.num_starts(1, "doctor") == 2


def test_a_failed_install_shows_its_output_and_leaves_nothing_billed(machines, slice_, step):
    machines.program(install="((WORKER == 0)) || { echo no solution found >&2; exit 1; }")
    message = step("train")
    assert "failed on 1 of the 2 worker(s)" in message and "no solution found" in message
    assert machines.num_starts() == 0 and not slice_.found


def test_the_log_of_the_reporting_worker_is_copied_once(machines, slice_, step, capsys):
    machines.program(train='((WORKER == 0)) || for n in 1 2 3; do echo "line $n"; sleep 0.1; done')
    slice_.failures["read"] = [False, True, True]
    assert step("train", "--keep") == 0
    slice_.failures["read"] = []  # On a slow machine, the run may have ended before they came.
    assert step("logs") == 0
    out, err = capsys.readouterr()
    assert out == "line 1\nline 2\nline 3\n" * 2
    assert "It is billed until" in err and slice_.found and machines.num_starts() == 1


@pytest.mark.parametrize("failing", ["find", "read"])
def test_after_a_long_outage_the_slice_stays_and_the_same_command_carries_on(
    machines, slice_, step, capsys, monkeypatch, failing
):
    monkeypatch.setattr(supervisor, "OUTAGE_POLLS", 2)
    monkeypatch.setattr(slices, "OUTAGE_POLLS", 2)
    machines.program(train="echo up; until [[ -e $STAND_IN_CLOUD/go ]]; do sleep 0.05; done")
    slice_.failures[failing] = [False, False, True, True] if failing == "find" else [True, True]
    assert step("train") == 75
    message = capsys.readouterr().err
    assert "Lost contact" in message
    assert f"launch delete --name=ads --zone={ZONE} --target=v4-16" in message

    monkeypatch.setattr(Gcloud, "pause", lambda _: (machines.root / "go").touch())
    assert step("train") == 0
    assert machines.num_starts() == 1 and slice_.changes == ["create", "delete"]


@pytest.mark.parametrize("is_new", [True, False])
def test_without_ssh_only_a_new_slice_is_deleted(machines, slice_, step, monkeypatch, is_new):
    monkeypatch.setattr(supervisor, "_FIRST_CONTACT_POLLS", 2)
    if not is_new:
        assert step("create") == 0
    (machines.root / "no-ssh").touch()
    assert "Connection timed out" in step("train")
    assert slice_.found == (None if is_new else READY)


@pytest.mark.parametrize(("cause", "status"), [(KeyboardInterrupt, 130), (BrokenPipeError, 2)])
def test_a_launcher_that_is_cut_off_leaves_the_run_going_and_says_so(
    machines, step, capsys, monkeypatch, cause, status
):
    def interrupt(*_):
        raise cause

    monkeypatch.setattr(supervisor, "judge", interrupt)
    machines.program(train="sleep 600")
    assert step("train") == status
    assert "It is billed until you run: recjax launch delete" in capsys.readouterr().err
    assert step("status") == 0
    assert "0, 1: running" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("action", "message", "left"),
    [
        ("setsid bash recjax-worker.sh 1 stop 8>&-", "Someone stopped the run", READY),
        ("touch $STAND_IN_CLOUD/delete", "Someone took ads", None),
    ],
)
def test_what_a_user_stops_or_deletes_does_not_come_back(
    machines, slice_, step, action, message, left
):
    machines.program(train=attempts(action))
    assert message in step("train")
    assert slice_.changes == ["create"] and slice_.found == left


def test_a_slice_that_someone_else_made_is_used_but_never_deleted(slice_, step, capsys):
    slice_.request()
    slice_.found = Found("ready", "READY", None)
    assert step("train") == 0
    slice_.found = Found("lost", "PREEMPTED", None)
    assert step("train") == 2
    assert "recjax did not create it" in capsys.readouterr().err
    assert slice_.changes == ["create"]


def test_a_run_is_started_once_and_another_is_refused(machines, slice_, step, capsys):
    (machines.root / "flaky-ssh").touch()
    machines.program(train="((ATTEMPT == 1)) || sleep 600")
    assert step("create") == step("install") == step("run") == 0
    wait_for(lambda: step("status") == 0 and "0, 1: finished" in capsys.readouterr().out)
    assert machines.num_starts() == 1 and machines.num_starts(command="doctor") == 0
    assert step("run") == 0
    for name in "run", "train":
        assert step(name, "--set=seed=1") == 2
        assert "busy with a run of other code or settings" in capsys.readouterr().err
    assert step("status") == 0 and "0, 1: running" in capsys.readouterr().out


def test_steps_out_of_order_name_the_missing_one(step, capsys, tmp_path):
    assert step("install") == 2
    assert "Run `recjax launch create` first" in capsys.readouterr().err
    assert step("create") == 0 and step("run") == 2
    assert "Run `recjax launch install` first" in capsys.readouterr().err
    assert step("install") == 0
    (tmp_path / "mine.py").touch()
    assert "This version of the code is not installed" in step("run", f"--package={tmp_path}")


@pytest.mark.parametrize("is_project", [False, True])
def test_the_users_code_reaches_the_workers(machines, step, capsys, tmp_path, is_project):
    (folder := tmp_path / "shop").mkdir()
    (folder / "mine.py").write_text("my module\n")
    (folder / "pyproject.toml").write_text("[project]" if is_project else "[tool.ruff]")
    machines.program(
        install="[[ ! -d project ]] || cp project/mine.py venv.py",
        train='cat "${0%/bin/recjax}.py"' if is_project else 'cat "$PYTHONPATH/mine.py"',
    )
    assert step("train", f"--package={folder}") == 0
    assert capsys.readouterr().out == "my module\n"
    assert (machines.root / "installs").read_text().endswith(" ./project\n") == is_project
