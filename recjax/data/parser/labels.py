"""Parses what a row teaches: its labels, their weights, and its group."""

import functools

import numpy as np
import pyarrow as pa

from recjax.data.block import Block, Layout
from recjax.data.columns.schema import LabelColumn
from recjax.data.conversion import hashing, values
from recjax.data.parser.cells import FLOAT32_MAX, NOT_A_NUMBER, Cells


def parse(cells: Cells, layout: Layout, block: Block) -> None:
    """Fills the block from those of the columns that are there. What is not valid stays 0."""
    schema, columns = cells.schema, cells.chunk.columns
    weights: np.ndarray | float = 1.0
    if schema.weight and schema.weight in columns:
        numbers = values.numbers(cells.single(schema.weight), ()).values
        valid = (numbers >= 0) & (numbers <= FLOAT32_MAX)
        cells.refuse([schema.weight], ~valid, "is not a weight: a finite number from 0")
        weights = np.where(valid, numbers, 0)
    for label in schema.labels:
        if label.column in columns or not label.column:
            targets, valid = (
                _targets(label, cells) if label.column else (np.ones(1), np.ones(1, bool))
            )
            block.floats[layout.targets[label.name]] = np.where(valid, targets, 0)
            if label.name in layout.weights:
                block.floats[layout.weights[label.name]] = weights * valid
    if schema.group and schema.group in columns:
        keys = cells.keys(schema.group, schema.key_type(schema.group))
        block.keys[layout.group] = np.where(keys.missing, hashing.MISSING_KEY, keys.values)


def _targets(label: LabelColumn, cells: Cells) -> tuple[np.ndarray, np.ndarray]:
    """Returns a label's values, and where it has one."""
    array, schema = cells.single(label.column), cells.schema
    if label.positive:
        keys = values.keys(array, "text", (), rules=schema.key_rules)
        targets, negative = (
            np.isin(keys.values, _keys(texts, schema.key_rules))
            for texts in (label.positive, label.negative)
        )
        valid = (targets | negative) & ~(keys.missing | keys.bad)
        cause = "is not a label in data.positive_labels or data.negative_labels"
        if schema.label_columns:
            cause = f"is neither a positive nor a negative of label {label.name!r}"
    elif label.at_least is not None:
        numbers = cells.as_numbers(array)
        targets = numbers.values >= cells.thresholds(label.column, [label.at_least])[0]
        valid, cause = ~(numbers.missing | numbers.bad), NOT_A_NUMBER
    elif label.kind == "numeric":
        targets, missing, _ = cells.as_numbers(array)
        valid = (np.abs(targets) <= FLOAT32_MAX) & ~missing
        cause = "is not a number that float32 can hold"
    elif label.kind == "soft":
        targets = values.numbers(array, ()).values
        valid, cause = (targets >= 0) & (targets <= 1), "is not a soft label from 0 to 1"
    else:
        numbers = values.numbers(array, ())
        targets = numbers.values == 1
        valid = targets | (numbers.values == 0)
        cause = (
            "is not a label of 0 or 1 (see data.positive_labels and data.negative_labels, or kind "
            "and at_least in data.labels)"
        )
    if not valid.all():
        missing = cells.as_numbers(array).missing & ~valid
        if not label.optional:
            hint = "; if it may be missing, set optional = true in data.labels"
            cells.refuse([label.column], missing, cause + hint)
        cells.refuse([label.column], ~valid & ~missing, cause)
        cells.count_missing([label.column], missing)
    return targets, valid


@functools.cache
def _keys(texts: tuple[str, ...], rules: int) -> np.ndarray:
    return values.keys(pa.array(texts, values.TEXT), "text", (), rules=rules).values
