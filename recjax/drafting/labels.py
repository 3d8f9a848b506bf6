"""Finds what kind of label a column holds."""

from typing import Any, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa

from recjax.data.conversion import values
from recjax.data.sources import lists
from recjax.errors import InputError

_YES = {"yes", "y", "t", "pos", "positive"}


class Label(NamedTuple):
    """A column to predict.

    Attributes:
        settings: Its entry of `data.labels`.
        reason: What was found, for a comment.
        targets: `float64[rows]`, with NaN where it is missing.
    """

    settings: dict[str, Any]
    reason: str
    targets: np.ndarray


def describe(name: str, array: pa.Array, missing: tuple[str, ...]) -> Label:
    texts = values.clean(lists.as_text(array), missing)
    numbers, series = values.numbers(texts, missing), pl.Series(texts)
    is_text = numbers.bad.any()
    if is_text:
        # UCI's test files end their labels with a full stop.
        classes = series.str.to_lowercase().str.strip_chars_end(".")
        counts = classes.drop_nulls().rename("class").value_counts().sort("count", "class")
        order = sorted(counts["class"], key=lambda text: text not in _YES)
    else:
        classes = pl.Series(np.where(numbers.missing, np.nan, numbers.values), nan_to_null=True)
        order = classes.drop_nulls().unique().sort(descending=True).to_list()
    if len(order) < 2 or (is_text and len(order) > 2):
        examples = dict.fromkeys([*series.filter(numbers.bad)[:1], *order[:4]])
        shown = ", ".join(repr(str(value)[:20]) for value in examples) or "none"
        raise InputError(
            f"The label {name!r} has {len(order)} different value(s) in the sample ({shown}). A "
            "label needs two classes, or numbers; texts that mean no value go in data.missing."
        )
    settings: dict[str, Any] = {"column": name}
    if len(order) > 2:
        targets = classes.to_numpy()
        settings["kind"] = "soft" if order[-1] >= 0 and order[0] <= 1 else "numeric"
        reason = f"From {order[-1]:g} to {order[0]:g}."
        reason += " For a label of 0 or 1, give at_least in place of kind."
    else:
        targets = (classes == order[0]).cast(pl.Float64).to_numpy()
        reason = f"Positive in {np.nanmean(targets):.1%} of the rows."
        if order != [1, 0]:
            for key, each in zip(("positive", "negative"), order, strict=True):
                settings[key] = series.filter(classes == each).unique().sort().to_list()
    if classes.has_nulls():
        settings["optional"] = True
    return Label(settings, reason, targets)
