"""The user's own code, which `--package` sends to the workers beside recjax."""

import dataclasses
import os
import pathlib
import tomllib
from typing import Self

from recjax.config.loading import config_to_dict
from recjax.config.run import RunConfig
from recjax.display import format_bytes
from recjax.errors import InputError

_MAX_BYTES = 100 * 2**20
_BUILT = ("__pycache__", "*.egg-info", "*.so")
_BUILT_AT_THE_TOP = ("build", "dist")


@dataclasses.dataclass(frozen=True)
class Package:
    """Files under `root`: a project that the workers install, or modules for their path.

    The default has no files, and stands for a launch without `--package`.
    """

    root: pathlib.Path | None = None
    files: tuple[pathlib.Path, ...] = ()
    is_project: bool = False

    @classmethod
    def at(cls, path: str) -> Self:
        """Takes all files of an installable project, and of any other folder the `.py` files."""
        folder = pathlib.Path(path).expanduser().resolve()
        if not folder.is_dir():
            raise InputError(f"--package takes a folder, and {folder} is not one.")
        is_project = _is_project(folder)
        files = [file for file in _walk(folder) if is_project or file.suffix == ".py"]
        if not files:
            raise InputError(f"--package is {folder}, which holds no Python module.")
        sizes = {file: file.stat().st_size for file in files}
        if sum(sizes.values()) > _MAX_BYTES:
            raise InputError(
                f"--package holds {format_bytes(sum(sizes.values()))}, and its largest file is "
                f"{max(files, key=sizes.__getitem__)}. Move data and runs out of it, or name only "
                "the folder of your modules, whose other files stay behind."
            )
        # A folder with an __init__.py is imported by its own name.
        is_named = not is_project and (folder / "__init__.py").exists()
        return cls(folder.parent if is_named else folder, tuple(files), is_project)

    @property
    def import_paths(self) -> list[str]:
        """What `sys.path` needs on this machine to find the modules without an install."""
        if self.root is None:
            return []
        return [str(self.root), *([str(self.root / "src")] if self.is_project else [])]

    def contents(self) -> dict[str, bytes]:
        """Returns the files, by their names in the archive that `worker.sh` unpacks."""
        top = "project" if self.is_project else "modules"
        return {f"{top}/{self._name(file)}": file.read_bytes() for file in self.files}

    def require_classes(self, config: RunConfig) -> None:
        """Raises `InputError` if `config` names a class that only this machine could import."""
        if self.is_project:  # Any of its dependencies may provide the class.
            return
        names = {self._name(file) for file in self.files}
        for section in "model", "task":
            kind = config_to_dict(config).get(section, {}).get("kind", "")
            module, colon, _ = kind.partition(":")
            path = module.replace(".", "/")
            is_sent = (
                path.split("/")[0] == "recjax" or {f"{path}.py", f"{path}/__init__.py"} & names
            )
            if colon and not is_sent:
                raise InputError(
                    f"{section}.kind is {kind!r}, but the workers would not get {path}.py. Give "
                    "the folder that holds it, or its project, as --package=DIR."
                )

    def _name(self, file: pathlib.Path) -> str:
        assert self.root
        return file.relative_to(self.root).as_posix()


def _is_project(folder: pathlib.Path) -> bool:
    file = folder / "pyproject.toml"
    try:
        tables = tomllib.loads(file.read_text("utf-8")) if file.is_file() else {}
    except ValueError as error:
        raise InputError(f"Cannot read {file}: {error}") from error
    # A pyproject.toml may hold nothing but the settings of tools.
    return "project" in tables or "build-system" in tables or (folder / "setup.py").is_file()


def _walk(folder: pathlib.Path) -> list[pathlib.Path]:
    """Returns the files in `folder`, without hidden ones, environments and what was built."""

    def is_sent(path: pathlib.Path) -> bool:
        return not (
            any(map(path.match, (".*", *_BUILT)))
            or (path.parent == folder and path.name in _BUILT_AT_THE_TOP)
            or (path / "pyvenv.cfg").exists()
        )

    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if is_sent(pathlib.Path(parent, name))]
        files += [pathlib.Path(parent, name) for name in names]
    return sorted(file for file in files if file.is_file() and is_sent(file))
