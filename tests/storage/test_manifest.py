import dataclasses
import json

import pytest

from recjax.errors import InputError
from recjax.storage import Format, Path, digest, stated

FIRST = Format("a thing")
THIRD = Format("a thing", [lambda old: old | {"b": 2}, lambda old: old | {"c": old["b"] + 1}])


def test_an_old_manifest_is_upgraded_in_memory_only(root):
    FIRST.write(root / "m.json", {"a": 1})
    before = (root / "m.json").read_bytes()
    assert THIRD.read(root / "m.json") == ({"a": 1, "b": 2, "c": 3}, 1, {"a": 1})
    assert (root / "m.json").read_bytes() == before


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: text.replace('"a": 1', '"a": 2'), "was changed after it was written"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "reads up to version 3"),
        (lambda text: text[:-3], "is not a thing: its m.json is missing or damaged"),
        (lambda text: "[]", "missing or damaged"),
        (lambda text: "", "missing or damaged"),
    ],
)
def test_a_bad_manifest_is_explained(change, message, tmp_path):
    FIRST.write(path := Path(tmp_path / "m.json"), {"a": 1})
    path.write_text(change(path.read_text()))
    with pytest.raises(InputError, match=message):
        THIRD.read(path)


def test_a_new_field_changes_no_digest_until_it_is_set():
    @dataclasses.dataclass
    class Old:
        a: int = 0

    @dataclasses.dataclass
    class New(Old):
        LAST_FIELD_OF_VERSION_1 = "a"
        b: tuple = ()

    assert json.dumps(stated([New()])) == json.dumps([dataclasses.asdict(Old())])
    assert digest(stated(New(b=(1,)))) != digest(stated(New()))
