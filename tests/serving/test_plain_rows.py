"""The parser of small requests gives what the Arrow path gives, or leaves the rows to it."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recjax import InputError
from recjax.data import Categorical, Cross, DataConfig, Dense
from recjax.data.parser import Parser
from recjax.data.sources import frames
from recjax.data.sources.chunk import Request
from recjax.serving.plain_rows import PlainRows

SCHEMA = DataConfig(
    dense=(
        Dense(("price",), log=True),
        Dense(("age",), fill="mean", clip_min=-5, clip_max=90, standardize=True),
        Dense(("score",), fill=2.5),
    ),
    categorical=(
        Categorical(("city",)),
        Categorical(("item",), type="integer", fill=3),
        Categorical(("site",), type="hex"),
        Categorical(("slot",), type="integer", encoding="identity", vocabulary_size=50),
        Categorical(("height",), boundaries=(0.7, 2, 100)),
        Categorical(("tags",), bag_size=2, separator="|"),
        Categorical(("seen",), type="integer", bag_size=2, keep="last"),
    ),
    crosses=(Cross(("city", "item")),),
).schema()
SCHEMAS = [
    SCHEMA,
    dataclasses.replace(SCHEMA, missing=("NA", "-1", "7.0", "abc", "true")),
    dataclasses.replace(SCHEMA, key_rules=1, sparse=SCHEMA.sparse[:4]),
]

WHOLE = st.integers(-2, 60) | st.integers(-(2**63), 2**63 - 1)
WORDS = st.sampled_from(["NA", "abc", "12e4", "nan", "New York"]) | st.from_regex(
    "[0-9]{0,2}[a-z_][a-z0-9]{0,20}", fullmatch=True
)
KEYS = WHOLE | WORDS | st.integers(-9, 10**17).map(str)
USUAL = {
    "price": st.none() | st.integers(0, 10**6) | st.floats(0, 1e30),
    "age": st.none() | WHOLE | st.floats(allow_infinity=False),
    "score": st.none() | st.integers(-2, 8) | st.floats(-1e30, 1e30),
    "city": st.none() | KEYS,
    "item": st.none() | WHOLE | st.integers(-9, 99).map(str),
    "site": st.none() | st.from_regex("[0-9a-fA-F]{0,16}", fullmatch=True),
    "slot": st.integers(0, 49),
    "height": st.none() | st.sampled_from([0.7, 2, 2.0, 7, -1]) | st.floats(-1e300, 1e300),
    "tags": st.lists(KEYS, max_size=2),
    "seen": st.lists(WHOLE, max_size=4),
    "label": st.integers(0, 1),
}
ODD_SCALARS = st.one_of(
    st.sampled_from([None, True, "", " ", "True", "false", "007", "-0", "+7", "7.0", "1e+5", "a "]),
    st.sampled_from(["0x1f", "1_0", "a\n", "é", "2024-02-29", "a|b", "f" * 17, b"ab", -1, 50, {}]),
    st.sampled_from([2**63, -(2**63) - 1, 2**53 + 1, 10**400, 1e39, str(2**63), np.float32(0.7)]),
    st.floats(),
    st.text("0123456789-+.eE aT:", max_size=6),
    st.text(max_size=3),
)
ODD = ODD_SCALARS | st.lists(ODD_SCALARS | KEYS, max_size=3)
NAMES = st.sampled_from([*USUAL, "CITY", " price", "Label", "other"])


@st.composite
def requests(draw):
    rows = draw(st.lists(st.fixed_dictionaries(USUAL), min_size=1, max_size=3))
    for name in draw(st.lists(NAMES, max_size=1)):
        row = draw(st.sampled_from(rows))
        row[name] = draw(ODD)
        if not draw(st.integers(0, 9)):
            del row[name]
    return rows[0] if len(rows) == 1 and draw(st.booleans()) else rows


@pytest.mark.parametrize("schema", SCHEMAS, ids=["plain", "missing", "first rules"])
def test_what_it_takes_is_parsed_as_arrow_parses_it(schema):
    plain, parser, request = PlainRows(schema), Parser(schema), Request(schema, labelled=False)
    taken, refused = [], []

    @settings(max_examples=250)
    @given(requests())
    def check(rows):
        values = plain.read(rows)
        block = values and plain.block(values)
        try:
            expected = parser.parse(frames.read(rows, request), request)
        except InputError:
            assert block is None
            refused.append(rows)
            return
        if block is not None:
            taken.append(rows)
            np.testing.assert_array_equal(block.floats[1:], expected.floats[1:], strict=True)
            np.testing.assert_array_equal(block.ints, expected.ints, strict=True)
            np.testing.assert_array_equal(block.keys, expected.keys, strict=True)

    check()
    assert len(taken) > 50 and len(refused) > 10
