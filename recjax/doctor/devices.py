"""Checks the devices: that they are the right ones, reach each other, and compute rightly."""

import dataclasses
import glob
import logging
import re
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.sharding import PartitionSpec

from recjax.config.loading import config_from_dict
from recjax.config.run import RunConfig
from recjax.display import format_bytes
from recjax.embeddings import native
from recjax.embeddings.kernels.selection import candidates, load_kernel, select_kernel
from recjax.embeddings.kernels.trial import run_trial
from recjax.errors import InputError, TransientError
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import BY_DEVICE, MODEL, batch_sharding, create_mesh
from recjax.training.sizing.bench import bench
from recjax.training.state import Blueprint

_DEVICE_FILES = {
    "/dev/accel[0-9]*": ("a TPU", "tpu"),
    "/dev/vfio/[0-9]*": ("a TPU", "tpu"),
    "/dev/nvidia[0-9]*": ("an NVIDIA GPU", "cuda"),
}
_MAX_ROWS, _MAX_BATCH_SIZE = 4096, 256
_log = logging.getLogger(__name__)


def small_config(kernel: str = "auto") -> RunConfig:
    """Returns a DLRM that compiles in seconds, with tables that are split over all devices."""
    return config_from_dict(
        {
            "data": {
                "dense": [{"count": 2}],
                "categorical": [{"count": 2, "vocabulary_size": _MAX_ROWS, "bag_size": 2}],
            },
            "embeddings": {"dim": 16, "kernel": kernel},
            "model": {"bottom": [16], "top": [1]},
            "optimizer": {"kind": "adagrad"},
            "sharding": {"strategy": "uniform"},
            "train": {"batch_size": 8 * jax.device_count()},
        }
    )


def check_devices() -> str:
    """Describes the devices, and refuses a CPU that JAX took for want of a plugin."""
    hardware = Hardware.of(create_mesh())
    if hardware.platform == "cpu" and not jax.config.jax_platforms:
        for pattern, (accelerator, extra) in _DEVICE_FILES.items():
            if files := glob.glob(pattern):
                raise InputError(
                    f"This machine seems to have {accelerator} ({min(files)}), but JAX would train "
                    f"on the CPU. Install recjax with its {extra} extra, or give --platform=cpu."
                )
    memory = f" with {format_bytes(hardware.hbm_bytes)} each" if hardware.hbm_bytes else ""
    return f"{hardware.name}{memory}, on {jax.process_count()} host(s)"


def check_collectives() -> str:
    """Sends a number from every device to every other, and sums them. Call it on every host."""
    mesh = create_mesh()
    sent = np.arange(mesh.size**2, dtype=np.int32).reshape(mesh.size, mesh.size)

    def exchange(row: jax.Array) -> tuple[jax.Array, jax.Array]:
        return jax.lax.all_to_all(row, MODEL, 1, 1, tiled=True), jax.lax.psum(row, mesh.axis_names)

    results = jax.jit(
        jax.shard_map(
            exchange, mesh=mesh, in_specs=BY_DEVICE, out_specs=(BY_DEVICE, PartitionSpec())
        )
    )(jax.make_array_from_callback(sent.shape, batch_sharding(mesh), lambda index: sent[index]))
    expected = sent.T, sent.sum(axis=0, keepdims=True, dtype=np.int32)
    for name, result, right in zip(("all_to_all", "psum"), results, expected, strict=True):
        for shard in result.addressable_shards:
            if not np.array_equal(shard.data, right[shard.index]):
                raise InputError(
                    f"{name} gave {shard.device} wrong numbers. Do not train on these devices; "
                    "try another machine or slice, or another version of JAX."
                )
    return f"all_to_all and psum over {mesh.size} device(s) equal NumPy"


def check_kernels(config: RunConfig) -> str:
    """Holds the trial on this host, for each width and optimizer of `config`, on small tables."""
    columns = config.data.schema(raw_keys=config.embeddings.raw_keys).sparse
    # Any size will do for a vocabulary that only the data can tell.
    features = tuple(
        column.feature(None if column.encoding == "raw" else column.vocabulary_size or _MAX_ROWS)
        for column in columns
    )
    blueprint = Blueprint(config, features, config.data.num_dense)
    embed = blueprint.create_state(kernel=load_kernel("xla"), abstract=True).embed
    if embed.dynamic_tables:
        native.load()
    device, asked = embed.mesh.local_devices[0], config.embeddings.kernel
    workloads = {(s.workload.layout, s.workload.rule): s.workload for s in embed.stacks}
    passed: dict[str, None] = {}
    for workload in workloads.values():
        kernels = (
            candidates(workload, device)
            if asked == "auto"
            else [select_kernel(asked, workload, embed.mesh)]
        )
        small = dataclasses.replace(
            workload,
            num_rows=min(workload.num_rows, _MAX_ROWS),
            batch_size=min(workload.batch_size, _MAX_BATCH_SIZE),
        )
        failures: dict[str, str | None] = {kernel.name: None for kernel in kernels}
        for each in run_trial(kernels, small, device, repeats=1):
            failures[each.kernel] = failures[each.kernel] or each.failure
        right = [name for name, failure in failures.items() if not failure]
        # On a CPU, `auto` takes the last kernel without a trial.
        used = right if right and device.platform != "cpu" else [kernels[-1].name]
        _judge(failures, used, f"at width {workload.layout.dim}")
        passed |= dict.fromkeys(right)
    widths = sorted({layout.dim for layout, _ in workloads})
    return f"{' and '.join(passed)}: equal to NumPy at width {', '.join(map(str, widths))}"


def check_step(kernel: str) -> str:
    """Compiles and runs a small model's whole step on all devices. Call it on every host."""
    report = bench(small_config(kernel), repeats=1)
    trial = [row for stack in report["stacks"] for row in stack["kernels"]]
    rejected = {row["kernel"] for row in trial if row["failure"]}
    failures = {step["kernel"]: step["failure"] for step in report["steps"]}
    # `auto` may choose any kernel that passed its trial.
    used = [name for name in failures if name not in rejected] or list(failures)
    _judge(failures, used, "in a train step")
    return f"a small DLRM trains with {' and '.join(used)}"


def _judge(failures: Mapping[str, str | None], used: Sequence[str], where: str) -> None:
    """Raises an error if a kernel that training may use has failed, and warns of the others."""
    found = " ".join(
        f"The {name} kernel fails {where}: {failure}."
        for name, failure in failures.items()
        if failure
    )
    if not any(failures[name] for name in used):
        if found:
            _log.warning("%s Training will use %s.", found, " or ".join(used))
        return
    if may_pass(found):
        raise TransientError(f"{found} End other processes that use the device, and try again.")
    if failures.get("xla"):
        raise InputError(f"{found} Try another version of JAX, or another machine.")
    raise InputError(f"{found} Train with --set embeddings.kernel=xla.")


def may_pass(failure: str) -> bool:
    """Whether an error of XLA's is about the state of a device or the network, not the program."""
    # The TPU compiler says RESOURCE_EXHAUSTED too, of a kernel that will never fit its own memory.
    is_busy = re.search("RESOURCE_EXHAUSTED|UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED|Gloo", failure)
    return bool(is_busy) and not re.search("[sv]mem", failure, re.IGNORECASE)
