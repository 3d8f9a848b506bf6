import itertools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recjax.data import Dataset, Feature, Loader
from recjax.data.block import Layout
from recjax.embeddings.bags import NO_ID
from recjax.errors import InputError
from tests.data.samples import assert_same, join

FEATURES = [Feature("row", 2**30), Feature("key", None), Feature("bag", 2, 3, weighted=True)]


def numbered(num_rows, block_rows=1024, reads=None):
    layout = Layout(FEATURES, 1)
    layout.block_rows = block_rows

    def read_block(number):
        if reads is not None:
            reads.append(number)
        rows = np.arange(number * block_rows, min((number + 1) * block_rows, num_rows))
        block = layout.zeros(len(rows))
        block.floats[...], block.ints[...], block.keys[...] = 1, 1, rows + 2**40
        block.ints[0] = rows
        return block

    return Dataset(layout, num_rows, read_block)


@settings(max_examples=40)
@given(
    st.integers(1, 9000),
    st.sampled_from([128, 1000, 1024, 1025, 2720, 10_000]),
    st.sampled_from([None, 7]),
    st.integers(1, 5),
)
def test_every_row_once_and_the_same_for_any_hosts(num_rows, batch_size, seed, num_hosts):
    dataset, share = numbered(num_rows), -(-batch_size // num_hosts)
    loader = Loader(dataset, batch_size, seed=seed)
    first = loader.steps_per_epoch
    batches = list(loader.batches(first, stop=share * num_hosts))
    epoch = join(batches)
    rows = epoch.ids["row"][epoch.mask]
    np.testing.assert_array_equal(rows if seed is None else np.sort(rows), np.arange(num_rows))
    np.testing.assert_array_equal(epoch.ids["key"][epoch.mask] - 2**40, rows)
    assert [b.mask.sum() for b in batches] == [loader.num_real_rows(s) for s in range(first)]
    for step in {0, first // 2, first - 1}:
        parts = [
            Loader(dataset, batch_size, seed=seed).batch(first + step, h * share, (h + 1) * share)
            for h in range(num_hosts)
        ]
        assert_same(join(parts), batches[step])


def test_padding():
    batch = Loader(numbered(5), 4).batch(1, 0, 6)
    assert batch.mask.tolist() == [True] + [False] * 5
    bags = batch.ids["bag"]
    assert (batch.ids["row"][1:] == NO_ID).all() and (bags.ids[1:] == NO_ID).all()
    for array in (batch.dense, batch.labels, batch.ids["key"], bags.lengths, bags.weights):
        assert array[0].any() and not array[1:].any()


def test_order_depends_on_seed_and_epoch():
    orders = [
        Loader(numbered(3000), 3000, seed=seed).batch(epoch).ids["row"]
        for seed, epoch in [(0, 0), (0, 1), (1, 0)]
    ]
    for a, b in itertools.combinations([*orders, np.arange(3000)], 2):
        assert (a == b).mean() < 0.01


def test_a_host_reads_only_its_part_and_memory_stays_flat():
    reads = []
    with Loader(numbered(400 * 1024, reads=reads), 4096, seed=0) as loader:
        for _ in loader.batches(0, 100, 1024, 2048):
            assert len(loader._blocks) <= 6
    assert 100 <= len(reads) <= 104


def test_head_cuts_a_block():
    batch = Loader(numbered(3000).head(1500), 2000, seed=0).batch(0)
    assert sorted(batch.ids["row"][batch.mask]) == list(range(1500))


def test_buffers_are_private():
    loader = Loader(numbered(10), 10)
    for array in jax.tree.leaves(loader.batch(0)):
        assert array.flags.c_contiguous
        array[...] = 0
    assert_same(loader.batch(0), Loader(numbered(10), 10).batch(0))


def test_absent_evaluation_rows_are_named():
    with pytest.raises(InputError, match="if rows were held out"):
        Loader(None, 4)


def test_reader_errors_surface():
    def fail(number):
        raise OSError("the disk is gone")

    with pytest.raises(OSError, match="disk is gone"):
        Loader(Dataset(Layout(FEATURES, 1), 10, fail), 4).batch(0)


def test_wide_rows_keep_their_order_in_a_batch():
    layout = Layout([Feature("bag", 2**30, 19, weighted=True)], 21, full_bags=True)
    block = layout.zeros(5)
    for matrix in block:
        matrix[...] = np.arange(matrix.size).reshape(matrix.shape)
    batch = layout.to_batch(block)
    np.testing.assert_array_equal(batch.dense, block.floats[1:22].T)
    np.testing.assert_array_equal(batch.ids["bag"].weights, block.floats[22:].T)
    np.testing.assert_array_equal(batch.ids["bag"].ids, block.ints.T)
