"""Restores a checkpoint on whatever devices there are."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import numpy as np
from flax import nnx

from recjax.checkpoints import dense, folder, table_files
from recjax.checkpoints.row_writer import RowWriter
from recjax.embeddings.dynamic import saving as dynamic
from recjax.embeddings.specs import TableSpec, tables_of
from recjax.errors import InputError
from recjax.sharding.estimate import check_fit
from recjax.storage import Path
from recjax.training.resume.description import Description, TableForm
from recjax.training.state import Blueprint, TrainState


def describe(checkpoint: Path) -> Description:
    with explained_damage(checkpoint):
        return Description.read(checkpoint)


def restore(checkpoint: Path, blueprint: Blueprint, **placement: Any) -> TrainState:
    """Returns the saved state as `blueprint` places it. Call it on every host.

    Args:
        placement: For `Blueprint.create_state`: `devices`, `plan`, `kernel` or `packed`.

    Raises:
        InputError: If the checkpoint is damaged, is of another model, or does not fit.
    """
    saved, state = describe(checkpoint), blueprint.create_state(**placement, abstract=True)
    check_fit(state.embed.plan)
    _check_tables(checkpoint, saved, tables_of(state.embed.features))
    with explained_damage(checkpoint):
        arrays, variables = dense.read(checkpoint, saved.dense_crc32), dense.variables(state)
    shapes = {name: each.get_value().shape for name, each in variables.items()}
    _check_dense(
        checkpoint, saved, blueprint, {name: each.shape for name, each in arrays.items()}, shapes
    )

    for name, array in arrays.items():
        dense.assign(variables[name], array)
    dense.assign(state.row_optimizer.step, np.array(saved.step, np.int32))
    _allocate(state)
    with explained_damage(checkpoint):
        check_dynamic_tables(checkpoint, saved)
        dynamic.restore(checkpoint / "dynamic", state.embed, state.row_optimizer)
        chunks = table_files.read_index(checkpoint / "tables", saved.num_hosts)
        with RowWriter(state) as writer:
            wanted = filter(writer.wants, chunks)
            for chunk, values in table_files.read_chunks(checkpoint / "tables", wanted):
                writer.write(chunk.table, chunk.state, chunk.ids(), chunk.column, values)
    return state


def check_dynamic_tables(checkpoint: Path, saved: Description) -> None:
    if dynamic.saved_tables(checkpoint / "dynamic") != set(saved.dynamic_tables):
        raise InputError(f"{checkpoint / 'dynamic'} is missing or damaged.")


@contextlib.contextmanager
def explained_damage(checkpoint: Path) -> Iterator[None]:
    """Adds the way back to the previous checkpoint to an error that names this one's files."""
    try:
        yield
    except InputError as error:
        if str(checkpoint) not in str(error) or "format version" in str(error):
            raise
        earlier = [
            step for step in folder.steps_in(checkpoint.parent) if step < int(checkpoint.name)
        ]
        cure = f"go back to step {earlier[-1]}" if earlier else "start again"
        raise InputError(
            f"{error} Nothing was changed. Copy {checkpoint} again, or move it away to {cure}."
        ) from error


def _check_tables(checkpoint: Path, saved: Description, tables: Mapping[str, TableSpec]) -> None:
    forms = {name: TableForm.of(table) for name, table in tables.items()}
    then, now = ({name: str(form) for name, form in each.items()} for each in (saved.tables, forms))
    _check_same(checkpoint, "table", then, now)
    for name, form in forms.items():
        if form.states != saved.tables[name].states:
            deep, wide = saved.blueprint.specs()
            old, new = (type(t[name].optimizer).__name__ for t in (tables_of(deep + wide), tables))
            raise _other_optimizer(checkpoint, saved, f"Table {name!r}", old, new)


def _check_dense(
    checkpoint: Path,
    saved: Description,
    blueprint: Blueprint,
    then: Mapping[str, tuple[int, ...]],
    now: Mapping[str, tuple[int, ...]],
) -> None:
    weights = ({k: v for k, v in each.items() if k.startswith("model.")} for each in (then, now))
    _check_same(checkpoint, "array", *weights)
    if then != now:
        old, new = (each.config.optimizer.kind for each in (saved.blueprint, blueprint))
        raise _other_optimizer(checkpoint, saved, "The dense model", old, new)


def _other_optimizer(
    checkpoint: Path, saved: Description, part: str, old: str, new: str
) -> InputError:
    again = "import the weights again with this config, or " if saved.progress.data is None else ""
    return InputError(
        f"{part} was saved for the optimizer {old} in {checkpoint}, but this run has {new}, which "
        f"keeps other state. To change it, {again}train in a new work folder with "
        "checkpoint.warm_start."
    )


def _check_same(
    checkpoint: Path, what: str, saved: Mapping[str, Any], wanted: Mapping[str, Any]
) -> None:
    for name in {**saved, **wanted}:
        if saved.get(name) != wanted.get(name):
            raise InputError(
                f"The {what} {name!r} is {saved.get(name, 'absent')} in {checkpoint}, but "
                f"{wanted.get(name, 'absent')} here. To carry weights into another model, train in "
                "a new work folder with checkpoint.warm_start."
            )


def _allocate(state: TrainState) -> None:
    """Creates what is still abstract, without the work of initial rows. Pools create their own."""
    pooled = set()
    for index, stacked in enumerate(state.embed.stacks):
        initial = {spec.name: spec.initial_value for spec in stacked.rule.state_specs}
        for name, storage, variable in table_files.stack_arrays(state, index):
            if index in state.embed.dynamic_stacks:
                pooled.add(id(variable))
            else:
                variable.set_value(storage.full(initial[name] if name else 0.0))
    for variable in jax.tree.leaves(state, is_leaf=lambda x: isinstance(x, nnx.Variable)):
        form = variable.get_value()
        if isinstance(form, jax.ShapeDtypeStruct) and id(variable) not in pooled:
            dense.assign(variable, np.zeros(form.shape, form.dtype))
