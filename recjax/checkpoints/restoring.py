"""Opens a checkpoint, and restores it on whatever devices there are."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from recjax.checkpoints import folder, manifest, table_files
from recjax.checkpoints.dense import DenseState, concrete, place
from recjax.checkpoints.manifest import Manifest, TableMetadata
from recjax.checkpoints.row_writer import RowWriter
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.dynamic import saving as dynamic
from recjax.embeddings.dynamic.saved_format import Part, read_parts
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.specs import tables_of
from recjax.errors import InputError, TransientError
from recjax.storage import Path

Result = TypeVar("Result")

_NUM_TRIES = 5


class PrunedError(InputError):
    """A checkpoint was removed while it was being read."""

    def __init__(self, path: Path) -> None:
        super().__init__(f"{path} was pruned while it was being read. Choose a later step.")
        self.path = path


class Mismatch(NamedTuple):
    """One way in which a model differs from the saved one.

    Attributes:
        what: "table", "optimizer of table" or "array".
    """

    what: str
    name: str
    saved: str
    here: str

    def describe(self, checkpoint: Path) -> str:
        return (
            f"The {self.what} {self.name!r} is {self.saved} in {checkpoint}, but {self.here} here."
        )


class Checkpoint:
    """A checkpoint's folder, opened for reading. Each part is checked as it is read."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            self.manifest = Manifest.read(path)

    @contextlib.contextmanager
    def reading(self) -> Iterator[None]:
        """Rewrites an error about its files, to say whether it was pruned or is damaged.

        An outage, a refused permission or a later format is neither, and its error is unchanged.
        """
        try:
            yield
        except PrunedError:
            raise
        except (InputError, FileNotFoundError) as error:
            if str(self.path) not in str(error) or "format version" in str(error):
                raise
            if not folder.is_committed(self.path):
                raise PrunedError(self.path) from error
            step = int(self.path.name) if self.path.name.isdecimal() else 0
            earlier = [each for each in folder.steps_in(self.path.parent) if each < step]
            cure = f"go back to step {earlier[-1]}" if earlier else "start again"
            raise InputError(
                f"{str(error).rstrip('.')}. No file was changed. Copy {self.path} again, or move "
                f"it away to {cure}."
            ) from error

    @functools.cached_property
    def dense(self) -> Mapping[str, np.ndarray]:
        """The dense arrays, by name."""
        from recjax.checkpoints import orbax_files  # Orbax is slow to import.

        others = "tables", "dynamic", manifest.FILE, folder.COMMIT_FILE
        with self.reading():
            return orbax_files.read(self.path, self.manifest.dense_crc32, others=others)

    @functools.cached_property
    def chunks(self) -> list[table_files.Chunk]:
        """The index of the tables that are saved by id."""
        with self.reading():
            return table_files.read_index(self.path / "tables", self.manifest.num_hosts)

    @functools.cached_property
    def parts(self) -> list[Part]:
        """The index of the tables that are saved by key."""
        with self.reading():
            return read_parts(self.path / "dynamic") if self.manifest.dynamic_tables else []

    def mismatches(self, embed: EmbeddingCollection, dense: DenseState) -> Iterator[Mismatch]:
        """Yields what keeps it from being restored into these objects, the tables first."""
        saved = self.manifest.tables
        forms = {name: TableMetadata.of(table) for name, table in tables_of(embed.features).items()}
        yield from _mismatches("table", saved, forms, str)
        for name, form in forms.items():
            if name in saved and form.states != (then := saved[name]).states:
                rule = then.optimizer or f"with the state {list(then.states)}"
                yield Mismatch("optimizer of table", name, rule, str(form.optimizer))
        arrays = {name: leaf.shape_dtype for name, leaf in dense.leaves.items()}
        yield from _mismatches("array", self.dense, arrays, _array_type)

    def restore(
        self, embed: EmbeddingCollection, row_optimizer: RowOptimizer, dense: DenseState
    ) -> None:
        """Fills objects that have no `mismatches`, and may be abstract. Call it on every host."""
        parts, chunks = self.parts, self.chunks
        dense.assign(self.dense)
        step = jax.ShapeDtypeStruct((), np.int32)
        row_optimizer.step.set_value(
            place(np.array(self.manifest.step, np.int32), step, embed.mesh)
        )
        _allocate(embed, row_optimizer)
        if embed.dynamic:
            embed.dynamic.clear()
        with self.reading():
            dynamic.restore(self.path / "dynamic", parts, embed, row_optimizer)
            with RowWriter(embed, row_optimizer) as writer:
                wanted = filter(writer.wants, chunks)
                for chunk, values in table_files.read_chunks(self.path / "tables", wanted):
                    writer.write(chunk.table, chunk.state, chunk.ids(), chunk.column, values)


def read_latest(read: Callable[[], Result]) -> Result:
    """Returns `read()`, and calls it again if the checkpoint that it chose is pruned meanwhile.

    Raises:
        TransientError: If that happens five times, or on one of several hosts, which cannot
            start again by itself.
    """
    for _ in range(_NUM_TRIES if jax.process_count() == 1 else 1):
        try:
            return read()
        except PrunedError as error:
            pruned = error
    raise TransientError(
        f"The checkpoints in {pruned.path.parent} are pruned faster than they can be read. Try "
        "again, or have training save less often or keep more of them."
    ) from pruned


def _mismatches(
    what: str, saved: Mapping[str, Any], here: Mapping[str, Any], show: Callable[[Any], str]
) -> Iterator[Mismatch]:
    for name in sorted({*saved, *here}):
        then, now = (show(each[name]) if name in each else "absent" for each in (saved, here))
        if then != now:
            yield Mismatch(what, name, then, now)


def _array_type(array: Any) -> str:
    # A Python number or a 64-bit NumPy array has 32 bits once it has been through `jit`.
    return f"{jax.dtypes.canonicalize_dtype(array.dtype)}{list(array.shape)}"


def _allocate(embed: EmbeddingCollection, row_optimizer: RowOptimizer) -> None:
    """Gives abstract static tables memory, without computing their initial rows."""
    embed.gradient_guard.set_value(concrete(embed.gradient_guard.get_value(), embed.mesh))
    for index, stacked in enumerate(embed.stacks):
        initial = {spec.name: spec.initial_value for spec in stacked.rule.state_specs}
        for name, storage, variable in table_files.stack_arrays(embed, row_optimizer, index):
            is_abstract = isinstance(variable.get_value(), jax.ShapeDtypeStruct)
            if is_abstract and index not in embed.dynamic_stacks:
                variable.set_value(storage.full(initial[name] if name else 0.0))
