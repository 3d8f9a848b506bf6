"""Decides what each column is: a number, a category, a list, a time, or of no use."""

import dataclasses
import functools
import math
import re
from typing import Any, Literal, NamedTuple

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from recjax.data.conversion import hashing, spellings, values
from recjax.data.sources import lists
from recjax.data.sources.chunk import WEIGHTS

_NO_VALUE = ("NA", "N/A", "n/a", "#N/A", "null", "NULL", "None", "\\N", "?", "-")
_COMMA_NUMBER = r"^[+-]?([0-9]+|[0-9]{1,3}(\.[0-9]{3})+)(,[0-9]+)?$"
_ID_WORDS = "id|ids|key|code|zip|user|item|product|movie|sku|country|city|category|type|index"
_TIME_WORDS = "time|timestamp|ts|date|datetime|at|day|hour|dt"
# Such a time belongs to the user or the item, and not to the row's event.
_OTHER_TIME_WORDS = "birth|birthday|dob|release|signup|registered|registration|joined|first|last"
_DAY = "(0[1-9]|1[0-2])(0[1-9]|[12][0-9]|3[01])"
_DIGIT_TIMES = {"%Y%m%d": f"(19|20)[0-9]{{2}}{_DAY}", "%y%m%d%H": f"[0-9]{{2}}{_DAY}[0-2][0-9]"}
_DATES = "%Y/%m/%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%Y", "%d-%m-%Y", "%d %b %Y"
_TEXT_TIMES = [date + clock for date in _DATES for clock in ("", " %H:%M", " %H:%M:%S")]
_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_FEW_VALUES, _MANY_VALUES, _MAX_IDS_KEPT, _NUM_BUCKETS = 12, 200, 100, 12


class Role(NamedTuple):
    """One use of a column. Columns with equal roles share a group in the config."""

    table: Literal["dense", "categorical", "time", "none"]
    settings: dict[str, Any]
    reason: str


