"""The trainer's whole step: equal on any mesh and in any number of parts, and frugal."""

import functools

import jax
import numpy as np
import pytest

import recjax
from recjax.data import Loader, prepare
from recjax.pipeline.transfer import host_rows
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

# No device count divides the batch, and every fourth batch is short.
SETTINGS = [
    "data.categorical=[{count=3, vocabulary_size=[300, 3, 50], bag_size=[4, 1, 1]}]",
    "data.synthetic={planted=true, train_rows=170, full_bags=false}",
    "optimizer={kind='adagrad', learning_rate=0.1, initial_accumulator=0.1}",
    "schedule.warmup_steps=3",
    "train.batch_size=49",
    "sharding.strategy=uniform",
]


@functools.cache
def train(num_devices, *settings):
    """Returns 20 losses, a table and a dense layer, as one vector."""
    config = recjax.load_config("demo", [*SETTINGS, *settings])
    state = Blueprint.stated(config).create_state(jax.devices()[:num_devices])
    pipeline = CompiledSteps(state, config).pipeline()
    rows = host_rows(49, state.embed.mesh, config.train.microbatches)
    with Loader(prepare(config.data, "synthetic", "", seed=0).train, 49, seed=0) as loader:
        batches = loader.batches(0, 20, *rows)
        losses = [float(pipeline.progress(batches)["loss"]) for _ in range(20)]
    pipeline.close()
    weights = state.embed.read_rows("C1"), state.model.top.layers[0].kernel[...]
    return np.concatenate([losses, *map(np.ravel, weights)])


@pytest.mark.parametrize("num_devices", [3, 4])
def test_a_run_with_dropout_is_the_same_on_any_mesh(num_devices):
    expected = train(1, "model.dropout=0.3")
    np.testing.assert_allclose(train(num_devices, "model.dropout=0.3"), expected, atol=1e-5, rtol=0)
    assert np.abs(expected - train(1)).max() > 1e-3


def test_microbatches_and_a_far_limit_change_nothing():
    result = train(1, "train.microbatches=3", "train.clip_norm=1e6")
    np.testing.assert_allclose(result, train(1), atol=1e-5, rtol=0)


def test_clipping_is_the_same_on_any_mesh_and_in_parts():
    expected = train(1, "train.clip_norm=0.1")
    result = train(3, "train.clip_norm=0.1", "train.microbatches=2")
    np.testing.assert_allclose(result, expected, atol=1e-5, rtol=0)
    assert np.abs(expected - train(1)).max() > 1e-3


@pytest.mark.parametrize(
    ("num_devices", "settings"),
    [
        (1, "embeddings.kernel=cpu optimizer.kind=adam"),
        (1, "embeddings.kernel=xla optimizer.kind=rowwise_adagrad"),
        (1, "embeddings.kernel=cpu optimizer.kind=every_row_adam"),
        (4, "embeddings.kernel=xla sharding.exchange=rows train.clip_norm=1"),
        (4, "embeddings.kernel=cpu sharding.exchange=pooled sharding.model_parallel=2"),
    ],
)
def test_the_compiled_step_holds_no_temporary_of_a_tables_size(num_devices, settings):
    tables = "data.categorical=[{count=2, vocabulary_size=10000000}]"
    config = recjax.load_config("demo", [tables, "sharding.strategy=uniform", *settings.split()])
    blueprint, devices = Blueprint.stated(config), jax.devices()[:num_devices]
    plan = blueprint.plan(Hardware.of(create_mesh(devices)))
    report = offline_compile.report(offline_compile.compile_step(blueprint, plan, devices))
    (stack,) = plan.stacks
    assert report.aliased_bytes >= stack.rows_per_shard * stack.bytes_per_row
    # That is less than one byte for each row of a shard.
    assert report.hbm_bytes - report.aliased_bytes < stack.rows_per_shard


def test_steps_in_groups_equal_single_steps_wherever_the_groups_end():
    config = recjax.load_config("demo", [*SETTINGS, "model.dropout=0.3"])
    results = []
    for sizes in ([16, 4], [1, 7, 12]):
        state = Blueprint.stated(config).create_state(jax.devices()[:1])
        pipeline = CompiledSteps(state, config).pipeline()
        with Loader(prepare(config.data, "synthetic", "", seed=0).train, 49, seed=0) as loader:
            batches = loader.batches(0, 20)
            groups = iter([[next(batches) for _ in range(size)] for size in sizes])
        losses = [np.asarray(pipeline.progress(groups)["loss"])[:size] for size in sizes]
        pipeline.close()
        results.append(np.concatenate([*losses, state.embed.read_rows("C1").ravel()]))
    np.testing.assert_array_equal(*results)
    expected = train(1, "model.dropout=0.3")[: len(results[0])]
    np.testing.assert_allclose(results[0], expected, atol=1e-5, rtol=0)
