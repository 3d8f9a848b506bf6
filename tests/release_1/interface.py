"""Describes the public names, flags and config keys of the recjax that can be imported.

`interface.json` is what this printed for release 1. It is never written again.
"""

import dataclasses
import importlib
import inspect
import json
import pkgutil
import re
import typing

import recjax
import recjax.cli.commands
import recjax.data
from recjax.compat.dlrm.flags import parse_flags

REQUIRED = "required"


def describe():
    """Returns a flat mapping, such as from `"key train.epochs"` to what that key takes."""
    return dict([*_names(), *_flags(), *_keys(type(recjax.load_config("demo")), "key ")])


def _names():
    for module in recjax, recjax.data:
        for name in module.__all__:
            value, path = getattr(module, name), f"name {module.__name__}.{name}"
            yield path, _signature(value)
            if not inspect.isclass(value):
                continue
            yield (
                f"bases {path[5:]}",
                [each.__name__ for each in value.__mro__[1:] if _is_own(each)],
            )
            for base in value.__mro__:
                members = [*vars(base), *inspect.get_annotations(base)]
                for member in members if base.__module__.startswith("recjax") else ():
                    if member in ("__call__", "__enter__", "__len__") or member[0] != "_":
                        found = getattr(value, member, None)
                        yield f"{path}.{member}", _signature(found if _is_method(found) else None)


def _is_own(kind):
    return issubclass(kind, BaseException) or kind.__name__ in recjax.__all__


def _is_method(value):
    return callable(value) and not inspect.isclass(value)


def _signature(value):
    """Returns the name, kind and default of each parameter, or `None` for a plain value."""
    if not callable(value) or (inspect.isclass(value) and issubclass(value, BaseException)):
        return None
    if inspect.isclass(value) and inspect.isfunction(value.__init__):
        value = value.__init__  # Flax's metaclass hides it.
    return [
        [each.name, each.kind.name, REQUIRED if each.default is each.empty else _show(each.default)]
        for each in inspect.signature(value).parameters.values()
    ]


def _show(value):
    if callable(value) and hasattr(value, "__name__"):
        return value.__name__
    if dataclasses.is_dataclass(value):  # Its fields are described with its class or table.
        return type(value).__name__
    return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def _flags():
    for found in pkgutil.iter_modules(recjax.cli.commands.__path__):
        module = importlib.import_module(f"recjax.cli.commands.{found.name}")
        for name in getattr(module, "FLAGS", ()):
            flag = module.FLAGS[name]
            choices = list(getattr(flag.parser, "enum_values", ()))
            yield f"flag {found.name} --{name}", {"default": _show(flag.default), "takes": choices}
    for name, default in vars(parse_flags([])).items():
        yield f"flag dlrm --{name}", {"default": _show(default), "takes": []}


def _keys(table, prefix):
    hints = typing.get_type_hints(table)
    for field in dataclasses.fields(table):
        make = field.default_factory
        default = field.default if make is dataclasses.MISSING else make()
        kinds = list(_kinds(hints[field.name]))
        takes = [_show(each) for each in kinds if not dataclasses.is_dataclass(each)]
        shown = REQUIRED if default is dataclasses.MISSING else _show(default)
        yield prefix + field.name, {"default": shown, "takes": sorted(set(takes) - {"Ellipsis"})}
        for inner in filter(dataclasses.is_dataclass, kinds):
            yield from _keys(inner, f"{prefix}{field.name}.")


def _kinds(annotation):
    """Yields the types and the literal values in an annotation."""
    if not typing.get_args(annotation):
        yield annotation
    for argument in typing.get_args(annotation):
        yield from _kinds(argument)


if __name__ == "__main__":
    lines = (f"{json.dumps(key)}: {json.dumps(value)}" for key, value in describe().items())
    print("{\n" + ",\n".join(lines) + "\n}")
