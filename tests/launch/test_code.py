"""Finding and packing the local source."""

import importlib.metadata
import io
import json
import os
import shutil
import sys
import tarfile

import pytest

from recjax.errors import InputError
from recjax.launch import code


def unpack(packed):
    with tarfile.open(fileobj=io.BytesIO(packed.archive)) as tar:
        return {member.name: tar.extractfile(member).read() for member in tar}


@pytest.fixture
def source(checkout, tmp_path):
    return shutil.copytree(checkout, tmp_path / "my checkout")


def install(source, tmp_path, monkeypatch, url):
    """Lays `source` out as `pip install` does, and makes that the running copy."""
    site = tmp_path / "site-packages"
    shutil.copytree(source / "recjax", site / "recjax")
    shutil.copytree(source / "configs", site / "recjax" / "configs")
    (info := site / "recjax-0.1.0.dist-info").mkdir()
    (info / "METADATA").write_text("Name: recjax\nVersion: 0.1.0\n")
    (info / "direct_url.json").write_text(json.dumps({"url": url}))
    monkeypatch.setattr(code, "_PACKAGE", site / "recjax")


def test_the_source_goes_as_it_is_and_nothing_else(source):
    before = code.pack_code(source).digest
    for name in "runs/a/config.json", "recjax/.env", "recjax/a.so", "recjax/__pycache__/a.pyc":
        (source / name).parent.mkdir(parents=True, exist_ok=True)
        (source / name).write_text("stays here")
    (source / "recjax" / "configs").symlink_to("../configs")
    os.utime(source / "pyproject.toml", (0, 0))
    assert code.pack_code(source).digest == before

    (source / "recjax" / "new.py").write_text("uncommitted = True")
    packed = code.pack_code(source)
    assert packed.digest != before
    files = unpack(packed)
    assert files["source/recjax/new.py"] == b"uncommitted = True"
    assert {"source/native/kernels.cc", "source/configs/demo.toml"} <= set(files)


def test_the_workers_get_this_python_and_this_jax(checkout):
    files = unpack(code.pack_code(checkout))
    assert sys.version.startswith(files["python-version"].decode() + ".")
    pins = files["constraints.txt"].decode().split()
    for name in "jax", "jaxlib", "orbax-checkpoint":
        assert f"{name}=={importlib.metadata.version(name)}" in pins


def test_an_installed_copy_finds_its_checkout_unless_that_changed(source, tmp_path, monkeypatch):
    install(source, tmp_path, monkeypatch, source.as_uri())
    assert code.pack_code().source == source
    (source / "recjax" / "errors.py").write_text("")
    with pytest.raises(InputError, match="has changed since recjax was installed"):
        code.pack_code()
    assert unpack(code.pack_code(source))["source/recjax/errors.py"] == b""


@pytest.mark.parametrize("url", ["file:///gone/recjax.whl", "https://example.com/recjax.git", ""])
def test_an_installed_copy_without_a_checkout_asks_for_one(source, tmp_path, monkeypatch, url):
    install(source, tmp_path, monkeypatch, url)
    with pytest.raises(InputError, match=r"no checkout\. Give one as --source=DIR"):
        code.pack_code()


def test_a_damaged_checkout_is_named(source):
    shutil.rmtree(source / "native")
    with pytest.raises(InputError, match="lacks native"):
        code.pack_code(source)
    (source / "pyproject.toml").write_text("[project")
    with pytest.raises(InputError, match=r"Cannot read .*pyproject\.toml"):
        code.pack_code(source)


def test_an_image_is_built_from_the_same_files(pytestconfig):
    lines = (pytestconfig.rootpath / ".dockerignore").read_text().splitlines()
    assert {line[1:] for line in lines if line.startswith("!")} == set(code.SHIPPED)
