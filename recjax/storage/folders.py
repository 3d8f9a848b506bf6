"""Writes a new folder that is finished or can be written again, whatever ends its writer."""

import contextlib
import os
from collections.abc import Iterator, Sequence

from recjax.errors import InputError, TransientError
from recjax.storage.backends import is_partial
from recjax.storage.lease import Lease
from recjax.storage.paths import Path, is_bucket

UNFINISHED = "_unfinished.json"
"""The lease of a folder's writer. What stands beside it may be replaced once its owner is dead."""


def check_free(path: Path, parts: Sequence[str], *, beside: Sequence[str] = ()) -> None:
    """Raises `InputError` unless `path` is absent, empty, or an unfinished folder of `parts`."""
    names = _names(path, beside)
    is_unfinished = UNFINISHED in names and names <= {UNFINISHED, *parts}
    if (names and not is_unfinished) or (not names and path.exists() and not path.is_dir()):
        raise _occupied(path)


@contextlib.contextmanager
def commit_folder(
    path: Path, parts: Sequence[str], *, beside: Sequence[str] = (), kept: Sequence[str] = ()
) -> Iterator[None]:
    """Holds a folder for the block to fill, and empties it again if the block fails.

    It is filled in place, since a bucket cannot rename and a local folder may be a mount or a
    shell's own. Readers know a finished one by its manifest.

    Args:
        parts: The names that the block may write in the folder; nothing else is ever removed. The
            first is the manifest, which the block writes last.
        beside: Names that may be there already, and that stay.
        kept: Those of `parts` that a failed block leaves to the next, and a good one removes.

    Raises:
        InputError: If the folder holds anything else, or another writer has it.
    """
    check_free(path, parts, beside=beside)
    is_new, cleared = not path.exists(), [name for name in parts if name not in kept]
    try:
        with Lease(path / UNFINISHED, strict=True) as lease:
            if not lease.took_over and len(_names(path, beside)) > 1:  # A rival has just finished.
                raise _occupied(path)
            try:
                if lease.took_over:
                    _clear(path, cleared)
                yield
                lease.check()
            except BaseException:
                try:
                    lease.check()
                    _clear(path, cleared)
                    if any((path / name).exists() for name in kept):
                        lease.abandon()
                except (InputError, OSError, TransientError):
                    lease.abandon()
                raise
    except BaseException:
        if is_new and not is_bucket(path):
            with contextlib.suppress(OSError):
                os.rmdir(path)
        raise


def _names(path: Path, beside: Sequence[str]) -> set[str]:
    """Leaves out the files of `commit_file` that are not committed."""
    return {each.name for each in path.iterdir() if not is_partial(each.name)} - set(beside)


def _clear(path: Path, parts: Sequence[str]) -> None:
    for name in parts:
        (path / name).remove()


def _occupied(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is not an empty folder. It may be in use, so it is never written "
        "over: remove it, or choose another."
    )
