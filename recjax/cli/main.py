"""Finds the command, runs it, and turns a failure into one message and an exit status."""

import importlib.metadata
import logging
import pkgutil
import sys
import traceback
from types import ModuleType
from typing import NoReturn

from recjax.cli import commands, endings
from recjax.errors import InputError, suggest


def _commands() -> dict[str, ModuleType]:
    # A trailing underscore keeps a module's name from being a Python keyword.
    return {
        module.name.rstrip("_"): importlib.import_module(f"{commands.__name__}.{module.name}")
        for module in pkgutil.iter_modules(commands.__path__)
    }


def run(argv: list[str]) -> int:
    """Runs `recjax` with the arguments `argv`, and returns its exit status."""
    known = _commands()
    if argv == ["--version"]:
        print("recjax", importlib.metadata.version("recjax"))
        return 0
    if len(argv) > 1 and argv[0] == "help":
        argv = [argv[1], "--help"]
    if not argv or argv[0] in ("-h", "--help", "help"):
        print("Usage: recjax COMMAND [FLAGS]; recjax COMMAND --help lists the flags.\n")
        for name, module in known.items():
            print(f"  {name:<12}{(module.__doc__ or name).splitlines()[0]}")
        return 0
    try:
        if argv[0] not in known:
            raise InputError(f"There is no command {argv[0]!r}. {suggest(argv[0], known)}")
        known[argv[0]].main(argv[1:])
    except Exception as error:
        if not (explained := endings.explain(error)):
            raise
        print(f"recjax: {explained[0]}", file=sys.stderr)
        return explained[1]
    except KeyboardInterrupt:
        return 130
    return 0


def main() -> NoReturn:
    """The entry point of `recjax` and `python -m recjax`."""
    log = logging.getLogger("recjax")
    log.addHandler(logging.StreamHandler())
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        endings.raise_on_sigterm()
        status = run(sys.argv[1:])
    except endings.Terminated:
        status = endings.TERMINATED
    except Exception:
        traceback.print_exc()
        status = 1
    endings.leave(status)
