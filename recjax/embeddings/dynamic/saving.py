"""Saves hash and offloaded tables by key, and restores them on any mesh."""

import dataclasses
import zlib
from collections.abc import Callable, Collection, Iterator

import numpy as np

from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.dynamic.numbering import NONE
from recjax.embeddings.dynamic.pool import (
    Pool,
    initial_values,
    state_widths,
    value_columns,
    value_width,
)
from recjax.embeddings.dynamic.saved_format import (
    CHUNK_BYTES,
    Chunk,
    Part,
    SavedPool,
    SavedTable,
)
from recjax.embeddings.dynamic.tables import COUNTS, DynamicTables
from recjax.embeddings.dynamic.vocabulary import RECORD
from recjax.embeddings.row_optimizer import RowOptimizer
from recjax.embeddings.specs import TableSpec
from recjax.errors import InputError, suggest
from recjax.storage import Path, commit_file


class Snapshot:
    """This host's part of the dynamic tables at one step. It can be written during later ones."""

    def __init__(self, part: Part | None, chunks: Iterator[tuple[list[Chunk], np.ndarray]]) -> None:
        self._part, self._chunks = part, chunks

    def write(self, folder: Path) -> None:
        """Writes the part's files, once, from any thread. A replica of another host writes none.

        Raises:
            FloatingPointError: With a table's name, if any of its values is not finite.
        """
        part, chunks = self._part, self._chunks
        self._part, self._chunks = None, iter(())
        if part is None:
            return
        offset = 0
        with commit_file(part.data_path(folder)) as file:
            for listing, records in chunks:
                file.write(data := records.tobytes())
                listing.append(Chunk(offset, len(records), zlib.crc32(data)))
                offset += len(data)
        part.write_index(folder)


def snapshot(embed: EmbeddingCollection) -> Snapshot:
    """Waits for the steps so far, and copies keys and the devices' rows. Call it on every host."""
    dynamic = embed.dynamic
    if dynamic is None or dynamic.owners.host != dynamic.owners.index:
        return Snapshot(None, iter(()))
    dynamic.check_whole()
    pools = dynamic.pools.values()
    counts = {name: int(sum(pool.counts[name] for pool in pools)) for name in COUNTS}
    part = Part(dynamic.owners.index, dynamic.owners.count, counts, [], {})
    streams = [_freeze(pool, part) for pool in pools]
    return Snapshot(part, (chunk for stream in streams for chunk in stream))


def _freeze(pool: Pool, part: Part) -> Iterator[tuple[list[Chunk], np.ndarray]]:
    """Describes a pool in `part` now, and returns the chunks that it has now, to be read later."""
    pool.check_state()
    pool.finish()
    cache, limit = pool.cache, pool.row_numbers.limit
    clock = cache.clock if cache else 0
    part.pools.append(
        SavedPool(list(pool.vocabularies), pool.fraction, pool.capacity, limit, clock)
    )
    on_device, on_host = pool.device.copy(pool.capacity if cache else limit), pool.host.freeze()
    slot_of_row = pool.slots(np.arange(limit, dtype=np.int32))
    last_used = cache.last_used.copy() if cache else None
    records = {name: vocabulary.records() for name, vocabulary in pool.vocabularies.items()}
    for name, vocabulary in pool.vocabularies.items():
        table = vocabulary.table
        shape = int(table.vocabulary_size), int(table.embedding_dim), state_widths(table)
        part.tables[name] = SavedTable(
            table.kind, *shape, pool.seed, table.scale, vocabulary.step, dtype=table.dtype
        )

    def with_values(some: np.ndarray, name: str) -> np.ndarray:
        saved, values = part.tables[name], np.zeros((len(some), pool.width), np.float32)
        chunk, slots = np.zeros(len(some), saved.record), slot_of_row[some["row"]]
        chunk[list(RECORD.names or ())], chunk["slot"], has_slot = some, slots, slots != NONE
        values[has_slot] = on_device(slots[has_slot])
        if last_used is not None:
            values[~has_slot] = on_host.read(some["row"][~has_slot])
            chunk["last_used"][has_slot] = last_used[slots[has_slot]]
        if not np.isfinite(values).all():
            raise FloatingPointError(name)
        chunk["values"] = saved.stored(values[:, : saved.width])
        return chunk

    def chunks() -> Iterator[tuple[list[Chunk], np.ndarray]]:
        for name, every in records.items():
            saved, has_row = part.tables[name], every["row"] != NONE
            for some in _cut(every[has_row], saved.record):
                yield saved.rows, with_values(some, name)
            for some in _cut(every[~has_row], RECORD):
                yield saved.waiting, some

    return chunks()


