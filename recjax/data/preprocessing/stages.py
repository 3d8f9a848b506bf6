"""Keeps the finished stages of preprocessing, so that a run that was interrupted can go on.

`_scratch/job.json` in the output names the job and its scratch folder. There each finished stage
has a numbered record of its result, and a folder for its files. That folder has a random name, so
no task that outlives its run can write in a later run's.
"""

import contextlib
import dataclasses
import functools
import importlib.metadata
import itertools
import json
import logging
import os
import re
import shutil
import tempfile
import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import pydantic

from recjax.data.preprocessing import scratch_files
from recjax.data.preprocessing.workers import Workers
from recjax.errors import InputError, TransientError
from recjax.storage import Path, is_bucket, manifest

T = TypeVar("T")

FOLDER = "_scratch"
_JOB, _FORMAT = "job.json", manifest.Format("unfinished preprocessing")
_LOG = logging.getLogger(__name__)


@dataclasses.dataclass(frozen=True)
class _Record:
    """A finished stage.

    Attributes:
        sizes: Of the files in its folder, by their paths.
        used_up: The folders of earlier stages that are no longer needed.
    """

    title: str
    folder: str
    sizes: dict[str, int]
    used_up: list[str]
    result: Any


class Stages:
    """Runs a job's stages, which always come in the same order, unless they have been run.

    Attributes:
        unfinished: The folders of the stage that is running.
    """

    def __init__(self, folder: Path, workers: Workers, records: list[_Record]):
        self._folder, self._workers, self._records = folder, workers, records
        self._numbers = itertools.count()
        self.unfinished: list[str] = []

    def run(
        self, title: str, kind: Any, stage: Callable[[str], T], uses_up: Iterable[str] = ()
    ) -> T:
        """Returns `stage(folder)`, or what that returned in an earlier run.

        The stage leaves other stages' files as they are. Its own stay if they are in `folder`, and
        go when it ends if they are in one from `Workers.new_folder`.

        Args:
            kind: The type of the result, by which it is stored as JSON.
            uses_up: Files of earlier stages. Their folders go once this stage is finished.
        """
        if (number := next(self._numbers)) < len(self._records):
            assert self._records[number].title == title
            return _adapter(kind).validate_python(self._records[number].result)
        self.unfinished = folder, passing = [f"{self._folder}/{uuid.uuid4().hex}" for _ in range(2)]
        os.mkdir(folder)
        os.mkdir(passing)
        self._workers.folder = passing
        result = stage(folder)
        shutil.rmtree(passing, ignore_errors=True)
        paths = (f"{inner}/{name}" for inner, _, names in os.walk(folder) for name in names)
        sizes = {path: os.path.getsize(path) for path in paths}
        used_up = sorted(set(map(os.path.dirname, uses_up)))
        stored = _adapter(kind).dump_python(result, mode="json")
        record = _Record(title, folder, sizes, used_up, stored)
        self.unfinished = []
        # Nothing waits for the disk. What a lost machine had not yet written is noticed later.
        (self._folder / f"{number}.json").create_new(json.dumps(vars(record)).encode())
        for each in used_up:
            shutil.rmtree(each, ignore_errors=True)
        return result


@contextlib.contextmanager
def started(output: Path, workers: Workers, job: object) -> Iterator[Stages]:
    """Starts the workers, and yields the stages of the job that fills `output`.

    Its scratch files go when the block ends well or meets a user's mistake. After any other end
    those of the finished stages stay.

    Args:
        job: All that the result depends on, as JSON.
    """
    folder = stages = None
    try:
        with workers.started():
            folder = _scratch_folder(output, workers, job)
            for shared in (folder,) if is_bucket(output) else (folder, output):
                workers.check_shared(os.fspath(shared))
            with scratch_files.naming_a_full_disk(folder):
                yield (stages := Stages(folder, workers, _finished(folder, workers)))
    except BaseException as error:
        for each in stages.unfinished if stages else ():
            shutil.rmtree(each, ignore_errors=True)
        with contextlib.suppress(OSError, TransientError):  # The first error is the one to report.
            if folder and folder.iterdir() and not (stages and isinstance(error, InputError)):
                _LOG.info("The finished stages stay in %s. Run this again to go on.", folder)
            elif folder and _job(output).get("folder") == str(folder):
                discard(output)
        raise
    discard(output)


def discard(output: Path) -> None:
    """Removes the scratch files of the job that was to fill `output`, wherever they are."""
    if job := _job(output):
        Path(job["folder"]).remove()
    (output / FOLDER).remove()


def _job(output: Path) -> dict[str, str]:
    """Returns nothing for a job that was copied or moved here, since its files are another's."""
    try:
        job = _FORMAT.read(output / FOLDER / _JOB).content
    except InputError:
        return {}
    is_scratch = re.fullmatch("recjax-[0-9a-f]{32}", Path(job["folder"]).name)
    return job if is_scratch and job["output"] == str(output) else {}


def _scratch_folder(output: Path, workers: Workers, job: object) -> Path:
    """Returns the folder of an earlier run of this very job, or else a new one."""
    home = workers.scratch or (
        Path(tempfile.gettempdir()) if is_bucket(output) else output / FOLDER
    )
    budget = workers.memory, workers.task_bytes  # It decides how large the files are.
    name = manifest.digest([importlib.metadata.version("recjax"), job, budget, str(home)])
    if (earlier := _job(output)).get("name") == name and Path(earlier["folder"]).is_dir():
        return Path(earlier["folder"])
    if earlier and earlier["name"] != name:
        _LOG.info("The input or the settings have changed, so preprocessing starts again.")
    discard(output)
    folder = home / f"recjax-{uuid.uuid4().hex}"
    home.mkdir()
    _FORMAT.write(
        output / FOLDER / _JOB, {"name": name, "output": str(output), "folder": str(folder)}
    )
    os.mkdir(folder, 0o700)
    return folder


def _finished(folder: Path, workers: Workers) -> list[_Record]:
    """Returns the records, if the files that are still needed are sound, and removes all else."""
    records: list[_Record] = []
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        while True:
            records.append(_Record(**json.loads((folder / f"{len(records)}.json").read_bytes())))
    used_up = {each for record in records for each in record.used_up}
    needed = [record for record in records if record.folder not in used_up]
    files = [file for record in needed for file in record.sizes.items()]
    if not all(workers.map("Checking", scratch_files.is_sound, files)):
        _LOG.warning("Scratch files in %s are damaged, so preprocessing starts again.", folder)
        records, needed = [], []
    elif records:
        _LOG.info("Preprocessing goes on after its stage of %s.", records[-1].title)
    kept = {folder / f"{number}.json" for number in range(len(records))}
    for each in set(folder.iterdir()) - kept - {Path(record.folder) for record in needed}:
        each.remove()
    return records


@functools.cache
def _adapter(kind: Any) -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(kind)
