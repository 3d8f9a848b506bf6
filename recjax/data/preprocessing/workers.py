"""Runs a step's tasks on this machine's threads or on a Dask cluster, within a memory budget."""

import concurrent.futures
import contextlib
import os
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

import rich.console
import rich.progress

from recjax.errors import InputError
from recjax.storage import Path, is_bucket

T = TypeVar("T")

_UNITS = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12}
_UNITS |= {"ki": 2**10, "mi": 2**20, "gi": 2**30, "ti": 2**40}
_MIN_MEMORY = 2**20
_THREAD_MEMORY = 2**28


def parse_memory(memory: int | str) -> int:
    """Returns the bytes in a size such as "2GiB" or "500MB"."""
    match = re.fullmatch(r"([0-9]+\.?[0-9]*) *([kmgt]i?|)b?", str(memory).strip().lower())
    if not match or (size := int(float(match[1]) * _UNITS[match[2]])) < _MIN_MEMORY:
        raise InputError(f"The memory budget is {memory!r}; give 1MiB or more, such as 2GiB.")
    return size


class Workers:
    """Runs tasks with `map`, once it has been started.

    Attributes:
        memory: The budget of each process, in bytes.
        task_bytes: How much data a task may hold. It works on a few copies of that.
        scratch: Where their scratch folder is to be, if the user has said so.
        folder: In which `new_folder` makes folders. Each stage sets it.
        on_progress: To be called whenever work has advanced.
    """

    def __init__(
        self,
        memory: int | str,
        scheduler: str | None,
        show_progress: bool,
        on_progress: Callable[[], object] | None = None,
        scratch: str | os.PathLike | None = None,
    ):
        if scratch and is_bucket(scratch):
            raise InputError(f"The scratch folder must be on a disk; {scratch} is in a bucket.")
        self.scratch = Path(scratch) if scratch else None
        self.on_progress = on_progress or (lambda: None)
        self.are_local, self.folder = scheduler is None, ""
        self.memory, self._scheduler = parse_memory(memory), scheduler
        self._progress = rich.progress.Progress(
            *rich.progress.Progress.get_default_columns(),
            rich.progress.TimeElapsedColumn(),
            console=rich.console.Console(stderr=True, quiet=not show_progress),
            disable=not show_progress,
        )

    @contextlib.contextmanager
    def started(self) -> Iterator[None]:
        """Starts the workers. Threads have ended when the block has."""
        with contextlib.ExitStack() as stack:
            if self._scheduler is None:
                threads = max(min(_num_cores(), self.memory // _THREAD_MEMORY), 1)
                self._executor = stack.enter_context(concurrent.futures.ThreadPoolExecutor(threads))
            else:
                self._client = client = stack.enter_context(_connect(self._scheduler))
                threads = max(client.nthreads().values(), default=1)
                self._executor = client.get_executor(pure=False)
            self.task_bytes = self.memory // (16 * threads)
            stack.enter_context(self._progress)
            yield

    def check_shared(self, folder: str) -> None:
        """Raises `InputError` unless every worker sees a folder of this machine."""
        seen = {} if self.are_local else self._client.run(os.path.isdir, folder)
        for address in (address for address in seen if not seen[address]):
            raise InputError(
                f"The Dask worker at {address} cannot see {folder}. Workers need a file system "
                "that all of them share at the same path: put the output there, or for an output "
                "in a bucket name such a folder with --scratch."
            )

    def new_folder(self) -> str:
        """Returns an empty folder, which every worker sees and which lasts as long as the stage."""
        return tempfile.mkdtemp(dir=self.folder)

    def map(self, title: str, function: Callable[..., T], tasks: Iterable[tuple]) -> list[T]:
        """Returns `function(*task)` for each task, or raises the earliest task's error.

        A step without a `title` shows no progress bar.
        """
        futures = [self._executor.submit(function, *task) for task in tasks]
        # Not `Progress.track`: its thread outlives an error, and can keep Python from exiting.
        bar = self._progress.add_task(title, total=len(futures), visible=bool(futures and title))
        try:
            for future in futures:
                future.result()
                self._progress.advance(bar)
                self.on_progress()
            return [future.result() for future in futures]
        finally:
            for future in futures:
                future.cancel()


def _num_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _connect(address: str) -> Any:
    try:
        import distributed
    except ImportError as error:
        raise InputError("A scheduler needs Dask: pip install 'recjax[dask]'.") from error
    try:
        return distributed.Client(address, timeout=10, set_as_default=False)
    except (OSError, ValueError) as error:
        raise InputError(f"Cannot reach a Dask scheduler at {address}: {error}") from error
