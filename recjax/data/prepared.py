"""From whatever the user has to data sets that a loader can read."""

import contextlib
import dataclasses
import functools
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from recjax.data import folders, synthetic
from recjax.data.batch import Batch
from recjax.data.columns.config import DataConfig
from recjax.data.columns.schema import KEY_RULES, Feature, LabelColumn
from recjax.data.fitted.profile import Profile
from recjax.data.fitted.transform import Transform
from recjax.data.loader import Dataset
from recjax.data.parser import Parser, side_tables
from recjax.data.preprocessing import pipeline, stages
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.errors import InputError
from recjax.storage import Path, check_free, commit_folder, is_bucket, manifest

SYNTHETIC = "synthetic"
DEFAULT_MEMORY = "2GiB"
_WAIT_S = 0.5


@dataclasses.dataclass(frozen=True)
class PreparedData:
    """Encoded rows, ready for a `Loader`.

    Attributes:
        train: The training rows.
        eval: The evaluation rows, if there are any.
        transform: What encoded them; `None` for synthetic data.
        fingerprint: Of the rows and their order, so the same on every host.
        true_probabilities: `float32[eval rows]`, for synthetic data with a planted signal.
        test: The test rows, if there are any.
        profile: What preprocessing saw; `None` for synthetic data and the first release's folders.
    """

    train: Dataset
    eval: Dataset | None
    transform: Transform | None
    fingerprint: str
    true_probabilities: np.ndarray | None = None
    test: Dataset | None = None
    profile: Profile | None = None

    @property
    def labels(self) -> tuple[LabelColumn, ...]:
        """What is predicted. The first is `Batch.labels`."""
        return self.train.layout.labels

    @property
    def features(self) -> tuple[Feature, ...]:
        return self.train.layout.features

    @property
    def num_skipped(self) -> int:
        """Bad rows that were left out, of training and evaluation together."""
        return self.train.num_skipped

    @property
    def num_dense(self) -> int:
        return self.train.layout.num_dense


def prepare(
    config: DataConfig,
    source: Any,
    cache_dir: str | os.PathLike,
    *,
    seed: int,
    raw_keys: bool = False,
    key_rules: int | None = None,
    show_progress: bool = False,
    on_progress: Callable[[], object] | None = None,
    continue_from: Transform | None = None,
) -> PreparedData:
    """Returns the source's rows, preprocessing them unless that has been done.

    Of several processes that share `cache_dir`, the first preprocesses and the others wait for it.
    A call that is interrupted keeps its finished stages for the next.

    Args:
        config: The columns and their treatment.
        source: A file, folder or glob; the output of `preprocess`; `"synthetic"`; a `tfds://`
            name; or a Polars, pandas or Arrow table.
        cache_dir: Where raw data is preprocessed to. It is used again while the files' paths,
            sizes and times, the config and the seed stay the same.
        seed: Of the shuffle, a random split, and synthetic data.
        raw_keys: Keeps every feature's int64 keys, for hash tables, and fits no vocabulary.
        key_rules: Those of the transform that a run already has, so that it gets its ids again.
        show_progress: Shows progress bars on standard error.
        on_progress: Called after each chunk or task, perhaps from another thread; never while
            it waits.
        continue_from: A transform whose ids and dense statistics raw data is to keep.
    """
    if isinstance(source, str) and source == SYNTHETIC:
        return _generate(config, seed, raw_keys)
    settings = pipeline.settings(config, raw_keys=raw_keys)
    if discovery.is_preprocessed(source):
        folder = Path(source)
        _check_settings(folder, settings)
        return _open(folder)
    key_rules = continue_from.schema.key_rules if continue_from else key_rules
    schema = dataclasses.replace(config.schema(), key_rules=(rules := key_rules or KEY_RULES))
    sources = pipeline.find_sources(config, source, schema)
    identity = [sources.identity, settings, config.skip_bad_rows, seed]
    if continue_from:
        identity += [
            continue_from.fingerprint,
            continue_from.counts.files,
            config.expire_after_runs,
        ]
    folder = Path(cache_dir) / manifest.digest([1, identity])
    if key_rules and discovery.is_preprocessed(folder):
        found = Transform.load(folder / folders.TRANSFORM, verify=False).schema.key_rules
        if found != key_rules:
            folder = Path(f"{folder}-{key_rules}")
    workers = Workers(DEFAULT_MEMORY, None, show_progress, on_progress)

    def write() -> None:
        _remove_abandoned(folder)
        fill = functools.partial(pipeline.fit_and_write, config, sources, folder, workers)
        fill(seed=seed, raw_keys=raw_keys, key_rules=rules, earlier=continue_from)

    _write_once(folder, write)
    return _open(folder)


