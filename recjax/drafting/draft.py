"""Puts a config together from a sample's labels and columns."""

import dataclasses
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from recjax.config.loading import config_from_dict
from recjax.data.columns.schema import Schema
from recjax.drafting import labels, recipe, roles, sample
from recjax.drafting.document import Entry, quote, render
from recjax.drafting.roles import Column, Role
from recjax.errors import InputError

_READING_KEYS = (
    "columns",
    "delimiter",
    "decimal_mark",
    "encoding",
    "quoted",
    "skip_lines",
    "missing",
)
_SMALL_ROWS, _GIVEN_AWAY = 50_000, 0.9


class Draft(NamedTuple):
    """A config's text, and what its user should know before training."""

    text: str
    notes: list[str]
    warnings: list[str]


def draft(source: str, label_names: Sequence[str], overrides: Sequence[str], command: str) -> Draft:
    """Drafts a config for the table at `source`.

    Args:
        overrides: How to read text, such as `data.encoding=cp1252`.
        command: The one that trains with the config, for its first lines.
    """
    reading = dict(map(_reading_setting, overrides))
    found = sample.read(source, _schema(reading, label_names[0]), label_names)
    if found.is_unnamed:
        reading["columns"] = list(found.columns)
    columns = _columns(found, reading)
    missing = tuple(reading.get("missing", ()))
    targets = [labels.describe(name, columns.pop(name).array, missing) for name in label_names]
    uses = {name: roles.find(column, targets[0].targets) for name, column in columns.items()}
    fraction = 0.2 if found.num_rows < _SMALL_ROWS else 0.1 if found.is_whole else 0.02
    split = _split(columns, uses, targets[0].targets, fraction)
    groups = _groups(uses, taken={name.casefold() for name in found.columns})
    count = f"{'all' if found.is_whole else 'a sample of'} {found.num_rows:,} rows"
    notes = [f"Drafted from {count} of {quote(source)}.", *_left_out(uses)]
    if not groups["categorical"]:
        raise InputError(" ".join([f"{source} has no column that makes a feature.", *notes[1:]]))
    used = [columns[name] for name, own in uses.items() if own[0].table != "none"]
    warnings = [warning for column in used for warning in _warnings(column, targets)]
    num_train = round(found.num_rows * (1 - fraction)) if found.is_whole else None
    has_bags = any("bag_size" in group.value for group in groups["categorical"])
    ids = [c for c in used if uses[c.name][0][:2] == ("categorical", {})]
    rare_share = max((int(c.texts.is_unique().sum()) / found.num_rows for c in ids), default=0)
    num_features = sum(len(group.value["columns"]) for group in groups["categorical"])
    tables = recipe.tables(num_train, rare_share, num_features, len(targets), has_bags)
    tables["data"] = [
        *_label_entries(targets),
        *(Entry(key, value) for key, value in reading.items() if value != []),
        *split,
        *tables["data"],
        *(Entry(table, own) for table, own in groups.items() if own),
    ]
    text = render([notes[0], f"  {command}", *notes[1:], *warnings], tables)
    config_from_dict(tomllib.loads(text), source="the drafted config")
    return Draft(text, notes, warnings)


def _reading_setting(override: str) -> tuple[str, Any]:
    key, _, text = override.partition("=")
    if (name := key.strip().removeprefix("data.")) not in _READING_KEYS:
        keys = ", ".join(f"data.{each}" for each in _READING_KEYS)
        raise InputError(f"init takes --set for {keys}; got {key!r}. Edit the config for others.")
    try:
        return name, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return name, text


def _schema(reading: Mapping[str, Any], label: str) -> Schema:
    """Returns a schema without features, after a config's checks of the settings."""
    names = reading.get("columns")
    others = [name for name in names if name != label] if isinstance(names, list) else []
    data = {"label": label, "categorical": [{"columns": others[:1] or [f"not {label}"]}]}
    schema = config_from_dict({"data": data | dict(reading)}, source="--set").data.schema()
    return dataclasses.replace(schema, sparse=())


def _columns(found: sample.Sample, reading: dict[str, Any]) -> dict[str, Column]:
    """Returns the columns, and adds to `reading` what it takes to read their numbers."""
    missing = list(reading.get("missing", ()))
    columns = [Column(name, array, tuple(missing)) for name, array in found.columns.items()]
    if spelt := sorted({text for column in columns for text in column.missing_texts()}):
        reading["missing"] = missing + spelt
        columns = [dataclasses.replace(c, missing=(*missing, *spelt)) for c in columns]
    if "decimal_mark" not in reading and any(column.has_decimal_commas() for column in columns):
        reading["decimal_mark"] = ","
    if mark := reading.get("decimal_mark"):
        columns = [dataclasses.replace(column, decimal_mark=mark) for column in columns]
    return {column.name: column for column in columns}


