"""Where recjax keeps what it can make again."""

import pathlib

import platformdirs


def cache_folder(name: str) -> pathlib.Path:
    """Returns the folder `name` in the user's cache. It may not exist yet."""
    return platformdirs.user_cache_path("recjax") / name