@dataclasses.dataclass(frozen=True)
class Column:
    """A column of the sample, read with the config's `missing` and `decimal_mark`."""

    name: str
    array: pa.Array
    missing: tuple[str, ...] = ()
    decimal_mark: str | None = None

    @functools.cached_property
    def texts(self) -> pl.Series:
        return pl.Series(values.clean(lists.as_text(self.array), self.missing))

    @functools.cached_property
    def present(self) -> pl.Series:
        return self.texts.drop_nulls()

    @functools.cached_property
    def distinct(self) -> pl.Series:
        return self.present.unique(maintain_order=True)

    @functools.cached_property
    def numbers(self) -> np.ndarray | None:
        """`float64[rows]` with NaN for missing values, if all others are numbers or times."""
        texts = self.texts
        if self.decimal_mark == "," and self.distinct.str.contains(_COMMA_NUMBER).all():
            texts = texts.str.replace_all(".", "", literal=True).str.replace(",", ".")
        if values.numbers(texts.head(100).to_arrow(), self.missing).bad.any():
            return None
        parsed = values.numbers(texts.to_arrow(), self.missing)
        return None if parsed.bad.any() else np.where(parsed.missing, np.nan, parsed.values)

    @functools.cached_property
    def other_texts(self) -> pl.Series:
        """The different values that are not numbers."""
        return self.distinct.filter(values.numbers(self.distinct.to_arrow(), ()).bad)

    @property
    def is_list(self) -> bool:
        return isinstance(self.array, pa.LargeListArray)

    def is_named(self, words: str) -> bool:
        """Whether a word of the name, in snake or camel case, is one of these."""
        parts = re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", self.name)
        return any(re.fullmatch(words, part.lower()) for part in parts)

    def missing_texts(self) -> list[str]:
        """Returns texts such as NA, if they are all that stands among numbers."""
        if self.array.type != values.TEXT:
            return []
        others = self.other_texts.filter(~self.other_texts.str.contains(_COMMA_NUMBER))
        is_numeric = len(others) < len(self.distinct) and others.is_in(_NO_VALUE).all()
        return others.to_list() if is_numeric else []

    def has_decimal_commas(self) -> bool:
        """1,234 may be a thousand and 12,15 two ids, but a fraction has no zero in front."""
        if self.array.type != values.TEXT or self.is_named("ids|history|items|tags"):
            return False
        texts = self.distinct
        return bool(
            texts.str.contains(_COMMA_NUMBER).all()
            and texts.str.contains(r",([0-9]{1,2}|[0-9]{4,})$").any()
        )

    def explains(self, targets: np.ndarray, num_ranges: int = 0) -> float:
        """Returns the share of the targets' variance that the column explains by itself.

        Each half of the rows is predicted by the other half's mean for its value, or with
        `num_ranges` for its range. Ranges hold equally many rows, or equally many values.
        """
        if num_ranges and (numbers := self.numbers) is not None:
            known = numbers[~np.isnan(numbers)]
            shares = np.linspace(0, 1, num_ranges // 2 + 1)
            edges = np.union1d(np.quantile(known, shares), np.quantile(np.unique(known), shares))
            codes = np.where(np.isnan(numbers), -1, edges.searchsorted(numbers)) + 1
        else:
            codes = self.texts.rank("dense").fill_null(0).to_numpy().astype(np.int64)
        codes, targets = codes[~np.isnan(targets)], targets[~np.isnan(targets)]
        errors = targets - targets.mean()
        cells = 2 * codes + (hashing.mix(np.arange(len(codes))) & 1).astype(np.int64)
        size = 2 * codes.max() + 2
        means = np.bincount(cells, errors, size) / (np.bincount(cells, minlength=size) + 0.5)
        # Rare values have noisy means, so a correlation says more than their errors would.
        guesses = means[cells ^ 1]
        return max(guesses @ errors, 0) ** 2 / ((guesses @ guesses) * (errors @ errors) or 1)


def find(column: Column, targets: np.ndarray) -> list[Role]:
    """Returns the uses of a column, given the first label."""
    if role := _as_time(column) or _as_list(column):
        return [role]
    if len(column.distinct) + column.texts.has_nulls() < 2:
        return [Role("none", {}, "the same in every row of the sample")]
    is_unique = len(column.distinct) > max(0.95 * len(column.texts), _FEW_VALUES)
    row_id = Role("none", {}, "different in nearly every row, like a row's id")
    if column.numbers is None or np.isnan(column.numbers).all():
        return [row_id if is_unique else Role("categorical", {}, "Texts.")]
    numbers = column.numbers[~np.isnan(column.numbers)]
    if (numbers == numbers.round()).all():
        is_named = column.is_named(_ID_WORDS) or column.name.lower().endswith(("userid", "itemid"))
        is_id = is_named or np.abs(numbers).max() > 2**48
        is_numbering = len(column.distinct) > max(0.8 * np.ptp(numbers), _MANY_VALUES)
        if is_unique and (is_id or is_numbering or (np.diff(numbers) > 0).all()):
            return [row_id]
        is_padded = column.distinct.str.contains("^0[0-9]").any()
        if is_id or is_numbering or is_padded:
            return [Role("categorical", {}, "Integers that look like ids or codes.")]
        if len(column.distinct) <= _FEW_VALUES:
            return [Role("categorical", {}, "Integers with few values.")]
        if _is_jagged(numbers):
            return [Role("categorical", {}, "Integers that look like ids or codes.")]
        by_value, by_size = column.explains(targets), column.explains(targets, _NUM_BUCKETS)
        if by_value > 1.5 * by_size + 10 / len(numbers) and 5 * len(column.distinct) < len(numbers):
            return [Role("categorical", {}, "Integers whose exact value says more than its size.")]
    return _as_number(numbers)


def _is_jagged(integers: np.ndarray) -> bool:
    """Neighbouring amounts are about equally common, round ones aside. Codes are not."""
    distinct, counts = np.unique(integers, return_counts=True)
    jumps = np.abs(np.diff(np.log(counts)))[np.maximum(counts[1:], counts[:-1]) >= 20]
    return bool(
        len(jumps) > 5 and np.median(jumps) > 1.5 and np.mean(distinct[counts >= 20] % 5 > 0) > 0.5
    )


def _as_number(numbers: np.ndarray) -> list[Role]:
    settings: dict[str, Any] = {"fill": "mean", "standardize": True}
    skew = np.mean(((numbers - numbers.mean()) / (numbers.std() or 1)) ** 3)
    if skew > 2 and numbers.max() > 10 and numbers.min() > -0.01 * numbers.max():
        settings = {"clip_min": 0, "log": True} | settings
        dense = Role("dense", settings, "Numbers with a long tail, so their logarithm is taken.")
    else:
        dense = Role("dense", settings, "Numbers.")
    above = numbers[numbers > numbers.min()] if np.ptp(numbers) else numbers
    edges = np.quantile(above, np.arange(_NUM_BUCKETS) / _NUM_BUCKETS, method="lower")
    digits = 3 + max(int(math.log10(np.abs(numbers).max() / (np.ptp(edges) or 1) + 1)), 0)
    boundaries = sorted({float(f"{edge:.{digits}g}") for edge in edges})
    reason = "The numbers again, in ranges, so that their effect need not be smooth."
    return [dense, Role("categorical", {"boundaries": boundaries}, reason)]


def _as_time(column: Column) -> Role | None:
    """Returns a role whose settings say how to read the times."""
    if column.is_list or column.is_named(_OTHER_TIME_WORDS):
        return None
    if column.texts.has_nulls() or len(column.distinct) < 2:
        return None
    texts, known = column.distinct, column.numbers
    if known is None:
        # If no day is above 12, day and month cannot be told apart.
        forms = [form for form in _TEXT_TIMES if not _parse_times(texts[:1], form).null_count]
        forms = [form for form in forms if not _parse_times(texts, form).null_count]
        return Role("time", {"time_format": forms[0]}, "") if len(forms) == 1 else None
    if not np.isnan(spellings.seconds(texts.to_arrow())).any():
        return Role("time", {}, "")
    if not column.is_named(_TIME_WORDS) and "timestamp" not in column.name.lower():
        return None
    for form, pattern in _DIGIT_TIMES.items():
        if texts.str.contains(f"^{pattern}$").all():
            return Role("time", {"time_format": form}, "")
    for unit, count in _PER_SECOND.items():
        if 3e8 * count < known.min() and known.max() < 4e9 * count:  # From 1979 to 2096.
            return Role("time", {"time_unit": unit} if count > 1 else {}, "")
    return None


def instants(column: Column, time: Role) -> np.ndarray:
    """Returns numbers that rise with the times of a column that has the role `time`."""
    if column.numbers is not None:
        return column.numbers
    return _parse_times(column.texts, time.settings["time_format"]).cast(pa.int64()).to_numpy()


def _parse_times(texts: pl.Series, form: str) -> pa.Array:
    return pc.strptime(texts.cast(pl.String).to_arrow().cast(values.TEXT), form, "s", True)


def _as_list(column: Column) -> Role | None:
    array = column.array
    settings: dict[str, Any] = {}
    if array.type == values.TEXT and len(column.distinct) and column.numbers is None:
        array = lists.parse(column.texts.to_arrow(), None, ())
        if array.type == values.TEXT and (separator := _separator(column.distinct)):
            array, settings = column.texts.str.split(separator).to_arrow(), {"separator": separator}
    if not isinstance(array, pa.LargeListArray):
        return None
    lengths, items = lists.lengths(array), array.flatten()
    if not len(items):
        return Role("none", {}, "the same in every row of the sample")
    lengths = lengths[lengths > 0]
    if not lists.holds_pairs(array) and not np.ptp(lengths):
        numbers = values.numbers(items, ())
        if not numbers.bad.any() and np.nansum(numbers.values % 1):
            settings |= {"size": int(lengths[0]), "fill": "mean", "standardize": True}
            return Role("dense", settings, "Vectors.")
    size = min(max(int(np.quantile(lengths, 0.99, method="higher")), 2), _MAX_IDS_KEPT)
    settings |= {"bag_size": size, "keep": "last"}
    if lists.holds_pairs(array) or (
        items.type == values.TEXT and spellings.matches(items, r".:[0-9]*\.?[0-9]+$").all()
    ):
        settings["weights"] = [column.name + WEIGHTS]
    return Role("categorical", settings, f"Lists of up to {lengths.max()} ids.")


def _separator(distinct: pl.Series) -> str | None:
    """A comma or a space may be prose, unless it divides numbers or a few recurring words."""
    for separator in "|^;, ":
        if distinct.str.contains(separator, literal=True).sum() < 0.05 * len(distinct):
            continue
        items = distinct.str.split(separator).explode().str.strip_chars()
        if (
            separator in "|^"
            or items.str.contains(r"^[-+0-9.eE]*(:[0-9]*\.[0-9]+)?$").all()
            or items.n_unique() < len(distinct) / 2
        ):
            return separator
    return None
