"""The keys that a config can have, and saying what is wrong with one."""

import dataclasses
import typing
from collections.abc import Iterator, Sequence
from typing import Any

import pydantic

from recjax.config.run import RunConfig
from recjax.errors import suggest

_TYPE_NAMES = ("int", "float", "str", "bool", "constrained-int", "constrained-float")
# Pydantic's own words for these are JSON's, and do not show how TOML spells a value.
_EXPECTED = {
    "int_type": "a whole number such as 1000",
    "float_type": "a number such as 0.01 or 1e-3",
    "bool_type": "true or false",
    "string_type": "text in quotes",
    "tuple_type": "a list in brackets",
    "dict_type": "a table",
    "dataclass_type": "a table",
}


def keys_at(path: Sequence[str | int]) -> dict[str, Any]:
    """Returns the keys of the table at `path`, with their types.

    List indices and the names of embedding tables in `path` are skipped.
    """
    keys = _keys_of(RunConfig)
    for part in path:
        if part in keys:
            keys = _keys_of(keys[str(part)])
    return keys


def explain(error: pydantic.ValidationError) -> str:
    """Returns a sentence or two for each key that is wrong."""
    # A key that takes one of several types has a problem for each.
    by_path: dict[tuple[str | int, ...], list[Any]] = {}
    for problem in error.errors():
        path = tuple(part for part in problem["loc"] if not _names_a_type(part))
        by_path.setdefault(path, []).append(problem)
    return " ".join(_explain(path, problems) for path, problems in by_path.items())


def _explain(path: Sequence[str | int], problems: Sequence[Any]) -> str:
    key, first = ".".join(map(str, path)), problems[0]
    if first["type"] in ("unexpected_keyword_argument", "extra_forbidden"):
        return f"unknown key {key}. {_suggest_key(path)}"
    if first["type"] in ("missing", "missing_argument"):
        return f"{key} is missing."
    if first["type"] == "value_error":
        message = str(first["ctx"]["error"])
        return message if key in message else f"[{key}] {message}"
    given = f"{key} is {first['input']!r}."
    if first["type"] not in _EXPECTED and not first["msg"].startswith("Input should be "):
        return f"{given} {first['msg']}."
    expected = ", or ".join(
        dict.fromkeys(
            _EXPECTED.get(each["type"], each["msg"].removeprefix("Input should be "))
            for each in problems
        )
    )
    if first["type"] == "dataclass_type":
        expected += f" with keys such as {key}.{next(iter(keys_at(path)))}"
    return f"{given} It should be {expected}."


def _suggest_key(path: Sequence[str | int]) -> str:
    """Finds a key that is in the wrong table, or else the nearest in this one."""
    name, tables = str(path[-1]), _keys_of(RunConfig)
    if len(path) > 1 and name in tables:
        return f"{name} belongs to no table, so in a file it goes above the first."
    if homes := [f"{table}.{name}" for table, kind in tables.items() if name in _keys_of(kind)]:
        return f"Did you mean {' or '.join(map(repr, homes))}?"
    return suggest(name, keys_at(path[:-1]))


def _names_a_type(part: str | int) -> bool:
    """Pydantic adds the member of a union that it tried, such as `tuple[str, ...]`, to a path."""
    return isinstance(part, str) and ("[" in part or part in _TYPE_NAMES)


def _keys_of(annotation: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(next(_dataclasses_in(annotation), object))
    return {name: hint for name, hint in hints.items() if not name.startswith("_")}


def _dataclasses_in(annotation: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _dataclasses_in(argument)
