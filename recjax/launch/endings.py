"""What the workers' statuses say about how an attempt to train has ended."""

import dataclasses
from typing import Literal

from recjax.launch import workers
from recjax.launch.gcloud import last_lines
from recjax.launch.slices import OutOfReach, Slice

# A stalled host, SIGINT, SIGTERM, and a machine that restarted.
_INTERRUPTIONS = {"3", "130", "143", "lost"}

Kind = Literal["finished", "refused", "interrupted", "outage", "unfit", "crashed", "silent"]


@dataclasses.dataclass(frozen=True)
class Ending:
    """How an attempt ended.

    Attributes:
        kind: `refused` is exit status 2. `outage` is 75 from `recjax train`, and `unfit` 75 from
            `recjax doctor`. `silent` workers have never answered.
    """

    kind: Kind
    reason: str = ""


def judge(slice_: Slice, statuses: list[workers.Status], run: str) -> Ending | None:
    """Returns how `run` ended, or `None` if it goes on. Raises `OutOfReach` if a user ended it."""
    states, summary = [status.state for status in statuses], workers.describe(statuses)
    if {"bare", "idle"} & set(states):
        return Ending("interrupted", f"A machine of {slice_} was replaced. {summary}")
    if "stopped" in states or any(status.run != run for status in statuses):
        raise OutOfReach("Someone stopped the run. The same command resumes it.")
    if set(states) == {"0"}:
        return Ending("finished")
    failed = [worker for worker, state in enumerate(states) if state not in ("running", "0")]
    if not failed:
        return None
    # One host's end makes the others fail, so the most telling status comes first.
    kind: Kind
    if "2" in states:
        kind, worker = "refused", states.index("2")
    elif _INTERRUPTIONS & set(states):
        return Ending("interrupted", summary)
    elif "75" in states:
        worker = states.index("75")
        kind = "unfit" if statuses[worker].is_checking else "outage"
    else:
        kind, worker = "crashed", failed[0]
    log = last_lines(workers.read_log(slice_, worker, max(0, statuses[worker].log_bytes - 2**16)))
    return Ending(kind, f"{summary} The log of worker {worker} ends:\n{log}")
