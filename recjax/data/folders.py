"""A preprocessed folder's manifest, and the data sets that it describes."""

import dataclasses
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, Self

import pydantic

from recjax.data import store
from recjax.data.block import Block, Layout
from recjax.data.fitted.profile import Profile
from recjax.data.loader import Dataset
from recjax.data.sources.chunk import warn_once
from recjax.data.sources.discovery import PREPROCESSED_FILE as FILE
from recjax.errors import InputError
from recjax.storage import Path, manifest

__all__ = ["FILE", "FORMAT", "TRANSFORM", "Contents", "fingerprint"]

TRANSFORM = "transform"
# Version 2 has further labels, weights and test rows. What it added to the manifest has defaults.
FORMAT = manifest.Format("preprocessed data", [lambda content: content])

_MAX_CHECKED_BYTES = 2**31

_Reader = Callable[[int], Block]


def fingerprint(transform: str, sizes: Sequence[int], crcs: Sequence[int]) -> str:
    """Names the rows and their order, given the sizes of the parts and the CRC of each block."""
    train_rows, _, test_rows = sizes
    return manifest.digest([transform, train_rows, crcs, *([test_rows] if test_rows else [])])


@dataclasses.dataclass(frozen=True)
class Contents:
    """The manifest.

    Attributes:
        transform: The fingerprint of the transform that encoded the rows.
        file_rows: The rows in each full file.
        settings: What the config said.
        checksums: The quick checksum of each block, part after part. Version 1 has none.
    """

    fingerprint: str
    transform: str
    train_rows: int
    eval_rows: int
    skipped_rows: int
    file_rows: int
    settings: dict[str, Any]
    test_rows: int = 0
    checksums: list[int] | None = None
    profile: Profile | None = None

    @classmethod
    def read(cls, folder: Path) -> Self:
        return _adapter().validate_python(FORMAT.read(folder / FILE).content)

    def write(self, folder: Path) -> None:
        FORMAT.write(folder / FILE, dataclasses.asdict(self))

    def datasets(self, folder: Path, layout: Layout) -> list[Dataset]:
        """Returns the training, evaluation and test rows, which check each block as it is read."""
        sizes = {"train": self.train_rows, "eval": self.eval_rows, "test": self.test_rows}
        datasets, end = [], 0
        for name, num_rows in sizes.items():
            span = slice(end, end := end + -(-num_rows // layout.block_rows))
            checksums = self.checksums and self.checksums[span]
            read = store.block_reader(folder / name, layout, num_rows, self.file_rows, checksums)
            datasets.append(Dataset(layout, num_rows, read, self.skipped_rows))
        if self.checksums is not None:
            return datasets
        check = _once(functools.partial(self._check_whole, folder, datasets))
        return [
            dataclasses.replace(each, read_block=functools.partial(_after, check, each.read_block))
            for each in datasets
        ]

    def _check_whole(self, folder: Path, datasets: list[Dataset]) -> None:
        """Version 1 kept the blocks' CRCs only within its fingerprint, which needs all of them."""
        sizes, layout = [each.num_rows for each in datasets], datasets[0].layout
        if sum(sizes) * layout.row_bytes > _MAX_CHECKED_BYTES:
            warn_once(
                f"{folder} is from the first release and too large to check for damage. "
                "Preprocess again to have each block checked as it is read."
            )
            return
        crcs = [
            store.crc(each.read_block(number))
            for each in datasets
            for number in range(-(-each.num_rows // layout.block_rows))
        ]
        if fingerprint(self.transform, sizes, crcs) != self.fingerprint:
            raise InputError(f"The rows in {folder} are damaged. Copy or preprocess them again.")


def _once(function: Callable[[], None]) -> Callable[[], None]:
    lock, cached = threading.Lock(), functools.cache(function)

    def call() -> None:
        with lock:
            cached()

    return call


def _after(check: Callable[[], None], read: _Reader, number: int) -> Block:
    check()
    return read(number)


@functools.cache
def _adapter() -> pydantic.TypeAdapter:
    return pydantic.TypeAdapter(Contents)
