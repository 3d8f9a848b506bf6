"""The order, threads and errors of `Pipeline`."""

import dataclasses
import threading

import jax
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.pipeline.pipeline import example_batch


def make_collection(kind):
    table = recjax.TableSpec("t", 64, 2, optimizer=recjax.Adagrad(0.1), kind=kind)
    return recjax.EmbeddingCollection([recjax.FeatureSpec("f", table)], devices=jax.devices()[:2])


@pytest.fixture(params=["static", "hash"])
def embed(request):
    embed = make_collection(request.param)
    recjax.RowOptimizer(embed)
    return embed


def make_batch(number, size=2):
    values = np.full(size, number, np.float32)
    return recjax.Batch(values[:, None], {"f": np.full(size, number)}, values, values >= 0)


def number_of(batch):
    return int(batch.labels[0])


@pytest.mark.parametrize("lookahead", [0, 1, 3])
def test_every_batch_has_one_step_in_order(embed, lookahead):
    first, second = (map(make_batch, numbers) for numbers in (range(4), range(10, 12)))
    with recjax.Pipeline(embed, number_of, lookahead=lookahead) as pipeline:
        order = first, first, second, first, second, first
        assert [pipeline.progress(batches) for batches in order] == [0, 1, 10, 2, 11, 3]
        for batches in first, first, second, iter([]):
            with pytest.raises(StopIteration):
                pipeline.progress(batches)


def test_next_batches_are_read_during_the_step_and_change_no_table(embed):
    third_is_read = threading.Event()

    def batches():
        for number in range(9):
            if number == 2:
                third_is_read.set()
            yield make_batch(number)

    with recjax.Pipeline(embed, lambda batch: third_is_read.wait(120)) as pipeline:
        assert pipeline.progress(batches())
    assert embed.num_rows("t") == (1 if embed.dynamic else 64)


def test_reader_may_fill_the_same_arrays_again(embed):
    def batches(batch):
        for number in range(6):
            batch.labels[:] = batch.ids["f"][:] = number
            yield batch

    stream = batches(make_batch(0))
    with recjax.Pipeline(embed, lambda batch: batch) as pipeline:
        results = [pipeline.progress(stream) for _ in range(6)]
    assert list(map(number_of, results)) == list(range(6))
    assert [int(ids.max()) for batch in results for ids in batch.ids.values()] == list(range(6))


def test_error_of_the_reader_comes_in_its_turn(embed):
    def batches():
        yield make_batch(0)
        raise OSError("the disk is gone")

    stream = batches()
    with recjax.Pipeline(embed, number_of) as pipeline:
        assert pipeline.progress(stream) == 0
        with pytest.raises(OSError, match="the disk is gone"):
            pipeline.progress(stream)


def test_bad_batch_is_refused_and_training_can_go_on(embed):
    floats = recjax.Batch(**vars(make_batch(1)) | {"ids": {"f": np.ones(2)}})
    bad = {"recjax.Batch, not dict": {}, "Pad the batch": make_batch(1, 3), "integers": floats}
    if not embed.dynamic:
        bad["takes ids from 0 to 63"] = make_batch(2**32 + 5)
    stream = iter([*bad.values(), make_batch(7)])
    with recjax.Pipeline(embed, number_of) as pipeline:
        for message in bad:
            with pytest.raises(recjax.InputError, match=message):
                pipeline.progress(stream)
        assert pipeline.progress(stream) == 7
        with pytest.raises(recjax.InputError, match=r"use iter\(batches\)"):
            pipeline.progress([make_batch(0)])


def test_stats_and_example_batch():
    embed = make_collection("hash")
    with pytest.raises(recjax.InputError, match="Create the RowOptimizer first"):
        recjax.Pipeline(embed, number_of)
    recjax.RowOptimizer(embed)
    with pytest.raises(recjax.InputError, match="cannot be copied"):
        recjax.Pipeline(nnx.clone(embed), number_of)
    stream = map(make_batch, [1, 2, 1, 1])
    with recjax.Pipeline(embed, lambda batch: batch) as pipeline:
        *_, last = (pipeline.progress(stream) for _ in range(4))
        stats = pipeline.stats()
    assert (stats["table_rows"], stats["device_rows"], stats["hit_rate"]) == (2, 64, 0.5)
    for activity in "reading", "mapping", "transferring", "waiting", "stepping":
        assert stats[f"seconds_{activity}"] > 0
    forms = (jax.tree.map(np.shape, b) for b in (last, example_batch(embed, make_batch(9))))
    assert next(forms) == next(forms)
    assert embed.num_rows("t") == 2


def test_batches_come_without_a_step_and_the_thread_never_reads_the_collection(embed):
    with recjax.Pipeline(embed) as pipeline:
        attributes = dict(vars(embed))
        # That is what `nnx.jit` does for a moment after each call.
        vars(embed).pop("features"), vars(embed).pop("mesh")
        assert [*map(number_of, pipeline.batches(map(make_batch, range(3))))] == [0, 1, 2]
        vars(embed).update(attributes)
        with pytest.raises(recjax.InputError, match="has no step"):
            pipeline.progress(iter([]))


def test_an_integer_that_would_wrap_around_is_refused(embed):
    batch = dataclasses.replace(make_batch(1), targets={"time": np.array([5, 1700000000123])})
    with recjax.Pipeline(embed) as pipeline:
        with pytest.raises(recjax.InputError, match=r"targets\['time'\] holds 1700000000123"):
            pipeline.put(batch)
        small = dataclasses.replace(batch, targets={"time": np.array([5, -6])})
        assert pipeline.put(small).targets["time"].tolist() == [5, -6]


def test_a_missing_string_has_one_key_in_training_and_serving(tmp_path):
    class First(nnx.Module):
        def __call__(self, dense, activations):
            return activations["f"][:, 0]

    embed, ids = make_collection("hash"), {"f": np.array([np.nan, None, "nan", ""], object)}
    recjax.RowOptimizer(embed)
    with recjax.Pipeline(embed) as pipeline:
        batch = next(pipeline.batches([dataclasses.replace(make_batch(0, 4), ids=ids)]))
    trained = jax.nn.sigmoid(embed(batch.ids)[0]["f"][:, 0])
    recjax.export_model(tmp_path, embed, First())
    served = recjax.Predictor(tmp_path).predict_arrays(np.zeros((4, 0)), ids)
    np.testing.assert_allclose(served, trained, 0, 1e-7)
    assert served[0] == served[1] == served[3] != 0.5
