"""All hash and offloaded tables of a collection, over all hosts."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
from flax import nnx
from jax.sharding import Mesh

from recjax.embeddings import pooling
from recjax.embeddings.bags import NO_ID, Array, Bags
from recjax.embeddings.dynamic.all_to_all import HostAllToAll, Message
from recjax.embeddings.dynamic.batch_keys import TableKeys, distinct
from recjax.embeddings.dynamic.device_rows import DeviceRows
from recjax.embeddings.dynamic.numbering import NONE
from recjax.embeddings.dynamic.owners import Owners
from recjax.embeddings.dynamic.pool import KeyCounts, Pool, value_columns
from recjax.embeddings.specs import FeatureSpec, tables_of
from recjax.embeddings.stacked import StackedTables
from recjax.embeddings.stopwatch import Stopwatch
from recjax.errors import InputError

COUNTS = ("lookups", "misses", "evictions", "refetches", "expired_rows", "dropped_rows", "growths")


class Collection(Protocol):
    """What is needed of an `EmbeddingCollection`."""

    features: tuple[FeatureSpec, ...]
    seed: int
    mesh: Mesh
    stacks: tuple[StackedTables, ...]
    tables: nnx.List

    def grow_pool(self, index: int, num_rows: int) -> None: ...


@dataclasses.dataclass(frozen=True)
class Request:
    """The ids of this host's rows of a batch, grouped by table and by owner.

    Attributes:
        static_ids: The ids that need no map.
        keys: For each dynamic table.
        picks: For each owner and table, which of the distinct keys are that owner's.
        messages: For each owner and table, those keys and then their counts.
    """

    static_ids: dict[str, Array | Bags]
    keys: list[TableKeys]
    picks: list[list[np.ndarray | slice]]
    messages: list[Message]


class DynamicTables:
    """Turns keys into ids, and keeps the devices' slots in step with that.

    `request` may run on any thread and at any time. All hosts must call the other methods in one
    order, from one thread.

    Attributes:
        pools: By the index of their stack.
    """

    def __init__(self, embed: Collection, offload_dir: str | os.PathLike[str] | None) -> None:
        self.embed, self.owners = embed, Owners.of(embed.mesh)
        # `request` must not read the collection, whose attributes `nnx.jit` clears for a moment.
        self._all_features = embed.features
        specs = tables_of(embed.features)
        self.pools: dict[int, Pool] = {}
        for index, stack in enumerate(embed.stacks):
            if (shape := stack.storage.stack.pieces[0].table).members:
                storages = stack.storage, *stack.state_storages
                device = DeviceRows(storages, embed.tables[index], self.owners.local_mesh)
                tables = [specs[name] for name in shape.members]
                self.pools[index] = Pool(
                    shape, tables, device, self.owners, seed=embed.seed, offload_dir=offload_dir
                )
        self.pool_of = {name: pool for pool in self.pools.values() for name in pool.vocabularies}
        self._features = [[f for f in embed.features if f.table.name == t] for t in self.pool_of]
        self._static_keys = [f.ids_key for f in embed.features if f.table.name not in self.pool_of]
        self._keys_channel, self._ids_channel, self._rows_channel = (
            HostAllToAll(embed.mesh) for _ in range(3)
        )
        self._totals = dict.fromkeys((*COUNTS, "table_rows"), 0)
        self._is_midway = False

    def check_whole(self) -> None:
        """Raises `InputError` if a call ended after it changed the maps and before the rows."""
        if self._is_midway:
            raise InputError(
                "An error or an interrupt came while keys were being given rows, so the hash and "
                "offloaded tables are incomplete. Restore them from a checkpoint."
            )

    def clear(self) -> None:
        """Forgets every key, so that a checkpoint can be restored."""
        for pool in self.pools.values():
            pool.clear()
        self._totals, self._is_midway = dict.fromkeys(self._totals, 0), False

    def allocate(self) -> None:
        """Takes the memory that the pools need now, also for variables that were abstract."""
        for pool in self.pools.values():
            pool.make_room()
        self.agree()
        for index, pool in self.pools.items():
            pool.device.resize(self.embed.stacks[index].storage.stack.rows_per_shard)

    def request(self, ids: pooling.Ids, mask: Array | None = None) -> Request:
        """Checks a batch and finds its distinct keys. Rows where `mask` is false have none."""
        pooling.feature_bags(self._all_features, ids)
        keys = [TableKeys.of(features, ids, mask) for features in self._features]
        picks: list[list[np.ndarray | slice]] = [[slice(None)] * len(keys)]
        if (count := self.owners.count) > 1:
            by_table = [_by_owner(self.owners.of_keys(k.key_counts[0]), count) for k in keys]
            picks = [list(each) for each in zip(*by_table, strict=True)]
        messages: list[Message] = [
            [
                array[pick].view(np.int32)
                for table, pick in zip(keys, own_picks, strict=True)
                for array in table.key_counts
            ]
            for own_picks in picks
        ]
        return Request({key: ids[key] for key in self._static_keys}, keys, picks, messages)

    def send(self, request: Request) -> Callable[[], Sequence[Message]]:
        """Starts to send the keys to their owners and those owners' replicas."""
        num_replicas = self._keys_channel.num_hosts // self.owners.count
        return self._keys_channel.send(request.messages * num_replicas)

    def resolve(
        self,
        request: Request,
        receive: Callable[[], Sequence[Message]],
        stopwatch: Stopwatch,
        *,
        training: bool,
    ) -> dict[str, Array | Bags]:
        """Returns the ids of a batch, and queues its rows for the slots that they name.

        The ids hold until the next call. Outside `training`, no hash table changes.
        """
        self.check_whole()
        with stopwatch("waiting"):
            messages = receive()
        self._is_midway = True
        with stopwatch("mapping"):
            merged = [_merge(messages, index) for index in range(len(self.pool_of))]
            key_counts, slots, swaps = iter(each for each, _ in merged), [], []
            for pool in self.pools.values():
                own = [next(key_counts) for _ in pool.vocabularies]
                pool_slots, swap = pool.assign(own, training=training)
                slots += pool_slots
                swaps.append((pool, swap))
            ids = [np.where(s == NONE, NO_ID, self.owners.ids(s)) for s in slots]
            replies = [
                [each[places[host]] for each, (_, places) in zip(ids, merged, strict=True)]
                for host in self.owners.group
            ]
        with stopwatch("waiting"):
            for pool in self.pools.values():
                pool.finish()
        with stopwatch("transferring"):
            coming = [(pool, swap, pool.coming_values(swap)) for pool, swap in swaps]
        with stopwatch("waiting"):
            answers = self.agree(replies)
        with stopwatch("transferring"):
            for pool, swap, values in coming:
                pool.start(swap, values)
        self._is_midway = False
        with stopwatch("mapping"):
            result = dict(request.static_ids)
            for index, table in enumerate(request.keys):
                found = np.empty(len(table.key_counts[0]), np.int32)
                for picks, answer in zip(request.picks, answers, strict=True):
                    found[picks[index]] = answer[index]
                result |= table.with_ids(found)
        return result

    def agree(self, messages: Sequence[Message] | None = None) -> list[Message]:
        """Grows each pool to what its fullest owner needs, and swaps a message with each owner."""
        pools = self.pools.values()
        counts = [sum(pool.counts[name] for pool in pools) for name in COUNTS]
        counts.append(sum(len(pool.row_numbers) for pool in pools))
        header = np.array([*counts, *(pool.capacity for pool in pools)], np.int64).view(np.int32)
        messages = messages or [[]] * self.owners.count
        answers = self._among_owners(
            self._ids_channel, [[header, *message] for message in messages]
        )
        headers = np.stack([answer[0] for answer in answers]).view(np.int64)
        self._totals = dict(zip(self._totals, headers.sum(axis=0).tolist(), strict=False))
        for (index, pool), needed in zip(
            self.pools.items(), headers.max(axis=0)[len(counts) :].tolist(), strict=True
        ):
            rows_per_shard = -(-needed // self.owners.num_shards)
            if rows_per_shard > self.embed.stacks[index].storage.stack.rows_per_shard:
                self.embed.grow_pool(index, needed * self.owners.count)
                pool.device.resize(rows_per_shard)
                pool.counts["growths"] += self.owners.index == 0
                self._totals["growths"] += 1
        return [answer[1:] for answer in answers]

    def stats(self) -> dict[str, float]:
        """Returns totals over all owners, as of the last batch. `Pipeline.stats` describes them."""
        totals: dict[str, float] = dict(self._totals)
        lookups, misses = totals.pop("lookups"), totals.pop("misses")
        storages = [self.embed.stacks[index].storage for index in self.pools]
        return totals | {
            "device_rows": sum(each.num_shards * each.stack.rows_per_shard for each in storages),
            "hit_rate": 1 - misses / lookups if lookups else 0.0,
        }

    def keys(self, table: str) -> np.ndarray:
        """Returns the ascending keys that have a row, from all owners."""
        records = self.pool_of[table].vocabularies[table].records()
        own = records["key"][records["row"] != NONE].view(np.int32)
        answers = self._among_owners(HostAllToAll(self.embed.mesh), [[own]] * self.owners.count)
        return np.sort(np.concatenate([answer[0] for answer in answers]).view(np.int64))

    def read(self, table: str, state: str | None, keys: np.ndarray) -> np.ndarray:
        """Returns the rows of keys, or one of their states; zeros where a hash table has none."""
        self.check_whole()
        pool, owners = self.pool_of[table], self.owners.of_keys(keys)
        spec = pool.vocabularies[table].table
        values, has_row = pool.read(table, keys[owners == self.owners.index])
        if spec.kind == "hash":
            values[~has_row] = 0
        own = np.ascontiguousarray(values[:, value_columns(spec)[state]])
        messages = [[own.view(np.int32).ravel()]] * self.owners.count
        result = np.empty((len(keys), own.shape[1]), np.float32)
        for owner, (words,) in enumerate(self._among_owners(self._rows_channel, messages)):
            result[owners == owner] = words.view(np.float32).reshape(-1, own.shape[1])
        return result

    def write(self, table: str, state: str | None, keys: np.ndarray, part: np.ndarray) -> None:
        """Sets the rows of distinct keys, or one of their states. Keys are admitted if need be."""
        self.check_whole()
        pool, is_own = self.pool_of[table], self.owners.owns(keys)
        values, _ = pool.read(table, keys[is_own])
        values[:, value_columns(pool.vocabularies[table].table)[state]] = part[is_own]
        self._is_midway = True
        rows = pool.admit(table, keys[is_own])
        self.agree()
        pool.write(rows, values)
        self._is_midway = False

    def _among_owners(self, channel: HostAllToAll, messages: Sequence[Message]) -> list[Message]:
        by_host = dict(zip(self.owners.group, messages, strict=True))
        received = channel.send([by_host.get(host, []) for host in range(channel.num_hosts)])()
        return [received[host] for host in self.owners.group]


def _by_owner(owners: np.ndarray, count: int) -> list[np.ndarray]:
    order = owners.astype(np.uint16).argsort(kind="stable")
    return np.split(order, np.bincount(owners, minlength=count).cumsum()[:-1])


def _merge(
    messages: Sequence[Message], index: int
) -> tuple[KeyCounts, Sequence[np.ndarray | slice]]:
    """Returns one table's distinct keys from all hosts, and where each host's are among them."""
    keys, counts = ([message[2 * index + which] for message in messages] for which in (0, 1))
    if len(messages) == 1:
        return (keys[0].view(np.int64), counts[0]), [slice(None)]
    key_counts, places = distinct(np.concatenate(keys).view(np.int64), np.concatenate(counts))
    return key_counts, np.split(places, np.cumsum([len(each) for each in counts[:-1]]))
