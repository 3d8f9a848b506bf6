"""A TPU slice, whichever of Google Cloud's two interfaces provides it."""

import abc
import base64
import contextlib
import dataclasses
import re
import subprocess
from collections.abc import Sequence
from typing import Literal

from recjax.errors import InputError, TransientError
from recjax.launch.gcloud import OUTAGE_POLLS, Gcloud, GcloudError, LaunchError, say
from recjax.sharding.hardware import Hardware

MARK = "Made by recjax launch"
"""The description of what the launcher creates. It deletes nothing else unasked."""

# Without these, ssh to a machine that has been taken away can wait for hours.
_SSH_FLAGS = ("--ssh-flag=-oConnectTimeout=30", "--ssh-flag=-oServerAliveInterval=30")

# gcloud pours the output of all workers into one pipe, where only a write of up to 4,096 bytes
# stays in one piece. So each worker answers with a single short line.
_REPLY = (
    "output=$({{ {command}; }} 2>&1); status=$?; "
    'echo recjax-reply $worker $status "$(printf %s "$output" | tail -c 2800 | base64 -w0)"'
)
_REPLY_LINE = re.compile(rb"recjax-reply (\d+) (\d+) ([\w+/=]*)\n")

Phase = Literal["ready", "changing", "lost"]
Completed = subprocess.CompletedProcess[bytes]


class OutOfReach(LaunchError):
    """Someone removed the slice, or it cannot be seen. It must be neither deleted nor replaced."""


