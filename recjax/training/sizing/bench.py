"""Checks and times every kernel that can run a config here, alone and in the whole step."""

import dataclasses
import gc
import itertools
import time
from typing import Any

import jax

from recjax.config.run import RunConfig
from recjax.data import Batch, Loader, prepare
from recjax.embeddings.kernels.interface import Kernel
from recjax.embeddings.kernels.selection import candidates, load_kernel, select_kernel
from recjax.embeddings.kernels.trial import describe_failure, run_trial, trial_workload
from recjax.embeddings.stacked import StackedTables
from recjax.errors import InputError
from recjax.pipeline.transfer import host_rows
from recjax.storage import Path
from recjax.training.sizing.fit import require_fit
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

FORMAT_VERSION = 1
_NUM_BATCHES = 4


def bench(config: RunConfig, *, repeats: int = 10, profile: str | None = None) -> dict[str, Any]:
    """Measures on synthetic ids, and returns what `recjax bench --json` prints.

    Call it on every host. Unless `embeddings.kernel` is `auto`, only that kernel is measured.

    Args:
        repeats: The number of timed calls of each kernel, and of timed steps.
        profile: A folder that gets an XProf trace of each kernel's steps, under its name.
    """
    blueprint = Blueprint.stated(config)
    embed = blueprint.create_state(kernel=load_kernel("xla"), abstract=True).embed
    require_fit(blueprint, embed.plan.hardware)
    device, asked = embed.mesh.local_devices[0], config.embeddings.kernel
    by_stack = [
        candidates(stack.workload, device)
        if asked == "auto"
        else [select_kernel(asked, stack.workload, embed.mesh)]
        for stack in embed.stacks
    ]
    if profile:
        Path(profile).mkdir()
    batches = _synthetic_batches(config, embed.mesh)
    return {
        "version": FORMAT_VERSION,
        "device_kind": device.device_kind,
        "devices": embed.mesh.size,
        "jax": jax.__version__,
        "batch_size": config.train.batch_size,
        "dynamic_tables": sorted(embed.dynamic_tables),
        "stacks": [
            _bench_stack(stack, kernels, device, repeats)
            for stack, kernels in zip(embed.stacks, by_stack, strict=True)
        ],
        "steps": [
            _bench_step(blueprint, kernel, batches, repeats, profile)
            for kernel in by_stack[0]
            if all(kernel in kernels for kernels in by_stack)
        ],
    }


def _synthetic_batches(config: RunConfig, mesh: jax.sharding.Mesh) -> list[Batch]:
    """Returns this host's rows of the few batches that the timed steps go through in turn."""
    raw_keys, batch_size = config.embeddings.raw_keys, config.train.batch_size
    data = prepare(config.data, "synthetic", "", seed=config.seed, raw_keys=raw_keys)
    rows = host_rows(batch_size, mesh, config.train.microbatches)
    with Loader(data.train, batch_size, seed=config.seed) as loader:
        return list(loader.batches(0, _NUM_BATCHES, *rows))


def _bench_stack(
    stack: StackedTables, kernels: list[Kernel], device: jax.Device, repeats: int
) -> dict[str, Any]:
    workload = stack.workload
    measurements = run_trial(kernels, workload, device, repeats=repeats)
    return {
        "embedding_dim": workload.layout.dim,
        "optimizer": type(workload.rule).__name__,
        "rows": workload.num_rows,
        "measured_rows": trial_workload(workload).num_rows,
        "num_ids": workload.batch_size * sum(workload.bag_sizes),
        "kernels": [dataclasses.asdict(each) for each in measurements],
    }


def _bench_step(
    blueprint: Blueprint, kernel: Kernel, batches: list[Batch], repeats: int, profile: str | None
) -> dict[str, Any]:
    result = {"kernel": kernel.name, "failure": None, "step_ms": None, "samples_per_second": None}
    gc.collect()  # Frees the tables of the kernel before.
    try:
        seconds = _time_step(blueprint, kernel, batches, repeats, profile)
    except InputError:
        raise
    except Exception as error:  # One kernel that does not compile must not hide the others.
        return result | {"failure": describe_failure(error)}
    batch_size = blueprint.config.train.batch_size
    return result | {"step_ms": 1e3 * seconds, "samples_per_second": batch_size / seconds}


def _time_step(
    blueprint: Blueprint, kernel: Kernel, batches: list[Batch], repeats: int, profile: str | None
) -> float:
    """Returns the mean seconds of a step on full-size tables, with its batch's transfer."""
    state = blueprint.create_state(kernel=kernel)
    steps = CompiledSteps(state, blueprint.config)
    stream = itertools.cycle([steps.sampled(batch, step) for step, batch in enumerate(batches)])
    with steps.pipeline() as pipeline:

        def take_steps(count: int) -> float:
            start = time.perf_counter()
            jax.block_until_ready([pipeline.progress(stream) for _ in range(count)])
            return (time.perf_counter() - start) / count

        # Hash and offloaded tables first have to meet the keys, and then to meet them again.
        take_steps(2 * len(batches) if state.embed.dynamic else 2)
        plan = None
        while plan is not state.embed.plan:  # A pool that grows has the step compiled again.
            plan, seconds = state.embed.plan, take_steps(repeats)
        if profile:
            with jax.profiler.trace(Path(profile) / kernel.name):
                take_steps(3)
    return seconds
