"""Starts a run on new data with the whole state of another run, its parent."""

import dataclasses
import gc
import logging
import os
from collections.abc import Callable, Collection

import numpy as np

from recjax.checkpoints.dense import DenseState
from recjax.checkpoints.restoring import Checkpoint
from recjax.config.run import RunConfig
from recjax.data import PreparedData, Transform
from recjax.embeddings.dynamic.pool import initial_values, value_columns
from recjax.errors import InputError
from recjax.sharding.hosts import check_agreement, is_first_host
from recjax.storage import Path
from recjax.tasks.metrics import Metrics
from recjax.training.resume import chain, changes, initial_vectors, next_day, restoring
from recjax.training.resume.best import Best, Cuts
from recjax.training.resume.description import Description, Progress, dense_of
from recjax.training.resume.kept_ids import KeptIds
from recjax.training.state import Blueprint, TrainState
from recjax.training.step import CompiledSteps
from recjax.training.workdir import Workdir

_LOG = logging.getLogger(__name__)
_RESET_ROWS = 2**16


@dataclasses.dataclass(frozen=True)
class Parent:
    """A run to continue from. Its folder is only ever read."""

    folder: Workdir
    transform: Transform | None

    @classmethod
    def open(cls, folder: Workdir, config: RunConfig) -> "Parent":
        """Raises what can be known without the data."""
        path, saved = folder.read(
            config.checkpoint.continue_from_step, lambda path: (path, restoring.describe(path))
        )
        changes.check_continued_config(path, saved, config)
        if is_first_host() and saved.progress.data and not folder.result.exists():
            _LOG.warning(
                "%s has not finished, so this run goes on without the rest of its rows.",
                folder.path,
            )
        return cls(folder, folder.transform_of(saved))

    def start(
        self, blueprint: Blueprint, data: PreparedData, tick: Callable[[], None]
    ) -> tuple[TrainState, Progress]:
        """Scores the data with the parent's model, and returns its state. Call it on every host."""
        kept = KeptIds(self.transform, data.transform)
        kept.check(self.folder.path, may_expire=bool(blueprint.config.data.expire_after_runs))

        def take(path: Path) -> tuple[TrainState, Progress]:
            check_agreement(continue_from=path.name)
            saved = restoring.describe(path)
            changes.check_kind_of_data(path, saved, data)
            if is_first_host() and saved.progress.data == data.fingerprint:
                _LOG.warning("These are the rows that %s was trained on.", self.folder.path)
            link = self._link(path, saved, blueprint.config, data, kept, tick)
            gc.collect()  # The parent's tables make room for the grown ones.
            state = _grown_state(path, saved, blueprint, kept)
            links = chain.extended(saved.progress.chain, link)
            return state, Progress(best=_with_cuts_only(saved.progress.best), chain=links)

        return self.folder.read(blueprint.config.checkpoint.continue_from_step, take)

    def _link(
        self,
        path: Path,
        saved: Description,
        config: RunConfig,
        data: PreparedData,
        kept: KeptIds,
        tick: Callable[[], None],
    ) -> chain.Link:
        if not kept.by_table and saved.features != data.features:
            raise InputError(f"{path} was trained on other features than these rows have.")
        old = Blueprint(config, saved.features, saved.num_dense)
        steps = CompiledSteps(restoring.restore(path, old), config, self.transform)
        parts = [kept.as_before(rows) for rows in next_day.rows_to_score(steps, data)]
        line = self.folder.read_metrics(saved.step).get((saved.step, "eval"))
        return chain.Link(
            str(self.folder.path),
            saved.step,
            saved.progress.data,
            data.train.num_rows,
            vars(Metrics.of_line(line).overall) if line else {},
            next_day.score(steps, parts, tick),
            *next_day.changes(kept, parts),
        )


