import copy
import dataclasses
import sys
import types

import jax
import numpy as np
import pytest

from recjax.embeddings import rules
from recjax.embeddings.kernels import pallas_gpu, selection
from recjax.embeddings.kernels.interface import Workload
from recjax.embeddings.layout import RowLayout
from recjax.errors import InputError


def select(kernel, platform, kind="", runtime="pjrt", rule=None, dim=16, capability="9.0"):
    client = types.SimpleNamespace(runtime_type=runtime)
    device = types.SimpleNamespace(
        platform=platform, device_kind=kind, client=client, compute_capability=capability
    )
    workload = Workload(rule or rules.SGD(0.1), RowLayout(dim, platform == "tpu"), 100, 8, (1,))
    mesh = types.SimpleNamespace(devices=np.array([device]))
    return selection.select_kernel(kernel, workload, mesh)


@dataclasses.dataclass(frozen=True)
class Centred(rules.RowRule):
    def update(self, rows, state, grads, coefficients):
        return rows - (grads - grads.mean(axis=1, keepdims=True)), ()


@pytest.fixture(autouse=True)
def trials(monkeypatch):
    calls = []

    def choose_by_trial(kernels, workload, mesh):
        calls.append([kernel.name for kernel in kernels])
        return kernels[-1]

    monkeypatch.setattr(selection, "choose_by_trial", choose_by_trial)
    return calls


@pytest.mark.parametrize("platform", ["tpu", "gpu"])
def test_auto_holds_a_trial_on_an_accelerator(platform, trials):
    assert select("auto", platform).name == f"pallas_{platform}"
    assert trials == [["xla", f"pallas_{platform}"]]


@pytest.mark.parametrize(
    "device",
    [
        {"platform": "npu"},
        {"platform": "tpu", "kind": "TPU v3"},
        {"platform": "tpu", "runtime": "compile_only_runtime"},
        {"platform": "gpu", "rule": Centred(0.1), "dim": 10},
        {"platform": "cpu", "rule": Centred(0.1)},
    ],
)
def test_auto_takes_xla_without_running_anything(device, trials):
    assert select("auto", **device).name == "xla"
    assert not trials


@pytest.mark.parametrize("kernel", ["auto", "pallas_gpu"])
def test_an_nvidia_gpu_gets_mosaic(kernel, monkeypatch):
    monkeypatch.setattr(jax, "__version_info__", (0, 11, 2))
    assert select(kernel, "gpu") is pallas_gpu.KERNEL


@pytest.mark.parametrize(
    ("version", "case", "reason"),
    [
        ((0, 10, 2), {}, "needs JAX 0.11.2"),
        ((0, 12, 1), {"capability": "gfx942"}, "needs an NVIDIA GPU"),
        ((0, 12, 1), {"rule": Centred(0.1)}, "not Centred"),
    ],
)
def test_triton_serves_what_mosaic_cannot_while_jax_has_it(
    version, case, reason, monkeypatch, caplog
):
    monkeypatch.setattr(jax, "__version_info__", version)
    monkeypatch.setattr(pallas_gpu, "TRITON_KERNEL", triton := copy.copy(pallas_gpu.KERNEL))
    assert select("auto", "gpu", **case) is select("pallas_gpu", "gpu", **case) is triton
    assert not caplog.records

    monkeypatch.setattr(pallas_gpu, "TRITON_KERNEL", None)
    assert select("auto", "gpu", **case).name == "xla"
    (record,) = caplog.records
    assert record.levelname == "WARNING" and reason in record.message
    with pytest.raises(InputError, match=f"{reason}.*has no Triton back end"):
        select("pallas_gpu", "gpu", **case)


def test_a_back_end_that_does_not_import_is_skipped_by_auto_only(monkeypatch):
    monkeypatch.setitem(sys.modules, "recjax.embeddings.kernels.pallas_gpu", None)
    assert select("auto", "gpu").name == "xla"
    with pytest.raises(InputError, match="pallas_gpu kernel does not load"):
        select("pallas_gpu", "gpu")


@pytest.mark.parametrize(
    ("name", "platform", "kind", "message"),
    [
        ("pallas_tpu", "cpu", "", "needs a TPU"),
        ("pallas_gpu", "cpu", "", "needs a GPU"),
        ("pallas_tpu", "tpu", "TPU v3", "TPU v3 has no DMA"),
        ("palas_tpu", "tpu", "", "Did you mean 'pallas_tpu'"),
    ],
)
def test_a_kernel_asked_for_by_name_runs_or_raises(name, platform, kind, message):
    with pytest.raises(InputError, match=message):
        select(name, platform, kind)
