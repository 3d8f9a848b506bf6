"""How often and how lately training has seen each value, which only a continued run needs.

They lie in `counts/` within a transform's folder. They are no part of its fingerprint, and exports
leave them out.
"""

import dataclasses
import zlib
from collections.abc import Iterable, Mapping
from typing import Self

import numpy as np

from recjax.data.fitted.vocabulary import load_array, save_array
from recjax.errors import InputError
from recjax.storage import Path, commit_file, manifest

FOLDER = "counts"
RECORD = np.dtype([("hash", "<u8"), ("count", "<u4"), ("age", "<u4")])
"""A value's `mix(key)`, its count over all runs, and the runs since the last one that saw it."""

_FILE, _FORMAT = "counts.json", manifest.Format("the counts of a transform's values")


def records_of(hashes: np.ndarray, counts: np.ndarray, ages: np.ndarray | int = 0) -> np.ndarray:
    records = np.empty(len(hashes), RECORD)
    records["hash"], records["count"], records["age"] = hashes, np.minimum(counts, 2**32 - 1), ages
    return records


@dataclasses.dataclass(frozen=True)
class Counts:
    """A file of records for each vocabulary that has any, by rising hash.

    Attributes:
        files: By table, its file's `name`, its `size` in records, and its `crc32`.
    """

    folder: Path
    files: dict[str, dict]

    @classmethod
    def load(cls, transform_folder: Path) -> Self:
        """Opens those of a transform. The first release kept none."""
        path = transform_folder / FOLDER / _FILE
        return cls(path.parent, _FORMAT.read(path).content["files"] if path.exists() else {})

    @classmethod
    def write(cls, transform_folder: Path, tables: Mapping[str, Iterable[np.ndarray]]) -> Self:
        """Stores each table's records, which come in parts."""
        folder, files = transform_folder / FOLDER, {}
        for number, (table, parts) in enumerate(tables.items()):
            size = crc32 = 0
            with commit_file(folder / f"{number}.bin") as file:
                for records in parts:
                    file.write(data := records.tobytes())
                    size, crc32 = size + len(records), zlib.crc32(data, crc32)
            files[table] = {"name": f"{number}.bin", "size": size, "crc32": crc32}
        if files:
            _FORMAT.write(folder / _FILE, {"files": files})
        return cls(folder, files)

    def read(self, table: str) -> np.ndarray:
        """Returns a table's checked records, which are memory-mapped if they are local."""
        if not (file := self.files.get(table)):
            return np.zeros(0, RECORD)
        records = load_array(path := self.folder / file["name"], RECORD, file["size"])
        if zlib.crc32(records.view(np.uint8).data) != file["crc32"]:
            raise InputError(
                f"{path} is damaged. Copy it again, or remove {self.folder} to count anew."
            )
        return records

    def save(self, transform_folder: Path) -> None:
        """Copies them to a transform's folder, in place of those that it has."""
        folder = transform_folder / FOLDER
        if self.load(transform_folder).files == self.files:
            return
        (folder / _FILE).remove()
        for table, file in self.files.items():
            save_array(folder / file["name"], self.read(table))
        if self.files:
            _FORMAT.write(folder / _FILE, {"files": self.files})
