"""What an exported folder holds. docs/serving.md specifies the format."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Self

import numpy as np
import pydantic

from recjax.data import Transform
from recjax.embeddings.specs import Combiner
from recjax.errors import InputError, suggest
from recjax.serving import records
from recjax.storage import Path, commit_file, is_bucket, manifest

MANIFEST, TRANSFORM = "export.json", "transform"


def _add_signatures(content: dict[str, Any]) -> dict[str, Any]:
    """Version 1 had one program, of all inputs, whose one output was a logit."""
    score = {
        "name": "score",
        "file": "dense/model.stablehlo",
        "lookups": [lookup["name"] for lookup in content["lookups"]],
        "present": [],
        "dense": True,
        "outputs": [{"name": "probability", "shape": [], "dtype": "float32"}],
        "gives_logit": True,
    }
    return content | {"signatures": [score]}


FORMAT = manifest.Format("a finished recjax export", [_add_signatures])


@dataclasses.dataclass(frozen=True)
class Input:
    """One entry of a batch's ids."""

    name: str
    bag_size: int
    weighted: bool


@dataclasses.dataclass(frozen=True)
class Table:
    """One table, whose arrays are in `folder`. If it is not `hashed`, its keys are 0, 1, 2..."""

    name: str
    folder: str
    num_rows: int
    dim: int
    hashed: bool


@dataclasses.dataclass(frozen=True)
class Lookup:
    """One feature: the activations `name` pool the rows of `table` at the ids of `input`."""

    name: str
    input: str
    table: str
    combiner: Combiner


@dataclasses.dataclass(frozen=True)
class Output:
    """One result of a signature. `shape` is that of one sample."""

    name: str
    shape: tuple[int, ...]
    dtype: str


@dataclasses.dataclass(frozen=True)
class Function:
    """A signature, as the StableHLO in `file`.

    It takes the model's weights, the dense values, the activations of each of `lookups`, and the
    places that hold an id in each of `present`.

    Attributes:
        dense: If false, it takes dense values of width 0.
        gives_logit: Whether the output is still to go through a sigmoid.
    """

    name: str
    file: str
    lookups: tuple[str, ...]
    present: tuple[str, ...]
    dense: bool
    outputs: tuple[Output, ...]
    gives_logit: bool = False


@dataclasses.dataclass(frozen=True)
class Program:
    """What all signatures share.

    Attributes:
        weights: The name and the file of each.
        calling_convention: The version of `jax.export`'s.
        settings: The `[model]` table of a run. With the weights it describes a built-in model
            without StableHLO, so that no JAX release can strand it.
    """

    weights: tuple[tuple[str, str], ...]
    platforms: tuple[str, ...]
    calling_convention: int
    jax_version: str
    settings: Mapping[str, Any] | None


@dataclasses.dataclass(frozen=True)
class Contents:
    """The fields of the manifest.

    Attributes:
        dense: The names of the dense columns.
        tables: By rising width. Stores number the rows of all of them in this order.
        transform: Its fingerprint, if there is one.
        files: The SHA-256 of each file outside the transform, by path.
        signatures: The first is the default.
    """

    dtype: records.DType
    dense: tuple[str, ...]
    inputs: tuple[Input, ...]
    tables: tuple[Table, ...]
    lookups: tuple[Lookup, ...]
    program: Program
    transform: str | None
    files: Mapping[str, str]
    signatures: tuple[Function, ...]

    def signature(self, name: str | None) -> Function:
        """Returns the signature of this name, or for `None` the default."""
        by_name = {each.name: each for each in self.signatures}
        if name is not None and name not in by_name:
            raise InputError(f"The model has no signature {name!r}. {suggest(name, by_name)}")
        return self.signatures[0] if name is None else by_name[name]

    def inputs_of(self, signature: Function) -> tuple[Input, ...]:
        """Returns the entries of a batch's ids that a signature reads."""
        names = {each.input for each in self.lookups if each.name in signature.lookups}
        return tuple(each for each in self.inputs if each.name in names)

    @property
    def activation_shapes(self) -> dict[str, tuple[int, ...]]:
        return activation_shapes(self.lookups, self.inputs, self.tables)


def activation_shapes(
    lookups: Iterable[Lookup], inputs: Iterable[Input], tables: Iterable[Table]
) -> dict[str, tuple[int, ...]]:
    """Returns the shape of one sample's activations from each lookup."""
    sizes, dims = {each.name: each.bag_size for each in inputs}, {t.name: t.dim for t in tables}
    return {
        each.name: (*([sizes[each.input]] if each.combiner == "none" else []), dims[each.table])
        for each in lookups
    }


@dataclasses.dataclass(frozen=True)
class Export:
    """An exported model on disk.

    Attributes:
        version: That of the format that it was written in.
        verify: Whether each file is checked against its SHA-256 before it is used.
    """

    path: Path
    contents: Contents
    version: int
    verify: bool = True

    @classmethod
    def open(cls, path: str | os.PathLike[str], *, verify: bool = True) -> Self:
        """Reads the manifest, and nothing else yet."""
        folder = Path(path)
        if (folder / "checkpoints").exists() and not (folder / MANIFEST).exists():
            raise InputError(f"{folder} is a work folder. Run `recjax export` on it first.")
        content, version, _ = FORMAT.read(folder / MANIFEST)
        return cls(folder, pydantic.TypeAdapter(Contents).validate_python(content), version, verify)

    @functools.cached_property
    def fingerprint(self) -> str:
        """Names this model's rows in a store. It changes with any key, value or the transform."""
        contents = self.contents
        files = {name: sha for name, sha in contents.files.items() if name.startswith("tables/")}
        return manifest.digest([self.version, files, contents.transform])

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """The store's number of each table's first row, and then the number of all rows."""
        sizes = (table.num_rows for table in self.contents.tables)
        return np.array(list(itertools.accumulate(sizes, initial=0)), np.int64)

    def load_transform(self) -> Transform | None:
        """Returns the encoder of raw rows, if the model was exported with one."""
        if self.contents.transform is None:
            return None
        transform = Transform.load(self.path / TRANSFORM, verify=self.verify)
        if transform.fingerprint != self.contents.transform:
            raise InputError(f"{self.path / TRANSFORM} is another model's. Copy the export again.")
        return transform

    def file(self, name: str) -> Path:
        """Returns the path of one of the manifest's files, once it is checked."""
        path = self.path / name
        if not path.exists():
            raise InputError(f"{path} is missing. Copy the whole export again.")
        if self.verify and checksum(path) != self.contents.files[name]:
            raise InputError(f"{path} is damaged, or is another model's. Copy the export again.")
        return path

    def array(self, name: str) -> np.ndarray:
        """Returns the array in one of the manifest's `.npy` files."""
        return load_array(self.file(name))


def checksum(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open() as file:
        while data := file.read(2**22):
            digest.update(data)
    return digest.hexdigest()


def load_array(path: Path) -> np.ndarray:
    """Returns a `.npy` file's array, memory-mapped if the file is local."""
    try:
        if is_bucket(path):
            return np.load(io.BytesIO(path.read_bytes()), allow_pickle=False)
        return np.asarray(np.load(str(path), mmap_mode="r", allow_pickle=False))
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the export again.") from error


@contextlib.contextmanager
def start_array(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    """Yields a new `.npy` file, to which the caller writes the array's bytes."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    with commit_file(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        yield file
