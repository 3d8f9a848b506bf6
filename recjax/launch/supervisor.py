"""A whole launch: brings a slice up, follows the run, and starts it again when it is cut short."""

import collections
import dataclasses
import re
import shlex
import sys

from recjax.errors import InputError, TransientError
from recjax.launch import workers
from recjax.launch.code import Code
from recjax.launch.endings import Ending, judge
from recjax.launch.gcloud import OUTAGE_POLLS, GcloudError, LaunchError, say
from recjax.launch.job import Job
from recjax.launch.slices import MARK, Found, OutOfReach, Slice

_FIRST_CONTACT_POLLS = 20
_LONGEST_PAUSE_POLLS = 10
# The launch ends at this many endings of a kind since the run last got further.
_LIMITS = {"finished": 1, "refused": 1, "silent": 1, "crashed": 2, "unfit": 3}
_ERRORS = {"refused": InputError, "crashed": LaunchError, "silent": LaunchError}
_STEP_LINE = re.compile(rb"^step (\d[\d,]*)", re.MULTILINE)


@dataclasses.dataclass
class Supervisor:
    """Runs `job` on a slice to its end.

    Attributes:
        max_restarts: How many restarts may follow each other while the run gets no further.
        doctor: Runs `recjax doctor` before training, once on each set of machines.
    """

    slice_: Slice
    code: Code
    job: Job
    max_restarts: int
    doctor: bool

    def __post_init__(self) -> None:
        self._run = workers.run_id(self.code, self.job)
        self._has_answered = False
        self._furthest_step = 0
        self._endings: collections.Counter[str] = collections.Counter()  # Since that step.

    def train(self, *, keep: bool) -> None:
        """Trains, then deletes the slice, unless `keep` or someone else made it.

        A run that is in progress is followed, so the same call carries on after this process ends.

        Raises:
            InputError: If `recjax doctor` finds a fault, or `recjax train` refuses its input.
            TransientError: If interruptions or an outage go on for too long.
            LaunchError: If the run keeps crashing, or someone stops it.
        """
        slice_ = self.slice_
        if slice_.gcloud.dry_run:
            slice_.create()
            self._start()
            workers.statuses(slice_)
            workers.read_log(slice_, 0)
            if not keep:
                slice_.delete()
            return
        # A slice that was there before may be busy, so it goes only once its workers say otherwise.
        is_new = slice_.find() is None
        try:
            ending = self._attempt_until_done()
        except LaunchError as error:
            _release(slice_, delete=is_new and not keep and not isinstance(error, OutOfReach))
            raise
        except (KeyboardInterrupt, OSError, InputError):
            say(f"Left {slice_} as it is. {_billed(slice_)}")
            raise
        _release(slice_, delete=not keep and (is_new or self._has_answered))
        if ending.kind != "finished":
            raise _ERRORS.get(ending.kind, TransientError)(ending.reason)
        say(f"Finished. The results are in {self.job.workdir}")

    def _attempt_until_done(self) -> Ending:
        self.slice_.create()
        ending = self._attempt()
        while True:
            # Once the run has trained, doctor's 75 is an outage, not a slice that is set up wrong.
            kind = "outage" if ending.kind == "unfit" and self._furthest_step else ending.kind
            self._endings[kind] += 1
            if self._endings[kind] == _LIMITS.get(kind):
                return ending
            if (restart := self._endings.total()) > self.max_restarts:
                advice = f"Gave up after {self.max_restarts} restart(s); the same command resumes."
                return Ending(ending.kind, f"{ending.reason}\n{advice}")
            say(f"{ending.reason}\nRestart {restart} of at most {self.max_restarts}")
            if kind in ("outage", "unfit"):
                self.slice_.gcloud.pause(min(2 ** (self._endings[kind] - 1), _LONGEST_PAUSE_POLLS))
            ending = self._replace_if_lost() or self._attempt()

    def _replace_if_lost(self) -> Ending | None:
        """Makes the slice ready again, or returns why it is not."""
        try:
            self.slice_.create()
        except OutOfReach:
            raise
        except LaunchError as error:
            # Capacity is often short just after a preemption.
            self.slice_.gcloud.pause(_LONGEST_PAUSE_POLLS)
            return Ending("interrupted", str(error))
        return None

    def _attempt(self) -> Ending:
        """Starts the run and follows it to its end. No failed call alone ends an attempt."""
        slice_, is_started, num_silent_polls = self.slice_, False, 0
        offsets: collections.Counter[int] = collections.Counter()
        while True:
            try:
                if not is_started:
                    if ending := self._start_or_explain():
                        return ending
                    is_started = True
                slice_.gcloud.pause()
                if ending := self._poll(offsets):
                    return ending
                num_silent_polls = 0
            except GcloudError as error:
                if ending := self._loss(slice_.find_patiently()):
                    return ending
                if not num_silent_polls:
                    say(f"{error}\nStill trying")
                num_silent_polls += 1
                if not self._has_answered and num_silent_polls == _FIRST_CONTACT_POLLS:
                    return Ending("silent", str(error))
                if num_silent_polls == OUTAGE_POLLS:
                    raise slice_.lost_contact(error) from error
                if not is_started:
                    slice_.gcloud.pause()

    def _start(self) -> None:
        workers.install(self.slice_, self.code)
        workers.start(self.slice_, self.code, self.job, doctor=self.doctor)

    def _start_or_explain(self) -> Ending | None:
        """Starts the run, or returns the ending of a step that failed on a worker."""
        try:
            self._start()
        except GcloudError:
            raise
        except LaunchError as error:
            statuses = workers.statuses(self.slice_)
            running = [status.run for status in statuses if status.state == "running"]
            if len(running) == len(statuses) or set(running) - {self._run}:
                raise OutOfReach(str(error)) from error
            self._has_answered = True
            return Ending("crashed", str(error))
        self._has_answered = True
        return None

    def _poll(self, offsets: collections.Counter[int]) -> Ending | None:
        """Copies what is new in the run's log to standard output, and sees if the run has ended."""
        # The status first, so that the log of a run that has ended is complete.
        statuses = workers.statuses(self.slice_)
        worker = workers.reporting_worker(statuses)
        if statuses[worker].log_bytes > offsets[worker]:
            log = workers.read_log(self.slice_, worker, offsets[worker])
            offsets[worker] += len(log)
            sys.stdout.buffer.write(log)
            sys.stdout.buffer.flush()
            if (step := furthest_step(log)) > self._furthest_step:
                self._furthest_step = step
                self._endings.clear()
        return judge(self.slice_, statuses, self._run)

    def _loss(self, found: Found | None) -> Ending | None:
        """Returns the ending of an attempt whose slice was preempted."""
        # A preempted slice stays listed. To bring back one that a user removed costs them money.
        if not found or found.is_deliberate:
            raise self.slice_.taken_down()
        if found.phase == "lost":
            return Ending("interrupted", f"{self.slice_} is {found.state}.")
        return None


def furthest_step(log: bytes) -> int:
    """Returns the highest step that a part of a run's log reports, or 0."""
    return max((int(step.replace(b",", b"")) for step in _STEP_LINE.findall(log)), default=0)


def _release(slice_: Slice, *, delete: bool) -> None:
    """Deletes the slice or says that it stays. A failure here must not hide the run's outcome."""

    def attempt() -> None:
        found = slice_.find()
        if delete and (not found or found.description == MARK):
            if found:
                say(f"Deleting {slice_}")
            slice_.delete()
        elif found:
            say(f"Keeping {slice_}. {_billed(slice_)}")

    try:
        slice_.gcloud.retry(attempt, OUTAGE_POLLS if delete else 1)
    except (GcloudError, KeyboardInterrupt) as error:
        say(f"{error}\n{slice_} may still exist. {_billed(slice_)}")


def _billed(slice_: Slice) -> str:
    spec, project = slice_.spec, slice_.gcloud.project
    flags = [f"--name={spec.name}", f"--zone={spec.zone}", f"--target={spec.hardware.name}"]
    flags += [f"--project={project}"] if project else []
    return f"It is billed until you run: recjax launch delete {shlex.join(flags)}"
