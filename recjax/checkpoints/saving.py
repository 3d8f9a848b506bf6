"""Saves a checkpoint in two stages: a copy to host memory, and then its files."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from recjax.checkpoints import folder, table_files
from recjax.checkpoints.barrier import Barrier
from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.manifest import Manifest, TableMetadata
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.dynamic import saving as dynamic
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.specs import tables_of
from recjax.errors import InputError, TransientError
from recjax.sharding.hosts import is_first_host
from recjax.storage import Path


class Snapshot:
    """This host's part of the state at one step. Create and write it on every host.

    Args:
        dense: An NNX object, or a tuple, list or dict of them.
        run: For `Manifest.run`.
        is_final: Skips the copy on a CPU. No step may then be taken until it is written.
    """

    def __init__(
        self,
        embed: EmbeddingCollection,
        row_optimizer: RowOptimizer,
        dense: Any,
        *,
        run: dict[str, Any] | None = None,
        is_final: bool = False,
    ) -> None:
        from recjax.checkpoints import orbax_files  # Orbax is slow to import.

        self._write_dense = orbax_files.write
        self.step, self._run = int(row_optimizer.step.get_value()), run
        arrays = DenseState(dense, embed, row_optimizer)
        self._dense = arrays.snapshot()
        self._must_be_finite = [name for name, leaf in arrays.leaves.items() if leaf.must_be_finite]
        self._tables = {name: TableMetadata.of(t) for name, t in tables_of(embed.features).items()}
        self._dynamic_tables = tuple(sorted(embed.dynamic_tables))
        self._static = table_files.Snapshot(embed, row_optimizer, is_final=is_final)
        self._dynamic = dynamic.snapshot(embed)
        self._barrier = Barrier()
        self._earlier: list[int] | None = None

    def write(self, path: Path) -> None:
        """Commits `path/<step>` when every host has written its part. Any thread may call it, once.

        Raises:
            InputError: On every host, if a value is not finite, if `path` has this step or a later
                one, or if the storage refuses.
            TransientError: On every host, if the storage has failed in a way that may pass.
        """
        checkpoint = path / str(self.step)
        self._on_all_hosts(self._begin, checkpoint)
        try:
            self._on_all_hosts(self._write_part, checkpoint)
        except InputError:
            if is_first_host():  # Gives a full disk its room back.
                with contextlib.suppress(InputError, OSError, TransientError):
                    folder.remove_partial(path)
            raise
        self._on_all_hosts(folder.commit if is_first_host() else lambda _: None, checkpoint)

    def _begin(self, checkpoint: Path) -> None:
        self._earlier = folder.steps_in(checkpoint.parent)
        if not is_first_host():
            return
        if self._earlier and self._earlier[-1] >= self.step:
            raise InputError(
                f"{checkpoint.parent} already has a checkpoint of step {self._earlier[-1]}, so "
                f"step {self.step} is not saved. Choose a new folder."
            )
        folder.prepare(checkpoint)

    def _write_part(self, checkpoint: Path) -> None:
        partial = folder.partial_path(checkpoint)
        for name in self._must_be_finite:
            if not np.isfinite(self._dense[name]).all():
                raise FloatingPointError(name)
        self._static.write(partial / "tables")
        self._dynamic.write(partial / "dynamic")
        if is_first_host():
            crc32 = self._write_dense(partial, self._dense)
            tables = self._tables, self._dynamic_tables
            Manifest(self.step, jax.process_count(), *tables, crc32, self._run).write(partial)

    def _on_all_hosts(self, stage: Callable[[Path], None], checkpoint: Path) -> None:
        def explained() -> None:
            try:
                stage(checkpoint)
            except (FloatingPointError, OSError, TransientError) as error:
                raise self._failure(checkpoint.parent, error) from error

        self._barrier.run(explained)

    def _failure(self, path: Path, error: Exception) -> Exception:
        kept = f" The checkpoint of step {self._earlier[-1]} is intact." if self._earlier else ""
        if isinstance(error, FloatingPointError):
            keys = "optimizer.learning_rate, or set schedule.warmup_steps or train.clip_norm"
            return InputError(
                f"Step {self.step} is not saved, because {str(error)!r} holds NaN or infinity."
                f"{kept} Lower {keys if self._run else 'the learning rate, or clip the gradients'}."
            )
        message = f"Cannot save step {self.step} in {path}. {str(error).rstrip('.')}.{kept}"
        if isinstance(error, TransientError):
            return TransientError(message)
        return InputError(f"{message} Check its free space and permissions, and try again.")
