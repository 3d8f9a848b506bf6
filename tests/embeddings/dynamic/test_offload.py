"""Cached equals uncached."""

import dataclasses

import jax
import numpy as np
import pytest

import recjax
from recjax.embeddings.dynamic.host_rows import HostRows
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from tests.embeddings.dynamic import harness


@pytest.fixture(scope="module")
def uncached():
    return harness.Run().train_both_ways()


def test_uncached_equals_numpy(uncached):
    harness.assert_same(uncached, harness.expected_both_ways(is_hash=False))


def test_tenth_in_cache_on_one_device_equals_uncached_bit_for_bit(uncached):
    run = harness.Run(cache_fraction=0.1)
    harness.assert_same(run.train_both_ways(), uncached, tolerance=0)
    assert run.embed.dynamic_tables == {"items", "users"}
    assert run.stats["device_rows"] == 2 * harness.NUM_IDS // 10
    assert 0 < run.stats["hit_rate"] < 1


def test_tenth_in_cache_on_four_devices_and_on_disk_equals_uncached(uncached, tmp_path):
    run = harness.Run(4, cache_fraction=0.1, options={"offload_dir": tmp_path / "rows"})
    harness.assert_same(run.train_both_ways(), uncached)
    assert run.stats["device_rows"] == 2 * harness.NUM_IDS // 10
    assert list((tmp_path / "rows").iterdir()) == []


def test_packed_cache_smaller_than_a_batch_grows(uncached):
    run = harness.Run(cache_fraction=0.001, options={"packed": True, "kernel": "xla"})
    harness.assert_same(run.train_both_ways(), uncached)
    assert run.stats["growths"] >= 2
    assert run.stats["device_rows"] < 200


def test_rows_are_read_and_written_wherever_they_are():
    run, ids = harness.Run(cache_fraction=0.1), np.arange(harness.NUM_IDS)
    batch = run.host_batch(harness.make_batches(1)[0])
    with run.pipeline() as pipeline:
        pipeline.put(batch)
        rows = np.repeat(ids[:, None], harness.DIM, axis=1).astype(np.float32)
        run.embed.write_rows("items", rows)
        keys, streamed = map(np.concatenate, zip(*run.embed.stream_rows("items"), strict=True))
        np.testing.assert_array_equal(keys, ids)
        np.testing.assert_array_equal(streamed, rows)
        item = batch.ids["item"]
        found = jax.jit(lambda embed, ids: embed(ids)[0])(run.embed, pipeline.put(batch).ids)
    np.testing.assert_allclose(found["item"][:, 0], (item.ids * item.weights)[:, 0] * item.lengths)


def features(rule, num_rows):
    sizes = {"large": num_rows, "small": 100}
    tables = [recjax.TableSpec(name, size, 128, optimizer=rule) for name, size in sizes.items()]
    return [recjax.FeatureSpec(table.name, table) for table in tables]


def test_planner_offloads_only_what_does_not_fit():
    def plan(num_rows, cache_fraction):
        specs = features(recjax.Adagrad(0.1), num_rows)
        return recjax.plan_tables(
            specs, batch_size=4096, target="v5e-4", cache_fraction=cache_fraction
        )

    assert plan(10**6, "auto") == plan(10**6, 1)
    chosen = plan(2 * 10**8, "auto")
    resident, cache = (placement.table for placement in chosen.placements)
    assert (resident.name, cache.members) == ("small", ("large",))
    assert estimate(chosen).fits
    assert not estimate(plan(2 * 10**8, 2 * cache.cache_fraction)).fits
    assert recjax.Plan.from_json(chosen.to_json()) == chosen


def test_table_larger_than_the_device_is_created():
    specs = features(recjax.SGD(0.1), 10**6)
    devices = jax.devices()[:1]
    hardware = Hardware.of(create_mesh(devices))
    small = dataclasses.replace(hardware, hbm_bytes=2**24)
    plans = [
        recjax.plan_tables(specs, batch_size=256, target=small, cache_fraction=fraction)
        for fraction in (1, "auto")
    ]
    with pytest.raises(recjax.InputError, match="does not fit"):
        recjax.EmbeddingCollection(specs, plan=plans[0], devices=devices)
    embed = recjax.EmbeddingCollection(specs, plan=plans[1], devices=devices)
    assert sum(table.get_value().nbytes for table in embed.tables) < 2**24
    assert embed.read_rows("large", [10**6 - 1]).any()


@pytest.mark.parametrize(
    ("rule", "options", "message"),
    [
        (recjax.EveryRowAdam(0.1), {}, "EveryRowAdam moves every row at every step"),
        (recjax.SGD(0.1), {"cache_fraction": 0}, "above 0"),
        (recjax.SGD(0.1), {"cache_fraction": "most"}, "or 'auto'"),
        (
            recjax.SGD(0.1),
            {"sharding": recjax.ShardingConfig(placements={"large": "replicated"})},
            "Do not place it by hand",
        ),
    ],
)
def test_refusals(rule, options, message):
    with pytest.raises(recjax.InputError, match=message):
        recjax.plan_tables(features(rule, 1000), batch_size=8, **{"cache_fraction": 0.1} | options)


def test_a_tilde_in_offload_dir_is_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    HostRows(4, "~/rows").reserve(8)
    assert [path.name for path in tmp_path.iterdir()] == ["rows"]


def test_no_room_on_the_host_is_said_before_it_is_used(tmp_path):
    with pytest.raises(recjax.InputError, match="Set offload_dir to keep them on disk"):
        HostRows(2**20, None).reserve(2**30)
    (tmp_path / "file").touch()
    with pytest.raises(recjax.InputError, match="folder on a local disk with room"):
        HostRows(4, tmp_path / "file").reserve(8)
