import threading

import hypothesis
import hypothesis.strategies as st
import jax
import numpy as np
import pytest

from recjax import StoreUnavailableError
from recjax.serving import records
from recjax.serving.addresses import ABSENT, Group
from recjax.serving.cache import Cache, CacheStats, GroupCache
from recjax.serving.key_index import UNKNOWN
from recjax.serving.slots import FIRST_SLOT, MISS, SlotMap


class Rows:
    """A store in which row `i` is the vector `[i + 1]`, and which can be held up or broken."""

    def __init__(self):
        self.reads, self.is_down = [], False
        self.reading, self.may_answer = threading.Event(), threading.Event()
        self.may_answer.set()

    def read(self, wanted):
        rows = wanted[1]
        self.reads.append(rows.tolist())
        if 99 in rows:
            self.reading.set()
            assert self.may_answer.wait(600)
        if self.is_down:
            raise StoreUnavailableError("down")
        return (
            {1: records.encode(np.float32(rows + 1)[:, None], "float32", "t")} if len(rows) else {}
        )


def make_cache(fraction, threshold=None):
    store, group = Rows(), Group(dim=1, num_rows=100, lines=slice(0, 1), lookups=())
    part = GroupCache(group, fraction, 64, jax.devices()[0])
    return Cache([part], store, threshold), store


def look_up(cache, rows):
    return cache.run(
        np.array([rows]), lambda arrays, slots: np.array(arrays[0])[slots[0], 0].tolist(), []
    )


def finish_fetches(cache):
    cache._fetcher.submit(int).result()


def admit(slots, rows):
    found = slots.find(rows)
    slots.use(found)
    missed, counts = np.unique(rows[found == MISS], return_counts=True)
    slots.enter(missed, counts, slots.make_room(missed, counts))
    return np.mean(found != MISS)


def test_misses_are_read_once_and_every_lookup_is_counted():
    cache, store = make_cache(0.1)
    assert cache.stats.hit_rate is None
    assert look_up(cache, [7, 3, 7, UNKNOWN, ABSENT]) == [8, 4, 8, 0, 0]
    assert look_up(cache, [7, 3, 5]) == [8, 4, 6]
    assert look_up(cache, [5]) == [6]
    assert store.reads == [[3, 7], [5]]
    assert cache.stats == CacheStats(hits=3, misses=4, defaulted=0, unknown=1)
    assert "42.9%" in str(cache.stats)


def test_a_cache_of_no_rows_is_exact():
    cache, _ = make_cache(0)
    for _ in range(2):
        assert look_up(cache, range(60)) == list(range(1, 61))
    assert cache.stats.hits == 0


def test_a_slow_read_holds_up_no_other_request_and_keeps_its_hits():
    cache, store = make_cache(0.01)
    look_up(cache, [1])
    store.may_answer.clear()
    results = []
    slow = threading.Thread(target=lambda: results.append(look_up(cache, [1, 99])))
    slow.start()
    assert store.reading.wait(600)
    assert look_up(cache, [2] * 50) == [3] * 50  # It would take row 1's slot.
    store.may_answer.set()
    slow.join()
    assert results == [[2, 100]]


def test_the_threshold_answers_with_zeros_counts_them_and_caches_none():
    cache, _ = make_cache(0.1, threshold=0.75)
    assert look_up(cache, [1, 2, 3]) == [2, 3, 4]
    assert look_up(cache, [1, 2, 4]) == [2, 3, 5]
    assert cache.stats.defaulted == 0
    assert look_up(cache, [1, 2, 3, 9]) == [2, 3, 4, 0]
    finish_fetches(cache)
    assert look_up(cache, [1, 2, 3, 9]) == [2, 3, 4, 10]
    assert cache.stats == CacheStats(hits=9, misses=5, defaulted=1)


def test_the_threshold_does_not_hide_a_store_that_is_down():
    cache, store = make_cache(0.1, threshold=0.5)
    look_up(cache, [1])
    store.is_down = True
    assert look_up(cache, [1, 2]) == [2, 0]
    finish_fetches(cache)
    for _ in range(2):
        with pytest.raises(StoreUnavailableError):
            look_up(cache, [1, 2])
    store.is_down = False
    assert look_up(cache, [1, 2]) == [2, 3]
    assert look_up(cache, [1, 3]) == [2, 0]


@hypothesis.given(
    st.integers(0, 6), st.lists(st.lists(st.integers(0, 19), min_size=1, max_size=12), max_size=12)
)
def test_no_two_rows_share_a_slot(capacity, requests):
    slots = SlotMap(20, capacity)
    for rows in requests:
        admit(slots, np.array(rows))
        held = [slot for slot in slots.find(np.arange(20)).tolist() if slot != MISS]
        assert len(set(held)) == len(held)
        assert set(held) <= set(range(FIRST_SLOT, FIRST_SLOT + capacity))


@pytest.mark.parametrize("size", [1, 1000])
def test_the_hit_rate_nears_the_best_and_follows_a_change(size):
    rng, shares = np.random.default_rng(0), np.arange(1, 2001) ** -1.1
    shares /= shares.sum()
    slots = SlotMap(2000, 100)
    for names in (np.arange(2000), np.arange(2000)[::-1]):
        requests = rng.choice(names, (max(4000 // size, 60), size), p=shares)
        rates = [admit(slots, rows) for rows in requests]
        assert np.mean(rates[len(rates) // 2 :]) > 0.85 * shares[:100].sum()
