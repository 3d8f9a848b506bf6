"""Runs gcloud commands, or in a dry run prints them."""

import dataclasses
import json
import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from typing import Any, TypeVar

from recjax.errors import InputError

_T = TypeVar("_T")

TRIES = 4
"""How often a gcloud command is run before its failure is reported."""

OUTAGE_POLLS = 120
"""How many polls in a row may fail before the launcher stops waiting for Google Cloud."""

# Without this, Compute Engine's lists answer a 503 with `[]` and exit status 0.
_ENVIRONMENT = {"CLOUDSDK_COMPUTE_ALLOW_PARTIAL_ERROR": "false"}


class LaunchError(RuntimeError):
    """Google Cloud, a worker or the run failed, which need not be the user's mistake."""


class GcloudError(LaunchError):
    """A gcloud command failed or did not reach a worker. That says nothing about the slice."""


def say(line: str) -> None:
    """Reports progress. Standard output is kept for logs, status and a dry run's commands."""
    print(f"recjax: {line}", file=sys.stderr, flush=True)


@dataclasses.dataclass(frozen=True)
class Gcloud:
    """The gcloud command on PATH.

    Attributes:
        project: By default the one that gcloud is configured with.
        dry_run: Prints each command, runs none, and answers as if nothing existed.
        poll_s: Seconds between two looks at something that is awaited.
    """

    project: str | None = None
    dry_run: bool = False
    poll_s: float = 30

    def call(self, *args: str) -> subprocess.CompletedProcess[bytes]:
        """Runs a command once and captures its output, whether it fails or not."""
        command = ["gcloud", *args, "--quiet"]
        if self.project:
            command.append(f"--project={self.project}")
        if self.dry_run:
            print(shlex.join(command), flush=True)
            return subprocess.CompletedProcess(command, 0, b"", b"")
        if not shutil.which("gcloud"):
            raise InputError(
                "gcloud is not on PATH. Install the Google Cloud CLI and run `gcloud auth login`, "
                "or see the commands with --dry_run."
            )
        env = os.environ | _ENVIRONMENT
        return subprocess.run(command, env=env, stdin=subprocess.DEVNULL, capture_output=True)

    def run_once(self, *args: str) -> bytes:
        """Returns the standard output of a command, or raises `GcloudError`."""
        result = self.call(*args)
        if result.returncode:
            shown = shlex.join(arg for arg in result.args if not arg.startswith("--command="))
            raise GcloudError(f"{shown}\nfailed:\n{last_lines(result.stderr)}")
        return result.stdout

    def run(self, *args: str, tries: int = TRIES) -> bytes:
        """Like `run_once`, for a command that is safe to repeat when it fails."""
        return self.retry(lambda: self.run_once(*args), tries)

    def change(self, *args: str, is_done: Callable[[], bool]) -> None:
        """Runs a create or a delete, and repeats it after a failure unless it took effect."""

        def attempt() -> None:
            try:
                self.run_once(*args)
            except GcloudError:
                if not is_done():
                    raise

        self.retry(attempt)

    def resources(self, *args: str) -> dict[str, Any]:
        """Returns what a list command finds, by short name.

        Unlike `describe`, a list tells a resource that is absent from a request that failed.
        """
        items = json.loads(self.run(*args, "--format=json") or "[]")
        return {item["name"].rpartition("/")[2]: item for item in items}

    def retry(self, action: Callable[[], _T], tries: int = TRIES) -> _T:
        """Calls `action` until it raises no `GcloudError`, with pauses that grow to one poll."""
        for index in range(tries - 1):
            try:
                return action()
            except GcloudError as error:
                if index == 0 and tries > TRIES:
                    say(f"{error}\nTrying again")
                time.sleep(min(2**index, self.poll_s))
        return action()

    def pause(self, num_polls: int = 1) -> None:
        time.sleep(num_polls * self.poll_s)


def last_lines(output: bytes) -> str:
    """Returns the end of a program's output, indented, for a message."""
    return "\n".join(f"  {line}" for line in output.decode(errors="replace").splitlines()[-25:])