def _split(
    columns: Mapping[str, Column], uses: dict[str, list[Role]], targets: np.ndarray, fraction: float
) -> list[Entry]:
    """Chooses the held-out rows, and replaces each role `time` in `uses`."""
    times = [name for name, own in uses.items() if own[0].table == "time"]
    chosen = max(times, key=lambda name: len(columns[name].distinct), default=None)
    entries = []
    for name in times:
        numbers, settings = roles.instants(columns[name], uses[name][0]), uses[name][0].settings
        if name != chosen:
            other = Role("dense", {"fill": "mean", "standardize": True}, "Other times.")
            is_text = columns[name].numbers is None
            uses[name] = [
                Role("none", {}, "further times that are not ISO 8601") if is_text else other
            ]
            continue
        uses[name] = [Role("categorical", {"time_parts": ["hour", "weekday"]}, "Times, in UTC.")]
        entries = [Entry("time", name), *(Entry(*pair) for pair in settings.items())]
        # Rows of one time stay together, so there must be a cut near the fraction.
        share = np.mean(numbers >= np.quantile(numbers, 1 - fraction, method="higher"))
        if share <= max(2 * fraction, 0.3):
            reason = "The latest rows are held out, as the model will meet later ones."
            return [*entries, Entry("split", "time", reason), Entry("eval_fraction", fraction)]
    cut = round(len(targets) * (1 - fraction))
    ids = (columns[name].texts for name, own in uses.items() if own[0].table == "categorical")
    is_grouped = any(
        each.n_unique() > 1 and each.rle().len() == each.n_unique() < len(each) / 2 for each in ids
    )
    known = targets[~np.isnan(targets)]
    if is_grouped or (np.diff(known) >= 0).all() or (np.diff(known) <= 0).all() or not cut:
        reason = "The rows are sorted by a column, so the last ones are not typical."
        return [*entries, Entry("split", "random", reason), Entry("eval_fraction", fraction)]
    return [*entries, Entry("eval_fraction", fraction, "The last rows are held out.")]


def _groups(uses: Mapping[str, list[Role]], taken: set[str]) -> dict[str, list[Entry]]:
    """Returns the entries of `data.dense` and `data.categorical`."""
    names: dict[str, tuple[Role, list[str]]] = {}
    for name, own in uses.items():
        for role in own:
            suffixes = role.settings.get("time_parts", ["bucket"] * ("boundaries" in role.settings))
            if not taken & {f"{name}_{suffix}".casefold() for suffix in suffixes}:
                names.setdefault(repr(role), (role, []))[1].append(name)
    ordered = sorted(names.values(), key=lambda pair: "boundaries" in pair[0].settings)
    return {
        table: [
            Entry("", {"columns": own} | role.settings, role.reason)
            for role, own in ordered
            if role.table == table
        ]
        for table in ("dense", "categorical")
    }


def _left_out(uses: Mapping[str, list[Role]]) -> list[str]:
    names: dict[str, list[str]] = {}
    for name, (role, *_) in uses.items():
        if role.table == "none":
            names.setdefault(role.reason, []).append(quote(name))
    return [f"Left out, as {reason}: {', '.join(own)}." for reason, own in names.items()]


def _warnings(column: Column, targets: Sequence[labels.Label]) -> list[str]:
    if column.is_list:
        return []
    warnings = [
        f"Warning: {quote(column.name)} gives {quote(label.settings['column'])} away. Take it out "
        "of the config, unless it is known before the label is."
        for label in targets
        if max(column.explains(label.targets, ranges) for ranges in (0, 64)) > _GIVEN_AWAY
    ]
    if column.numbers is None and 0 < len(column.other_texts) < 0.05 * len(column.distinct):
        warnings.append(
            f"Warning: {quote(column.name)} is mostly numbers, but is taken as texts because of "
            f"{quote(column.other_texts[0][:40])}. If that means no value, add it to data.missing "
            "with --set."
        )
    return warnings


def _label_entries(targets: Sequence[labels.Label]) -> list[Entry]:
    if len(targets) == 1 and list(targets[0].settings) == ["column"]:
        return [Entry("label", targets[0].settings["column"], targets[0].reason)]
    return [Entry("labels", [Entry("", label.settings, label.reason) for label in targets])]
