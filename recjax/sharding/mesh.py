"""The two-axis device mesh.

The batch is split over both axes. Tables are split along `model` and replicated along `data`.
"""

from collections.abc import Sequence

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from recjax.errors import InputError

DATA = "data"
MODEL = "model"
ALL_AXES = (DATA, MODEL)
BY_DEVICE = PartitionSpec(ALL_AXES)


def mesh_shape(num_devices: int, model_parallel: int | None) -> tuple[int, int]:
    """Returns the sizes of the `data` and `model` axes."""
    model_size = num_devices if model_parallel is None else model_parallel
    if model_size < 1 or num_devices % model_size:
        divisors = ", ".join(str(n) for n in range(1, num_devices + 1) if num_devices % n == 0)
        raise InputError(
            f"model_parallel is {model_size}, which does not divide the {num_devices} device(s). "
            f"Choose from {divisors}."
        )
    return num_devices // model_size, model_size


def create_mesh(
    devices: Sequence[jax.Device] | None = None, *, model_parallel: int | None = None
) -> Mesh:
    """Arranges devices, by default all of every host, as a `data` x `model` mesh.

    Args:
        devices: The devices to use.
        model_parallel: The size of the `model` axis; by default all devices.
    """
    given = np.array(jax.devices() if devices is None else devices, object).ravel().tolist()
    if not given or not all(isinstance(device, jax.Device) for device in given):
        raise InputError(f"Give a list of devices, such as jax.devices()[:2], not {devices!r}.")
    # In this order, each host's devices hold one consecutive stretch of the batch.
    ordered = sorted(given, key=lambda device: (device.process_index, device.id))
    return Mesh(np.array(ordered).reshape(mesh_shape(len(ordered), model_parallel)), ALL_AXES)


def batch_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that splits a batch's first axis over a collection's `mesh`."""
    return NamedSharding(mesh, BY_DEVICE)


def replicated_sharding(mesh: Mesh) -> NamedSharding:
    """Returns the sharding that puts a whole array on every device."""
    return NamedSharding(mesh, PartitionSpec())
