"""Holds a pool's key maps, cache and host rows against a dict, under any order of calls."""

import collections
import dataclasses

import hypothesis
import numpy as np
from hypothesis import stateful
from hypothesis import strategies as st

import recjax
from recjax.embeddings.dynamic.numbering import NONE
from recjax.embeddings.dynamic.owners import Owners
from recjax.embeddings.dynamic.pool import Pool, initial_values
from recjax.sharding.plan import TableShape

KEYS = np.array([-(2**63), 2**63 - 1, 2**32 + 5, *range(-1, 14)])
NAMES = "a", "b"
some_keys = st.lists(st.sampled_from(KEYS.tolist()), max_size=6)
batches = st.tuples(some_keys, some_keys)
policies = st.fixed_dictionaries(
    {"admit_after": st.integers(1, 3), "expire_after": st.sampled_from([None, 1, 3, 9])}
)
caps = st.sampled_from([{}, {}, {"max_rows": 5}, {"max_rows": 5, "eviction": "lfu"}])
events = collections.Counter()


class Slots:
    """Stands for the devices, which take reads and writes in the order of the calls."""

    holds_state = True

    def __init__(self):
        self.values = np.full((256, 4), np.nan, np.float32)

    def read(self, slots):
        values = self.values[slots]
        return lambda: values

    def write(self, slots, values):
        self.values[slots] = values


@dataclasses.dataclass
class Entry:
    count: int = 0
    last_seen: int = 0
    values: np.ndarray | None = None


class DictTable:
    """What `TableSpec` promises."""

    def __init__(self, spec):
        self.spec, self.step, self.entries = spec, 0, {}

    def rows(self):
        return {key: e.values for key, e in self.entries.items() if e.values is not None}

    def see(self, key, count):
        entry = self.entries.setdefault(key, Entry())
        entry.count, entry.last_seen = entry.count + count, self.step
        if entry.values is None and entry.count >= self.spec.admit_after:
            (entry.values,) = initial_values(self.spec, 0, np.array([key]))

    def train(self, keys):
        self.step += 1
        for key in keys:
            self.see(key, 1)
        idle = self.spec.expire_after or np.inf
        self.entries = {k: e for k, e in self.entries.items() if self.step - e.last_seen < idle}

        def usefulness(key):
            entry = self.entries[key]
            return entry.count * (self.spec.eviction == "lfu"), entry.last_seen, key

        for key in sorted(self.rows().keys() - keys, key=usefulness):
            if len(self.rows()) > (self.spec.max_rows or np.inf):
                del self.entries[key]


class PoolMachine(stateful.RuleBasedStateMachine):
    @stateful.initialize(fraction=st.sampled_from([0.1, 0.3, 1.0]), policy=policies, cap=caps)
    def create(self, fraction, policy, cap):
        rule = recjax.Adagrad(0.1, initial_accumulator=0.5)
        specs = [
            recjax.TableSpec(name, 1, 2, optimizer=rule, kind="hash", **fields)
            for name, fields in zip(NAMES, (policy | cap, {}), strict=True)
        ]
        shape = TableShape("pool", 2, 2, 16, members=NAMES, cache_fraction=fraction)
        self.pool = Pool(shape, specs, Slots(), Owners(1, 1, 0, None), seed=0, offload_dir=None)
        self.tables = {spec.name: DictTable(spec) for spec in specs}
        self.frozen = None

    @stateful.rule(some=st.lists(batches, min_size=1, max_size=4))
    def train(self, some):
        for batch in some:
            for table, keys in zip(self.tables.values(), batch, strict=True):
                table.train(keys)
            for values, slot in self._look_up(batch, training=True):
                values += 1
                self.pool.device.values[slot] += 1

    @stateful.rule(batch=batches)
    def evaluate(self, batch):
        self._look_up(batch, training=False)

    @stateful.rule(name=st.sampled_from(NAMES), keys=some_keys, value=st.integers(-99, 99))
    def write(self, name, keys, value):
        table, keys = self.tables[name], np.unique(np.array(keys, np.int64))
        for key in set(keys.tolist()) - table.rows().keys():
            table.see(key, table.spec.admit_after)
        for key in keys.tolist():
            table.entries[key].values[:] = value
        self.pool.write(self.pool.admit(name, keys), np.full((len(keys), 4), value, np.float32))

    @stateful.rule()
    def read_all(self):
        for name, table in self.tables.items():
            values, has_row = self.pool.read(name, KEYS)
            found = dict(zip(KEYS[has_row].tolist(), values[has_row].tolist(), strict=True))
            assert found == {key: each.tolist() for key, each in table.rows().items()}

    @stateful.precondition(lambda self: self.pool.cache)
    @stateful.rule()
    def freeze(self):
        rows = np.arange(self.pool.row_numbers.limit)
        self.frozen = self.pool.host.freeze(), rows, self.pool.host.read(rows)

    @stateful.invariant()
    def keys_and_frozen_rows_are_right(self):
        assert len(self.pool.row_numbers) == sum(len(t.rows()) for t in self.tables.values())
        for name, table in self.tables.items():
            records = self.pool.vocabularies[name].records()[["key", "count", "last_seen"]].tolist()
            assert set(records) == {(k, e.count, e.last_seen) for k, e in table.entries.items()}
        if self.frozen:
            frozen, rows, values = self.frozen
            np.testing.assert_array_equal(frozen.read(rows), values)

    def teardown(self):
        if hasattr(self, "pool"):
            self.read_all()
            events.update(self.pool.counts)

    def _look_up(self, batch, *, training):
        """Checks that each key's slot holds its values, and returns both."""
        pool, found = self.pool, []
        key_counts = [np.unique(np.array(keys, np.int64), return_counts=True) for keys in batch]
        all_slots, swap = pool.assign(key_counts, training=training)
        pool.finish()
        pool.start(swap, pool.coming_values(swap))
        for table, (keys, _), slots in zip(
            self.tables.values(), key_counts, all_slots, strict=True
        ):
            rows = table.rows()
            assert (slots != NONE).tolist() == [key in rows for key in keys.tolist()]
            pairs = zip(keys.tolist(), slots.tolist(), strict=True)
            found += [(rows[key], slot) for key, slot in pairs if slot != NONE]
        assert len({slot for _, slot in found}) == len(found)
        for values, slot in found:
            assert slot < pool.capacity
            assert pool.device.values[slot].tolist() == values.tolist()
        return found


def test_pool_equals_a_dict():
    settings = hypothesis.settings(
        max_examples=60, stateful_step_count=30, suppress_health_check=list(hypothesis.HealthCheck)
    )
    stateful.run_state_machine_as_test(PoolMachine, settings=settings)
    for event in "evictions", "refetches", "expired_rows", "dropped_rows":
        assert events[event] > 20, events
