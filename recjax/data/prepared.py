"""From whatever the user has to data sets that a loader can read."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from recjax.data import store, synthetic
from recjax.data.batch import Batch
from recjax.data.config import DataConfig
from recjax.data.loader import Dataset
from recjax.data.parser import Parser
from recjax.data.preprocessing import pipeline
from recjax.data.preprocessing.workers import Workers
from recjax.data.schema import KEY_RULES, Feature, LabelColumn
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Request
from recjax.data.transform import Transform
from recjax.errors import InputError
from recjax.storage import Path, manifest

SYNTHETIC = "synthetic"
DEFAULT_MEMORY = "2GiB"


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
    """

    train: Dataset
    eval: Dataset | None
    transform: Transform | None
    fingerprint: str
    true_probabilities: np.ndarray | None = None
    test: Dataset | None = None

    @property
    def labels(self) -> tuple[LabelColumn, ...]:
        """What is predicted. The first is `Batch.labels`."""
        return self.transform.schema.labels if self.transform else (LabelColumn("label", "label"),)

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
) -> PreparedData:
    """Returns the source's rows, preprocessing them unless that has been done.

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
        on_progress: Called after each chunk or task, perhaps from another thread.
    """
    if isinstance(source, str) and source == SYNTHETIC:
        return _generate(config, seed, raw_keys)
    settings = pipeline.settings(config, raw_keys=raw_keys)
    if discovery.is_preprocessed(source):
        folder = Path(source)
        _check_settings(folder, settings)
        return _open(folder)
    schema = dataclasses.replace(config.schema(), key_rules=key_rules or KEY_RULES)
    sources = pipeline.find_sources(config, source, Request(schema))
    identity = [[found.identity for found in sources], settings, config.skip_bad_rows, seed]
    folder = Path(cache_dir) / manifest.digest([1, identity])
    if key_rules and discovery.is_preprocessed(folder):
        found = Transform.load(folder / "transform", verify=False).schema.key_rules
        if found != key_rules:
            folder = Path(f"{folder}-{key_rules}")
    if not discovery.is_preprocessed(folder):
        workers = Workers(DEFAULT_MEMORY, None, show_progress, on_progress)
        options = {"seed": seed, "raw_keys": raw_keys, "key_rules": schema.key_rules}
        pipeline.fit_and_write(config, source, folder, workers, **options)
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
    show_progress: bool = False,
) -> PreparedData:
    """Fits the transform on raw rows, and writes it and the shuffled rows to a new folder.

    The rows and their order depend on neither the source's files, `memory` nor `scheduler`.

    Args:
        config: The columns and their treatment: `load_config(...).data`.
        source: A file, folder or glob; a `tfds://` name; or a Polars, pandas or Arrow table.
        output: A folder that is empty or does not exist.
        seed: Of the shuffle and a random split.
        raw_keys: Keeps every feature's int64 keys.
        memory: The budget of this process or of each Dask worker, in bytes or like "2GiB".
        scheduler: The address of a Dask scheduler whose workers see `source` and `output`.
        show_progress: Shows progress bars on standard error.
    """
    folder = Path(output)
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(
            f"{folder} exists and is not an empty folder. Remove it or choose another."
        )
    if discovery.is_preprocessed(source) or (isinstance(source, str) and source == SYNTHETIC):
        raise InputError(f"{source} needs no preprocessing: train on it as it is.")
    if not isinstance(config, DataConfig):
        raise InputError(
            f"preprocess takes a config's [data] table, not a {type(config).__name__}. Give "
            "recjax.load_config(...).data."
        )
    workers = Workers(memory, scheduler, show_progress)
    pipeline.fit_and_write(config, source, folder, workers, seed=seed, raw_keys=raw_keys)
    return _open(folder)


def load_preprocessed(folder: str | os.PathLike) -> PreparedData:
    """Opens the output of `preprocess`. Rows are read only when a `Loader` asks for them."""
    return _open(Path(folder))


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
    transform, it is the evaluation rows, or the training rows if none were held out.
    """
    if discovery.is_preprocessed(source):
        folder = Path(source)
        if _read_manifest(folder)["transform"] != transform.fingerprint:
            raise InputError(
                f"{folder} was encoded with another transform than the model's, so its ids mean "
                "other things. Give the raw data instead."
            )
    else:
        identity = discovery.find(source, Request(transform.schema)).identity
        name = manifest.digest([1, identity, transform.fingerprint, skip_bad_rows])
        folder = Path(cache_dir) / name
        if not discovery.is_preprocessed(folder):
            workers = Workers(DEFAULT_MEMORY, None, show_progress)
            pipeline.encode_and_write(transform, source, folder, workers, skip_bad_rows)
    data = _open(folder)
    return data.eval or data.train


def read_keys(config: DataConfig, source: Any) -> Iterator[Batch]:
    """Yields all raw rows in order, with int64 keys for ids and no dense value standardized."""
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


def _read_manifest(folder: Path) -> dict[str, Any]:
    return pipeline.FORMAT.read(folder / pipeline.FILE).content


def _check_settings(folder: Path, settings: dict[str, Any]) -> None:
    stored = _read_manifest(folder)["settings"]
    settings = json.loads(json.dumps(settings))
    for key in settings | stored:
        if stored.get(key) != (value := settings.get(key)):
            raise InputError(
                f"{folder} was preprocessed with {stored.get(key)!r} for {key}, but this run has "
                f"{value!r}. Use the config that made it, or preprocess again."
            )


def _open(folder: Path) -> PreparedData:
    content, transform = _read_manifest(folder), Transform.load(folder / "transform")
    if transform.fingerprint != content["transform"]:
        raise InputError(f"{folder / 'transform'} is not the one that encoded these rows.")
    layout, file_rows, skipped = transform.layout, content["file_rows"], content["skipped_rows"]
    train, held_out = (
        Dataset(layout, rows, store.block_reader(folder / name, layout, rows, file_rows), skipped)
        for name, rows in (("train", content["train_rows"]), ("eval", content["eval_rows"]))
    )
    return PreparedData(
        train,
        held_out if held_out.num_rows else None,
        transform,
        content["fingerprint"],
    )
