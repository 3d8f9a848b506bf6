import datetime
import uuid
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from recjax.data import Categorical, DataConfig
from recjax.data.conversion import hashing, values
from recjax.data.sources import frames
from recjax.data.sources.chunk import Request

REQUEST = Request(DataConfig(categorical=(Categorical(("a",)),)).schema(), labelled=False)
NOON = datetime.datetime(2024, 2, 29, 12)
UNITS = ("s", "ms", "us", "ns")
SAME = {
    "12345671": [12345671, "1.2345671E7", "1.2345671e+07", "1.234567100000000000e+07", b"12345671"],
    "100000": [1e5, "1e+05", "1.0E5", Decimal("1E+5"), Decimal("100000.00")],
    "0": ["-0.0", "0E-9", pa.array([0], pa.decimal128(38, 9))],
    "9007199254740993": [Decimal("9007199254740993.00"), 2**53 + 1],
    "2.5": [2.5, "2.50", "2.5E0", Decimal("2.500000000000000000"), np.float32(2.5)],
    "0.1": [np.float32(0.1), "0.10000000000000001", "1.000000000000000056e-01"],
    "1e-7": [1e-7, "0.0000001", "1e-07", "1.0E-7", Decimal("0.00000010")],
    "2024-02-29 12:00:00": [
        NOON,
        np.datetime64(NOON, "ns"),
        pd.Timestamp(NOON, tz="UTC").tz_convert("Europe/Oslo"),
        *("2024-02-29T12:00:00.000Z", "2024-02-29 12:00:00 UTC", "2024-02-29T06:30-05:30"),
        *(pa.array([NOON], pa.timestamp(unit)) for unit in UNITS),
    ],
    "2024-02-29 12:00:00.25": [NOON.replace(microsecond=250000), "2024-02-29T13:00:00.250+01"],
    "2024-02-29": [NOON.date(), NOON.replace(hour=0)],
    "12:00:00": [NOON.time(), pa.array([NOON.time()], pa.time32("ms"))],
    "90": [
        datetime.timedelta(seconds=90),
        *(pa.array(np.array([90], "m8[s]").astype(f"m8[{unit}]")) for unit in UNITS),
        np.timedelta64(90000, "ms"),
    ],
    "\\xff\\xfe": [b"\xff\xfe", pa.array([b"\xff\xfe"], pa.binary(2))],
    str(uuid.UUID(int=7)): [pa.array([uuid.UUID(int=7).bytes], pa.uuid())],
}


def keys(texts, rules=2, kind="text"):
    return values.keys(pa.array(texts, values.TEXT), kind, (), rules=rules)


def arrays_of(value):
    if isinstance(value, pa.Array):
        return [frames.read(pa.table({"a": value}), REQUEST).columns["a"]]
    forms = [{"a": [value]}, {"a": [value, "other"]}]
    if not isinstance(value, np.generic):
        forms.append(pa.table({"a": [value]}))
    return [frames.read(form, REQUEST).columns["a"] for form in forms]


@pytest.mark.parametrize("plain", SAME)
def test_one_value_has_the_key_that_its_plain_spelling_always_had(plain):
    [expected] = keys([plain], rules=1).values
    for array in (array for value in [plain, *SAME[plain]] for array in arrays_of(value)):
        found = values.keys(array, "text", (), rules=2)
        assert (found.values[0], found.bad[0]) == (expected, False), array


def test_ids_that_look_like_numbers_or_times_keep_their_keys():
    texts = ["123456e2", "1e5", "007.50", "1.2.30", "1234567890.1700000010", "2023-02-29 00:00:00"]
    texts += ["1234567890.1700000011", "10.0.0.10", "-", "1.", "12:30", "a-1.0"]
    assert keys(texts).values.tolist() == hashing.hash_text(pa.array(texts, values.TEXT)).tolist()
    assert not keys(texts).bad.any()


def test_the_first_rules_hash_each_spelling():
    texts = ["2.50", "1.2345671E7", "2024-02-29 12:00:00.000"]
    assert (
        keys(texts, 1).values.tolist() == hashing.hash_text(pa.array(texts, values.TEXT)).tolist()
    )


@pytest.mark.parametrize("kind", ["text", "integer"])
def test_numbers_that_have_lost_digits_are_refused(kind):
    found = keys(["1.23457E+11", "2.87E+05", "1e+16", "1.0e999", "1.23456789012E+11"], kind=kind)
    assert found.bad.tolist() == [True] * 4 + [False] and found.values[-1] == 123456789012


def test_times_are_unix_seconds():
    for value in SAME["2024-02-29 12:00:00"]:
        assert values.numbers(arrays_of(value)[0], ()).values[0] == 1709208000
    texts = ["1969-12-31 23:59:59.5", "9999-12-31", "7", "nan", None, "2023-02-29", "1/2/2024"]
    found = values.numbers(pa.array(texts, values.TEXT), ())
    assert found.values[:3].tolist() == [-0.5, 253402214400, 7]
    assert (found.missing.nonzero()[0].tolist(), found.bad.nonzero()[0].tolist()) == (
        [3, 4],
        [5, 6],
    )
