"""Chooses the back end for one stack of tables."""

import importlib
import logging

import jax

from recjax.embeddings.kernels.auto import choose_by_trial
from recjax.embeddings.kernels.interface import Kernel, Workload
from recjax.errors import InputError, suggest

KERNEL_NAMES = ("xla", "cpu", "pallas_tpu", "pallas_gpu")
_SPECIALISED = {"cpu": "cpu", "tpu": "pallas_tpu", "gpu": "pallas_gpu"}
_log = logging.getLogger(__name__)


def load_kernel(name: str) -> Kernel:
    """Imports the back end called `name`."""
    if name not in KERNEL_NAMES:
        raise InputError(f"There is no kernel {name!r}. {suggest(name, ('auto', *KERNEL_NAMES))}")
    try:
        return importlib.import_module(f"recjax.embeddings.kernels.{name}").KERNEL
    except ImportError as error:
        raise InputError(f"The {name} kernel does not load: {error}. Use 'xla'.") from error


def _checked(kernel: str | Kernel, workload: Workload, device: jax.Device) -> Kernel:
    chosen = load_kernel(kernel) if isinstance(kernel, str) else kernel
    reason = chosen.objection(device.platform, workload.layout, workload.rule)
    if chosen.name == "pallas_tpu" and device.device_kind in ("TPU v2", "TPU v3"):
        reason = f"a {device.device_kind} has no DMA as short as one row"
    if kernel == "pallas_gpu" and not reason:
        from recjax.embeddings.kernels import pallas_gpu

        if reason := pallas_gpu.mosaic_objection(device, workload.rule):
            if pallas_gpu.TRITON_KERNEL:
                return pallas_gpu.TRITON_KERNEL
            reason += f", and JAX {jax.__version__} has no Triton back end"
    if reason:
        raise InputError(f"The {chosen.name} kernel cannot run here: {reason}. Use 'xla'.")
    return chosen


def candidates(workload: Workload, device: jax.Device) -> list[Kernel]:
    """Returns `xla`, and after it the device's own back end if there is one that can run."""
    kernels = [load_kernel("xla")]
    if name := _SPECIALISED.get(device.platform):
        try:
            kernels.append(_checked(name, workload, device))
        except InputError as error:
            _log.log(logging.WARNING if device.platform == "gpu" else logging.INFO, "%s", error)
    return kernels


def select_kernel(kernel: str | Kernel, workload: Workload, mesh: jax.sharding.Mesh) -> Kernel:
    """Returns the back end that `kernel` names or is, or for `auto` the best one that can run.

    On a TPU or GPU `auto` holds a trial, so every host must make the same calls. On a CPU it does
    not, because a choice that depended on timing would make repeated runs differ in rounding.

    Raises:
        InputError: The back end that was asked for cannot run on these devices, or none passes
            the trial.
    """
    device = mesh.devices.flat[0]
    if kernel != "auto":
        return _checked(kernel, workload, device)
    kernels = candidates(workload, device)
    if device.platform == "cpu":
        return kernels[-1]
    if len(kernels) == 1 or device.client.runtime_type == "compile_only_runtime":
        return kernels[0]
    return choose_by_trial(kernels, workload, mesh)