def find_parent(
    folder: Workdir, config: RunConfig, name: str | os.PathLike[str] | None
) -> Parent | None:
    """Returns the run that `folder` is to start from, or `None` if it resumes or starts anew."""
    if name is None:
        return None
    if not os.fspath(name):
        raise InputError("--continue_from is empty. Give the work folder of the run to continue.")
    if os.path.realpath((parent := Workdir(name)).path) == os.path.realpath(folder.path):
        raise InputError(
            f"{folder.path} is the run to continue from, which is never changed. Choose a new work "
            "folder."
        )
    if not folder.steps():
        return Parent.open(parent, config)
    links = folder.read(None, restoring.describe).progress.chain
    is_same = links and (
        links[-1].parent == str(parent.path)  # It may have been removed since.
        or links[-1].parent_data == parent.read(None, restoring.describe).progress.data
    )
    if not is_same:
        raise InputError(
            f"{folder.path} already holds a run that continues "
            f"{links[-1].parent if links else 'no other'}. Choose a new work folder, or leave out "
            "--continue_from to resume that run."
        )
    return None


def earlier_transform(folder: Workdir, parent: Parent | None) -> Transform | None:
    """Returns the transform that the run's own continues, also when it resumes."""
    if parent:
        return parent.transform
    is_continued = folder.steps() and restoring.describe(folder.checkpoint()).progress.chain
    if is_continued and folder.parent_transform.exists():
        return Transform.load(folder.parent_transform)
    return None


def _with_cuts_only(best: Best | None) -> Best | None:
    """Keeps the cuts of the rate. Figures of other held-out rows are no record to beat."""
    if best is None:
        return None
    cuts = Cuts(best.cuts.count, best.cuts.scale)
    return Best(best.metric, higher_is_better=best.higher_is_better, ideal=best.ideal, cuts=cuts)


def _grown_state(path: Path, saved: Description, blueprint: Blueprint, kept: KeptIds) -> TrainState:
    """Returns the saved state in tables that may be larger, where new values have new rows."""
    source, state = Checkpoint(path), blueprint.create_state()
    embed, dense = state.embed, DenseState(dense_of(state), state.embed, state.row_optimizer)
    sizes = {
        (then.vocabulary_size, now.vocabulary_size)
        for then, now in zip(saved.features, blueprint.features, strict=True)
    }
    source.dense = {
        name: _padded(name, source.dense[name], first, sizes)
        for name, first in dense.snapshot().items()
    }
    source.restore(embed, state.row_optimizer, dense)

    sources = {each.name: each.table or each.name for each in blueprint.features}
    trained = {}
    for feature in embed.features:
        name, own = feature.table.name, kept.by_table.get(sources.get(feature.ids_key, ""))
        if own is not None and name not in trained:
            trained[name] = np.flatnonzero(own)
            _reset(state, name, np.flatnonzero(~own))
    initial_vectors.load_vectors(blueprint.config.embeddings, embed, kept.new, trained=trained)
    return state


def _padded(
    name: str,
    saved: np.ndarray,
    first: np.ndarray,
    sizes: Collection[tuple[int | None, int | None]],
) -> np.ndarray:
    """Lengthens a dense array that has an entry for each id, with the values of a new model."""
    if saved.shape == first.shape:
        return saved
    axes = [*zip(saved.shape, first.shape, strict=False)]
    if saved.ndim != first.ndim or any(a != b and (a, b) not in sizes for a, b in axes):
        raise InputError(
            f"The array {name!r} had the shape {saved.shape}, and has {first.shape} with the new "
            "vocabularies. To continue, an axis that depends on a vocabulary must have its size."
        )
    padded = first.copy()
    padded[tuple(slice(size) for size in saved.shape)] = saved
    return padded


def _reset(state: TrainState, name: str, ids: np.ndarray) -> None:
    """Gives ids the rows and optimizer state that they have in a new model."""
    embed, table = state.embed, state.embed.table_spec(name)
    for start in range(0, len(ids), _RESET_ROWS):
        values = initial_values(table, embed.seed, some := ids[start : start + _RESET_ROWS])
        for which, columns in value_columns(table).items():
            if which is None:
                embed.write_rows(name, values[:, columns], some)
            else:
                state.row_optimizer.write_state(embed, name, which, values[:, columns], some)
