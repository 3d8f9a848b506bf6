"""From a peer's weights to a work folder, and back."""

import contextlib
import os
import pathlib
from collections.abc import Collection, Mapping, Sequence
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from recjax.compat import hugectr
from recjax.compat.inferred_config import infer_settings
from recjax.compat.state_dicts import StateDict, load_state_dict, to_state_dict
from recjax.compat.toml_text import to_toml
from recjax.compat.weight_files import read_state_dict
from recjax.config.loading import config_from_dict, config_to_dict, load_config
from recjax.config.run import RunConfig
from recjax.data import Transform, prepare
from recjax.embeddings.specs import tables_of
from recjax.errors import InputError, suggest
from recjax.sharding.hosts import is_first_host
from recjax.storage import check_free, commit_folder
from recjax.training.resume.trained_run import TrainedRun, load_run, save_run
from recjax.training.state import Blueprint
from recjax.training.workdir import Step, Workdir

_WRITTEN = "checkpoints", "config.json", "transform", "running.json"

Path = str | os.PathLike[str]
Weights = Path | Sequence[Path] | Mapping[str, ArrayLike]

_LAYOUTS = ("tables", "dlrm", "torchrec")


def import_weights(
    weights: Weights,
    workdir: Path,
    *,
    config: RunConfig | Path | None = None,
    overrides: Sequence[str] = (),
    data: Any = None,
    slot_size_array: Sequence[int] | None = None,
) -> str:
    """Writes a work folder at step 0, which trains on, evaluates and exports like any other.

    Args:
        weights: The state dict of DLRM's `DLRM_Net` or of TorchRec's `DLRM` or `DLRM_DCN`, as
            arrays or as a .pt, .npz or .safetensors file; or HugeCTR's folders of tables.
        workdir: A folder that is empty or does not exist.
        config: The run, or its name or file. By default it follows from a state dict's shapes.
        overrides: As in `load_config`.
        data: The rows that training will go on with. They are needed if dense values are
            standardized, or if the form of the files changes how the config reads them.
        slot_size_array: What HugeCTR's reader was given, one size for each feature of the config;
            by default their `vocabulary_size`.

    Returns:
        A few sentences on what was imported, and what starts afresh.
    """
    folder = Workdir(workdir)
    check_free(folder.path, _WRITTEN, beside=[folder.data_cache.name])
    saved = _read(weights)
    if config is None:
        config = config_from_dict(_inferred(saved, overrides), overrides)
    elif isinstance(config, RunConfig):
        config = config_from_dict(config_to_dict(config), overrides)
    else:
        config = load_config(config, overrides)
    if isinstance(saved, StateDict):
        if slot_size_array is not None:
            raise InputError("slot_size_array is for HugeCTR's tables, not for a state dict.")
        _check_ids_are_kept(config, config.data.feature_names)
    blueprint, transform = _blueprint(config, data, folder)
    state = blueprint.create_state()
    embed = state.embed
    if isinstance(saved, StateDict):
        load_state_dict(embed, state.model, saved)
        counts, fresh = {name: embed.num_rows(name) for name in tables_of(embed.features)}, []
    else:
        counts = hugectr.load_tables(embed, saved, _slot_sizes(config, slot_size_array))
        _check_ids_are_kept(config, [f.ids_key for f in embed.features if f.table.name in counts])
        fresh = [f"table {name}" for name in tables_of(embed.features) if name not in counts]
        fresh.append("the dense layers")
    commit = commit_folder(folder.path, _WRITTEN, beside=[folder.data_cache.name])
    with commit if is_first_host() else contextlib.nullcontext():
        save_run(workdir, TrainedRun(blueprint, state, transform))
    return (
        f"Imported {len(counts)} table(s) with {sum(counts.values()):,} rows"
        f"{'' if fresh else ' and the dense layers'} into {workdir}.\n"
        f"Starting afresh: {', '.join([*fresh, 'the optimizers'])}."
    )


