import pytest

from recjax.storage import Path, background, lease
from tests.storage import emulator
from tests.storage.tiny import ODD


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    with emulator.serve(tmp_path_factory.mktemp("empty")) as each, emulator.without_pauses():
        yield each


@pytest.fixture
def bucket(served):
    served.clear()
    return served


@pytest.fixture(params=["disk", "bucket"])
def root(request, tmp_path):
    """A folder that does not exist yet."""
    parent = tmp_path if request.param == "disk" else request.getfixturevalue("bucket").url
    return Path(parent) / ODD


@pytest.fixture
def hurry(monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.01)
    monkeypatch.setattr(background, "_PAUSE_S", 0.01)
