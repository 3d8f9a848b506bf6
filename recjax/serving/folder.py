"""What an exported folder holds. docs/serving.md specifies the format."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import itertools
import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any, Self

import numpy as np
import pyarrow as pa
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
        "dense": content["dense"],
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
    """One table, whose arrays are in `folder`. If it is not `hashed`, its keys are 0, 1, 2...

    Attributes:
        num_rows: Those that this export holds.
        num_removed: In a delta, the keys that went.
        rows_in_chain: In a delta, the rows that the table has once it is applied.
    """

    name: str
    folder: str
    num_rows: int
    dim: int
    hashed: bool
    num_removed: int = 0
    rows_in_chain: int | None = None

    @property
    def size(self) -> int:
        """The number of rows that the model has."""
        return self.num_rows if self.rows_in_chain is None else self.rows_in_chain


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
        dense: The names of the dense values that it takes.
        gives_logit: Whether the output is still to go through a sigmoid.
    """

    name: str
    file: str
    lookups: tuple[str, ...]
    present: tuple[str, ...]
    dense: tuple[str, ...]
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
class Parent:
    """The export that a delta stands on. Its `path` is relative to the delta's, where it can be."""

    path: str
    fingerprint: str

    @classmethod
    def of(cls, parent: "Export", delta: Path) -> Self:
        (root, path), (own_root, own) = _split(parent.path), _split(delta)
        relative = posixpath.relpath(path, own) if root == own_root else root + path
        return cls(relative, parent.fingerprint)

    def folder(self, delta: Path) -> Path:
        root, own = _split(delta)
        is_whole = is_bucket(self.path) or posixpath.isabs(self.path)
        return Path(self.path if is_whole else root + posixpath.normpath(f"{own}/{self.path}"))


def _split(path: Path) -> tuple[str, str]:
    """Returns a path's bucket, or "" for the disk, and the absolute path in that."""
    if not is_bucket(path):
        return "", os.path.realpath(path)
    scheme, _, bucket, *names = str(path).split("/")
    return f"{scheme}//{bucket}", "/" + "/".join(names)


@dataclasses.dataclass(frozen=True)
class Contents:
    """The fields of the manifest.

    Attributes:
        dense: The names of the dense columns.
        tables: By rising width. Stores number the rows of all of them in this order.
        transform: Its fingerprint, if there is one.
        files: The SHA-256 of each file outside the transform, by path.
        signatures: The first is the default.
        step: That of the checkpoint, if it came from a run; `metrics` are its held-out figures.
        parent: Set in a delta. That has no transform of its own if its parent has the same.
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
    step: int | None = None
    metrics: Mapping[str, float | None] = dataclasses.field(default_factory=dict)
    parent: Parent | None = None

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
        parent = [contents.parent.fingerprint] if contents.parent else []
        return manifest.digest([self.version, files, contents.transform, *parent])

    @functools.cached_property
    def parent(self) -> "Export | None":
        """The export that this one stands on, if it is a delta."""
        if (named := self.contents.parent) is None:
            return None
        path = named.folder(self.path)
        if not (path / MANIFEST).exists():
            raise InputError(
                f"{self.path} is a delta, and its base {path} is missing. Put that export back."
            )
        parent = Export.open(path, verify=self.verify)
        if parent.fingerprint != named.fingerprint:
            raise InputError(
                f"{self.path} is a delta, and {path} is not its base: that had the fingerprint "
                f"{named.fingerprint}, not {parent.fingerprint}. Put that export back."
            )
        return parent

    @property
    def chain(self) -> "list[Export]":
        """The full export, and then each delta up to this one."""
        chain: list[Export] = [self]
        while parent := chain[-1].parent:
            chain.append(parent)
        return chain[::-1]

    @functools.cached_property
    def first_rows(self) -> np.ndarray:
        """The store's number of each table's first row, and then the number of all rows."""
        sizes = (table.num_rows for table in self.contents.tables)
        return np.array(list(itertools.accumulate(sizes, initial=0)), np.int64)

    def load_transform(self) -> Transform | None:
        """Returns the encoder of raw rows, if the model was exported with one."""
        if self.contents.transform is None:
            return None
        owner: Export = self
        while owner.parent and owner.parent.contents.transform == self.contents.transform:
            owner = owner.parent
        transform = Transform.load(owner.path / TRANSFORM, verify=self.verify)
        if transform.fingerprint != self.contents.transform:
            raise InputError(f"{owner.path / TRANSFORM} is another model's. Copy the export again.")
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
        like = np.load(str(path), mmap_mode="r", allow_pickle=False)
        # NumPy's map holds its file open, and a chain of deltas has more than a process may open.
        # Arrow's does not, but takes no name that is not UTF-8.
        with open(str(path), "rb") as raw, pa.memory_map(f"/dev/fd/{raw.fileno()}") as file:
            return np.ndarray(like.shape, like.dtype, file.read_buffer(), like.offset, like.strides)
    except (ValueError, EOFError) as error:
        raise InputError(f"{path} is damaged ({error}). Copy the export again.") from error


@contextlib.contextmanager
def start_array(path: Path, dtype: np.dtype, shape: tuple[int, ...]) -> Iterator[IO[bytes]]:
    """Yields a new `.npy` file, to which the caller writes the array's bytes."""
    header = {"descr": dtype.str, "fortran_order": False, "shape": tuple(map(int, shape))}
    with commit_file(path) as file:
        np.lib.format.write_array_header_1_0(file, header)
        yield file
