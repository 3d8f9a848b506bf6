"""Brings records from many scratch files to many targets, such as rows to their output files.

A record has a `uint64` field `key`, and each target takes a range of keys. If every target read
from every file, the reads would grow with the square of the data. So the records of many files are
first dealt to a few groups of targets, and each group's are then dealt again. Of n files a task
then reads about the square root of n. A target's records keep the files' order.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from recjax.data.preprocessing import scratch_files
from recjax.data.preprocessing.workers import Workers

MAX_DIRECT_FILES = 80
"""Up to so many files, the targets read from them directly, which spares a copy."""

_WRITE_RECORDS = 2**14


class Share(NamedTuple):
    """Some records of some files. `spans` is `int[files, 2]`: where they start and stop."""

    paths: list[str]
    spans: np.ndarray

    def read(self, kind: np.dtype) -> np.ndarray:
        records, done = np.empty(np.diff(self.spans).sum(), kind), 0
        data = records.view(np.uint8).data
        for path, (start, stop) in zip(self.paths, self.spans.tolist(), strict=True):
            end = done + (stop - start) * kind.itemsize
            with open(path, "rb", buffering=0) as file:
                file.seek(start * kind.itemsize)
                while done < end:
                    if not (size := file.readinto(data[done:end])):
                        raise OSError(f"The scratch file {path} is cut short.")
                    done += size
        return records


@dataclasses.dataclass(frozen=True)
class Dealt:
    """Files whose records lie in groups.

    Attributes:
        cuts: `int64[files, groups + 1]`, where each group starts in each file.
    """

    paths: list[str]
    num_groups: int
    cuts: scratch_files.Int64s

    def shares(self) -> Iterator[Share]:
        """Yields each group's records."""
        cuts = self.cuts.reshape(-1, self.num_groups + 1)  # JSON keeps no shape without files.
        for group in range(self.num_groups):
            spans = cuts[:, group : group + 2]
            files = np.flatnonzero(spans[:, 0] < spans[:, 1])
            yield Share([self.paths[file] for file in files.tolist()], spans[files])


def is_direct(num_files: int) -> bool:
    return num_files <= MAX_DIRECT_FILES


def num_groups(num_targets: int, num_files: int) -> int:
    """Returns how many groups the first files best have."""
    return num_targets if is_direct(num_files) else min(num_targets, math.isqrt(num_files))


def first_groups(starts: np.ndarray, num_files: int) -> np.ndarray:
    """Returns the keys at which those groups start, given the keys at which the targets do."""
    return starts[_firsts(len(starts), num_groups(len(starts), num_files))]


def deal(path: str, records: np.ndarray, starts: np.ndarray) -> np.ndarray:
    """Writes the records in groups that start at the keys `starts`, and returns the cuts."""
    groups = starts.searchsorted(records["key"], "right") - 1
    order = groups.astype(np.min_scalar_type(len(starts))).argsort(kind="stable")
    parts = (order[at : at + _WRITE_RECORDS] for at in range(0, len(order), _WRITE_RECORDS))
    scratch_files.write(path, map(records.take, parts))
    return np.append(0, np.bincount(groups, minlength=len(starts)).cumsum())


def regroup(
    dealt: Dealt, starts: np.ndarray, kind: np.dtype, workers: Workers, folder: str
) -> list[Dealt]:
    """Returns files whose groups, one after another, are the targets that start at `starts`.

    They are new files in `folder`, unless those of `dealt` are few enough.
    """
    if is_direct(len(dealt.paths)):
        return [dealt]
    max_records, planned = workers.task_bytes // kind.itemsize, []
    tasks: list[tuple] = []
    by_group = np.split(starts, _firsts(len(starts), dealt.num_groups)[1:])
    for share, targets in zip(dealt.shares(), by_group, strict=True):
        first = len(tasks)
        for batch in _batches(share, max_records):
            tasks.append((batch, kind, targets, f"{folder}/{len(tasks)}{scratch_files.SUFFIX}"))
        planned.append((slice(first, len(tasks)), len(targets)))
    cuts, paths = workers.map("Regrouping", _deal_again, tasks), [task[-1] for task in tasks]
    return [Dealt(paths[own], count, np.array(cuts[own], np.int64)) for own, count in planned]


def shares(regrouped: Sequence[Dealt]) -> list[Share]:
    """Returns each target's records."""
    return [share for each in regrouped for share in each.shares()]


def _firsts(num_targets: int, count: int) -> np.ndarray:
    """Returns the first target of each of `count` groups."""
    return np.arange(count) * num_targets // max(count, 1)


def _batches(share: Share, max_records: int) -> Iterator[Share]:
    """Parts a share between files into up to `max_records` each, or what one file has."""
    before, start = np.append(0, np.diff(share.spans).cumsum()), 0
    while start < len(share.paths):
        stop = max(int(before.searchsorted(before[start] + max_records, "right")) - 1, start + 1)
        yield Share(share.paths[start:stop], share.spans[start:stop])
        start = stop


def _deal_again(share: Share, kind: np.dtype, starts: np.ndarray, path: str) -> np.ndarray:
    return deal(path, share.read(kind), starts)
