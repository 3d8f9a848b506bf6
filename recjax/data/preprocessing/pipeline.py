"""Runs the steps, and makes their folder appear at once or not at all."""

import contextlib
import dataclasses
import itertools
import os
import shutil
import tempfile
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import pyarrow as pa

from recjax.data import values
from recjax.data.config import DataConfig
from recjax.data.preprocessing import fit, shuffle, spill
from recjax.data.preprocessing.split import Split
from recjax.data.preprocessing.workers import Workers
from recjax.data.schema import KEY_RULES, Schema
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Piece, Request
from recjax.data.transform import Transform
from recjax.errors import InputError
from recjax.storage import Path, commit_file, expand, is_bucket, manifest

FILE, FORMAT = discovery.PREPROCESSED_FILE, manifest.Format("preprocessed data")


def settings(config: DataConfig, *, raw_keys: bool) -> dict[str, Any]:
    """Returns, flat, all that a config says about preprocessing's result."""
    schema = manifest.stated(config.schema(raw_keys=raw_keys))
    result = {"features": [c["name"] for c in schema["sparse"]]}
    result["dense"] = [c["name"] for c in schema["dense"]]
    for kind, columns in (("dense", schema.pop("dense")), ("feature", schema.pop("sparse"))):
        for column in columns:
            if column.get("encoding") in ("vocabulary", "raw"):
                del column["vocabulary_size"]
            if column.get("encoding", "vocabulary") != "vocabulary":
                del column["frequency_threshold"], column["max_vocabulary_size"]
            result |= {f"{key} of {kind} {column['name']}": value for key, value in column.items()}
    schema |= {key: getattr(config, key) for key in ("split", "eval_data", "shuffle")}
    return result | schema | {"eval_fraction": config.held_out_fraction}


def find_sources(config: DataConfig, source: Any, request: Request) -> list[discovery.Source]:
    """Returns the source, and after it the evaluation source if the config names one."""
    if not config.eval_data:
        return [discovery.find(source, request)]
    try:
        held_out = discovery.find(discovery.beside(source, config.eval_data), request)
    except InputError as error:
        discovery.find(source, request)  # A mistake there is the likelier cause.
        raise InputError(f"data.eval_data: {error}") from error
    return [discovery.find(source, request, exclude=held_out.files), held_out]


def fit_and_write(
    config: DataConfig,
    source: Any,
    output: Path,
    workers: Workers,
    *,
    seed: int,
    raw_keys: bool,
    key_rules: int = KEY_RULES,
) -> None:
    """Fits a transform on the source's training rows, and writes it and the encoded rows."""
    schema = dataclasses.replace(config.schema(raw_keys=raw_keys), key_rules=key_rules)
    request = _request(schema, config.skip_bad_rows, workers)
    sources = [(found.name, found.pieces()) for found in find_sources(config, source, request)]
    request = dataclasses.replace(request, schema=_adapt(request, sources[0][1]))
    with _staged(output) as (folder, scratch), workers:
        spills, sizes, num_skipped = _parse(sources, request, workers, scratch)
        # As a ratio, so that a seventh of 7 rows is one however the float was rounded.
        share = Fraction(config.held_out_fraction).limit_denominator(10**6)
        num_eval = sum(sizes[1:]) + int(sizes[0] * share)
        if config.held_out_fraction and not num_eval:
            raise InputError(
                f"{sources[0][0]} has too few rows, {sizes[0]}, to hold out "
                f"{config.held_out_fraction:.3g} of them. Set data.eval_fraction, or 0 for none."
            )
        num_train = sum(sizes) - num_eval
        num_shuffled = sum(sizes) if config.split == "random" else num_train * config.shuffle
        split = Split(num_train, num_eval, num_shuffled, seed)
        transform = fit.fit(request.schema, spills, split, workers, scratch, folder / "transform")
        written = shuffle.write(spills, split, transform, workers, scratch, folder, output)
        _finish(folder, split, transform, written, num_skipped, settings(config, raw_keys=raw_keys))


def encode_and_write(
    transform: Transform, source: Any, output: Path, workers: Workers, skip_bad_rows: bool
) -> None:
    """Writes all rows of the source, in order, as evaluation rows."""
    request = _request(transform.schema, skip_bad_rows, workers)
    found = discovery.find(source, request)
    with _staged(output) as (folder, scratch), workers:
        sources = [(found.name, found.pieces())]
        spills, [num_rows], num_skipped = _parse(sources, request, workers, scratch)
        transform.save(folder / "transform")
        split = Split(0, num_rows, 0, 0)
        written = shuffle.write(spills, split, transform, workers, scratch, folder, output)
        _finish(folder, split, transform, written, num_skipped, {})


