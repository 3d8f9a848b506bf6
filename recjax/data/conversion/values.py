"""Turns a column of any type into numbers or keys, so that 7, "7" and 7.0 agree.

Arrow and NumPy do the work because a call costs microseconds there, and over a hundred in Polars'
expression engine, which a request for one row cannot afford.
"""

import functools
import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.columns.schema import ValueType
from recjax.data.conversion import hashing, spellings
from recjax.deferred import pl

TEXT = spellings.TEXT

_ZEROS = 0x3030303030303030
_BOOLEANS = ("false", "False", "FALSE", "true", "True", "TRUE")
_INTEGERS = {
    "integer": r"^[+-]?[0-9]+(\.0*)?$",
    "text": r"^(0|-?[1-9][0-9]*)(\.0+)?$",  # "007" and "+7" stay texts.
}


class Values(NamedTuple):
    """Parsed values, and where there was none or a wrong one; there `values` is arbitrary."""

    values: np.ndarray
    missing: np.ndarray
    bad: np.ndarray


def is_numeric(array: pa.Array) -> bool:
    kind = array.type
    return pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind)


def clean(texts: pa.Array, missing: tuple[str, ...]) -> pa.Array:
    """Trims texts, makes the empty ones and those in `missing` null, and spells booleans 0 or 1.

    Texts that only differ in how accents or spaces are encoded become the same.
    """
    if pc.string_is_ascii(texts).false_count:
        composed = pl.Series(texts).str.normalize("NFC")
        texts = composed.str.replace_all("\xa0", " ", literal=True).to_arrow()
    texts = pc.ascii_trim_whitespace(texts)
    special, replacements = _special_texts(missing)
    found = pc.index_in(texts, special)
    if found.null_count == len(found):
        return texts
    return pc.if_else(found.is_null(), texts, replacements.take(found))


def numbers(array: pa.Array, missing: tuple[str, ...]) -> Values:
    """Returns `float64` values, times as Unix seconds. NaN is missing, and infinity wrong."""
    if array.null_count == len(array):
        values, bad = np.full(len(array), np.nan), np.zeros(len(array), bool)
    elif is_numeric(array):
        values = array.to_numpy(zero_copy_only=False).astype(np.float64, copy=False)
        bad = np.isinf(values)
    else:
        array = clean(array, missing)
        parsed = pl.Series(array).cast(pl.Float64, strict=False).to_arrow()
        values = parsed.to_numpy(zero_copy_only=False)
        if parsed.null_count > array.null_count:
            values = np.where(_nulls(parsed), spellings.seconds(array), values)
        bad = np.isinf(values) | (_nulls(parsed) & ~_nulls(array) & np.isnan(values))
    absent = np.isnan(values)
    if missing:
        absent |= np.isin(values, _missing_numbers(missing))
    return Values(values, absent & ~bad, bad)


def keys(array: pa.Array, kind: ValueType, missing: tuple[str, ...], *, rules: int = 1) -> Values:
    """Returns `int64` keys: integers as they are, and for the kind `text` a hash of all else.

    Under `rules` 1, the schema's `key_rules`, fractions, exponents and times are hashed as they are
    spelt.
    """
    if kind == "hex":
        return _hex_keys(array, missing)
    if pa.types.is_floating(array.type):
        result = _float_keys(array, kind)
    elif is_numeric(array):
        if array.null_count:
            values = array.cast(pa.int64(), safe=False).fill_null(0).to_numpy()
        else:
            values = array.to_numpy(zero_copy_only=False).astype(np.int64, copy=False)
        result = Values(values, _nulls(array), np.zeros(len(array), bool))
    elif rules == 1:
        result = _text_keys(clean(array, missing), kind)
    else:
        texts, rounded = spellings.respell(clean(array, missing))
        result = _text_keys(texts, kind)
        result.bad[rounded] = True
    if missing:
        result.missing[np.isin(result.values, _missing_numbers(missing))] = True
    return result


def _nulls(array: pa.Array) -> np.ndarray:
    if not array.null_count:
        return np.zeros(len(array), bool)
    valid = np.unpackbits(np.frombuffer(array.buffers()[0], np.uint8), bitorder="little")
    return valid[array.offset : array.offset + len(array)] == 0


