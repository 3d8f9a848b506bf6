"""The JSON files that describe what is stored, with their versions, checksums and upgrades."""

import dataclasses
import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from recjax.errors import InputError
from recjax.storage.paths import Path

Content = dict[str, Any]


def digest(content: object) -> str:
    """Returns a short fingerprint of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:32]


def stated(value: Any) -> Any:
    """Returns what `dataclasses.asdict` does, less the fields that are at their defaults.

    So a new field changes no fingerprint until it is used. Version 1 stored every field, so a
    class of that time names the last of those in `LAST_FIELD_OF_VERSION_1`, and they all stay.
    """
    if isinstance(value, Mapping):
        return {key: stated(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [stated(each) for each in value]
    if not dataclasses.is_dataclass(value):
        return value
    content, last = {}, getattr(value, "LAST_FIELD_OF_VERSION_1", None)
    for field in dataclasses.fields(value):
        make = field.default_factory
        default = field.default if make is dataclasses.MISSING else make()
        if last or getattr(value, field.name) != default:
            content[field.name] = stated(getattr(value, field.name))
        last = None if field.name == last else last
    return content


class Manifest(NamedTuple):
    """A manifest that has been read.

    Attributes:
        content: In the form of the latest version.
        version: The one that it was written in.
        stored: The content as it was written. Fingerprints are made of this and `version`.
    """

    content: Content
    version: int
    stored: Content


@dataclasses.dataclass(frozen=True)
class Format:
    """One kind of manifest.

    Attributes:
        what: Names the folder's kind in messages, such as "a finished recjax export".
        upgrades: The first turns the content of version 1 into that of version 2, and so on. Add
            one whenever an earlier release would misread what is written now.
    """

    what: str
    upgrades: Sequence[Callable[[Content], Content]] = ()

    @property
    def version(self) -> int:
        return 1 + len(self.upgrades)

    def write(self, path: Path, content: Content, *, version: int | None = None) -> None:
        """Commits the file. `version` is for copying a manifest's `stored` content."""
        head = {"version": version or self.version, "checksum": digest(content)}
        path.write_text(json.dumps(head | content, indent=1))

    def read(self, path: Path) -> Manifest:
        """Checks the file against its checksum, and upgrades it in memory."""
        try:
            stored = json.loads(path.read_bytes())
            version, checksum = stored.pop("version"), stored.pop("checksum", None)
        except (*_ABSENT, ValueError, KeyError, TypeError, AttributeError) as error:
            cause = "there is no such file" if isinstance(error, _ABSENT) else error
            raise InputError(
                f"{path.parent} is not {self.what}: its {path.name} is missing or damaged "
                f"({cause})."
            ) from error
        if version not in range(1, self.version + 1):
            raise InputError(
                f"{path} has format version {version}, and this recjax reads up to version "
                f"{self.version}. Use the release that wrote it, or a later one."
            )
        if checksum != digest(stored):
            raise InputError(
                f"{path} was changed after it was written. Restore it or make it again."
            )
        content = json.loads(json.dumps(stored))
        for upgrade in self.upgrades[version - 1 :]:
            content = upgrade(content)
        return Manifest(content, version, stored)


_ABSENT = FileNotFoundError, NotADirectoryError, IsADirectoryError
