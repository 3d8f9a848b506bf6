"""Times as microseconds since 1970, and their hours and weekdays."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.columns.schema import Schema, TimePart
from recjax.data.conversion import spellings, values

_MICROSECONDS = {"s": 1e6, "ms": 1e3, "us": 1.0, "ns": 1e-3}
_HOUR = 3600 * 10**6
_LAST = 2.5e17  # Near the year 10000. A count of milliseconds that is read as seconds lies beyond.


def microseconds(array: pa.Array, schema: Schema) -> values.Values:
    """Returns `int64` times, from ISO 8601 texts and from what the schema's format or unit says."""
    numbers = values.numbers(array, schema.missing)
    times = numbers.values * _MICROSECONDS[schema.time_unit]
    if schema.time_format or (schema.time_unit != "s" and not values.is_numeric(array)):
        if pa.types.is_floating(array.type):  # pandas makes floats of integers with gaps.
            array = array.cast(pa.int64(), safe=False)
        texts = values.clean(array.cast(values.TEXT), schema.missing)
        dated = spellings.seconds(texts) * 1e6
        if schema.time_format:
            parsed = pc.strptime(texts, schema.time_format, "us", error_is_null=True)
            times = parsed.cast(pa.int64()).to_numpy(zero_copy_only=False)
            times = np.where(np.isnan(times), dated, times)
        else:
            times = np.where(np.isnan(dated), times, dated)
    valid = np.abs(times) < _LAST
    whole = np.where(valid, times, 0).round().astype(np.int64)
    return values.Values(whole, numbers.missing, ~valid & ~numbers.missing)


def fault(schema: Schema) -> str:
    """Says what is wrong with a value that is no time."""
    if schema.time_format:
        return f"is not a time like {schema.time_format!r} (see data.time_format)"
    return (
        f"is neither a time like 2024-05-01 12:30:00 nor a number of {schema.time_unit} since 1970 "
        "(see data.time_unit and data.time_format)"
    )


def part_ids(times: values.Values, part: TimePart) -> np.ndarray:
    """Returns 1 for the hour after midnight or for Monday, and so on; 0 for a missing time."""
    hours = times.values // _HOUR
    ids = hours % 24 if part == "hour" else (hours // 24 + 3) % 7  # 1970 began on a Thursday.
    return np.where(times.missing, 0, 1 + ids)
