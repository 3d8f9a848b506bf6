"""One spelling for each number and each time, whichever a writer chose."""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.deferred import pl

TEXT = pa.large_string()

_FRACTION = r"-?(0|[1-9][0-9]*)\.[0-9]+"
# As programs write it, with a point or a signed exponent. "12e4" may be a hex id, and stays text.
_EXPONENT = r"-?[0-9](\.[0-9]+[eE][+-]?|[eE][+-])[0-9]{1,3}"
# A spreadsheet shows a long integer with six digits, or in its scientific format with three.
_SHORTENED = r"^-?[0-9]((\.[0-9]{1,5})?E\+(1[1-9]|[2-9][0-9])|\.[0-9]{2}E\+(0[3-9]|10))$"
_FLOAT_DIGITS = 17

_DAY = "(0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31"
_LEAP_YEAR = "[0-9]{2}(0[48]|[2468][048]|[13579][26])|([02468][048]|[13579][26])00"
_HOUR = "([01][0-9]|2[0-3])"
_CLOCK = rf"{_HOUR}(:[0-5][0-9](:[0-5][0-9](\.[0-9]+)?)?)?"
_ZONE = f"(Z| UTC|[+-]{_HOUR}(:?[0-5][0-9])?)"
_TIME = f"^([0-9]{{4}}-({_DAY})|({_LEAP_YEAR})-02-29)([T ]{_CLOCK}{_ZONE}?)?$"
_TIME_OF_DAY = r"^[0-9]{2}:[0-9]{2}:[0-9]{2}\.[0-9]*0$"


def holds_any(texts: pa.Array, characters: bytes) -> bool:
    """Whether any text may hold one of the characters. It costs far less than a pattern does."""
    _, offsets, data = texts.buffers()
    if data is None or not len(texts):
        return False
    ends = np.frombuffer(offsets, np.int64, len(texts) + 1, 8 * texts.offset)
    joined = data[ends[0] : ends[-1]].to_pybytes()
    return any(character in joined for character in characters)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    return pc.match_substring_regex(texts, pattern).fill_null(False).to_numpy(zero_copy_only=False)


def respell(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """Spells whole numbers as integers, fractions as Arrow spells floats, and times in UTC.

    Returns:
        The texts, and where one is a number that has lost some of its digits.
    """
    rounded = np.zeros(len(texts), bool)
    if not holds_any(texts, b".+-"):
        return texts, rounded
    if (found := matches(texts, f"^({_FRACTION}|{_EXPONENT})$")).any():
        numerals, rounded[found] = _respell_numbers(texts.filter(found))
        texts = pc.replace_with_mask(texts, found, numerals)
    if holds_any(texts, b":T "):
        if (found := matches(texts, _TIME)).any():
            texts = pc.replace_with_mask(texts, found, _respell_times(texts.filter(found)))
        if (found := matches(texts, _TIME_OF_DAY)).any():
            texts = pc.replace_with_mask(texts, found, without_zeros(texts.filter(found)))
    return texts, rounded


def seconds(texts: pa.Array) -> np.ndarray:
    """Returns ISO 8601 times as Unix seconds, and NaN for other texts. No zone means UTC."""
    result = np.full(len(texts), np.nan)
    if (found := matches(texts, _TIME)).any():
        whole, fractions = _split_times(texts.filter(found))
        result[found] = whole + fractions.cast(pl.Float64).fill_null(0).to_numpy()
    return result


def without_zeros(texts: pa.Array) -> pa.Array:
    """Takes the zeros off the end of fractions, and the point if nothing else follows it."""
    return pc.utf8_rtrim(pc.utf8_rtrim(texts, "0"), ".")


def _respell_numbers(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    floats = pl.Series(texts).cast(pl.Float64).to_numpy()
    rounded = np.abs(floats) >= 2.0**53
    is_float = pc.binary_length(pc.utf8_trim(texts, "-0.")).to_numpy() <= _FLOAT_DIGITS + 1
    if holds_any(texts, b"eE"):
        is_float |= matches(texts, "[eE]")
        rounded |= matches(texts, _SHORTENED)
    is_whole = (floats == np.floor(floats)) & ~rounded
    integers = pa.array(np.where(is_whole, floats, 0).astype(np.int64)).cast(TEXT)
    spelt = (
        integers if is_whole.all() else pc.if_else(is_whole, integers, pa.array(floats).cast(TEXT))
    )
    # More digits than a float has make an id, such as 1234567890.1700000001.
    return pc.if_else(is_float, spelt, texts), rounded & is_float


def _split_times(texts: pa.Array) -> tuple[np.ndarray, pl.Series]:
    """Returns the whole seconds of times, and their fractions as they are written."""
    series = pl.Series(texts)
    fractions = series.str.extract(r"\.[0-9]+", 0)
    texts = series.str.replace_all(r"\.[0-9]+| UTC|Z", "").to_arrow()
    is_zoned = matches(texts, "[T ].*[+-]")
    whole = np.zeros(len(texts), np.int64)
    for rows, zone in ((is_zoned, "UTC"), (~is_zoned, None)):
        whole[rows] = texts.filter(rows).cast(pa.timestamp("s", zone)).cast(pa.int64()).to_numpy()
    return whole, fractions


def _respell_times(texts: pa.Array) -> pa.Array:
    """Midnight is spelt as its date, because writers turn the one into the other."""
    whole, fractions = _split_times(texts)
    clocks = pl.Series(pa.array(whole, pa.timestamp("s")).cast(TEXT))
    spelt = clocks + pl.Series(without_zeros(fractions.fill_null("").to_arrow()))
    return spelt.str.strip_suffix(" 00:00:00").to_arrow()
