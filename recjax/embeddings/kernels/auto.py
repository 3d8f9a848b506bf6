"""Picks the fastest back end that proves right on this device, and remembers the measurements."""

import collections
import concurrent.futures
import dataclasses
import hashlib
import importlib.metadata
import json
import logging
import math
import pathlib
from collections.abc import Sequence

import jax
import numpy as np
import pydantic
from jax.experimental import multihost_utils

from recjax.embeddings.kernels.interface import Kernel, Workload
from recjax.embeddings.kernels.trial import Measurement, run_trial, trial_workload
from recjax.errors import InputError
from recjax.user_cache import cache_folder

_FORMAT_VERSION = 1
_log = logging.getLogger(__name__)


def _record_path(kernels: Sequence[Kernel], workload: Workload, device: jax.Device) -> pathlib.Path:
    """Returns a file name that changes with anything that could change the outcome."""
    sources = sorted(pathlib.Path(__file__).parent.glob("*.py"))
    key = (
        [kernel.name for kernel in kernels],
        trial_workload(workload),
        device.device_kind,
        device.client.platform_version,
        [importlib.metadata.version(name) for name in ("jax", "jaxlib")],
        [source.read_bytes() for source in sources],
    )
    return cache_folder("kernels") / f"{hashlib.sha256(repr(key).encode()).hexdigest()[:32]}.json"


def _recall(path: pathlib.Path, kernels: Sequence[Kernel]) -> list[Measurement] | None:
    try:
        record = json.loads(path.read_bytes())
        measurements = pydantic.TypeAdapter(list[Measurement]).validate_python(
            record["measurements"]
        )
        is_whole = {each.kernel for each in measurements} == {kernel.name for kernel in kernels}
        if record["version"] == _FORMAT_VERSION and is_whole:
            return measurements
    except (OSError, ValueError, KeyError, TypeError):
        pass  # A missing, half-written or damaged record only costs a new trial.
    return None


def _remember(path: pathlib.Path, measurements: list[Measurement]) -> None:
    if any("RESOURCE_EXHAUSTED" in (each.failure or "") for each in measurements):
        return  # There may be room next time.
    if {each.kernel for each in measurements} == {e.kernel for e in measurements if e.failure}:
        return  # The run stops, and the next may be on a mended machine.
    record = {"version": _FORMAT_VERSION, "measurements": [*map(dataclasses.asdict, measurements)]}
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(record, indent=1))
    except OSError as error:
        _log.warning("The kernel trial will run again next time: %s", error)


def _measure(
    kernels: Sequence[Kernel], workload: Workload, device: jax.Device
) -> list[Measurement]:
    path = _record_path(kernels, workload, device)
    if measurements := _recall(path, kernels):
        _log.info("Reusing the kernel trial in %s; delete that file to run it again.", path)
        return measurements
    # A thread of its own is outside the caller's trace and mesh context.
    with concurrent.futures.ThreadPoolExecutor(1) as thread:
        measurements = thread.submit(run_trial, kernels, workload, device).result()
    _remember(path, measurements)
    return measurements


def choose_by_trial(
    kernels: Sequence[Kernel], workload: Workload, mesh: jax.sharding.Mesh
) -> Kernel:
    """Returns the fastest of `kernels` that is right on every host.

    Every host of the mesh must call it, and all get the same answer.

    Raises:
        InputError: None of them is right.
    """
    measurements = _measure(kernels, workload, mesh.local_devices[0])
    times, failures = np.zeros(len(kernels), np.float32), collections.defaultdict(list)
    for each in measurements:
        index = [kernel.name for kernel in kernels].index(each.kernel)
        if each.failure or each.lookup_ms is None or each.update_ms is None:
            times[index] = math.inf
            failures[index].append(f"on {each.ids} ids {each.failure}")
        else:
            times[index] += each.lookup_ms + each.update_ms
    if mesh.is_multi_process:  # A step is as slow as its slowest host.
        times = np.max(multihost_utils.process_allgather(times), axis=0)

    rejections = [
        f"The {kernels[index].name} kernel is rejected: "
        f"{'; '.join(failures[index]) or 'it failed on another host'}."
        for index in np.flatnonzero(np.isinf(times)).tolist()
    ]
    if len(rejections) == len(kernels):
        raise InputError(
            f"No kernel passes the trial on this {mesh.local_devices[0].device_kind}, for width "
            f"{workload.layout.dim}. {' '.join(rejections)} Check the device and its driver. To "
            "train all the same, name a kernel, as in --set embeddings.kernel=xla: that skips the "
            "trial."
        )
    for rejection in rejections:
        _log.warning("%s", rejection)
    chosen = kernels[int(times.argmin())]
    _log.info(
        "Using the %s kernel for width %d. Lookup and update, on uniform plus skewed ids: %s.",
        chosen.name,
        workload.layout.dim,
        ", ".join(f"{kernel.name} {ms:.3g} ms" for kernel, ms in zip(kernels, times, strict=True)),
    )
    return chosen
