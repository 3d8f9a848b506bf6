"""Runs the steps from raw sources to a preprocessed folder."""

import dataclasses
import functools
from typing import Any

from recjax.data import folders
from recjax.data.columns.config import DataConfig
from recjax.data.columns.schema import KEY_RULES, Schema
from recjax.data.fitted.profile import Profile
from recjax.data.fitted.transform import Transform
from recjax.data.parser import side_tables
from recjax.data.parser.cells import Tally
from recjax.data.preprocessing import (
    cataloguing,
    fit,
    growing,
    histories,
    joining,
    profiling,
    shuffle,
    spill,
    split,
    stages,
)
from recjax.data.preprocessing.adapt import adapt
from recjax.data.preprocessing.workers import Workers
from recjax.data.sources import discovery
from recjax.data.sources.chunk import Piece, Request, warn_once
from recjax.errors import InputError
from recjax.storage import Path, manifest

PARTS = (folders.FILE, folders.TRANSFORM, *split.NAMES, stages.FOLDER)
"""All that is written in the output, for `commit_folder`."""
KEPT = (stages.FOLDER,)
"""What an interrupted run leaves there for the next."""

_Rows = tuple[list[split.Placed], split.Split]
_Fitted = tuple[str, dict[str, int], list[profiling.Sampled | None]]


@dataclasses.dataclass(frozen=True)
class Sources:
    """The source, the files that are held out by the key that names them, and the side tables."""

    main: discovery.Source
    held_out: dict[str, discovery.Source]
    side_tables: list[discovery.Source]

    @property
    def identity(self) -> list:
        return [each.identity for each in (self.main, *self.held_out.values(), *self.side_tables)]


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
    later = ("eval_from", "test_fraction", "test_data", "test_from")
    schema |= {key: value for key, value in manifest.stated(config).items() if key in later}
    return result | schema | {"eval_fraction": config.held_out_fraction}


def find_sources(config: DataConfig, source: Any, schema: Schema) -> Sources:
    """Finds every file that the config names. Those are left out of the source."""
    request = Request(schema.of_log)

    def beside(key: str, name: str, own: Request) -> discovery.Source:
        try:
            return discovery.find(discovery.beside(source, name), own)
        except InputError as error:
            discovery.find(source, request)  # A mistake there is the likelier cause.
            raise InputError(f"data.{key}: {error}") from error

    names = {key: getattr(config, key) for key in split.HELD_OUT}
    held_out = {key: beside(key, name, request) for key, name in names.items() if name}
    joined = [
        beside("side_tables", table.data, side_tables.request(schema, table))
        for table in schema.side_tables
    ]
    others = [file for found in (*held_out.values(), *joined) for file in found.files]
    if config.file and discovery.is_path(source) and Path(source).is_dir():
        source = discovery.beside(source, config.file)
    return Sources(discovery.find(source, request, exclude=others), held_out, joined)


def fit_and_write(
    config: DataConfig,
    sources: Sources,
    output: Path,
    workers: Workers,
    *,
    seed: int,
    raw_keys: bool,
    key_rules: int = KEY_RULES,
    earlier: Transform | None = None,
) -> None:
    """Fits a transform on the training rows, and fills `output` with it and the encoded rows.

    Args:
        earlier: A transform that the new one continues.
    """
    pieces, side_pieces = sources.main.pieces(), list(map(joining.pieces_of, sources.side_tables))
    held_out = [(each, each.pieces(), split.HELD_OUT[k]) for k, each in sources.held_out.items()]
    if len(held_out) == 2 and held_out[0][0].identity == held_out[1][0].identity:
        held_out = [(*held_out[0][:2], split.ALTERNATE)]
    schema = dataclasses.replace(config.schema(raw_keys=raw_keys), key_rules=key_rules)
    request = _request(schema, config.skip_bad_rows, workers)
    if earlier:
        schema = growing.continued_schema(schema, earlier)
    else:
        schema = adapt(schema, request, pieces)
        for table, own in zip(schema.side_tables, side_pieces, strict=True):
            schema = adapt(schema, side_tables.request(schema, table), own)
    request = dataclasses.replace(request, schema=schema.of_log)
    job = [sources.identity, manifest.stated(config), seed, raw_keys, key_rules]
    job += [earlier.fingerprint, earlier.counts.files] if earlier else []

    def join(folder: str) -> tuple[str, list[int], list[Tally]]:
        return folder, *joining.write(request, side_pieces, workers, Path(folder))

    def place(folder: str) -> _Rows:
        log = parsed[0].spills
        ruled = [(log, split.rule_for(config, schema.of_log, log, workers, seed))]
        ruled += [(p.spills, rule) for p, (_, _, rule) in zip(parsed[1:], held_out, strict=True)]
        if schema.history:
            ruled = [histories.build(schema, *ruled[0], config.held_out_last, workers, folder)]
        return split.place(ruled, workers, seed if config.shuffle else None)

    def fit_transform(folder: str) -> _Fitted:
        items = None
        if schema.catalogue:
            items = cataloguing.collect(schema, request, pieces, rows, workers)
        growth = growing.Growth(earlier, config.expire_after_runs) if earlier else None
        distinct = fit.fit(schema, joined, rows, workers, Path(folder), items, growth)
        return folder, distinct, profiling.sample(schema, rows, workers)

    with stages.started(output, workers, job) as work:
        joined = None
        side_tallies: list[Tally] = []
        if side_pieces:
            kind = tuple[str, list[int], list[Tally]]
            folder, sizes, side_tallies = work.run("reading side tables", kind, join)
            joined = side_tables.SideTables(Path(folder), request.schema, sizes)
        parsed = [_read(work, sources.main, pieces, request, joined, workers)]
        parsed += [_read(work, each, own, request, joined, workers) for each, own, _ in held_out]
        rows, parts = work.run("splitting", _Rows, place, _events(schema, parsed[0]))
        split.check(config, parts, sources.main.name, parsed[0].num_rows)
        tally = _total(schema, parsed)
        saved, distinct, sampled = work.run("fitting", _Fitted, fit_transform)
        transform = Transform.load(saved, verify=False)
        transform.save(output / folders.TRANSFORM)
        transform.counts.save(output / folders.TRANSFORM)
        # Threads share the vocabularies' mapping, whose pages each task would else fault in anew.
        shared = transform if workers.are_local else Path(saved)
        written = shuffle.write(rows, parts, shared, workers, work, output)
    profile = profiling.assemble(schema, sampled, distinct, written.unseen, tally, side_tallies)
    _finish(output, parts, transform, written, parsed, settings(config, raw_keys=raw_keys), profile)


