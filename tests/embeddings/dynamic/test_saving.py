"""Snapshots of hash and offloaded tables, and restoring them anywhere."""

import json
import shutil
import types

import numpy as np
import pytest

import recjax
from recjax.embeddings.dynamic import saving
from recjax.embeddings.dynamic.owners import Owners
from recjax.storage import Path
from tests.embeddings.dynamic import harness

DYNAMIC = "items", "users"
SETTINGS = {
    "hash": {"kind": "hash", "vocabulary_size": 512, "admit_after": 2, "expire_after": 9},
    "offloaded": {"cache_fraction": 0.05},
}
BATCHES = harness.make_batches(24)


@pytest.fixture(scope="module", params=SETTINGS)
def saved(request, tmp_path_factory):
    """A run whose snapshot, after 12 steps, is written only after 12 more."""
    settings, folder = SETTINGS[request.param], Path(tmp_path_factory.mktemp("saved"))
    run = harness.Run(**settings)
    run.train(BATCHES[:12])
    snapshot, values, stats = saving.snapshot(run.embed), run.values(DYNAMIC), run.stats
    run.train(BATCHES[12:])
    snapshot.write(folder)
    return types.SimpleNamespace(**locals())


def restored(saved, *arguments, restore=None, **settings):
    run = harness.Run(*arguments, **saved.settings | settings)
    run.restore(saved.folder, **restore or {})
    return run


def counts(stats):
    return {name: value for name, value in stats.items() if not name.startswith("seconds")}


def test_resumed_equals_uninterrupted_bit_for_bit(saved):
    run = restored(saved)
    assert run.embed.dynamic.stats() == counts(saved.stats)
    run.row_optimizer.step.set_value(run.row_optimizer.step.get_value() + 12)
    run.train(BATCHES[12:])
    harness.assert_same(run.values(DYNAMIC), saved.run.values(DYNAMIC), tolerance=0)
    assert counts(run.stats) == counts(saved.run.stats)
    assert run.stats["expired_rows" if run.is_hash else "refetches"] > 0


@pytest.mark.parametrize(("num_devices", "cache_fraction"), [(3, 1.0), (4, 0.05), (1, 0.5)])
def test_restores_on_another_mesh_with_another_cache(saved, num_devices, cache_fraction):
    run = restored(saved, num_devices, cache_fraction=cache_fraction)
    harness.assert_same(run.values(DYNAMIC), saved.values, tolerance=0)
    if run.is_hash:
        with recjax.Pipeline(run.embed, lambda batch: None) as pipeline:
            for batch in BATCHES[12:]:
                pipeline.progress(iter([run.host_batch(batch)]))
        np.testing.assert_array_equal(run.embed.keys("items"), saved.run.embed.keys("items"))


def test_restores_into_abstract_tables_of_another_seed(saved):
    run = harness.Run(**saved.settings, options={"abstract": True, "seed": 99})
    run.restore(saved.folder)
    harness.assert_same(run.values(DYNAMIC), saved.values, tolerance=0)


def test_restores_the_rows_of_one_table(saved):
    run = restored(saved, restore={"tables": ["users"], "optimizer_state": False})
    values = run.values(DYNAMIC)
    np.testing.assert_array_equal(values["users"], saved.values["users"])
    assert not values["users first_moment"].any()
    assert not np.array_equal(values["items"], saved.values["items"])


def test_another_kind_of_table_is_refused(saved):
    run = harness.Run(**SETTINGS["offloaded" if saved.run.is_hash else "hash"])
    with pytest.raises(recjax.InputError, match="'items' was saved with kind"):
        run.restore(saved.folder)


def test_values_that_are_not_finite_are_not_saved(saved, tmp_path):
    run = restored(saved)
    run.embed.write_rows("users", np.full((1, harness.DIM), np.inf), [3])
    with pytest.raises(FloatingPointError, match="users"):
        saving.snapshot(run.embed).write(Path(tmp_path))
    assert not list(tmp_path.glob("*.json"))


def test_keys_keep_the_owners_that_format_1_gave_them():
    owners = Owners(count=5, num_shards=1, host=0, local_mesh=None)
    assert owners.of_keys(harness.KEYS[:7]).tolist() == [0, 1, 4, 0, 0, 1, 2]


def newer(data):
    return json.dumps(json.loads(data) | {"version": 99}).encode()


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("part-0.bin", lambda data: data[:-1], "damaged"),
        ("part-0.bin", lambda data: data[:40] + bytes([data[40] ^ 1]) + data[41:], "damaged"),
        ("part-0.json", lambda data: data[:-9], "damaged"),
        ("part-0.json", lambda data: data.replace(b'"step": 12', b'"step": 13'), "changed"),
        ("part-0.json", None, "missing"),
        ("part-0.json", newer, "format version 99"),
    ],
)
def test_damage_is_named(saved, tmp_path, name, change, message):
    path = shutil.copytree(saved.folder, tmp_path / "copy") / name
    path.write_bytes(change(path.read_bytes())) if change else path.unlink()
    run = harness.Run(**saved.settings, options={"abstract": True})
    with pytest.raises(recjax.InputError, match=f"{name}.*{message}"):
        run.restore(path.parent)