def preprocess(
    config: DataConfig,
    source: Any,
    output: str | os.PathLike,
    *,
    seed: int = 0,
    raw_keys: bool = False,
    memory: int | str = DEFAULT_MEMORY,
    scheduler: str | None = None,
    scratch: str | os.PathLike | None = None,
    show_progress: bool = False,
    continue_from: str | os.PathLike | None = None,
) -> PreparedData:
    """Fits the transform on raw rows, and writes it and the shuffled rows to a new folder.

    The rows and their order depend on neither the source's files, `memory` nor `scheduler`.
    If it is interrupted, the same call goes on after the last stage that was finished.

    Args:
        config: The columns and their treatment: `load_config(...).data`.
        source: A file, folder or glob; a `tfds://` name; or a Polars, pandas or Arrow table.
        output: A folder that is empty, does not exist, or was left unfinished.
        seed: Of the shuffle and a random split.
        raw_keys: Keeps every feature's int64 keys.
        memory: The budget of this process or of each Dask worker, in bytes or like "2GiB".
        scheduler: The address of a Dask scheduler whose workers see `source` and `output`.
        scratch: A folder for scratch files, which every worker sees. By default they lie in the
            output, or among the temporary files if that is in a bucket.
        show_progress: Shows progress bars on standard error.
        continue_from: A work folder, or an earlier output, whose ids and dense statistics to keep.
    """
    folder = Path(output)
    check_free(folder, pipeline.PARTS)
    if discovery.is_preprocessed(source) or (isinstance(source, str) and source == SYNTHETIC):
        raise InputError(f"{source} needs no preprocessing: train on it as it is.")
    if not isinstance(config, DataConfig):
        raise InputError(
            f"preprocess takes a config's [data] table, not a {type(config).__name__}. Give "
            "recjax.load_config(...).data."
        )
    workers = Workers(memory, scheduler, show_progress, scratch=scratch)
    earlier = Transform.load(Path(continue_from) / folders.TRANSFORM) if continue_from else None
    rules = earlier.schema.key_rules if earlier else KEY_RULES
    schema = dataclasses.replace(config.schema(), key_rules=rules)
    sources = pipeline.find_sources(config, source, schema)
    with commit_folder(folder, pipeline.PARTS, kept=pipeline.KEPT):
        arguments = config, sources, folder, workers
        pipeline.fit_and_write(*arguments, seed=seed, raw_keys=raw_keys, earlier=earlier)
    return _open(folder)


def load_preprocessed(folder: str | os.PathLike) -> PreparedData:
    """Opens the output of `preprocess`, or the `data/` in a run's work folder.

    Rows are read only when a `Loader` asks for them.
    """
    path = Path(folder)
    return _open(path if discovery.is_preprocessed(path) else _in_cache(path))


def encode_dataset(
    transform: Transform,
    source: Any,
    cache_dir: str | os.PathLike,
    *,
    skip_bad_rows: bool = False,
    show_progress: bool = False,
) -> Dataset:
    """Returns labelled rows as a fitted transform encodes them, in order, for evaluation.

    Of raw data that is every row. Of the output of `preprocess`, which must have the same
    transform, it is the evaluation rows, or else the test rows, or else the training rows.
    """
    if discovery.is_preprocessed(source):
        folder = Path(source)
        if folders.Contents.read(folder).transform != transform.fingerprint:
            raise InputError(
                f"{folder} was encoded with another transform than the model's, so its ids mean "
                "other things. Give the raw data instead."
            )
    else:
        found = side_tables.find_log(source, Request(transform.schema.of_log))
        name = manifest.digest([1, found.identity, transform.fingerprint, skip_bad_rows])
        folder, workers = Path(cache_dir) / name, Workers(DEFAULT_MEMORY, None, show_progress)
        arguments = transform, found, folder, workers, skip_bad_rows
        _write_once(folder, functools.partial(pipeline.encode_and_write, *arguments))
    data = _open(folder)
    return data.eval or data.test or dataclasses.replace(data.train, unseen_rates={})


def read_keys(config: DataConfig, source: Any) -> Iterator[Batch]:
    """Yields all raw rows in order, with int64 keys for ids and no dense value standardized."""
    if config.side_tables:
        raise InputError(
            "data.side_tables are joined by preprocessing: give a preprocessed folder."
        )
    request = Request(config.schema(raw_keys=True))
    parser = Parser(request.schema)
    for piece in discovery.find(source, request).pieces():
        for block, _ in parser.read(piece, request):
            yield parser.layout.to_batch(block)


