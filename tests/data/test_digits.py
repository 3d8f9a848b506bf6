import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recjax.data.conversion import digits

DECIMAL = st.just("") | st.integers(-9_999_999, 2**24 - 1).map(str)
HEX = st.text("0123456789abcdefABCDEF", max_size=8)


@given(
    st.lists(st.tuples(DECIMAL, HEX, st.text("xyz -", max_size=12), HEX), min_size=1, max_size=6),
    st.sampled_from(["\n", "\r\n"]),
    st.booleans(),
)
def test_agrees_with_python(rows, end, closed):
    text = end.join(",".join(row) for row in rows) + end * closed
    floats, keys = digits.parse(text.encode(), ",", 4, [0], [3, 1])
    np.testing.assert_array_equal(floats[0], [float(row[0] or "nan") for row in rows])
    assert keys.tolist() == [[int(row[i] or "0", 16) for row in rows] for i in (3, 1)]


@pytest.mark.parametrize(
    "text",
    [
        "-,a",
        "1-,a",
        "--1,a",
        "1.0,a",
        "16777217,a",
        "123456789,a",
        "1,123456789",
        "1,a\n\n",
        "1\n1,a,b",
        "1" + "," * 500,
        "1,a" + "\n" * 500,
    ],
)
def test_declines_all_else(text):
    assert digits.parse(text.encode(), ",", 2, [0], [1]) is None


def test_accepts_no_other_character():
    def accepted(template):
        lines = {byte: template.replace(b"?", bytes([byte])) for byte in range(256)}
        return bytes(b for b, line in lines.items() if digits.parse(line, ",", 2, [0], [1]))

    assert accepted(b"1?1,a") == b"0123456789"
    assert accepted(b"1,a?a") == b"0123456789ABCDEFabcdef"


def test_lines_of_every_length():
    for size in range(140):
        text = f"{'x' * size},-7,,0A,{'y' * size}\n" * 2
        floats, keys = digits.parse(text.encode(), ",", 5, [1], [2, 3])
        assert (floats.tolist(), keys.tolist()) == ([[-7, -7]], [[0, 0], [10, 10]])
