"""Measures the dense columns of the training rows, exactly, so that the chunks do not matter."""

import dataclasses
import math
from collections.abc import Sequence
from fractions import Fraction
from typing import NamedTuple

import numpy as np

from recjax.data.columns.schema import DenseColumn, Schema
from recjax.data.parser.layout import ParsedLayout
from recjax.data.preprocessing.split import Placed
from recjax.data.preprocessing.workers import Workers

_FAR = 32
"""With a mean this many deviations from 0, float32 would move a standardized value by 2e-6."""


class _Column(NamedTuple):
    """Where a column lies in a spill. With a center, its float64 values are measured from there."""

    line: int
    exact_line: int
    log: bool
    center: float | None = None


class _Sums(NamedTuple):
    num_values: int
    total: Fraction
    squares: Fraction
    is_rounded: bool
    lowest: float
    highest: float


def measure(
    schema: Schema, training: Sequence[Placed], workers: Workers
) -> tuple[tuple[DenseColumn, ...], dict[str, tuple[float, float]]]:
    """Returns the dense columns, and the mean and standard deviation of those that need them.

    The deviation is that of a sample, and 1 for a constant column. A column is measured and
    standardized in float32, as in the first release, only where that loses nothing that matters.
    """
    exact = ParsedLayout(schema).exact
    fitted = {column.name: column for column in schema.dense if column.is_fitted}
    columns = {
        c.name: _Column(1 + i, exact[c.name], c.log)
        for i, c in enumerate(schema.dense)
        if c.is_fitted
    }
    moments, again = {}, {}
    for name, sums in _sum_all(columns, training, workers).items():
        mean, deviation = moments[name] = _moments(sums)
        is_blurred = sums.is_rounded and sums.lowest < sums.highest and abs(mean) > _FAR * deviation
        if fitted[name].fill == "mean" or (is_blurred and schema.key_rules > 1):
            again[name] = columns[name]._replace(center=mean)
    for name, sums in _sum_all(again, training, workers).items():
        half, half_deviation = _moments(sums)
        moments[name] = moments[name][0] + 2 * half, 2 * half_deviation
    dense = tuple(dataclasses.replace(c, float64=c.name in again) for c in schema.dense)
    return dense, {name: (mean, deviation or 1.0) for name, (mean, deviation) in moments.items()}


def _moments(sums: _Sums) -> tuple[float, float]:
    n = max(sums.num_values, 1)
    return float(sums.total / n), math.sqrt((sums.squares - sums.total**2 / n) / max(n - 1, 1))


def _sum_all(
    columns: dict[str, _Column], training: Sequence[Placed], workers: Workers
) -> dict[str, _Sums]:
    tasks = [(placed, list(columns.values())) for placed in training if columns]
    found = workers.map("Measuring", _sum, tasks)
    result = {}
    for name, parts in zip(columns, zip(*found, strict=True), strict=True):
        n, total, squares, is_rounded, lowest, highest = zip(*parts, strict=True)
        result[name] = _Sums(
            sum(n),
            sum(total, Fraction()),
            sum(squares, Fraction()),
            any(is_rounded),
            min(lowest),
            max(highest),
        )
    return result


def _sum(placed: Placed, columns: list[_Column]) -> list[_Sums]:
    rows, result = placed.training(), []
    for line, exact_line, log, center in columns:
        exact = placed.spill.key_line(exact_line).view(np.float64)[rows]
        values = placed.spill.float_line(line)[rows]
        if not (present := ~np.isnan(exact)).all():
            exact, values = exact[present], values[present]
        if center is not None:  # Halved, so that float32 holds every difference.
            values = (((np.log1p(exact) if log else exact) - center) / 2).astype(np.float32)
        extremes = exact.min(initial=np.inf), exact.max(initial=-np.inf)
        is_rounded = log or bool((exact != values).any())
        result.append(_Sums(len(values), *_power_sums(values), is_rounded, *extremes))
    return result


def _power_sums(values: np.ndarray) -> tuple[Fraction, Fraction]:
    """Returns the exact sum and sum of squares of float32 values."""
    # Values of one exponent are multiples of one unit, and float64 sums those without error.
    # A square has 48 bits, and is summed as two float32 halves.
    fractions, exponents = np.frexp(values)
    squares = np.square(fractions, dtype=np.float64)
    high = squares.astype(np.float32)
    bins = exponents.astype(np.intp) + 150
    sums = np.stack([np.bincount(bins, x) for x in (fractions, high, squares - high)])
    total = total_squares = Fraction(0)
    for used in np.flatnonzero(sums[1]):
        unit = Fraction(2) ** int(used - 150)
        first, upper, lower = map(Fraction, sums[:, used].tolist())
        total += first * unit
        total_squares += (upper + lower) * unit**2
    return total, total_squares
