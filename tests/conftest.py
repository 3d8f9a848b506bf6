"""Four CPU devices, strict promotion, seeded property tests, and the real data if there is any."""

import gc
import os
import pathlib

os.environ.setdefault("JAX_PLATFORMS", "cpu")
if os.environ["JAX_PLATFORMS"] == "cpu":
    # The time goes into compiling, not computing. This spares LLVM's passes and keeps XLA's own.
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
else:
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # Processes share the GPU.
    os.environ.setdefault("JAX_DEFAULT_MATMUL_PRECISION", "highest")  # As NumPy's, not TF32.

import hypothesis
import jax
import pytest

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_numpy_dtype_promotion", "strict")

hypothesis.settings.register_profile("recjax", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("recjax")


def pytest_addoption(parser):
    parser.addoption("--one-case", action="store_true", help="Run only each test's last case.")


@pytest.hookimpl(trylast=True)  # After -m and -k have chosen.
def pytest_collection_modifyitems(config, items):
    if config.getoption("--one-case"):
        last = {item.nodeid.partition("[")[0]: item for item in items}
        config.hook.pytest_deselected(items=list(set(items) - set(last.values())))
        items[:] = last.values()
    # The long files go first, so that the workers end together.
    long = {item.path for item in items if item.get_closest_marker("slow")}
    items.sort(key=lambda item: item.path not in long)


@pytest.fixture(scope="session", autouse=True)
def private_caches(tmp_path_factory):
    """Spares the user's caches, and lets the processes that tests start share compiled programs."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(scope="module", autouse=True)
def short_collections():
    """JAX's caches grow until one collection takes ten seconds, so what lasts is set aside."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def data_dir():
    if not os.environ.get("RECJAX_TEST_DATA"):
        pytest.skip("RECJAX_TEST_DATA does not name a folder of real data")
    return pathlib.Path(os.environ["RECJAX_TEST_DATA"]).resolve()
