"""The back ends inside the real train step, on four devices."""

import functools
import pathlib
import re

import jax
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from recjax.config.loading import load_config
from recjax.data import Loader, prepare
from recjax.embeddings.kernels import pallas_tpu, selection, xla
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import ALL_AXES
from recjax.training.sizing.offline_compile import trace_step
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps
from tests.embeddings.kernels import gpu_interpreter

CONFIG = pathlib.Path(__file__).with_name("tiny.toml")


@functools.cache
def train(kernel, exchange, packed=False):
    """Returns the loss of one step, and how far each table moved."""
    config = load_config(CONFIG, [f"sharding.exchange={exchange}"])
    state = Blueprint.stated(config).create_state(kernel=kernel, packed=packed)
    assert state.embed.mesh.size == 4
    before = {name: state.embed.read_rows(name) for name in config.sharding.placements}
    pipeline = CompiledSteps(state, config).pipeline(lookahead=0)
    data = prepare(config.data, "synthetic", "", seed=0)
    with Loader(data.train, config.train.batch_size) as loader:
        loss = float(pipeline.progress(loader.batches(0, 1))["loss"])
    return [loss, *(state.embed.read_rows(name) - rows for name, rows in before.items())]


def assert_equals_xla(results):
    for result, expected in zip(results, train(xla.KERNEL, "pooled"), strict=True):
        assert np.abs(expected).max() > 1e-4
        np.testing.assert_allclose(result, expected, rtol=0, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_pallas_tpu_trains_like_xla_without_races(exchange, capsys):
    kernel = pallas_tpu.make_kernel(interpret=pltpu.InterpretParams(detect_races=True))
    assert_equals_xla(train(kernel, exchange, packed=True))
    assert "RACE DETECTED" not in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("exchange", ["pooled", "rows"])
def test_pallas_gpu_trains_like_xla_without_races(exchange):
    watch = gpu_interpreter.Watch(ALL_AXES)
    assert_equals_xla(train(watch.kernel(gpu_interpreter.triton_tile), exchange))
    assert not watch.races()


@pytest.mark.filterwarnings("ignore:Some donated buffers")  # JAX donates on known platforms only.
@pytest.mark.parametrize("num_devices", [1, 4])
def test_the_step_for_an_unknown_platform_is_plain_stablehlo(num_devices, monkeypatch):
    monkeypatch.delitem(selection._SPECIALISED, "cpu")  # These devices stand in for the plugin's.
    config = load_config(CONFIG, ["sharding.placements={}", "sharding.strategy=uniform"])
    blueprint = Blueprint.stated(config)
    plan = blueprint.plan(Hardware("npu", "npu", num_devices, None))
    assert {stack.exchange for stack in plan.stacks} <= {"pooled", "replicated"}
    traced = trace_step(blueprint, plan, jax.devices()[:num_devices])
    # A loop of a fixed length is a `scan` here; only one that depends on data is a `while`.
    assert not re.search(r"\b(while|cond|\w*callback)\[", str(traced.jaxpr))

    text = traced.lower(lowering_platforms=("npu",)).as_text()
    assert "stablehlo.scatter" in text and "custom_call" not in text
    dialects = set(re.findall(r"= \"?([a-z]+)\.[a-z_]+", text))
    assert dialects <= {"stablehlo", "func", "sdy"}  # Shardy's operations only say what lies where.
