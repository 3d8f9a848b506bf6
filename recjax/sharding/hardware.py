"""What the planner needs to know of the devices, be they present or only named."""

import dataclasses
import math
import os
import re
from collections.abc import Iterator
from typing import Self

import jax

from recjax.errors import InputError

GIB = 2**30


@dataclasses.dataclass(frozen=True)
class _Generation:
    """A TPU generation. A slice's name counts `units_per_chip` for each chip."""

    usable_gib_per_device: float
    units_per_chip: int
    devices_per_chip: int
    topologies: str


_SQUARES = "1x1 2x2 2x4 4x4 4x8 8x8 8x16 16x16"
_CUBES = "2x2x1 2x2x2 2x2x4 2x4x4 4x4x4 4x4x8 4x8x8 8x8x8 8x8x16 8x16x16"
# The memory is what the compiler lets a program use. A v4 chip's two cores act as one device.
_GENERATIONS = {
    "v3": _Generation(15.48, 2, 2, "2x2 4x4 4x8 8x8 8x16 16x16 16x32 32x32"),
    "v4": _Generation(30.5, 2, 1, _CUBES),
    "v5e": _Generation(15.75, 1, 1, _SQUARES),
    "v5p": _Generation(95.73, 2, 1, _CUBES),
    "v6e": _Generation(31.24, 1, 1, _SQUARES),
    "tpu7x": _Generation(94.74, 2, 2, _CUBES),
}


@dataclasses.dataclass(frozen=True)
class Hardware:
    """A number of equal devices.

    Attributes:
        name: Such as `v5e-256` or `gpu-8x80GiB`.
        platform: `cpu`, `gpu`, `tpu`, or the name of a PJRT plugin.
        hbm_bytes: The usable memory of one device, or `None` if it is unknown.
        topology: For a named TPU slice, the name that the compiler knows it by.
    """

    name: str
    platform: str
    num_devices: int
    hbm_bytes: int | None
    topology: str | None = None

    @classmethod
    def of(cls, mesh: jax.sharding.Mesh) -> Self:
        """Describes the devices of `mesh`. CPU devices share their host's memory equally."""
        device = mesh.local_devices[0]
        hbm_bytes: int | None
        if device.platform == "cpu":
            hbm_bytes = host_memory_bytes() // len(mesh.local_devices)
        else:
            hbm_bytes = (device.memory_stats() or {}).get("bytes_limit")
        return cls(f"{mesh.size} x {device.device_kind}", device.platform, mesh.size, hbm_bytes)

    @staticmethod
    def named(target: str) -> "Hardware":
        """Describes a TPU slice such as `v5e-256`, or GPUs such as `gpu-8` or `gpu-8x40GiB`.

        A GPU has 80 GiB unless stated, of which JAX takes three quarters by default.
        """
        name = target.lower().replace("v5litepod", "v5e")
        if match := re.fullmatch(r"gpu-([1-9]\d*)(?:x([1-9]\d*)gi?b)?", name):
            return _gpus(int(match[1]), int(match[2] or 80))
        generation = name.partition("-")[0]
        if generation not in _GENERATIONS:
            raise InputError(
                f"Unknown target {target!r}. Name a TPU slice such as v5e-256 (generations: "
                f"{', '.join(_GENERATIONS)}) or GPUs such as gpu-8x80GiB."
            )
        slices = {hardware.name: hardware for hardware in _slices(generation)}
        if name not in slices:
            raise InputError(f"Unknown slice {target!r}. Choose from {', '.join(slices)}.")
        return slices[name]

    @property
    def is_present(self) -> bool:
        """Whether `of` described it, as opposed to `named`."""
        return " x " in self.name

    def larger(self) -> Iterator["Hardware"]:
        """Yields the larger sets of the same accelerator, smallest first; none for CPUs."""
        generation = self.name.partition("-")[0]
        if generation in _GENERATIONS:
            yield from (s for s in _slices(generation) if s.num_devices > self.num_devices)
        elif self.platform != "cpu":
            for power in range(self.num_devices.bit_length(), 11):
                name = re.sub(r"\d+", str(2**power), self.name, count=1)
                yield dataclasses.replace(self, name=name, num_devices=2**power)


def host_memory_bytes() -> int:
    """Returns the physical memory of this machine."""
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _gpus(count: int, gib: int) -> Hardware:
    return Hardware(f"gpu-{count}x{gib}GiB", "gpu", count, gib * GIB * 3 // 4)


def _slices(name: str) -> Iterator[Hardware]:
    generation = _GENERATIONS[name]
    for topology in generation.topologies.split():
        chips = math.prod(map(int, topology.split("x")))
        yield Hardware(
            f"{name}-{chips * generation.units_per_chip}",
            "tpu",
            chips * generation.devices_per_chip,
            int(generation.usable_gib_per_device * GIB),
            f"{name}:{topology}",
        )
