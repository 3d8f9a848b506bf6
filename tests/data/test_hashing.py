import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recjax.data.conversion import hashing


def mix(x):
    x = (x + 0x9E3779B97F4A7C15) % 2**64
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def hash_text(text):
    """The specification in docs/data.md."""
    data = text.encode()
    words = [int.from_bytes(data[i : i + 8], "little") for i in range(0, max(len(data), 1), 8)]
    return mix(sum(mix(word ^ mix(i)) for i, word in enumerate(words)) + len(data))


def test_mix_is_splitmix64():
    assert hashing.mix(np.array([0]))[0] == 0xE220A8397B1DCDAF


@given(st.lists(st.text(max_size=30), min_size=1, max_size=8))
def test_text_hash_follows_its_specification(texts):
    array = pa.array(["before", *texts], pa.large_string())[1:]
    assert hashing.hash_text(array).view(np.uint64).tolist() == list(map(hash_text, texts))


@given(st.integers(-(2**63), 2**63 - 1), st.integers(-(2**63), 2**63 - 1))
def test_crosses_follow_their_specification_and_mixing_is_undone(a, b):
    keys = np.array([[a], [b]])
    assert hashing.cross(keys).view(np.uint64)[0] == mix(mix(a) + b)
    assert hashing.unmix(hashing.mix(keys)).tolist() == [[a], [b]]


@pytest.mark.parametrize("size", [1, 2, 3, 5, 16, 17, 1000, 40_001])
def test_permutation_is_one(size):
    positions = hashing.permute(np.arange(size), size, seed=3)
    assert sorted(positions) == list(range(size))
    if size >= 1000:
        assert abs(np.corrcoef(positions, np.arange(size))[0, 1]) < 0.1


def test_a_missing_value_has_the_empty_texts_key():
    assert hashing.hash_text(pa.array([""], pa.large_string())).tolist() == [hashing.MISSING_KEY]
