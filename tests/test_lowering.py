"""Lowers the whole train step of every built-in config for a TPU and for CUDA, with neither.

A task, a model or a dtype joins by having a config in `configs/` or a case of the promises.
Lowering runs Pallas's own checks of tiles and operations, but no device's compiler. Four CPU
devices carry the shardings.
"""

import dataclasses
import types

import jax
import numpy as np
import pytest

from recjax.config.loading import builtin_configs, load_config
from recjax.data.columns.config import DataConfig
from recjax.embeddings import collection
from recjax.embeddings.kernels import gpu_mosaic, selection, tpu_lines
from recjax.errors import InputError
from recjax.sharding.hardware import Hardware
from recjax.training.sizing.offline_compile import trace_step
from recjax.training.state import Blueprint
from tests.embeddings.kernels.gpu_interpreter import needs_mosaic
from tests.promises.cases import CASES, EXAMPLES

pytestmark = [
    pytest.mark.lowering,
    pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs four CPU devices"),
]

TPU = types.SimpleNamespace(
    platform="tpu", device_kind="TPU v6 lite", lowering="tpu", call="tpu_custom_call", settings=[]
)
CUDA = types.SimpleNamespace(
    platform="gpu",
    device_kind="NVIDIA H100 80GB HBM3",
    compute_capability="9.0",
    lowering="cuda",
    call="mosaic_gpu_v2",
    # No tile depends on the batch here. A large one only repeats the update's later pass.
    settings=["train.batch_size=4"],
)


@pytest.fixture(autouse=True)
def stated_sizes(monkeypatch):
    """Gives 1,000 rows to each vocabulary whose size only the data can tell."""
    schema = DataConfig.schema

    def sized(column):
        is_open = column.encoding == "vocabulary" and column.vocabulary_size is None
        return dataclasses.replace(column, vocabulary_size=1000) if is_open else column

    def sized_schema(self, **options):
        found = schema(self, **options)
        return dataclasses.replace(found, sparse=tuple(map(sized, found.sparse)))

    monkeypatch.setattr(DataConfig, "schema", sized_schema)


def lower(name, device, monkeypatch, kernel=None):
    """Returns the step as text, by default with Pallas kernels, and the number of stacks."""
    monkeypatch.syspath_prepend(EXAMPLES)
    if name.startswith("case:"):
        config = CASES[name.removeprefix("case:")].config(*device.settings)
    else:
        config = load_config(name, device.settings)
    blueprint = Blueprint.stated(config)
    plan = blueprint.plan(Hardware(device.device_kind, device.platform, 4, hbm_bytes=None))

    def select_kernel(_, workload, mesh):
        mesh = types.SimpleNamespace(devices=np.array([device]))
        return selection.select_kernel(kernel or f"pallas_{device.platform}", workload, mesh)

    monkeypatch.setattr(collection, "select_kernel", select_kernel)
    traced = trace_step(blueprint, plan, jax.devices())
    return traced.lower(lowering_platforms=(device.lowering,)).as_text(), len(plan.stacks)


on_each_device = pytest.mark.parametrize(
    "device", [pytest.param(TPU, id="tpu"), pytest.param(CUDA, id="cuda", marks=needs_mosaic)]
)


@on_each_device
@pytest.mark.parametrize(
    "name",
    [
        *(f"case:{name}" for name in CASES if name != "bfloat16"),
        *(pytest.param(name, marks=pytest.mark.slow) for name in builtin_configs()),
    ],
)
def test_the_step_lowers_with_kernels_that_work_in_place(name, device, monkeypatch):
    text, num_stacks = lower(name, device, monkeypatch)
    calls = [line for line in text.splitlines() if f"custom_call @{device.call}" in line]
    in_place = sum("output_operand_alias" in call for call in calls)
    assert in_place >= num_stacks and len(calls) - in_place >= num_stacks
    assert "recjax_fill" not in text and "callback" not in text


@on_each_device
def test_bfloat16_tables_lower_with_xla_since_pallas_refuses_them(device, monkeypatch):
    with pytest.raises(InputError, match="it has no bfloat16 tables"):
        lower("case:bfloat16", device, monkeypatch)
    text, _ = lower("case:bfloat16", device, monkeypatch, kernel="auto")
    assert "xbf16>" in text and "stablehlo.scatter" in text
    assert device.call not in text and "recjax_" not in text and "callback" not in text


def test_a_bad_tile_size_does_not_lower_for_a_tpu(monkeypatch):
    monkeypatch.setattr(tpu_lines, "tile_size", lambda *_: 12)
    with pytest.raises(ValueError, match="divisible by 8"):
        lower("demo", TPU, monkeypatch)


@needs_mosaic
def test_a_bad_tile_size_does_not_lower_for_cuda(monkeypatch):
    monkeypatch.setattr(gpu_mosaic, "_THREADS", 96)
    with pytest.raises(ValueError, match=r"shape=\(96, 4\)"):
        lower("demo", CUDA, monkeypatch)
