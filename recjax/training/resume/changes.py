"""Decides whether a run may resume from a checkpoint."""

import fnmatch
import json
import logging
from collections.abc import Iterable, Iterator
from typing import Any

from recjax.config.loading import config_to_dict
from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.errors import InputError
from recjax.storage import Path
from recjax.training.resume.description import Description

# They decide how long a run goes on, what it reports, and where its state lies.
_HARMLESS = (
    "sharding",
    "checkpoint",
    "eval",
    "train.steps",
    "train.epochs",
    "train.log_every",
    "train.microbatches",
    "train.cpu_matmul",
    "embeddings.kernel",
    "embeddings.cache_fraction",
    "embeddings.offload_dir",
    "embeddings.*initial_rows",
    "embeddings.*init_columns",
)
# They decide which checkpoint is kept as the best.
_BEST = ("checkpoint.best_metric", "eval.max_batches", "eval.max_rows")
# They decide which arrays there are, their shapes or their start, so `allow_changes` is no cure.
_STRUCTURAL = (
    *(
        f"model.{key}"
        for key in ("kind", "top", "bottom", "*interaction", "cross_*", "wide", "deep")
    ),
    "task.kind",
    "embeddings.*frozen",
    "embeddings.*dim",
    "embeddings.kind",
    "*optimizer.kind",
    "*optimizer.initial_accumulator",
)
# Weights that were imported have not been trained here, so only the model itself is settled.
_TRAINING = ("seed", "data", "train", "*optimizer", "schedule", "loss")
# They say where a day's rows are, which are held out, and which values get an id.
_DAILY = (
    *(f"data.{key}" for key in ("file", "eval_*", "test_*", "split", "shuffle", "skip_bad_rows")),
    *(f"data.*{key}" for key in ("frequency_threshold", "max_vocabulary_size", "unseen_rate")),
    "data.expire_after_runs",
    "data.side_tables.*.data",
    "data.synthetic.*_rows",
    "embeddings.*init_from",
)
# A continued transform takes these from the parent's.
_FITTED = tuple(
    f"data.{key}"
    for key in ("preset", "dense", "categorical", "crosses", "labels", "history", "catalogue")
)
_CONTINUE = "to train on a new day's rows, choose a new work folder and give --continue_from={}"
_NEW_FOLDER = "train in a new work folder, with checkpoint.warm_start to keep the weights."


def check_config(checkpoint: Path, saved: Description, config: RunConfig) -> None:
    """Raises `InputError`, naming the keys, if `config` would train differently from here on.

    So it does if `config` would remove checkpoints that have been kept so far.
    """
    # Parsing gives the keys that a later release has added their defaults.
    earlier, is_imported = saved.blueprint.config, saved.progress.data is None
    harmless = _HARMLESS + _TRAINING if is_imported else _HARMLESS
    guarded: list[str] = list(_BEST) if saved.progress.best else []
    if saved.progress.best and config.eval.max_batches:
        guarded.append("eval.batch_size")
    if earlier.schedule.cut_factor and config.schedule.cut_factor and not is_imported:
        guarded += ["eval.every", "eval.every_epochs"]  # They decide when the rate is cut.
    if config.checkpoint.keep < earlier.checkpoint.keep and not is_imported:
        guarded.append("checkpoint.keep")
    differences = [*_differences(config_to_dict(earlier), config_to_dict(config))]
    # An import stores the accumulators too. Another kind of optimizer has a message of its own.
    if not any(key.endswith("optimizer.kind") for key, _, _ in differences):
        guarded += [key for key, _, _ in differences if key.endswith(".initial_accumulator")]
    changes = [
        (key, then, now)
        for key, then, now in differences
        if (key in guarded or not _is_among(key, harmless))
        and not _is_among(key, config.checkpoint.allow_changes)
    ]
    _refuse(checkpoint, changes, _STRUCTURAL)


def check_continued_config(checkpoint: Path, saved: Description, config: RunConfig) -> None:
    """Raises `InputError`, naming the keys, if `config` trains otherwise than the parent did."""
    harmless = _HARMLESS + _DAILY + (_TRAINING if saved.progress.data is None else ())
    earlier, now = config_to_dict(saved.blueprint.config), config_to_dict(config)
    changes = [
        (key, then, value)
        for key, then, value in _differences(earlier, now)
        if (saved.transform and _is_among(key, _FITTED) and not _is_among(key, _DAILY))
        or not _is_among(key, (*harmless, *config.checkpoint.allow_changes))
    ]
    _refuse(checkpoint, changes, _STRUCTURAL + _FITTED)


