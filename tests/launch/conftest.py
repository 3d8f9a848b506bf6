"""No test here can reach a cloud: PATH is empty, or its gcloud has no network but loopback."""

import io
import sys
import tarfile

import pytest

from recjax.launch.code import pack_code
from tests.launch import cloud
from tests.launch.api import Api
from tests.launch.machines import HAS_TOOLS, Machines


@pytest.fixture(autouse=True)
def empty_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path / "nothing"))


@pytest.fixture(scope="session")
def checkout(tmp_path_factory, pytestconfig):
    """A copy of the source, which an edit during the tests does not change."""
    folder = tmp_path_factory.mktemp("checkout")
    with tarfile.open(fileobj=io.BytesIO(pack_code(pytestconfig.rootpath).archive)) as tar:
        tar.extractall(folder, filter="data")
    return folder / "source"


@pytest.fixture(scope="session")
def small_checkout(tmp_path_factory):
    """Enough for the tests that never import what they upload."""
    folder = tmp_path_factory.mktemp("small_checkout")
    (folder / "pyproject.toml").write_text('[project]\nname = "recjax"\ndependencies = ["jax"]\n')
    for name in "CMakeLists.txt", "README.md", "configs/a.toml", "native/a.h", "recjax/a.py":
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.fixture
def machines(empty_path, monkeypatch, tmp_path):
    if not HAS_TOOLS:
        pytest.skip("the stand-in machines need Linux's flock and setsid")
    machines = Machines(tmp_path / "cloud")
    monkeypatch.setenv("PATH", str(machines.bin))
    monkeypatch.setenv("STAND_IN_CLOUD", str(machines.root))
    monkeypatch.setenv("JAX_PLATFORMS", "cpu")
    monkeypatch.setenv("TPU_SKIP_MDS_QUERY", "1")
    yield machines
    machines.power_off()


@pytest.fixture
def launch(small_checkout, monkeypatch):
    """`cloud.launch`, with little to upload unless a later --source names more."""
    monkeypatch.setattr(sys, "path", sys.path.copy())  # --package adds to it.
    return lambda step, *flags: cloud.launch(step, f"--source={small_checkout}", *flags)


@pytest.fixture(scope="session")
def gcloud(tmp_path_factory):
    with cloud.real_gcloud(tmp_path_factory.mktemp("gcloud")) as started:
        yield started


@pytest.fixture
def api(gcloud, machines):
    """An empty project, which the installed gcloud on PATH talks to."""
    server, script = gcloud
    machines.add_tool("gcloud", script)
    server.api = Api(machines)
    yield server.api
    assert not server.api.unknown