def describe_weights(weights: Weights, overrides: Sequence[str] = ()) -> str:
    """Returns, as TOML, the config that `import_weights` infers from a state dict."""
    if others := [each for each in overrides if not each.startswith("model.interaction=")]:
        raise InputError(
            f"Only model.interaction changes the inferred config. Leave out {others[0]}, and "
            "edit the printed file."
        )
    return to_toml(
        _inferred(_read(weights), overrides),
        "The weights give the shapes. Check the rest: the columns' names, how dense values are\n"
        "scaled, the encoding, bag_size and the combiner. Add [optimizer] and [train] to train on.",
    )


def export_weights(
    workdir: Path,
    *,
    layout: Literal["tables", "dlrm", "torchrec"] = "tables",
    step: Step = None,
) -> dict[str, np.ndarray]:
    """Returns the weights of a checkpoint, by default the latest, as NumPy arrays.

    Args:
        layout: `tables` gives each table's `float32[rows, dim]` under its name, and the `int64`
            keys of a hash table's rows under `<name>.keys`. The others give that peer's state dict.
    """
    if layout not in _LAYOUTS:
        raise InputError(f"There is no layout {layout!r}. {suggest(str(layout), _LAYOUTS)}")
    state = load_run(workdir, step=step).state
    if layout != "tables":
        return to_state_dict(state.embed, state.model, layout)
    arrays = {}
    for name, table in tables_of(state.embed.features).items():
        arrays[name] = state.embed.read_rows(name)
        if table.kind == "hash":
            arrays[f"{name}.keys"] = state.embed.keys(name)
    return arrays


def _read(weights: Weights) -> StateDict | list[hugectr.SavedRows]:
    if isinstance(weights, Mapping):
        return StateDict.of(weights)
    given = [weights] if isinstance(weights, str | os.PathLike) else weights
    paths = [pathlib.Path(each).expanduser() for each in given]
    if len(paths) == 1 and not paths[0].is_dir():
        return read_state_dict(paths[0])
    if not paths or not all(path.is_dir() for path in paths):
        raise InputError(
            "Give the weights as one state dict's file, or as HugeCTR's folders; got "
            f"{[str(path) for path in paths]}."
        )
    return [saved for path in paths for saved in hugectr.read_folder(path)]


def _inferred(saved: StateDict | list, overrides: Sequence[str]) -> dict[str, Any]:
    if not isinstance(saved, StateDict):
        raise InputError("HugeCTR's tables do not describe their model. Give its --config.")
    pairs = (override.partition("=") for override in overrides)
    asked = {key.strip(): value.strip("\"' ") for key, _, value in pairs}
    return infer_settings(saved, asked.get("model.interaction"))


def _blueprint(config: RunConfig, data: Any, folder: Workdir) -> tuple[Blueprint, Transform | None]:
    raw_keys = config.embeddings.raw_keys
    if data is not None:
        rows = prepare(config.data, data, folder.data_cache, seed=config.seed, raw_keys=raw_keys)
        return Blueprint(config, rows.features, rows.num_dense), rows.transform
    try:
        return Blueprint.stated(config), Transform.stated(config.data, raw_keys=raw_keys)
    except InputError as error:
        raise InputError(f"{error} Or give --data.") from error


def _check_ids_are_kept(config: RunConfig, features: Collection[str]) -> None:
    for column in config.data.schema(raw_keys=config.embeddings.raw_keys).sparse:
        if column.name in features and (
            column.crossed or column.encoding in ("vocabulary", "hash")
        ):
            raise InputError(
                f"The config numbers the values of {column.name!r} anew, so the imported rows "
                "would stand for other values. Read the peer's own ids: list the column in "
                'data.categorical with encoding = "identity" or "modulo".'
            )


def _slot_sizes(config: RunConfig, given: Sequence[int] | None) -> dict[str, int | None]:
    sizes = {column.name: column.vocabulary_size for column in config.data.schema().sparse}
    if given is None:
        return sizes
    if len(given) != len(sizes) or min(given) < 0 or sum(given) >= 2**63:
        raise InputError(
            f"slot_size_array needs a size of 0 or more for each of the config's {len(sizes)} "
            f"feature(s); got {list(given)}."
        )
    return dict(zip(sizes, given, strict=True))
