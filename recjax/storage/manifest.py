"""The JSON file that marks a folder as finished and gives its format's version."""

import hashlib
import json
from typing import Any

from etils import epath

from recjax.errors import InputError


def digest(content: object) -> str:
    """Returns a short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def write(path: epath.Path, version: int, content: dict[str, Any]) -> None:
    path.write_text(
        json.dumps({"version": version, "checksum": digest(content), **content}, indent=1)
    )


def read(path: epath.Path, version: int, what: str) -> dict[str, Any]:
    """Returns what `write` was given. `what` names the folder's kind in messages."""
    try:
        content = json.loads(path.read_text())
        found, checksum = content.pop("version"), content.pop("checksum", None)
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(
            f"{path.parent} is not {what}: its {path.name} is missing or damaged ({error})."
        ) from error
    if found != version:
        raise InputError(
            f"{path} has format version {found}, and this recjax reads version {version}. Use "
            "the release that wrote it, or a later one."
        )
    if checksum != digest(content):
        raise InputError(f"{path} was changed after it was written. Restore it or make it again.")
    return content
