"""Writing a work folder's files so that a crash leaves the old one or the new one."""

import os

from etils import epath

from recjax.storage.paths import is_bucket


def make_durable(path: epath.Path) -> None:
    """Returns when a file that has been written would survive the loss of this machine."""
    if not is_bucket(path):
        with open(path, "rb") as file:
            os.fsync(file.fileno())


def replace_text(path: epath.Path, text: str) -> None:
    if is_bucket(path):
        path.write_text(text)
        return
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text)
    make_durable(partial)
    partial.replace(path)