def _refuse(checkpoint: Path, changes: list[tuple[str, Any, Any]], fixed: Iterable[str]) -> None:
    if changes:
        listed = "; ".join(f"{key} was {_show(a)} and is {_show(b)}" for key, a, b in changes)
        keys, cures = [key for key, _, _ in changes], ["Put them back", _NEW_FOLDER]
        if not any(_is_among(key, fixed) for key in keys):
            allow = f"to carry on with them, add {json.dumps(keys)} to checkpoint.allow_changes"
            cures.insert(1, allow)
        raise InputError(
            f"{checkpoint} was trained with other settings: {listed}. {'; or '.join(cures)}"
        )


def check_kind_of_data(checkpoint: Path, saved: Description, data: PreparedData) -> None:
    if saved.progress.data and (saved.transform is None) != (data.transform is None):
        then, now = ("real", "synthetic") if saved.transform else ("synthetic", "real")
        raise InputError(
            f"{checkpoint} was trained on {then} data, and these rows are {now}. Give the same "
            "data, or choose a new work folder."
        )


def check_data(checkpoint: Path, saved: Description, data: PreparedData, config: RunConfig) -> None:
    """Raises `InputError` if the ids would mean other things, or the rows are others."""
    check_kind_of_data(checkpoint, saved, data)
    continued = _CONTINUE.format(checkpoint.parent.parent)
    if saved.transform and data.transform and saved.transform != data.transform.fingerprint:
        raise InputError(
            f"{checkpoint} was trained on data with other vocabularies or dense statistics. Give "
            f"the same data; or, {continued}; or {_NEW_FOLDER}"
        )
    is_same = saved.progress.data in (None, data.fingerprint)
    if not is_same and "data" not in config.checkpoint.allow_changes:
        raise InputError(
            f"{checkpoint} was trained on other rows. Give the same data; or, {continued}; or, to "
            f'carry on with these from the same place, add "data" to checkpoint.allow_changes; or '
            f"{_NEW_FOLDER}"
        )


def warn_of_skipped_rows(workdir: Path, first: int, stop: int, steps_per_epoch: int) -> None:
    """Warns unless the batches `[first, stop)` of a run that resumes on other rows hold all."""
    if stop - first < steps_per_epoch + -first % steps_per_epoch:
        logging.getLogger(__name__).warning(
            "This run resumes in the middle of other rows, and skips some: it takes %s step(s), "
            "and no whole epoch of %s. So that none is skipped, %s.",
            *(f"{max(stop - first, 0):,}", f"{steps_per_epoch:,}", _CONTINUE.format(workdir)),
        )


def _differences(then: Any, now: Any, key: str = "") -> Iterator[tuple[str, Any, Any]]:
    are_lists = isinstance(then, list) and isinstance(now, list) and len(then) == len(now)
    if are_lists and all(isinstance(each, dict) for each in then + now):
        then, now = dict(enumerate(then)), dict(enumerate(now))
    if then is None and isinstance(now, dict):
        then = {}
    if now is None and isinstance(then, dict):
        now = {}
    if isinstance(then, dict) and isinstance(now, dict):
        for name in {**then, **now}:
            yield from _differences(then.get(name), now.get(name), f"{key}.{name}".lstrip("."))
    elif then != now and [then, now] not in ([None, []], [[], None]):
        yield key, then, now


def _is_among(key: str, patterns: Iterable[str]) -> bool:
    return any(key == each or fnmatch.fnmatchcase(f"{key}.", f"{each}.*") for each in patterns)


def _show(value: Any) -> str:
    return "unset" if value is None else json.dumps(_stated(value), ensure_ascii=False)


def _stated(value: Any) -> Any:
    """Leaves the keys that are unset out of the tables in `value`."""
    if isinstance(value, dict):
        return {key: _stated(each) for key, each in value.items() if each is not None}
    return [*map(_stated, value)] if isinstance(value, list) else value
