"""Reads lines whose fields are all short integers, decimal or hex, as those of Criteo are.

native/digits.cc converts each field of up to eight characters as one 64-bit word, and no string is
ever made. Anything else is declined and left to the general reader, as is everything when recjax
was installed without its native library.
"""

import numpy as np

from recjax.data.conversion import native_functions


def parse(
    data: bytes, delimiter: str, num_fields: int, decimal: list[int], hexadecimal: list[int]
) -> tuple[np.ndarray, np.ndarray] | None:
    """Parses complete lines, or returns `None`.

    Args:
        data: Lines without quotes.
        delimiter: Between fields.
        num_fields: In every line.
        decimal: The fields that hold decimal integers, perhaps negative.
        hexadecimal: The fields that hold hex digits.

    Returns:
        `float32[decimal, rows]`, NaN where empty, and `uint32[hexadecimal, rows]`, 0 where empty.
    """
    if (parse_digits := native_functions.find("parse_digits")) is None:
        return None
    assert all(0 <= field < num_fields for field in decimal + hexadecimal)
    padded = b"".join([bytes(8), data, b"" if data.endswith(b"\n") else b"\n", bytes(64)])
    text = np.frombuffer(padded, np.uint8)[8:-64]
    num_rows = np.count_nonzero(text == ord("\n"))
    if num_rows * num_fields > len(text):  # Some line is short; do not allocate for it.
        return None
    floats = np.empty((len(decimal), num_rows), np.float32)
    keys = np.empty((len(hexadecimal), num_rows), np.uint32)
    complete = parse_digits(
        *(text, len(text), num_rows, ord(delimiter), num_fields),
        np.empty(num_fields + 80, np.int64),
        *(np.array(decimal, np.int64), len(decimal), floats),
        *(np.array(hexadecimal, np.int64), len(hexadecimal), keys),
    )
    return (floats, keys) if complete else None
