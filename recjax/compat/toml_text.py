"""Writes settings as a config file."""

from collections.abc import Mapping
from typing import Any

import tomli_w


def to_toml(settings: Mapping[str, Any], comment: str) -> str:
    """Returns `settings` as TOML that opens with `comment`."""
    header = "".join(f"# {line}\n" for line in comment.splitlines())
    stated = {key: value for key, value in settings.items() if value != {}}
    return f"{header}\n{tomli_w.dumps(stated)}".rstrip()
