"""Reads `KEY=SPACE`: the values that a search may give one setting."""

import re
from collections.abc import Sequence

from optuna import distributions
from optuna.distributions import BaseDistribution

from recjax.config.loading import config_from_dict, config_to_dict
from recjax.config.run import RunConfig
from recjax.errors import InputError

_NUMBER = r"[-+]?(?:\d+(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d+)?"
_RANGE = re.compile(rf"(log:)?\s*({_NUMBER})\s*\.\.\s*({_NUMBER})")
_TOKEN = re.compile(r""""(?:\\.|[^"\\])*"|'[^']*'|.""", re.DOTALL)
_FORMS = "a range such as 0.0..0.5, 8..64 or log:1e-4..1e-1, or choices such as 8,16,32"


def parse(search: Sequence[str], config: RunConfig) -> dict[str, BaseDistribution]:
    """Returns each key's space. Choices are texts, as `--set` takes them."""
    if isinstance(search, str) or not search:
        raise InputError(f"Give a list of KEY=SPACE to search. A space is {_FORMS}.")
    spaces: dict[str, BaseDistribution] = {}
    for entry in search:
        key, _, text = (part.strip() for part in entry.partition("="))
        if key in spaces:
            raise InputError(f"{key} is searched twice.")
        if found := _RANGE.fullmatch(text):
            spaces[key] = _range(key, config, bool(found[1]), found[2], found[3])
            continue
        choices = _split(text)
        if len(choices) == 1 and text.startswith("[") and text.endswith("]"):
            choices = _split(text[1:-1])
        if len(choices) < 2 or not all(choices):
            raise InputError(f"{entry!r} is not KEY=SPACE. A space is {_FORMS}.")
        spaces[key] = distributions.CategoricalDistribution(choices)
    return spaces


def _range(key: str, config: RunConfig, is_log: bool, low: str, high: str) -> BaseDistribution:
    if float(low) >= float(high) or (is_log and float(low) <= 0):
        raise InputError(f"The range of {key} must rise, and on a log scale start above 0.")
    is_whole = all(end.lstrip("+-").isdecimal() for end in (low, high))
    if is_whole and not _takes(config, key, (int(low) + int(high)) // 2 + 0.5):
        return distributions.IntDistribution(int(low), int(high), log=is_log)
    return distributions.FloatDistribution(float(low), float(high), log=is_log)


def _takes(config: RunConfig, key: str, value: float) -> bool:
    try:
        config_from_dict(config_to_dict(config), [f"{key}={value}"]).create_task()
    except InputError:
        return False
    return True


def _split(text: str) -> list[str]:
    """Splits at the commas that are outside brackets and quotes."""
    parts, depth = [""], 0
    for token in _TOKEN.findall(text):
        depth += (token in ("[", "{")) - (token in ("]", "}"))
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part.strip() for part in parts]
