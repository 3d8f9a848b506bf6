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

# The commands as `recjax --help` and the manual list them.
JOBS = {
    "Prepare data": ("init", "preprocess"),
    "Train and judge": ("train", "evaluate", "tune", "compare"),
    "Serve": ("export", "predict", "serve"),
    "Scale up": ("plan", "doctor", "bench", "launch"),
    "Come from another system": ("import", "dlrm"),
}


def find_commands() -> dict[str, ModuleType]:
    """Returns each command's module, by its name."""
    # A trailing underscore keeps a module's name from being a Python keyword.
    return {
        module.name.rstrip("_"): importlib.import_module(f"{commands.__name__}.{module.name}")
        for module in pkgutil.iter_modules(commands.__path__)
    }


def _print_help(known: dict[str, ModuleType]) -> None:
    print("Usage: recjax COMMAND [FLAGS]; recjax COMMAND --help gives its flags and an example.")
    for job, names in JOBS.items():
        print(f"\n{job}:")
        for name in names:
            print(f"  {name:<12}{(known[name].__doc__ or name).splitlines()[0]}")
    print("\nTo see a small model train on made-up clicks: recjax train --config=demo")


def run(argv: list[str]) -> int:
    """Runs `recjax` with the arguments `argv`, and returns its exit status."""
    known = find_commands()
    if argv == ["--version"]:
        print("recjax", importlib.metadata.version("recjax"))
        return 0
    if len(argv) > 1 and argv[0] == "help":
        argv = [argv[1], "--help"]
    if not argv or argv[0] in ("-h", "--help", "help"):
        _print_help(known)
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
