"""A whole launch: brings a slice up, follows the run, and starts it again when it is cut short."""

import collections
import dataclasses
import shlex
import sys
from typing import Literal

from recjax.errors import InputError
from recjax.launch import workers
from recjax.launch.code import Code
from recjax.launch.gcloud import LaunchError, last_lines, say
from recjax.launch.job import Job
from recjax.launch.slices import MARK, Found, Slice

_MAX_POLLS_WITHOUT_NEWS = 120
_POLLS_BETWEEN_REQUESTS = 10
# A stalled host, SIGINT, SIGTERM, and a machine that restarted.
_INTERRUPTIONS = {"3", "130", "143", "lost"}


@dataclasses.dataclass(frozen=True)
class _Ending:
    """How an attempt ended. A `left` run was stopped, replaced or lost from sight.

    Attributes:
        may_be_busy: Some worker did not say whether it has a run in progress.
    """

    kind: Literal["finished", "interrupted", "crashed", "refused", "left"]
    reason: str = ""
    may_be_busy: bool = False


def train(slice_: Slice, code: Code, job: Job, *, max_restarts: int, keep: bool) -> None:
    """Runs `job` to its end, then deletes the slice, unless `keep` or someone else made it.

    A run that is in progress is followed, so the same call carries on after this process ends.

    Raises:
        InputError: If `recjax train` refuses its settings or data.
        LaunchError: If the run crashes twice in a row, needs more restarts, or cannot be followed.
    """
    if slice_.gcloud.dry_run:
        slice_.create()
        workers.install(slice_, code)
        workers.start(slice_, code, job)
        workers.statuses(slice_)
        workers.read_log(slice_, 0)
        if not keep:
            slice_.delete()
        return
    # A slice that was there before may be busy, so it goes only once its workers say otherwise.
    is_new = slice_.find() is None
    try:
        ending = _attempt_until_done(slice_, code, job, max_restarts)
    except LaunchError:
        _release(slice_, delete=is_new and not keep)
        raise
    except (KeyboardInterrupt, OSError):
        say(f"Left {slice_} as it is. Run the same command to carry on. {_billed(slice_)}")
        raise
    stays = keep or ending.kind == "left" or (ending.may_be_busy and not is_new)
    _release(slice_, delete=not stays)
    if ending.kind != "finished":
        raise (InputError if ending.kind == "refused" else LaunchError)(ending.reason)
    say(f"Finished. The results are in {job.workdir}")


def _attempt_until_done(slice_: Slice, code: Code, job: Job, max_restarts: int) -> _Ending:
    slice_.create()
    ending, previous = _attempt(slice_, code, job), None
    for restart in range(1, max_restarts + 1):
        if ending.kind not in ("interrupted", "crashed") or ending.kind == previous == "crashed":
            return ending
        say(f"{ending.reason}\nRestart {restart} of at most {max_restarts}")
        previous = ending.kind
        try:
            slice_.create()
        except LaunchError as error:
            # Capacity is often short just after a preemption.
            ending = _Ending("interrupted", str(error))
            slice_.gcloud.pause(_POLLS_BETWEEN_REQUESTS)
        else:
            ending = _attempt(slice_, code, job)
    if ending.kind != "interrupted":
        return ending
    advice = f"Gave up after {max_restarts} restart(s); the same command resumes."
    return _Ending(ending.kind, f"{ending.reason}\n{advice}")


def _attempt(slice_: Slice, code: Code, job: Job) -> _Ending:
    run = workers.run_id(code, job)
    try:
        workers.install(slice_, code)
        workers.start(slice_, code, job)
    except LaunchError as error:
        slice_.gcloud.pause()  # The slice's state can lag behind its machines.
        found = slice_.find()
        if not found or found.phase != "ready":
            return _without_slice(slice_, found)
        statuses = workers.statuses(slice_)
        running = [status.run for status in statuses if status.state == "running"]
        is_busy = len(running) == len(statuses) or set(running) - {run}
        may_be_busy = any(status.state == "unreachable" for status in statuses)
        return _Ending("left" if is_busy else "crashed", str(error), may_be_busy)
    return _follow(slice_, run)


def _follow(slice_: Slice, run: str) -> _Ending:
    """Copies the run's log to standard output until the run ends."""
    offsets: collections.Counter[int] = collections.Counter()
    num_silent_polls = 0
    while num_silent_polls < _MAX_POLLS_WITHOUT_NEWS:
        slice_.gcloud.pause()
        try:
            found = slice_.find()
            if not found or found.phase == "lost":
                return _without_slice(slice_, found)
            if found.phase != "ready":
                raise LaunchError(f"{slice_} is {found.state}.")
            # The status first, so that the log of a run that has ended is complete.
            statuses = workers.statuses(slice_)
            if any(status.state == "unreachable" for status in statuses):
                raise LaunchError(workers.describe(statuses))
            worker = workers.reporting_worker(statuses)
            log = workers.read_log(slice_, worker, offsets[worker])
            offsets[worker] += len(log)
            sys.stdout.buffer.write(log)
            sys.stdout.buffer.flush()
            if ending := _judge(slice_, statuses, run):
                return ending
            num_silent_polls = 0
        except LaunchError as error:
            if not num_silent_polls:
                say(f"{error}\nStill watching")
            num_silent_polls += 1
    return _Ending("left", f"Lost contact with {slice_}. Run the same command to carry on.")


def _judge(slice_: Slice, statuses: list[workers.Status], run: str) -> _Ending | None:
    """Returns how the run ended, or `None` if it goes on."""
    states, summary = [status.state for status in statuses], workers.describe(statuses)
    if {"bare", "idle"} & set(states):
        return _Ending("interrupted", f"A machine of {slice_} was replaced. {summary}")
    if "stopped" in states or any(status.run != run for status in statuses):
        return _Ending("left", "Someone stopped the run. The same command resumes it.")
    if set(states) == {"0"}:
        return _Ending("finished")
    failed = [worker for worker, state in enumerate(states) if state not in ("running", "0")]
    if not failed:
        return None
    # One host's end makes the others crash, so any more telling status comes first.
    if "2" not in states and _INTERRUPTIONS & set(states):
        return _Ending("interrupted", summary)
    worker = states.index("2") if "2" in states else failed[0]
    reason = f"{summary} The log of worker {worker} ends:\n"
    reason += last_lines(workers.read_log(slice_, worker))
    return _Ending("refused" if "2" in states else "crashed", reason)


def _without_slice(slice_: Slice, found: Found | None) -> _Ending:
    # A preempted slice stays listed. To bring back one that a user removed would cost them money.
    if not found or found.is_deliberate:
        return _Ending("left", f"Someone took {slice_} down. The same command resumes the run.")
    return _Ending("interrupted", f"{slice_} is {found.state}.")


def _release(slice_: Slice, *, delete: bool) -> None:
    """Deletes the slice or says that it stays. A failure here must not hide the run's outcome."""
    try:
        found = slice_.find()
        if delete and (not found or found.description == MARK):
            if found:
                say(f"Deleting {slice_}")
            slice_.delete()
        elif found:
            say(f"Keeping {slice_}. {_billed(slice_)}")
    except LaunchError as error:
        say(f"{error}\n{slice_} may still exist. {_billed(slice_)}")


def _billed(slice_: Slice) -> str:
    spec, project = slice_.spec, slice_.gcloud.project
    flags = [f"--name={spec.name}", f"--zone={spec.zone}", f"--target={spec.hardware.name}"]
    flags += [f"--project={project}"] if project else []
    return f"It is billed until you run: recjax launch delete {shlex.join(flags)}"
