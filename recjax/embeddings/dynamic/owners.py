"""Which host owns a key, and how its slots become the ids of a row-wise table."""

import dataclasses
from typing import Self

import jax
import numpy as np
from jax.sharding import Mesh

from recjax.errors import InputError
from recjax.sharding.mesh import ALL_AXES, MODEL


@dataclasses.dataclass(frozen=True)
class Owners:
    """The hosts along the `model` axis. Those along `data` are replicas, and repeat their work.

    An owner spreads its slots over its own shards in turn, so they fill evenly.

    Attributes:
        count: The hosts that share one copy of the tables.
        num_shards: The positions of the `model` axis on each.
        host: This host's place among all hosts.
        local_mesh: This host's devices.
    """

    count: int
    num_shards: int
    host: int
    local_mesh: Mesh

    @classmethod
    def of(cls, mesh: Mesh) -> Self:
        processes = [device.process_index for device in mesh.devices.flat]
        hosts, model_size = sorted(set(processes)), mesh.shape[MODEL]
        num_local = len(processes) // len(hosts)
        is_even = all(processes.count(host) == num_local for host in hosts)
        if not is_even or (num_local % model_size and model_size % num_local):
            raise InputError(
                "Hash and offloaded tables need as many devices on every host. model_parallel "
                f"must divide that number or be a multiple of it; it is {model_size}."
            )
        # The stand-ins for an absent slice may belong to no running process.
        host = hosts.index(jax.process_index()) if jax.process_index() in hosts else 0
        num_shards = min(num_local, model_size)
        local = mesh.devices.reshape(len(hosts), -1, num_shards)[host]
        return cls(model_size // num_shards, num_shards, host, Mesh(local, ALL_AXES))

    @property
    def index(self) -> int:
        """The owner that this host is, or is a replica of."""
        return self.host % self.count

    @property
    def group(self) -> range:
        """The hosts that hold one copy of the tables together with this one."""
        return range(self.host - self.index, self.host - self.index + self.count)

    def of_keys(self, keys: np.ndarray) -> np.ndarray:
        """Returns the owner of each `int64` key.

        The hash is part of the saved format: with as many owners as before, each reads one part.
        """
        bits = keys.view(np.uint64)
        bits = (bits ^ (bits >> 31)) * np.uint64(0xD6E8FEB86659FD93)
        return (((bits >> 32) * np.uint64(self.count)) >> 32).astype(np.intp)

    def owns(self, keys: np.ndarray) -> np.ndarray:
        return self.of_keys(keys) == self.index

    def ids(self, slots: np.ndarray) -> np.ndarray:
        """Returns the ids that reach this owner's slots."""
        if self.count == 1:
            return slots
        rows, shards = np.divmod(slots, self.num_shards)
        return (rows * self.count + self.index) * self.num_shards + shards
