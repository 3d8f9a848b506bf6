import pytest

from tests.serving.redis_server import RedisServer
from tests.serving.samples import make_trained
from tests.serving.shop import fit, make_shop


@pytest.fixture(scope="session")
def trained():
    return make_trained(seed=0)


@pytest.fixture(scope="session")
def exported(trained, tmp_path_factory):
    return trained.export(tmp_path_factory.mktemp("export"))


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    return make_shop(fit(tmp_path_factory.mktemp("fit")))


@pytest.fixture(scope="session")
def shop_export(shop, tmp_path_factory):
    return shop.export(tmp_path_factory.mktemp("shop"))


@pytest.fixture
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(params=["memory", "rocksdb", "redis"])
def store(request, tmp_path):
    """The URL of an empty store of each kind."""
    if request.param == "redis":
        return request.getfixturevalue("redis_server").url
    return "memory" if request.param == "memory" else f"rocksdb:{tmp_path / 'rows'}"
