"""Packs the local source of recjax, which is on no package index, and the user's own code."""

import dataclasses
import gzip
import hashlib
import importlib.metadata
import io
import json
import pathlib
import re
import sys
import tarfile
import tomllib
import urllib.parse
import urllib.request
from collections.abc import Iterator, Mapping
from typing import Any

from recjax.errors import InputError

SHIPPED = ("pyproject.toml", "CMakeLists.txt", "README.md", "configs", "native", "recjax")
"""What building recjax needs. Data, runs and the history stay behind."""

_PACKAGE = pathlib.Path(__file__).resolve().parents[1]


@dataclasses.dataclass(frozen=True)
class Code:
    """The worker's script, and a `.tar.gz` of all that it installs.

    The archive holds `source/`, `python-version`, `constraints.txt` and the user's own files.
    """

    source: pathlib.Path
    archive: bytes = dataclasses.field(repr=False)
    script: bytes = dataclasses.field(repr=False)

    @property
    def digest(self) -> str:
        """Depends on the files' names and contents, but not on their times."""
        return hashlib.sha256(self.archive).hexdigest()[:16]


def pack_code(source: str | None = None, own_files: Mapping[str, bytes] | None = None) -> Code:
    """Packs a checkout as it is on disk, by default the one that the running code came from.

    The workers get this Python's version and this machine's versions of recjax's direct
    dependencies, so that a re-created slice resumes on the JAX that it began with.
    """
    folder = pathlib.Path(source).expanduser().resolve() if source else _own_source()
    if not (project := _project(folder)):
        raise InputError(f"{folder} is not a checkout of recjax. Give one as --source=DIR.")
    if missing := [name for name in SHIPPED if not (folder / name).exists()]:
        raise InputError(f"{folder} lacks {', '.join(missing)}, which the workers need to build.")
    contents = {f"source/{name}": (folder / name).read_bytes() for name in _files(folder, *SHIPPED)}
    contents |= own_files or {}
    contents["python-version"] = f"{sys.version_info.major}.{sys.version_info.minor}".encode()
    contents["constraints.txt"] = "".join(_pins(project["dependencies"])).encode()
    buffer = io.BytesIO()
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        for name, content in contents.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    script = (_PACKAGE / "launch" / "worker.sh").read_bytes()
    return Code(folder, gzip.compress(buffer.getvalue(), mtime=0), script)


def _own_source() -> pathlib.Path:
    if _project(_PACKAGE.parent):
        return _PACKAGE.parent
    # pip and uv note where they installed a package from.
    installed = importlib.metadata.distributions(name="recjax", path=[str(_PACKAGE.parent)])
    notes = [json.loads(found.read_text("direct_url.json") or "{}") for found in installed]
    url = notes[0].get("url", "") if notes else ""
    folder = pathlib.Path(urllib.request.url2pathname(urllib.parse.urlparse(url).path))
    if not url.startswith("file:") or not _project(folder):
        raise InputError(
            f"The workers build recjax from its source, but this copy was installed from "
            f"{url or 'an unknown place'}, where there is no checkout. Give one as --source=DIR."
        )
    if _modules(folder) != _modules(_PACKAGE.parent):
        raise InputError(
            f"{folder} has changed since recjax was installed from it. Install it again, or send "
            f"it as it is now with --source={folder}."
        )
    return folder


def _project(folder: pathlib.Path) -> dict[str, Any] | None:
    """Returns the `[project]` table, if `folder` is a checkout of recjax."""
    if not (file := folder / "pyproject.toml").is_file():
        return None
    try:
        project = tomllib.loads(file.read_text("utf-8")).get("project", {})
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    return project if project.get("name") == "recjax" else None


def _files(folder: pathlib.Path, *names: str) -> Iterator[str]:
    """Yields the files at and under `names`, without hidden ones and what was built here."""
    for name in names:
        path = folder / name
        if path.name.startswith(".") or path.name == "__pycache__" or path.suffix == ".so":
            continue
        if path.is_file():
            yield name
        # The build installs configs/ in the place of this link.
        elif path.is_dir() and name != "recjax/configs":
            yield from _files(folder, *(f"{name}/{child.name}" for child in sorted(path.iterdir())))


def _modules(folder: pathlib.Path) -> dict[str, bytes]:
    names = [name for name in _files(folder, "recjax") if name.endswith((".py", ".pyi"))]
    return {name: (folder / name).read_bytes() for name in names}


def _pins(requirements: list[str]) -> Iterator[str]:
    for requirement in requirements:
        name = re.split(r"[^\w.-]", requirement)[0]
        if found := next(iter(importlib.metadata.distributions(name=name)), None):
            # A local label such as +cpu describes this machine's build.
            yield f"{name}=={found.version.partition('+')[0]}\n"