def _generate(config: DataConfig, seed: int, raw_keys: bool) -> PreparedData:
    generator = synthetic.Generator(config, seed=seed, raw_keys=raw_keys)
    settings = config.synthetic
    sizes = [column.vocabulary_size for column in config.schema().sparse]
    described = [_values(each) for each in (settings, *generator.layout.features)]
    if (layout := generator.layout).weights or layout.group is not None or config.labels:
        described.append(manifest.stated([layout.labels, layout.weights, layout.group]))
    known = settings.planted and settings.eval_rows
    return PreparedData(
        generator.dataset(synthetic.TRAIN),
        generator.dataset(synthetic.EVAL) if settings.eval_rows else None,
        None,
        manifest.digest([described, sizes, config.num_dense, seed]),
        true_probabilities=generator.true_probabilities() if known else None,
    )


def _values(settings: Any) -> list:
    """Lists the values of version 1's fields, and then the later ones that are set, by name."""
    stated = manifest.stated(settings)
    count = 1 + list(stated).index(settings.LAST_FIELD_OF_VERSION_1)
    return [*list(stated.values())[:count], *list(stated.items())[count:]]


def _write_once(folder: Path, write: Callable[[], None]) -> None:
    """Fills a cache's folder, or waits for the process that does, and takes over if it fails."""
    while not discovery.is_preprocessed(folder):
        with contextlib.ExitStack() as stack:
            try:
                check_free(folder, pipeline.PARTS)
            except InputError:
                if discovery.is_preprocessed(folder):
                    return
                raise
            try:
                stack.enter_context(commit_folder(folder, pipeline.PARTS, kept=pipeline.KEPT))
            except InputError:
                time.sleep(_WAIT_S)
            else:
                write()


def _remove_abandoned(own: Path) -> None:
    """Removes what interrupted runs with other input or settings have left beside `own`."""
    for folder in own.parent.iterdir():
        if folder == own or not re.fullmatch(r"[0-9a-f]{32}(-[0-9]+)?", folder.name):
            continue
        if (folder / stages.FOLDER).exists() and not discovery.is_preprocessed(folder):
            with contextlib.suppress(InputError, OSError):  # Its writer is alive, or another user.
                with commit_folder(folder, pipeline.PARTS, kept=pipeline.KEPT):
                    stages.discard(folder)
                if not is_bucket(folder):
                    os.rmdir(folder)


def _in_cache(cache: Path) -> Path:
    """Returns the folder in a cache that has the training rows of the run beside it."""
    finished = [each for each in cache.iterdir() if discovery.is_preprocessed(each)]
    found = {f: contents for f in finished if (contents := folders.Contents.read(f)).train_rows}
    if len(found) > 1 and (run := cache.parent / folders.TRANSFORM).exists():
        wanted = Transform.load(run, verify=False).fingerprint
        found = {f: c for f, c in found.items() if c.transform == wanted} or found
    if len({contents.fingerprint for contents in found.values()}) > 1:
        names = ", ".join(folder.name for folder in found)
        raise InputError(f"{cache} holds several sets of rows. Name one of its folders: {names}.")
    return next(iter(found), cache)


def _check_settings(folder: Path, settings: dict[str, Any]) -> None:
    stored = folders.Contents.read(folder).settings
    settings = json.loads(json.dumps(settings))
    for key in settings | stored:
        if stored.get(key) != (value := settings.get(key)):
            raise InputError(
                f"{folder} was preprocessed with {stored.get(key)!r} for {key}, but this run has "
                f"{value!r}. Use the config that made it, or preprocess again."
            )


def _open(folder: Path) -> PreparedData:
    contents, transform = folders.Contents.read(folder), Transform.load(folder / folders.TRANSFORM)
    if transform.fingerprint != contents.transform:
        raise InputError(f"{folder / folders.TRANSFORM} is not the one that encoded these rows.")
    train, held_out, test = contents.datasets(folder, transform.layout)
    rates = {c.name: c.unseen_rate for c in transform.schema.sparse if c.unseen_rate}
    return PreparedData(
        dataclasses.replace(train, unseen_rates=rates),
        held_out if held_out.num_rows else None,
        transform,
        contents.fingerprint,
        test=test if test.num_rows else None,
        profile=contents.profile,
    )
