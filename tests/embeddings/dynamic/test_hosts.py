"""Hash and offloaded tables on two processes of two devices each."""

import numpy as np
import pytest

from tests import processes
from tests.embeddings.dynamic import harness

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory, pytestconfig):
    folder, program = tmp_path_factory.mktemp("hosts"), ("-m", "tests.embeddings.dynamic.on_hosts")
    with processes.hosts(folder, program=program, cwd=pytestconfig.rootpath) as hosts:
        for host in hosts:
            processes.finish(host)
    return folder


def results(folder, name):
    return [dict(np.load(folder / f"{name}-{host}.npz")) for host in (0, 1)]


def test_tenth_in_cache_equals_uncached(folder):
    uncached = harness.Run().train_both_ways()
    for found in results(folder, "offloaded"):
        harness.assert_same(found, uncached)


def test_each_key_has_one_owner(folder):
    first, second = (set(each["keys"]) for each in results(folder, "owned"))
    assert not first & second
    assert 0.8 < len(first) / len(second) < 1.25


def test_growing_replicas_equal_numpy_and_each_other(folder):
    first, second = results(folder, "replicas")
    harness.assert_same(first, harness.expected_both_ways(is_hash=True))
    harness.assert_same(first, second, tolerance=0)


def test_snapshots_move_between_one_owner_and_two(folder):
    run = harness.Run(cache_fraction=0.1)
    run.restore(folder / "from-two")
    restored = {
        "offloaded": [
            *results(folder, "from-two"),
            *results(folder, "checkpoint"),
            run.values(["items", "users"]),
        ],
        "replicas": results(folder, "from-one"),
    }
    for name, copies in restored.items():
        trained = results(folder, name)[0]
        for copy in copies:
            harness.assert_same(copy, {k: trained[f"pipelined {k}"] for k in copy}, tolerance=0)