def encode_and_write(
    transform: Transform, source: discovery.Source, output: Path, workers: Workers, skip: bool
) -> None:
    """Fills `output` with all rows of the source, in order, as evaluation rows, on threads."""
    request, pieces = _request(transform.schema, skip, workers), source.pieces()
    job = [source.identity, transform.fingerprint, transform.schema.key_rules, skip]

    def place(folder: str) -> _Rows:
        ruled = parsed.spills, split.HELD_OUT["eval_data"]
        if transform.schema.history:
            ruled = histories.build(transform.schema, *ruled, 0, workers, folder)
        return split.place([ruled], workers, None)

    with stages.started(output, workers, job) as work:
        parsed = _read(work, source, pieces, request, transform.side_tables, workers)
        _total(transform.schema, [parsed])
        rows, parts = work.run("splitting", _Rows, place, _events(transform.schema, parsed))
        transform.save(output / folders.TRANSFORM)
        written = shuffle.write(rows, parts, transform, workers, work, output)
    _finish(output, parts, transform, written, [parsed], {}, None)


def _request(schema: Schema, skip_bad_rows: bool, workers: Workers) -> Request:
    chunk_bytes = min(workers.memory // 128, Request.chunk_bytes)
    return Request(schema.of_log, skip_bad_rows=skip_bad_rows, chunk_bytes=chunk_bytes)


def _read(
    work: stages.Stages,
    source: discovery.Source,
    pieces: list[Piece],
    request: Request,
    joined: side_tables.SideTables | None,
    workers: Workers,
) -> spill.Parsed:
    parse = functools.partial(spill.parse, source.name, pieces, request, joined, workers)
    return work.run("reading", spill.Parsed, parse)


def _events(schema: Schema, log: spill.Parsed) -> list[str]:
    """Returns the files that histories replace."""
    return [each.path for each in log.spills if schema.history]


def _total(schema: Schema, parsed: list[spill.Parsed]) -> Tally:
    """Adds up the sources' tallies, and warns of rows that a side table does not match."""
    tally = Tally()
    for each in parsed:
        tally.add(each.tally)
    for table in schema.side_tables:
        if count := tally.unmatched[table.data]:
            warn_once(
                f"{count:,} of {tally.num_rows:,} rows have a {table.log_column} that "
                f"{table.data} lacks. Its columns count as missing there."
            )
    return tally


def _finish(
    output: Path,
    parts: split.Split,
    transform: Transform,
    written: shuffle.Written,
    parsed: list[spill.Parsed],
    settings: dict[str, Any],
    profile: Profile | None,
) -> None:
    sizes = {f"{name}_rows": size for name, size in zip(split.NAMES, parts.sizes, strict=True)}
    crcs = [each.crc for each in written.checksums]
    contents = folders.Contents(
        fingerprint=folders.fingerprint(transform.fingerprint, parts.sizes, crcs),
        transform=transform.fingerprint,
        skipped_rows=sum(each.num_skipped for each in parsed),
        file_rows=written.file_rows,
        settings=settings,
        checksums=[each.quick for each in written.checksums],
        profile=profile,
        **sizes,
    )
    contents.write(output)
