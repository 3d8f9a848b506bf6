import concurrent.futures
import itertools
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import settings, stateful
from hypothesis import strategies as st

from recjax.embeddings import native
from recjax.embeddings.key_map import ABSENT, KeyMap
from recjax.errors import InputError

EDGE_KEYS = [0, -1, -(2**63), 2**63 - 1, 5, 2**32 + 5]
KEY_LISTS = st.one_of(
    st.lists(st.sampled_from(EDGE_KEYS) | st.integers(-20, 20) | st.integers(-(2**63), 2**63 - 1)),
    st.builds(
        lambda start, count, stride: [stride * i for i in range(start, start + count)],
        st.integers(-200, 200),
        st.integers(0, 300),
        st.sampled_from([1, 3, 2**32, 2**53]),
    ),
)


class AgainstDict(stateful.RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.map, self.expected = KeyMap(), {}

    @stateful.rule(keys=KEY_LISTS)
    def insert(self, keys):
        used = set(self.expected.values())
        free = (slot for slot in itertools.count() if slot not in used)
        expected_new = []
        for position, key in enumerate(keys):
            if key not in self.expected:
                self.expected[key] = next(free)
                expected_new.append(position)
        slots, new = self.map.insert(keys)
        assert slots.tolist() == [self.expected[key] for key in keys]
        assert new.tolist() == expected_new

    @stateful.rule(keys=KEY_LISTS)
    def find(self, keys):
        assert self.map.find(keys).tolist() == [self.expected.get(key, ABSENT) for key in keys]

    @stateful.rule(keys=KEY_LISTS)
    def erase(self, keys):
        assert self.map.erase(keys).tolist() == [self.expected.pop(key, ABSENT) for key in keys]

    @stateful.rule(stride=st.integers(1, 5))
    def erase_some_that_are_there(self, stride):
        self.erase(list(self.expected)[::stride])

    @stateful.invariant()
    def holds_the_same_pairs(self):
        keys = sorted(self.expected, key=self.expected.get)
        slots = sorted(self.expected.values())
        assert len(self.map) == len(keys)
        assert [array.tolist() for array in self.map.dump()] == [keys, slots]
        assert self.map.find(keys).tolist() == slots
        assert self.map.keys_at(slots).tolist() == keys


TestAgainstDict = AgainstDict.TestCase
TestAgainstDict.settings = settings(max_examples=60, stateful_step_count=25)


def test_no_key_is_reserved():
    key_map = KeyMap()
    assert key_map.find(EDGE_KEYS).tolist() == [ABSENT] * 6
    assert key_map.insert(EDGE_KEYS * 2)[0].tolist() == list(range(6)) * 2
    assert key_map.erase(EDGE_KEYS * 2).tolist() == list(range(6)) + [ABSENT] * 6


def test_growth_keeps_slots_and_takes_at_most_32_bytes_a_key():
    """Among half a million keys, dozens of pairs share the 32 bits of hash in the index."""
    keys = np.random.default_rng(0).integers(-(2**63), 2**63 - 1, size=500_000)
    key_map = KeyMap()
    for chunk in np.split(keys, 2000):
        key_map.insert(chunk)
        assert key_map.nbytes <= 32 * len(key_map)
    slots = np.arange(len(keys))
    np.testing.assert_array_equal(key_map.find(keys), slots)
    np.testing.assert_array_equal(key_map.erase(keys[::2]), slots[::2])
    np.testing.assert_array_equal(key_map.find(keys), np.where(slots % 2, slots, ABSENT))

    nbytes = key_map.nbytes
    np.testing.assert_array_equal(key_map.insert(~keys[::2])[0], slots[::2])
    assert key_map.nbytes == nbytes


def test_any_shape_order_and_integer_type():
    keys = np.array([[7, 9, 7], [8, 7, 6]], ">u4").T
    key_map = KeyMap()
    slots, new = key_map.insert(keys)
    assert slots.dtype == np.int32 and slots.tolist() == [[0, 1], [2, 0], [0, 3]]
    assert keys.flat[new].tolist() == [7, 8, 9, 6]
    np.testing.assert_array_equal(key_map.keys_at(slots), keys)
    assert key_map.find(9).shape == () and key_map.find(9) == 2


@pytest.mark.parametrize("keys", [[1.0], [2**63], [-1, 2**63], [2**64], ["7"], [True], [1, None]])
def test_keys_are_never_rounded_or_wrapped(keys):
    with pytest.raises(InputError, match="fits int64"):
        KeyMap().insert(keys)


@pytest.mark.parametrize(
    ("slot", "message"),
    [(1, "Slot 1 "), (10**6, "Slot 1000000 "), (-1, "got -1"), (2**32, "got 4294967296")],
)
def test_a_free_slot_has_no_key(slot, message):
    key_map = KeyMap()
    key_map.insert([10, 20, 30])
    key_map.erase([20])
    with pytest.raises(InputError, match=message):
        key_map.keys_at([2, slot])


def test_threads_take_turns():
    key_map, keys = KeyMap(), np.arange(400_000).reshape(40, -1)
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        slots = [slots for slots, _ in pool.map(key_map.insert, keys)]
    np.testing.assert_array_equal(key_map.keys_at(slots), keys)
    assert len(key_map) == keys.size


def test_without_the_library_the_error_names_the_cure(monkeypatch):
    monkeypatch.setattr(native, "_PATH", "recjax/embeddings/absent.so")
    monkeypatch.setattr(native, "load", native.load.__wrapped__)
    with pytest.raises(InputError, match=r"C\+\+ compiler"):
        KeyMap()


OUT_OF_MEMORY = """
import mmap, pathlib, resource
import numpy as np, pytest
from recjax.embeddings.key_map import KeyMap

key_map, keys = KeyMap(), np.arange(10_000_000)
key_map.insert([-1, -2])
in_use = int(pathlib.Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
resource.setrlimit(resource.RLIMIT_AS, (in_use + 14 * len(keys),) * 2)
with pytest.raises(MemoryError, match="key map of 2 keys"):
    key_map.insert(keys)
assert key_map.insert([-2, 7, -1])[0].tolist() == [1, 2, 0]
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="limits the address space")
def test_an_insert_that_runs_out_of_memory_changes_nothing():
    subprocess.run([sys.executable, "-c", OUT_OF_MEMORY], check=True)