@functools.cache
def _special_texts(missing: tuple[str, ...]) -> tuple[pa.Array, pa.Array]:
    missing = tuple(unicodedata.normalize("NFC", text).replace("\xa0", " ") for text in missing)
    replacements = [None] * (1 + len(missing)) + list("000111")
    return pa.array(["", *missing, *_BOOLEANS], TEXT), pa.array(replacements, TEXT)


@functools.cache
def _missing_numbers(missing: tuple[str, ...]) -> np.ndarray:
    return pl.Series(missing).cast(pl.Float64, strict=False).drop_nulls().to_numpy()


def _float_keys(array: pa.Array, kind: ValueType) -> Values:
    floats = array.to_numpy(zero_copy_only=False)
    absent = np.isnan(floats)
    # From this size on, a float may be another id's, rounded.
    bad = np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1)
    floats = np.where(absent | bad, 0, floats)
    values = floats.astype(np.int64)
    fractional = values != floats
    if kind == "integer":
        bad |= fractional
    elif fractional.any():
        values[fractional] = hashing.hash_text(array.filter(fractional).cast(TEXT))
    return Values(values, absent, bad)


def _text_keys(texts: pa.Array, kind: ValueType) -> Values:
    absent = _nulls(texts)
    if texts.null_count:
        texts = texts.fill_null("")
    values = hashing.hash_text(texts) if kind == "text" else np.zeros(len(texts), np.int64)
    whole = pc.match_substring_regex(texts, _INTEGERS[kind]).to_numpy(zero_copy_only=False)
    rounded = np.zeros(len(texts), bool)
    if whole.any():
        parts = pc.split_pattern(texts.filter(whole), ".")
        numerals = pl.Series(pc.list_element(parts, 0))
        if len(parts.values) > len(parts):  # Written from floats, which may have rounded them.
            large = np.abs(numerals.cast(pl.Float64).to_numpy()) >= 2.0**53
            rounded[whole] = large & (parts.value_lengths().to_numpy() > 1)
        integers = numerals.cast(pl.Int64, strict=False).to_arrow()
        if integers.null_count:
            unsigned = numerals.cast(pl.UInt64, strict=False).to_arrow()
            integers = pc.coalesce(integers, unsigned.cast(pa.int64(), safe=False))
            whole[whole] = ~_nulls(integers)
        values[whole] = integers.drop_null().to_numpy()
    return Values(values, absent, rounded | (~(whole | absent) & (kind == "integer")))


def _hex_keys(array: pa.Array, missing: tuple[str, ...]) -> Values:
    if is_numeric(array):  # Whatever took these for decimal numbers has changed them.
        absent = numbers(array, ()).missing
        return Values(np.zeros(len(array), np.int64), absent, ~absent)
    result = _parse_hex(array)
    return _parse_hex(clean(array, missing)) if missing or result.bad.any() else result


def _parse_hex(texts: pa.Array) -> Values:
    """Reads up to 16 digits, eight at a time from the right."""
    word_at_byte, starts, lengths = hashing.text_words(texts)
    if texts.null_count:
        lengths *= ~_nulls(texts)
    ends, bad = starts + lengths, lengths > 16
    values = np.zeros(len(texts), np.int64)
    for skipped in range(0, min(lengths.max(initial=0), 16), 8):
        words = word_at_byte[ends - (skipped + 8)]
        part, wrong = _hex_words(words, np.minimum(lengths - skipped, 8))
        values |= part.astype(np.int64) << (4 * skipped)
        bad |= wrong != 0
    return Values(values, lengths == 0, bad)


def _hex_words(words: np.ndarray, lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Reads the last `lengths` characters, at most 8, of each `uint64`.

    Returns:
        The values, and a `uint64` that is not 0 where a character is not a hex digit.
    """
    first_bit = (64 - (lengths << 3)).view(np.uint64)
    text = (((words ^ _ZEROS) >> first_bit << first_bit) ^ _ZEROS).view(np.uint8)
    digits, letters = text - 48, (text | 32) - 97
    bad = (digits > 9) & (letters > 5)
    values = np.minimum(digits, letters + 10)
    for size in (1, 2, 4):  # Joins neighbours of this many digits.
        values = values.view(f"<u{2 * size}")
        values *= 1 + (16**size << 8 * size)
        values >>= 8 * size
    return values, bad.view(np.uint64)
