"""Finds the class that a config names, and checks the settings that it is given."""

import importlib
import inspect
import json
import os
import re
import sys
from collections.abc import Collection, Mapping
from importlib.machinery import PathFinder
from types import GenericAlias
from typing import Any, get_type_hints

import pydantic

from recjax.errors import InputError, suggest

_NAME = re.compile(r"[^\s:.][^\s:]*:[^\s:]+")
_GIVEN: dict[str, Any] = {}


def check_kind(key: str, kind: str, built_in: Collection[str]) -> None:
    """Raises `InputError` unless `kind` is built in or has the form `module:Class`."""
    if kind not in built_in and not _NAME.fullmatch(kind):
        raise InputError(
            f"{key} is {kind!r}. {suggest(kind, built_in)} A class of your own is named as "
            '"module:Class".'
        )


def remember(given: Any, suffix: str = "") -> str:
    """Returns a name by which `find` gives back a class or an instance, in this process."""
    kind = given if isinstance(given, type) else type(given)
    name = f"{kind.__module__}:{kind.__qualname__}{suffix}"
    _GIVEN[name] = given
    return name


def find(key: str, name: str, base: type) -> Any:
    """Returns what `remember` named so, or the subclass of `base` that `module:Class` names.

    The module is looked for in the current folder, and then among the installed ones.
    """
    if name in _GIVEN:
        return _GIVEN[name]
    module_name, _, path = name.partition(":")
    argument = key.partition(".")[0]
    if "@" in path or "<locals>" in path:
        raise InputError(
            f"{key} is {name!r}, which was passed to recjax.train and cannot be imported. Pass it "
            f"again in Python, as {argument}=..."
        )
    importlib.invalidate_caches()
    here = os.getcwd()
    if PathFinder.find_spec(module_name.partition(".")[0], [here]) and here not in sys.path:
        sys.path.insert(0, here)
    try:
        found: Any = importlib.import_module(module_name)
    except Exception as error:
        raise InputError(
            f"{key} is {name!r}, but {module_name} cannot be imported: {type(error).__name__}: "
            f"{error}. Install it, or run the command in the folder that holds it."
        ) from error
    for part in path.split("."):
        if not hasattr(found, part):
            classes = [each for each, value in vars(found).items() if _is_subclass(value, base)]
            cure = suggest(part, classes)
            if module_name == "__main__":
                cure = f"Move it to a module, or pass it again in Python, as {argument}=..."
            raise InputError(f"{key} is {name!r}, but {found.__name__} has no {part}. {cure}")
        found = getattr(found, part)
    if not _is_subclass(found, base):
        raise InputError(f"{key} is {name!r}, which is not a subclass of {base.__name__}.")
    return found


def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    """Returns the arguments of a method, less `self`."""
    return dict(list(inspect.signature(function).parameters.items())[1:])


def checked_settings(
    key: str, kind: type, settings: Mapping[str, Any], filled: Collection[str]
) -> dict[str, Any]:
    """Returns `settings` as the annotations of the arguments of `kind` describe them.

    Args:
        filled: The arguments that the caller gives, and the config may not.
    """
    constructor = inspect.getattr_static(kind, "__init__")
    arguments = parameters(constructor)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in arguments.values())
    own = {
        name: each
        for name, each in arguments.items()
        if name not in filled and each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)
    }
    for name in settings:
        if name not in own and (name in filled or not takes_any):
            known = suggest(name, own) if own else "It takes none."
            raise InputError(f"{key}.{name} is not a setting of {kind.__name__}. {known}")
    for name, each in own.items():
        if each.default is each.empty and name not in settings:
            raise InputError(f"{key}.{name} is missing: {kind.__name__} has no default for it.")
    checked = dict(settings)
    try:
        annotations = get_type_hints(constructor, include_extras=True) if settings else {}
    except NameError as error:
        raise InputError(
            f"{key} cannot be checked against the annotations of {kind.__name__}: {error}. Import "
            "that name at the top of its module, and not only for type checking."
        ) from error
    for name in settings.keys() & own.keys():
        # Inside a list, any annotation accepts the config that lets a union hold classes.
        listed: Any = GenericAlias(list, annotations.get(name, Any))
        adapter = pydantic.TypeAdapter(listed, config={"arbitrary_types_allowed": True})
        try:
            (checked[name],) = adapter.validate_json(json.dumps([settings[name]]), strict=True)
        except pydantic.ValidationError as error:
            problem = error.errors()[0]["msg"]
            raise InputError(f"{key}.{name} is {settings[name]!r}. {problem}.") from error
    return checked


def _is_subclass(value: Any, base: type) -> bool:
    return isinstance(value, type) and issubclass(value, base) and value is not base
