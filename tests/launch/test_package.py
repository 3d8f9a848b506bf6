"""Which of the user's files `--package` sends."""

import pytest

from recjax.errors import InputError
from recjax.launch import package
from recjax.launch.package import Package

CLUTTER = ".git/a.py", ".env", "env/pyvenv.cfg", "env/a.py", "build/a.py", "a.egg-info/PKG-INFO"


def folder_of(tmp_path, *names):
    for name in names:
        (file := tmp_path / "shop" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("[project]\n")
    return tmp_path / "shop"


@pytest.mark.parametrize(
    ("files", "sent", "paths"),
    [
        (["a.py", "b/build/c.py", "day_0.tsv"], ["modules/a.py", "modules/b/build/c.py"], ["shop"]),
        (["__init__.py"], ["modules/shop/__init__.py"], ["."]),
        (
            ["pyproject.toml", "src/a.json"],
            ["project/pyproject.toml", "project/src/a.json"],
            ["shop", "shop/src"],
        ),
    ],
    ids=["modules", "a Python package", "a project"],
)
def test_only_the_code_is_sent(tmp_path, files, sent, paths):
    found = Package.at(folder_of(tmp_path, *files, *CLUTTER))
    assert list(found.contents()) == sent
    assert found.import_paths == [str(tmp_path / path) for path in paths]


def test_a_folder_without_code_or_with_data_is_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="holds no Python module"):
        Package.at(folder := folder_of(tmp_path, "day_0.tsv"))
    (folder / "setup.py").touch()
    monkeypatch.setattr(package, "_MAX_BYTES", 5)
    with pytest.raises(InputError, match=r"largest file is .*day_0\.tsv"):
        Package.at(folder)
