"""Hash tables against the NumPy reference, and their edges."""

import dataclasses

import jax
import numpy as np
import pytest

import recjax
from recjax.data.prepared import read_keys
from recjax.embeddings.initial_values import initial_rows
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from tests.embeddings.dynamic import harness


@pytest.fixture(scope="module")
def expected():
    return harness.expected_both_ways(is_hash=True)


def test_growing_table_equals_numpy(expected):
    run = harness.Run(kind="hash", vocabulary_size=16)
    harness.assert_same(run.train_both_ways(), expected)
    seen = {name: expected[f"pipelined {name}"].any(axis=1) for name in ("items", "users")}
    for name, is_seen in seen.items():
        np.testing.assert_array_equal(run.embed.keys(name), np.sort(harness.KEYS[is_seen]))
    assert run.stats["table_rows"] == sum(map(np.count_nonzero, seen.values()))
    assert 4 <= run.stats["growths"] <= 6


def test_offloaded_hash_table_with_replicas_equals_numpy(expected):
    run = harness.Run(4, kind="hash", model_parallel=2, cache_fraction=0.1)
    harness.assert_same(run.train_both_ways(), expected)


class Lookups:
    """One table that steps only read, so that rows keep the values that they are given."""

    def __init__(self, size=64, *, hbm_bytes=None, **fields):
        rule = recjax.Adagrad(0.1, initial_accumulator=0.25)
        table = recjax.TableSpec("t", size, 2, optimizer=rule, kind="hash", **fields)
        features, devices = [recjax.FeatureSpec("f", table, combiner="mean")], jax.devices()[:1]
        target = dataclasses.replace(Hardware.of(create_mesh(devices)), hbm_bytes=hbm_bytes)
        plan = recjax.plan_tables(features, batch_size=4, target=target)
        self.embed = recjax.EmbeddingCollection(features, plan=plan, devices=devices)
        self.row_optimizer = recjax.RowOptimizer(self.embed)
        self.pipeline = recjax.Pipeline(self.embed, lambda batch: batch, lookahead=0)

    def see(self, *steps, mask=None):
        for keys in steps:
            self.pipeline.progress(iter([self._batch(keys, mask)]))
        return self.embed.keys("t").tolist()

    def evaluate(self, keys):
        return np.asarray(self.embed(self.pipeline.put(self._batch(keys)).ids)[0]["f"])

    def _batch(self, keys, mask=None):
        zeros = np.zeros(len(keys), np.float32)
        return recjax.Batch(zeros, {"f": np.asarray(keys)}, zeros, np.array(mask or zeros == 0))


def initial(*keys):
    return initial_rows(0, "t", np.array(keys), dim=2, scale=0.01)


def test_three_keys_in_room_for_two():
    table = Lookups(2)
    assert table.see([1, 2, 3]) == [1, 2, 3]
    np.testing.assert_array_equal(table.embed.read_rows("t"), initial(1, 2, 3))


def test_unknown_key_in_evaluation_counts_as_no_id_and_changes_nothing():
    table = Lookups(admit_after=2)
    table.see([1, 1])
    for _ in range(2):
        found = table.evaluate([[1, 9], [9, 9]])
        np.testing.assert_array_equal(found, [initial(1)[0], [0, 0]])
    assert table.see([9]) == [1]
    assert not table.embed.read_rows("t", [9]).any()


def test_padding_has_no_keys():
    assert Lookups().see([7, 0], mask=[True, False]) == [7]
    assert Lookups().see(np.array([7, recjax.NO_ID], np.int32)) == [7]
    assert Lookups().see(np.array([2**64 - 1], np.uint64)) == [-1]


def test_counts_add_up_within_and_across_steps():
    table = Lookups(admit_after=3)
    assert table.see([1, 1, 2], [2]) == []
    assert table.see([1, 3, 3, 3]) == [1, 3]


def test_expired_key_starts_again_and_passes_nothing_on():
    table = Lookups(expire_after=2)
    table.see([1])
    table.embed.write_rows("t", [[9, 9]], [1])
    table.row_optimizer.write_state(table.embed, "t", "accumulator", [[9, 9]], [1])
    assert table.see([2]) == [1, 2]
    assert table.see([2]) == [2]
    assert table.see([3, 1]) == [1, 2, 3]
    np.testing.assert_array_equal(table.embed.read_rows("t"), initial(1, 2, 3))
    assert (table.row_optimizer.read_state(table.embed, "t", "accumulator") == 0.25).all()
    assert table.pipeline.stats()["expired_rows"] == 1


@pytest.mark.parametrize(("eviction", "kept"), [("lru", [2, 3]), ("lfu", [1, 3])])
def test_cap(eviction, kept):
    table = Lookups(max_rows=2, eviction=eviction)
    assert table.see([1, 1, 1], [2], [3]) == kept
    assert table.see([4, 5, 6]) == [4, 5, 6], "A step keeps all of its own keys."
    assert table.pipeline.stats()["dropped_rows"] == 3


def test_strings_get_the_keys_that_they_have_in_a_file(tmp_path):
    (tmp_path / "rows.csv").write_text("label,f\n1,café\n0,7\n1,a b\n", encoding="utf-8")
    (tmp_path / "run.toml").write_text(
        '[data]\nlabel = "label"\ncategorical = [{ columns = ["f"] }]\n'
    )
    config = recjax.load_config(tmp_path / "run.toml").data
    (batch,) = read_keys(config, tmp_path / "rows.csv")
    for dtype in str, object:
        assert Lookups().see(np.array(["café", "7", "a b"], dtype)) == sorted(batch.ids["f"])


def test_missing_strings_are_empty_and_other_objects_are_refused():
    assert Lookups().see(np.array([None, np.nan, "a"], object)) == Lookups().see(["", "a"])
    assert Lookups().see(np.array([1, "a"], object)) == Lookups().see(["1", "a"])
    with pytest.raises(recjax.InputError, match="ids of 'f' are objects"):
        Lookups().see(np.array([1.5, "a"], object))


def test_outgrowing_the_device_names_the_cures_and_leaves_nothing_half_made_in_use():
    table = Lookups(hbm_bytes=2**14)
    with pytest.raises(recjax.InputError, match=r"'t' .* outgrown 64 slots\. Bound them"):
        table.see(np.arange(2000))
    with pytest.raises(recjax.InputError, match="Restore them from a checkpoint"):
        table.embed.read_rows("t")


def test_keys_cannot_bypass_the_pipeline():
    with pytest.raises(recjax.InputError, match=r"through recjax\.Pipeline"):
        Lookups().embed({"f": np.array([1], np.int32)})


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"admit_after": 2}, "needs kind 'hash'"),
        ({"kind": "hashed"}, "unknown kind"),
        ({"kind": "hash", "expire_after": 0}, "from 1 to"),
        ({"kind": "hash", "max_rows": 2.5}, "an integer"),
        ({"kind": "hash", "eviction": "lfu"}, "needs max_rows"),
    ],
)
def test_wrong_specs(fields, message):
    with pytest.raises(recjax.InputError, match=message):
        recjax.TableSpec("t", 4, 2, optimizer=recjax.SGD(0.1), **fields)