class LostContact(OutOfReach, TransientError):
    """Google Cloud or the workers have not answered for a long time."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class SliceSpec:
    """The slice to ask for.

    Attributes:
        queued: Waits in the Cloud TPU API's queue until there is capacity.
        coordinator_port: Where the other workers reach worker 0.
        create_flags: More flags for the gcloud command that describes the machines.
        connect_flags: More flags for gcloud's ssh and scp.
    """

    name: str
    zone: str
    hardware: Hardware
    spot: bool = False
    queued: bool = False
    coordinator_port: int = 8476
    create_flags: tuple[str, ...] = ()
    connect_flags: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z]([-a-z0-9]{0,34}[a-z0-9])?", self.name):
            raise InputError(
                f"--name is {self.name!r}. Use up to 36 small letters, digits and hyphens, with a "
                "letter first and no hyphen last."
            )
        if not re.fullmatch(r"[a-z]+-[a-z]+\d+-[a-z0-9]+", self.zone):
            raise InputError(f"--zone is {self.zone!r}. Name a zone, such as us-east5-a.")
        if self.hardware.platform != "tpu":
            raise InputError(
                f"--target is {self.hardware.name}, but the launcher creates TPU slices only. For "
                "GPUs use launch/slurm.sh or launch/Dockerfile."
            )
        for flag in self.create_flags + self.connect_flags:
            if not flag.startswith("--"):
                raise InputError(f"A flag for gcloud looks like --name=value; got {flag!r}.")


@dataclasses.dataclass(frozen=True)
class Found:
    """A slice that exists.

    Attributes:
        phase: A lost slice, such as a preempted one, will not become ready again.
        state: In Google Cloud's words.
        description: `MARK`, if the launcher made it.
        is_deliberate: It is lost because a user stopped or removed its machines.
    """

    phase: Phase
    state: str
    description: str | None
    is_deliberate: bool = False


@dataclasses.dataclass(frozen=True)
class Reply:
    """What a command did on one worker.

    Attributes:
        status: Its exit status, or `None` if the worker did not answer.
        output: The end of what it printed, or else gcloud's complaint.
    """

    status: int | None
    output: bytes


class Slice(abc.ABC):
    """The operations on a slice. Each is safe to repeat.

    Attributes:
        addresses: The internal address of each worker. They are placeholders, which a dry run
            shows, until `find` has seen the slice ready.
    """

    def __init__(self, spec: SliceSpec, gcloud: Gcloud, num_workers: int) -> None:
        self.spec = spec
        self.gcloud = gcloud
        self.zone_flag = f"--zone={spec.zone}"
        self.addresses = [f"ADDRESS_OF_WORKER{worker}" for worker in range(num_workers)]

    def __str__(self) -> str:
        return f"{self.spec.name} ({self.spec.hardware.name} in {self.spec.zone})"

    def create(self) -> None:
        """Waits until the slice is ready, creating it if it is absent and replacing it if lost."""
        found = self.find()
        if found and found.phase == "lost":
            if found.description != MARK:
                raise InputError(
                    f"{self} is {found.state}, and recjax did not create it. Remove it with "
                    "`recjax launch delete`, or choose another --name."
                )
            say(f"{self} is {found.state}; deleting it")
            self.delete()
            found = None
        if not found:
            say(f"Creating {self}")
            self.gcloud.retry(self._request_and_wait)
            return
        say(f"{self} exists and is {found.state}; using it as it is")
        if found.phase != "ready" and not self._wait(found.state):
            raise self.taken_down()

    def find_patiently(self) -> Found | None:
        """Like `find`, but waits through an outage, and raises `LostContact` after a long one."""
        try:
            return self.gcloud.retry(self.find, OUTAGE_POLLS)
        except GcloudError as error:
            raise self.lost_contact(error) from error

    def taken_down(self) -> OutOfReach:
        return OutOfReach(f"Someone took {self} down. The same command brings it up again.")

    def lost_contact(self, cause: GcloudError) -> LostContact:
        return LostContact(f"{cause}\nLost contact with {self}. Run the same command to carry on.")

    def run_everywhere(self, command: str) -> list[Reply]:
        """Runs a shell command, in which `$worker` is the worker's number, on all at once.

        It is run again if a worker does not answer, by gcloud and by this method.
        """
        replies = [Reply(None, b"")] * len(self.addresses)

        def attempt() -> None:
            silent = [worker for worker, reply in enumerate(replies) if reply.status is None]
            for worker, result in self._ssh(silent, _REPLY.format(command=command)).items():
                replies[worker] = Reply(0 if self.gcloud.dry_run else None, result.stderr)
                for number, status, text in _REPLY_LINE.findall(result.stdout):
                    if int(number) == worker:
                        replies[worker] = Reply(int(status), base64.b64decode(text))
            if any(reply.status is None for reply in replies):
                raise GcloudError

        with contextlib.suppress(GcloudError):
            self.gcloud.retry(attempt)
        return replies

    def read(self, worker: int, command: str) -> bytes:
        """Returns the whole standard output of a shell command on one worker."""
        if worker >= len(self.addresses):
            raise InputError(f"The workers of {self} are 0 to {len(self.addresses) - 1}.")
        return self.gcloud.run(*self._ssh_to(worker), *self._ssh_flags(command))

    def require_ready(self) -> None:
        found = self.find()
        if not self.gcloud.dry_run and not (found and found.phase == "ready"):
            raise InputError(
                f"{self} {f'is {found.state}' if found else 'does not exist'}. "
                "Run `recjax launch create` first."
            )

    def check_type(self, actual: str, expected: str) -> None:
        """Refuses to take a namesake of another type for this slice."""
        if actual != expected:
            raise InputError(
                f"{self.spec.name} in {self.spec.zone} is a {actual}, not a {expected}. Give its "
                "--target, or choose another --name."
            )

    @abc.abstractmethod
    def find(self) -> Found | None:
        """Looks the slice up and, if it is ready, its workers."""

    @abc.abstractmethod
    def request(self) -> None:
        """Asks for a slice that does not exist."""

    @abc.abstractmethod
    def delete(self) -> None:
        """Deletes whatever exists of the slice."""

    @abc.abstractmethod
    def upload(self, files: Sequence[str]) -> None:
        """Copies files to the home folder of every worker."""

    @abc.abstractmethod
    def _ssh_to(self, worker: int) -> list[str]:
        """Returns the start of the gcloud command that connects to one worker."""

    @abc.abstractmethod
    def _ssh(self, workers: list[int], command: str) -> dict[int, Completed]:
        """Sets `$worker` and runs `command` on `workers`. Returns the call that served each."""

    def _ssh_flags(self, command: str) -> list[str]:
        return [self.zone_flag, *_SSH_FLAGS, *self.spec.connect_flags, f"--command={command}"]

    def _request_and_wait(self) -> None:
        try:
            self.request()
        except GcloudError:
            # gcloud also fails when it merely loses sight of a creation that goes on.
            if not self._wait():
                raise
        else:
            if not self.gcloud.dry_run and not self._wait():
                raise self.taken_down()

    def _wait(self, state: str | None = None) -> bool:
        """Reports each new state until the slice is ready. Returns false if it is absent."""
        while found := self.find_patiently():
            if found.phase == "lost":
                raise LaunchError(f"{self} did not start: it is {found.state}")
            if found.state != state:
                say(f"{self} is {(state := found.state)}")
            if found.phase == "ready":
                return True
            self.gcloud.pause()
        return False
