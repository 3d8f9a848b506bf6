"""Checks that every host can write to the work folder, and that all see the same one."""

import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.errors import InputError
from recjax.storage import Path, commit_file

_CURE = "Give a --workdir that every host may write to: a bucket, or a folder that all mount."


def check_workdir(workdir: str) -> str:
    """Writes a file, reads those of all hosts, and removes it. Call it on every host."""
    folder, host = Path(workdir), jax.process_index()
    token = multihost_utils.broadcast_one_to_all(np.frombuffer(os.urandom(8), np.uint8))
    content = token.tobytes()
    files = [folder / f".doctor-{content.hex()}-{each}" for each in range(jax.process_count())]
    try:
        _write_and_read(files, host, content)
    except OSError as error:
        raise InputError(f"{error}. {_CURE}") from error
    return f"{folder} can be written, listed and read{' by all hosts' if len(files) > 1 else ''}"


def _write_and_read(files: list[Path], host: int, content: bytes) -> None:
    # A host that fails still meets the others twice, or they would wait for it.
    own, folder, is_written = files[host], files[host].parent, False
    try:
        try:
            with commit_file(own) as file:
                file.write(content)
            is_written = True
        finally:
            written = multihost_utils.process_allgather(np.array(is_written)).ravel()
        for other in np.flatnonzero(written):
            if not files[other].exists() or files[other].read_bytes() != content:
                raise InputError(
                    f"Host {host} does not find what host {other} wrote to {folder}. {_CURE}"
                )
        if own not in folder.iterdir():
            raise InputError(f"A new file is missing from the listing of {folder}. {_CURE}")
    finally:
        multihost_utils.sync_global_devices("read the work folder")
        if is_written:
            own.remove()
