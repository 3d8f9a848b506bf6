"""Compiles a run's train step with the real TPU compiler, on a machine without a TPU."""

import collections
import dataclasses
import importlib.util
import math
import os
import re
from typing import Any

import jax
from jax.experimental import topologies

from recjax.data import Loader, prepare
from recjax.errors import InputError
from recjax.pipeline.pipeline import example_batch
from recjax.pipeline.transfer import DeviceBatch, padded_size
from recjax.sharding.hardware import Hardware
from recjax.sharding.plan import Plan
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

# Without these, libtpu asks the cloud's metadata server for its settings.
OFFLINE_ENVIRONMENT = {
    "TPU_SKIP_MDS_QUERY": "1",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_ACCELERATOR_TYPE": "v5litepod-4",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
}

_COLLECTIVE = re.compile(
    r"= (?P<shapes>.*?) "
    r"(?P<kind>all-to-all|all-gather|all-reduce|reduce-scatter|collective-permute)"
    r"(?:-done)?\((?:.*chain_id=\"(?P<chain>\d+)\")?(?:.*op_name=\"(?P<scope>[^\"]*))?"
)
_SHAPE = re.compile(r"\b(?:bf|[fsu])(\d+)\[([\d,]*)\]")


@dataclasses.dataclass(frozen=True)
class Collective:
    """A collective of a compiled program, and the size of its result on one device.

    Attributes:
        is_exchange: Whether it serves the embeddings, as opposed to the dense model.
        is_repeated: Whether it runs once for each round of an exchange.
    """

    kind: str
    num_bytes: int
    is_exchange: bool
    is_repeated: bool


@dataclasses.dataclass(frozen=True)
class CompilerReport:
    """What the compiler says of one device.

    Attributes:
        hbm_bytes: Arguments, temporaries, and the results that reuse no argument.
        aliased_bytes: Arguments that are updated in place.
    """

    hbm_bytes: int
    temporary_bytes: int
    aliased_bytes: int
    collectives: tuple[Collective, ...]

    @property
    def exchange_bytes(self) -> int:
        return sum(each.num_bytes for each in self.collectives if each.is_exchange)

    def to_dict(self) -> dict[str, Any]:
        sizes = collections.defaultdict(list)
        for each in self.collectives:
            sizes[each.kind].append(each.num_bytes)
        return {
            "hbm_bytes_per_device": self.hbm_bytes,
            "temporary_bytes_per_device": self.temporary_bytes,
            "exchange_bytes_per_device": self.exchange_bytes,
            "collectives": {
                kind: {"count": len(all_), "bytes": sum(all_), "largest_bytes": max(all_)}
                for kind, all_ in sizes.items()
            },
        }


def slice_devices(hardware: Hardware) -> list[jax.Device]:
    """Returns stand-ins for the devices of a named TPU slice, which can be compiled for."""
    if hardware.topology is None:
        raise InputError(
            f"Only a TPU slice can be compiled for in its absence, not {hardware.name}."
        )
    if importlib.util.find_spec("libtpu") is None:
        raise InputError("Compiling for a TPU needs libtpu: install recjax with its tpu extra.")
    os.environ.update(OFFLINE_ENVIRONMENT)
    generation, _, shape = hardware.topology.partition(":")
    options: dict = {"chip_config_name": "megacore"} if generation == "v4" else {}
    if shape == "1x1":
        options["chips_per_host_bounds"] = (1, 1, 1)
    return list(topologies.get_topology_desc(hardware.topology, "tpu", **options).devices)


def trace_step(
    blueprint: Blueprint, plan: Plan, devices: list[jax.Device] | None = None
) -> jax.stages.Traced:
    """Traces the real train step of a config that states its sizes, allocating no table."""
    config = blueprint.config
    state = blueprint.create_state(devices, plan=plan, abstract=True)
    steps = CompiledSteps(state, config)
    data = prepare(config.data, "synthetic", "", seed=0, raw_keys=config.embeddings.raw_keys)
    with Loader(data.train, 1) as loader:
        example = example_batch(state.embed, steps.sampled(loader.batch(0), 0, 0))
    mesh = state.embed.mesh
    batch_size = padded_size(config.train.batch_size, mesh, config.train.microbatches)
    return steps.trace_train(DeviceBatch.abstract(example, batch_size, mesh))


def compile_step(
    blueprint: Blueprint, plan: Plan, devices: list[jax.Device] | None = None
) -> jax.stages.Compiled:
    """Compiles the real train step for `devices`, by default those of the plan's TPU slice."""
    lowered = trace_step(blueprint, plan, devices or slice_devices(plan.hardware)).lower()
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        cause = str(error).splitlines()[0]
        raise InputError(
            f"The compiler refuses the step for {plan.hardware.name}: {cause}"
        ) from error


def find_collectives(hlo: str) -> tuple[Collective, ...]:
    """Returns the collectives in the text of a compiled program, each once."""
    found = {}
    for match in _COLLECTIVE.finditer(hlo):
        num_bytes = sum(
            int(bits) // 8 * math.prod(int(size) for size in sizes.split(",") if size)
            for bits, sizes in _SHAPE.findall(match["shapes"])
        )
        scopes = (match["scope"] or "").split("/")
        each = Collective(match["kind"], num_bytes, "exchange" in scopes, "while" in scopes)
        # One that overlaps other work is listed again in each fusion that it runs through.
        found[match["chain"] or match.start(), each] = each
    return tuple(found.values())


def report(compiled: jax.stages.Compiled) -> CompilerReport:
    """Reads the memory and the collectives off a compiled program."""
    memory = compiled.memory_analysis()
    assert memory is not None
    in_and_out = memory.argument_size_in_bytes + memory.output_size_in_bytes
    return CompilerReport(
        hbm_bytes=in_and_out - memory.alias_size_in_bytes + memory.temp_size_in_bytes,
        temporary_bytes=memory.temp_size_in_bytes,
        aliased_bytes=memory.alias_size_in_bytes,
        collectives=find_collectives(compiled.as_text() or ""),
    )
