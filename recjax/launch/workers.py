"""Installs, starts, inspects and stops a run on the workers of a ready slice.

`worker.sh` is the other half.
"""

import dataclasses
import pathlib
import re
import shlex
import tempfile
import uuid

from recjax.errors import InputError
from recjax.launch.code import Code
from recjax.launch.gcloud import GcloudError, LaunchError, last_lines, say
from recjax.launch.job import Job
from recjax.launch.slices import Slice

_SCRIPT = "recjax-worker.sh"
_PROTOCOL = "1"
"""The version of the script's arguments, replies and files."""

_STATUS_LINE = re.compile(r"^recjax-status (\S+) (\S+) (\d+)$", re.MULTILINE)
_WORDS = {
    "bare": "recjax is not installed",
    "idle": "no run has been started",
    "running": "running",
    "stopped": "stopped by `recjax launch stop`",
    "lost": "ended without a status, as when the machine restarts",
    "unreachable": "does not answer",
    "0": "finished",
}


@dataclasses.dataclass(frozen=True)
class Status:
    """A worker's latest run.

    Attributes:
        state: An exit status, or `bare`, `idle`, `running`, `stopped`, `lost` or `unreachable`.
        run: Identifies the code and the job.
        log_bytes: The length of its log.
        is_checking: `recjax doctor` is running, or is what ended.
    """

    state: str
    run: str = "-"
    log_bytes: int = 0
    is_checking: bool = False

    def __str__(self) -> str:
        words = _WORDS.get(self.state, f"exited with status {self.state}")
        return f"{words} (recjax doctor)" if self.is_checking else words


def run_id(code: Code, job: Job) -> str:
    return f"{code.digest}-{job.digest}"


def install(slice_: Slice, code: Code) -> None:
    """Gives each worker a Python environment with `code`. A run in progress is not disturbed."""
    say(f"Installing {code.source} on {slice_}")
    _upload(slice_, {_SCRIPT: code.script, f"recjax-{code.digest}.tar.gz": code.archive})
    _require(slice_, "install", _command("install", code.digest))


def start(slice_: Slice, code: Code, job: Job, *, doctor: bool = False) -> None:
    """Starts `recjax train` on every worker, detached, unless this very run is in progress.

    Args:
        doctor: Runs `recjax doctor` first, unless all workers have been past it with this run.
    """
    run, found = run_id(code, job), statuses(slice_)
    states = {status.state for status in found}
    if any(status.state == "running" and status.run != run for status in found):
        raise InputError(
            f"{slice_} is busy with a run of other code or settings. End that with `recjax launch "
            "stop`, or choose another --name."
        )
    if "bare" in states:
        raise InputError(f"recjax is not installed on {slice_}. Run `recjax launch install` first.")
    has_started = all(status.run == run for status in found)
    if "running" in states:
        if has_started and states <= {"running", "0"}:
            say(f"This run is already in progress on {slice_}")
            return
        # Hosts can only join a run together, so those that are left of it must go.
        _require(slice_, "end", _command("end"))
    doctor = doctor and not (has_started and not any(status.is_checking for status in found))
    say(f"Starting {'recjax doctor, and then ' * doctor}the run on {slice_}")
    config = f"recjax-{job.digest}.json"
    _upload(slice_, {config: job.config_json})
    # With these JAX asks no metadata server for its peers, nor takes a port that may be closed.
    num_workers = len(slice_.addresses)
    first = slice_.addresses[0] if num_workers > 1 else "127.0.0.1"
    shared = [f"--coordinator={first}:{slice_.spec.coordinator_port}"]
    shared += [f"--num_processes={num_workers}", f"--config={config}", *job.doctor_flags]
    # The token lets a worker tell a repeat of this command from a request to run again.
    token, count = uuid.uuid4().hex[:16], (1 + len(shared)) * doctor
    command = f"{_command('run', code.digest, run, token, str(count))} --process_id=$worker "
    rest = [flag for flag in job.flags if flag not in shared]
    _require(slice_, "run", command + shlex.join([*shared, *rest]))


def stop(slice_: Slice) -> None:
    """Sends SIGTERM, on which a run saves and exits, and waits. A watching launcher leaves too."""
    _require(slice_, "stop", _command("stop", if_bare="true"))


def statuses(slice_: Slice, *, need_all: bool = True) -> list[Status]:
    """Returns the status of each worker, in order.

    Raises:
        GcloudError: If a worker does not answer, and `need_all`.
    """
    replies = slice_.run_everywhere(_command("status", if_bare="echo recjax-status bare - 0"))
    found = []
    for reply in replies:
        if b"recjax-other-version" in reply.output:
            raise InputError(
                f"Another version of recjax set {slice_} up. Run `recjax launch install` again."
            )
        if line := _STATUS_LINE.search(reply.output.decode(errors="replace")):
            found.append(Status(line[1], line[2], int(line[3]), b"recjax-checking" in reply.output))
        else:
            found.append(Status("unreachable"))
    silent = [worker for worker, status in enumerate(found) if status.state == "unreachable"]
    if silent and need_all and not slice_.gcloud.dry_run:
        raise GcloudError(f"{describe(found)}\n{last_lines(replies[silent[0]].output)}")
    return found


def reporting_worker(found: list[Status]) -> int:
    """Returns the worker with the longest log.

    Only JAX's process 0 prints a run's progress, and on a TPU slice that can be any worker.
    """
    return max(range(len(found)), key=lambda worker: found[worker].log_bytes)


def describe(found: list[Status]) -> str:
    """Returns a line such as `Workers 0, 2: running. Worker 1: does not answer.`"""
    groups: dict[str, list[str]] = {}
    for worker, status in enumerate(found):
        groups.setdefault(str(status), []).append(str(worker))
    return " ".join(
        f"Worker{'s' * (len(workers) > 1)} {', '.join(workers)}: {words}."
        for words, workers in groups.items()
    )


def read_log(slice_: Slice, worker: int, offset: int = 0) -> bytes:
    """Returns what the latest run has printed on a worker, after the first `offset` bytes."""
    return slice_.read(worker, _command("log", str(offset), if_bare="true"))


def _command(*args: str, if_bare: str | None = None) -> str:
    command = shlex.join(["bash", _SCRIPT, _PROTOCOL, *args])
    return f"if test -f {_SCRIPT}; then {command}; else {if_bare}; fi" if if_bare else command


def _require(slice_: Slice, step: str, command: str) -> None:
    """Runs `command` everywhere. Raises `GcloudError` if a worker is silent, or `LaunchError`."""
    replies = slice_.run_everywhere(command)
    silent = [worker for worker, reply in enumerate(replies) if reply.status is None]
    if failed := silent or [worker for worker, reply in enumerate(replies) if reply.status]:
        raise (GcloudError if silent else LaunchError)(
            f"The {step} step {'got no answer from' if silent else 'failed on'} {len(failed)} of "
            f"the {len(replies)} worker(s) of {slice_}. On worker {failed[0]}:\n"
            f"{last_lines(replies[failed[0]].output)}"
        )


def _upload(slice_: Slice, contents: dict[str, bytes]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        for name, content in contents.items():
            pathlib.Path(folder, name).write_bytes(content)
        slice_.upload([str(pathlib.Path(folder, name)) for name in contents])