def _cut(array: np.ndarray, record: np.dtype) -> Iterator[np.ndarray]:
    size = max(1, CHUNK_BYTES // record.itemsize)
    return (array[start : start + size] for start in range(0, len(array), size))


def restore(
    folder: Path,
    parts: list[Part],
    embed: EmbeddingCollection,
    row_optimizer: RowOptimizer,
    *,
    tables: Collection[str] | None = None,
    optimizer_state: bool = True,
) -> None:
    """Fills empty pools from all hosts' files, a chunk at a time. Call it on every host.

    A saved static table need not be offloaded here, and may have more rows here.

    Args:
        folder: What `Snapshot.write` wrote to.
        parts: Its indexes. If there are none, abstract pools are only created.
        tables: The names to restore; by default all that were saved, and the statistics too.
        optimizer_state: If false, rows start with their initial state.

    Raises:
        InputError: If a file is damaged, or a table does not match the saved one.
    """
    known = list(parts[0].tables) if parts else []
    for name in known if tables is None else tables:
        if name not in known:
            raise InputError(f"{folder} holds no table {name!r}. {suggest(name, known)}")
        _check_match(embed.table_spec(name), parts[0].tables[name], optimizer_state)
    names = [name for name in known if tables is None or name in tables]
    restorer = _Restorer(folder, parts, embed, row_optimizer, optimizer_state)
    if dynamic := embed.dynamic:
        same = [(pool, restorer.reserve(dynamic, pool, names)) for pool in dynamic.pools.values()]
        dynamic.allocate()
        for pool, saved in same:
            if saved:
                restorer.load_slots(pool, parts[dynamic.owners.index], saved)
                names = [name for name in names if name not in pool.vocabularies]
    for name in names:
        restorer.load_by_key(name)
    if dynamic:
        counts = next(iter(dynamic.pools.values())).counts
        if tables is None:
            for pool in dynamic.pools.values():
                pool.counts.clear()
            for part in parts[dynamic.owners.index :: dynamic.owners.count]:
                counts.update(part.counts)
        dynamic.agree()


def _check_match(table: TableSpec, saved: SavedTable, optimizer_state: bool) -> None:
    differences: list[tuple[str, object, object]] = [
        ("kind", saved.kind, table.kind),
        ("embedding_dim", saved.embedding_dim, table.embedding_dim),
    ]
    if optimizer_state:
        differences.append(("optimizer state", saved.states, state_widths(table)))
    if table.kind == "static" and table.vocabulary_size < saved.vocabulary_size:
        differences.append(("vocabulary_size", saved.vocabulary_size, table.vocabulary_size))
    for what, then, now in differences:
        if then != now:
            raise InputError(
                f"Table {table.name!r} was saved with {what} {then}, but has {now} here. Use the "
                "settings that it was saved with."
            )


@dataclasses.dataclass(frozen=True)
class _Restorer:
    folder: Path
    parts: list[Part]
    embed: EmbeddingCollection
    row_optimizer: RowOptimizer
    optimizer_state: bool

    def reserve(self, dynamic: DynamicTables, pool: Pool, names: list[str]) -> SavedPool | None:
        """Sizes a pool for what is coming. Returns the saved pool, if it has the same layout."""
        pool.check_state()
        own = [name for name in pool.vocabularies if name in names]
        is_empty = not dynamic.stats()["table_rows"]
        if is_empty and self.optimizer_state and len(self.parts) == dynamic.owners.count:
            for saved in self.parts[dynamic.owners.index].pools:
                is_same = saved.members == own == list(pool.vocabularies)
                is_same = is_same and all(map(self._starts_alike, own))
                if is_same and saved.cache_fraction == pool.fraction:
                    pool.capacity = max(pool.capacity, saved.capacity)
                    return saved
        num_rows = sum(c.count for p in self.parts for name in own for c in p.tables[name].rows)
        if pool.cache is None:
            pool.grow_to(num_rows // dynamic.owners.count)
        return None

    def load_slots(self, pool: Pool, part: Part, saved_pool: SavedPool) -> None:
        """Puts every row of an owner back where it was."""
        if pool.cache:
            pool.host.reserve(saved_pool.row_limit)
        places = [np.zeros((3, 0), np.int32)]
        for name, vocabulary in pool.vocabularies.items():
            saved = part.tables[name]
            vocabulary.step = saved.step
            for chunk in part.read(self.folder, saved.waiting, RECORD):
                vocabulary.add_records(chunk)
            for chunk in part.read(self.folder, saved.rows, saved.record):
                vocabulary.add_records(chunk)
                values = self._completed(vocabulary.table, chunk["key"], saved.values(chunk))
                if pool.cache:
                    pool.host.write(chunk["row"], values)
                has_slot = chunk["slot"] != NONE
                pool.device.write(chunk["slot"][has_slot], values[has_slot])
                pool.device.wait()
                places.append(np.stack([chunk["row"], chunk["slot"], chunk["last_used"]]))
        all_places = np.concatenate(places, axis=1)
        pool.row_numbers.load(all_places[0])
        if pool.cache:
            pool.cache.load(*all_places[:, all_places[1] != NONE], clock=saved_pool.clock)

    def load_by_key(self, name: str) -> None:
        """Reads a table's chunks in step with the other hosts, and keeps what is owned here."""
        table, first = self.embed.table_spec(name), self.parts[0].tables[name]
        put = self._writer(table)
        if table.kind == "static" and not (
            name in self.embed.dynamic_tables and self._starts_alike(name)
        ):
            for ids, rows in first.initial_chunks(name):
                put(ids, rows, None)
        width = None if self.optimizer_state else table.embedding_dim
        for part in self.parts:
            saved = part.tables[name]
            for chunk in part.read(self.folder, saved.rows, saved.record):
                put(chunk["key"].copy(), saved.values(chunk)[:, :width], chunk)
        if self.embed.dynamic and name in self.embed.dynamic_tables:
            vocabulary = self.embed.dynamic.pool_of[name].vocabularies[name]
            vocabulary.step = first.step
            for part in self.parts:
                for chunk in part.read(self.folder, part.tables[name].waiting, RECORD):
                    vocabulary.add_records(
                        chunk[self.embed.dynamic.owners.owns(chunk["key"].copy())]
                    )

    def _writer(
        self, table: TableSpec
    ) -> Callable[[np.ndarray, np.ndarray, np.ndarray | None], None]:
        """Returns a function of keys, their leading values and, if there are any, their records."""
        embed, dynamic = self.embed, self.embed.dynamic

        def put(keys: np.ndarray, leading: np.ndarray, records: np.ndarray | None) -> None:
            if dynamic is None or table.name not in dynamic.pool_of:
                values = self._completed(table, keys, leading)
                for state, columns in value_columns(table).items():
                    if state is None:
                        embed.write_rows(table.name, values[:, columns], keys)
                    else:
                        write_state = self.row_optimizer.write_state
                        write_state(embed, table.name, state, values[:, columns], keys)
                return
            pool, is_own = dynamic.pool_of[table.name], dynamic.owners.owns(keys)
            rows = pool.admit(table.name, keys[is_own])
            dynamic.agree()
            pool.write(rows, self._completed(table, keys[is_own], leading[is_own]))
            pool.device.wait()
            if records is not None:
                own = records[list(RECORD.names or ())][is_own]
                own["row"] = rows
                pool.vocabularies[table.name].add_records(own)

        return put

    def _completed(self, table: TableSpec, keys: np.ndarray, leading: np.ndarray) -> np.ndarray:
        """Returns all values of `keys`: the leading ones as given, and the rest as they start."""
        if leading.shape[1] == value_width(table):
            return leading
        values = initial_values(table, self.embed.seed, keys)
        values[:, : leading.shape[1]] = leading
        return values

    def _starts_alike(self, name: str) -> bool:
        """Whether ids that were never looked up have the same value here as in the saved table."""
        table, saved = self.embed.table_spec(name), self.parts[0].tables[name]
        same = (saved.seed, saved.init_scale) == (self.embed.seed, table.scale)
        same = same and table.dtype in (saved.dtype, "bfloat16")
        return same or table.kind == "hash"
