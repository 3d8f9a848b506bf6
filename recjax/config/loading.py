"""Reads a run's settings from TOML or JSON, and writes them out again."""

import copy
import dataclasses
import functools
import importlib.resources
import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import pydantic

from recjax.config.keys import explain, keys_at
from recjax.config.run import RunConfig
from recjax.errors import InputError, suggest
from recjax.storage import Path

# A part of a dotted key. As in TOML, quotes keep a name with dots whole.
_NAME = re.compile(r"\"[^\"]*\"|'[^']*'|[^.]+")


def builtin_configs() -> dict[str, Any]:
    """Returns the files of the configs that ship with recjax, by name."""
    files = (importlib.resources.files("recjax") / "configs").iterdir()
    found = {file.name.removesuffix(".toml"): file for file in files if file.name.endswith(".toml")}
    return dict(sorted(found.items()))


def load_config(name_or_file: str | os.PathLike[str], overrides: Sequence[str] = ()) -> RunConfig:
    """Reads a built-in config, a TOML file, or a work folder's `config.json`.

    Args:
        overrides: Such as `train.steps=100`. A value is TOML or a bare word; `none` brings back
            the key's default, unless it is one of the key's choices.

    Raises:
        InputError: For an unknown key, with the nearest known one, or a value that is not allowed.
    """
    name, builtin = os.fspath(name_or_file), builtin_configs()
    file = builtin.get(name) or Path(name)
    if name not in builtin and (not file.exists() or file.is_dir()):
        if file.is_dir() and (saved := file / "config.json").exists():
            raise InputError(f"{name} is a folder. Give a config's file, such as {saved}.")
        raise InputError(f"There is no config file or built-in {name!r}. {suggest(name, builtin)}")
    try:
        text = file.read_bytes().decode("utf-8-sig")
        settings = json.loads(text) if name.endswith(".json") else tomllib.loads(text)
    except ValueError as error:
        raise InputError(f"Cannot read {name}: {error}") from error
    if not isinstance(settings, dict):
        raise InputError(f"Cannot read {name}: it does not hold a table of settings.")
    return config_from_dict(settings, overrides, source=name)


def config_from_dict(
    settings: Mapping[str, Any], overrides: Sequence[str] = (), *, source: str = "the config"
) -> RunConfig:
    """Checks nested settings, after `overrides` as in `load_config`, and fills in the defaults."""
    if isinstance(overrides, str | Mapping):
        raise InputError(f'Overrides are a list such as ["train.steps=100"]; got {overrides!r}.')
    settings = copy.deepcopy(dict(settings))
    for override in overrides:
        _apply_override(settings, override)
    try:
        # Strict on JSON, so that a list fills a tuple but `true` or "5" is not taken for a number.
        return _adapter().validate_json(json.dumps(settings, default=str), strict=True)
    except pydantic.ValidationError as error:
        raise InputError(f"In {source}: {explain(error)}") from error


def config_to_dict(config: RunConfig) -> dict[str, Any]:
    """Returns every setting, defaults included, as JSON values."""
    return json.loads(json.dumps(dataclasses.asdict(config)))


@functools.cache
def _adapter() -> pydantic.TypeAdapter[RunConfig]:
    return pydantic.TypeAdapter(RunConfig)


def _apply_override(settings: dict[str, Any], override: str) -> None:
    key, equals, text = (part.strip() for part in override.partition("="))
    if not equals or not key:
        raise InputError(f"--set takes KEY=VALUE, such as train.steps=100; got {override!r}.")
    *parents, last = (name.strip("\"'") for name in _NAME.findall(key) or [key])
    table, kind = settings, keys_at(parents).get(last)
    resets = text == "none" and not _has_choice(kind, "none")
    for parent in parents:
        if table.get(parent) is None:
            if resets and (kind or parents[1:2] == ["settings"]):
                return
            table[parent] = {}
        table = table[parent]
        if not isinstance(table, dict):
            raise InputError(f"Cannot set {key}: {parent} is not a table. Set {parent} as a whole.")
    if resets and (kind or last in table or parents[1:] == ["settings"]):
        table.pop(last, None)
    else:
        table[last] = _parse_value(text, is_text=kind in (str, str | None))


def _has_choice(annotation: Any, choice: str) -> bool:
    return annotation == choice or any(_has_choice(each, choice) for each in get_args(annotation))


def _parse_value(text: str, *, is_text: bool) -> Any:
    """A folder or a column may have a name such as `2024`, which TOML reads as something else."""
    try:
        value = tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return text
    return text if is_text and not isinstance(value, str) else value