def _request(schema: Schema, skip_bad_rows: bool, workers: Workers) -> Request:
    chunk_bytes = min(workers.memory // 128, Request.chunk_bytes)
    return Request(schema, skip_bad_rows=skip_bad_rows, chunk_bytes=chunk_bytes)


def _adapt(request: Request, pieces: list[Piece]) -> Schema:
    """Returns the schema for the form that the source has, so that one config serves them all.

    Binary formats hold as numbers what text holds as hex digits, TorchRec's hold logarithms, and
    a column of single ids needs no bags.
    """
    schema = request.schema
    chunk = next((chunk for piece in pieces for chunk in piece(request)), None)
    if chunk is None:
        return schema
    sparse = []
    for column in schema.sparse:
        if column.column and not column.boundaries:
            array = chunk.columns[column.column]
            is_list = isinstance(array, pa.LargeListArray)
            numeric = values.is_numeric(array.values if is_list else array)
            if column.type == "hex" and numeric and not chunk.hex_parsed:
                column = dataclasses.replace(column, type="integer")
            if not (is_list or column.separator) and column.type != "text":
                column = dataclasses.replace(column, bag_size=1)
        sparse.append(column)
    dense = tuple(
        dataclasses.replace(column, log=False, clip_min=None, clip_max=None)
        if chunk.logged and column.log
        else column
        for column in schema.dense
    )
    return dataclasses.replace(schema, dense=dense, sparse=tuple(sparse))


def _parse(
    sources: list[tuple[str, list[Piece]]], request: Request, workers: Workers, scratch: str
) -> tuple[list[spill.Spill], list[int], int]:
    """Returns the spills in order, the rows of each source, and how many rows were skipped."""
    spills, num_rows, num_skipped = [], 0, 0
    sizes: list[int] = []
    for name, pieces in sources:
        tasks = [(p, request, f"{scratch}/parsed-{len(sizes)}-{i}") for i, p in enumerate(pieces)]
        try:
            parsed = workers.map("Reading", spill.parse, tasks)
        except BaseException:
            # A task may be minutes from the end of its gzip file. Its next write now fails.
            os.rename(scratch, f"{scratch}-abandoned")
            raise
        for part in itertools.chain.from_iterable(parsed):
            if part.num_rows:
                spills.append(dataclasses.replace(part, first_row=num_rows))
            num_rows, num_skipped = num_rows + part.num_rows, num_skipped + part.num_skipped
        sizes.append(num_rows - sum(sizes))
        if not sizes[-1]:
            cure = " that are not bad; to see why, unset data.skip_bad_rows" if num_skipped else ""
            raise InputError(f"{name} has no rows{cure}.")
    return spills, sizes, num_skipped


def _finish(
    folder: Path,
    split: Split,
    transform: Transform,
    written: shuffle.Written,
    num_skipped: int,
    settings: dict[str, Any],
) -> None:
    content = {
        "fingerprint": manifest.digest([transform.fingerprint, split.num_train, written.checksums]),
        "transform": transform.fingerprint,
        "train_rows": split.num_train,
        "eval_rows": split.num_eval,
        "skipped_rows": num_skipped,
        "file_rows": written.file_rows,
        "settings": settings,
    }
    FORMAT.write(folder / FILE, content)


@contextlib.contextmanager
def _staged(output: Path) -> Iterator[tuple[Path, str]]:
    """Yields a local folder that becomes `output` on success, and a scratch folder."""
    remote = is_bucket(output)
    # A folder that exists may be a mount, a link or a shell's own, so it is filled, not replaced.
    in_place = not remote and output.is_dir() and not any(output.iterdir())
    home = output if in_place else output.parent
    try:
        if not remote:
            home.mkdir()
        stage = tempfile.mkdtemp(".partial", f".{output.name}.", None if remote else home)
    except OSError as error:
        raise InputError(f"Cannot write to {output}: {error}") from error
    try:
        folder, scratch = Path(stage) / "output", os.path.join(stage, "scratch")
        os.mkdir(folder)
        os.mkdir(scratch)
        yield folder, scratch
        if remote:
            for file in [*expand(folder / "*/*"), folder / FILE]:
                target = output / os.path.relpath(file, folder)
                with file.open() as source, commit_file(target) as copy:
                    shutil.copyfileobj(source, copy)
        elif in_place:
            for name in sorted(os.listdir(folder), key=lambda name: name == FILE):
                os.rename(folder / name, output / name)
        else:
            try:
                os.rename(folder, output)
            except OSError:
                # Hosts that share a cache race to the same result, and any of them may win.
                if not (output / FILE).exists() or _result(output) != _result(folder):
                    raise
    finally:
        shutil.rmtree(stage, ignore_errors=True)


def _result(folder: Path) -> str:
    return FORMAT.read(folder / FILE).content["fingerprint"]
