"""Every name, argument, flag and config key of release 1 is still there, with its default."""

import json
import pathlib
import tomllib

import pytest

from recjax.config.loading import builtin_configs
from tests.release_1.interface import REQUIRED, describe

HERE = pathlib.Path(__file__).parent
THEN = json.loads((HERE / "interface.json").read_text())


@pytest.fixture(scope="module")
def now():
    return describe()


def takes_every_call(new, old):
    """Whether all calls that suit the signature `old` mean the same for `new`."""
    if old is None or new is None:
        return old is None
    places = {name: (place, kind, default) for place, (name, kind, default) in enumerate(new)}
    for place, (name, kind, default) in enumerate(old):
        if name not in places:
            return False
        new_place, new_kind, new_default = places.pop(name)
        if kind != "KEYWORD_ONLY" and (new_place, new_kind) != (place, kind):
            return False
        if default not in (REQUIRED, new_default):
            return False
    return all(default != REQUIRED or "VAR" in kind for _, kind, default in places.values())


def takes_every_value(new, old):
    takes_any_text = "str" in new["takes"]
    lost = {each for each in old["takes"] if not (takes_any_text and each.startswith("'"))}
    return old["default"] in (REQUIRED, new["default"]) and lost <= set(new["takes"])


@pytest.mark.parametrize(
    ("kind", "holds"),
    [
        ("name", takes_every_call),
        ("bases", lambda new, old: set(old) <= set(new)),
        ("flag", takes_every_value),
        ("key", takes_every_value),
    ],
)
def test_nothing_is_lost(kind, holds, now):
    old = {key: value for key, value in THEN.items() if key.startswith(f"{kind} ")}
    assert old and not old.keys() - now.keys()
    assert {key: (old[key], now[key]) for key in old if not holds(now[key], old[key])} == {}


def test_the_check_notices_a_changed_signature():
    first, second = ["a", "POSITIONAL_OR_KEYWORD", REQUIRED], ["b", "POSITIONAL_OR_KEYWORD", "1"]
    assert takes_every_call([first, second, ["c", "KEYWORD_ONLY", "0"]], [first, second])
    for new in (
        [first],
        [second, first],
        [first, [*second[:2], "2"]],
        [first, second, ["c", *first[1:]]],
    ):
        assert not takes_every_call(new, [first, second])


def test_the_built_in_configs_keep_their_settings():
    for name, settings in json.loads((HERE / "configs.json").read_text()).items():
        assert tomllib.loads(builtin_configs()[name].read_text()) == settings, name
