"""Lists the data files of a folder, a glob or a Delta table, with their partition keys."""

import concurrent.futures
import json
import os
import re
import tempfile
import urllib.parse
from collections.abc import Callable, Sequence
from typing import TypeVar

import pyarrow as pa

from recjax.data.sources import arrays
from recjax.data.sources.chunk import File, warn_once
from recjax.errors import InputError
from recjax.storage import Path, expand, is_bucket

Result = TypeVar("Result")

_NOT_DATA = re.compile(r"[_.].*|readme.*|.*\.(json|pbtxt|md|toml)", re.IGNORECASE | re.DOTALL)
# What writers and editors leave beside data is passed over without a word.
_LITTER = re.compile(
    r"_(SUCCESS|(common_)?metadata.*|file_list.txt|delta_log|(started|committed)_.*)|readme.*"
    r"|\.(_.*|DS_Store|git.*|ipynb_checkpoints)|.*\.(crc|partial|pbtxt|md|toml)",
    re.IGNORECASE | re.DOTALL,
)
_DELTA_LOG, _NULL_PARTITION = "_delta_log", "__HIVE_DEFAULT_PARTITION__"


def list_files(name: str, exclude: Sequence[Path]) -> list[tuple[File, list]]:
    """Returns the data files at `name`, with day_2 before day_10, and a stamp of each."""
    path = Path(name)
    passed_over: list[Path] = []
    if name and path.exists():
        paths = _in_folder(path, passed_over) if path.is_dir() else [path]
    elif matches := expand(name) if name else []:
        matches = [each for each in matches if each.parent.name != _DELTA_LOG]
        paths = _among(matches, passed_over, any_folder=True)
    else:
        raise InputError(f"There is no file or folder {name!r}, and no file matches it.")
    # Beside other files, a .json file describes them.
    paths = paths or [p for p in passed_over if p.suffix == ".json" and p.name[0] not in "_."]
    files = {each: _partition_keys(each) for each in paths}
    for table in {_above_partitions(each.parent) for each in paths} if paths != [path] else ():
        if (table / _DELTA_LOG).exists():
            live = _delta_files(table)
            own = {p for p in files if _above_partitions(p.parent) == table}
            files = {p: keys for p, keys in files.items() if p not in own}
            files |= {p: keys for p, keys in live.items() if p in own or table == path}
    if not files:
        raise InputError(f"{name} holds no data files. For those in subfolders use '{name}/*'.")
    _warn_of(name, passed_over, {*files, *exclude})
    # Any file of a TorchRec day stands for that day.
    day = re.compile(f"({'|'.join(map(re.escape, arrays.COMPANIONS))})$")
    files = {Path(day.sub(arrays.DENSE, str(each))): keys for each, keys in files.items()}
    paths = sorted(set(files) - set(exclude), key=_natural)
    return [(File(p, s[1], files[p]), s) for p, s in zip(paths, _map(stamp, paths), strict=True)]


def stamp(file: Path) -> list:
    """Returns a file's name, size and time, which change when it does."""
    if not is_bucket(file) and not (os.path.isfile(file) and os.access(file, os.R_OK)):
        raise InputError(f"{file} is not a regular file that may be read. Save the rows in one.")
    found = file.stat()
    return [str(file), found.size, found.modified]


def _map(function: Callable[[Path], Result], paths: list[Path]) -> list[Result]:
    """Asks about each path; in a bucket, without waiting for each answer in turn."""
    if not paths or not is_bucket(paths[0]):
        return list(map(function, paths))
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        return list(pool.map(function, paths))


def _in_folder(folder: Path, passed_over: list[Path]) -> list[Path]:
    """Lists a folder, and the `key=value` subfolders that Spark partitions into."""
    paths = folder.iterdir()
    if folder / ".hoodie" in paths:
        raise InputError(
            f"{folder} is a Hudi table, which recjax does not read. Write its rows as Parquet."
        )
    return _among(paths, passed_over, any_folder=False)


def _among(paths: list[Path], passed_over: list[Path], *, any_folder: bool) -> list[Path]:
    files = []
    for path, is_folder in zip(paths, _map(Path.is_dir, paths), strict=True):
        if _NOT_DATA.fullmatch(path.name) or (
            is_folder and not any_folder and "=" not in path.name
        ):
            passed_over.append(path)
        else:
            files += _in_folder(path, passed_over) if is_folder else [path]
    return files


def _warn_of(name: str, passed_over: list[Path], used: set[Path]) -> None:
    used = used | {_above_partitions(path.parent) for path in used}
    names = [p.name for p in passed_over if p not in used and not _LITTER.fullmatch(p.name)]
    if names:
        listed = ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")
        warn_once(
            f"In {name}, these were passed over: {listed}. To read subfolders use a glob such as "
            f"'{name.rstrip('/*')}/*'. A .json file, or one that starts with _ or ., is read only "
            "if it is named by itself."
        )


def _above_partitions(folder: Path) -> Path:
    while "=" in folder.name and folder.parent != folder:
        folder = folder.parent
    return folder


def _partition_keys(path: Path) -> dict[str, str | None]:
    pairs = (part.split("=", 1) for part in str(path).split("/")[:-1] if "=" in part)
    decoded = {urllib.parse.unquote(key): urllib.parse.unquote(value) for key, value in pairs}
    return {key: None if value == _NULL_PARTITION else value for key, value in decoded.items()}


def _delta_files(table: Path) -> dict[Path, dict[str, str | None]]:
    """Returns the files of a Delta table's current version, each with its constants.

    deltalake reads a copy of the log, so that a bucket needs no second client.
    """
    try:
        import deltalake
    except ImportError as error:
        raise InputError(f"{table} is a Delta table: pip install 'recjax[delta]'.") from error
    entries = [path for path in (table / _DELTA_LOG).iterdir() if path.name[:20].isdigit()]
    first = max(
        (path.name[:20] for path in entries if path.name[20:] == ".checkpoint.parquet"), default=""
    )
    with tempfile.TemporaryDirectory() as copy:
        os.mkdir(f"{copy}/{_DELTA_LOG}")
        for path in entries:
            if path.name >= first:
                with open(f"{copy}/{_DELTA_LOG}/{path.name}", "wb") as file:
                    file.write(path.read_bytes())
        try:
            log = deltalake.DeltaTable(copy)
            if "deletionVectors" in (log.protocol().reader_features or ()):
                raise InputError("it may mark rows as deleted in deletion vectors")
            if log.metadata().configuration.get("delta.columnMapping.mode", "none") != "none":
                raise InputError("it stores its columns under other names")
            added = pa.table(log.get_add_actions(flatten=True))
            # A file that is older than a column lacks it.
            absent = dict.fromkeys(
                field["name"] for field in json.loads(log.schema().to_json())["fields"]
            )
        except (InputError, deltalake.exceptions.DeltaError) as error:
            raise InputError(
                f"Cannot read the Delta table {table}: {error}. Write its rows as Parquet."
            ) from error
    keys = [name for name in added.column_names if name.startswith("partition.")]
    values = {
        key.removeprefix("partition."): added[key].cast(pa.string()).to_pylist() for key in keys
    }
    return {
        table / urllib.parse.unquote(name): absent | {key: each[i] for key, each in values.items()}
        for i, name in enumerate(added["path"].to_pylist())
    }


def _natural(path: Path) -> tuple[list, str]:
    parts = re.split(r"([0-9]+)", str(path))
    return [int(part) if i % 2 else part for i, part in enumerate(parts)], str(path)
