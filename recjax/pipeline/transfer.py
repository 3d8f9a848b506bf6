"""Moves a batch from the hosts to the devices."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh

from recjax.data import Batch
from recjax.sharding.mesh import batch_sharding, replicated_sharding


def padded_size(batch_size: int, mesh: Mesh, microbatches: int = 1) -> int:
    """Returns the least size from `batch_size` on that all devices and microbatches share."""
    multiple = mesh.size * microbatches
    return -(-batch_size // multiple) * multiple


def host_rows(batch_size: int, mesh: Mesh, microbatches: int = 1) -> tuple[int, int]:
    """Returns where this host's rows start and stop in the padded global batch."""
    per_device = padded_size(batch_size, mesh, microbatches) // mesh.size
    first = list(mesh.devices.flat).index(mesh.local_devices[0])
    return first * per_device, (first + len(mesh.local_devices)) * per_device


def put_everywhere(arrays: Any, mesh: Mesh) -> Any:
    """Copies arrays that are the same on every host to all devices."""
    sharding = replicated_sharding(mesh)
    return jax.tree.map(lambda x: jax.make_array_from_process_local_data(sharding, x), arrays)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class DeviceBatch:
    """A batch as one `int32[batch, words]` array, since a transfer costs more than its bytes do.

    A batch's `int64` groups arrive as `int32[batch, 2]`.
    """

    words: jax.Array
    shared: dict[str, jax.Array]
    structure: Any = dataclasses.field(metadata={"static": True})
    leaves: tuple[tuple[tuple[int, ...], np.dtype], ...] = dataclasses.field(
        metadata={"static": True}
    )

    @classmethod
    def put(cls, batch: Batch, mesh: Mesh) -> Self:
        """Copies this host's `host_rows` of a batch to its devices."""
        words, *form = _pack(batch)
        sharding, shared = batch_sharding(mesh), put_everywhere(batch.shared, mesh)
        if sharding.is_fully_addressable:
            return cls(jax.device_put(words, sharding), shared, *form)
        return cls(jax.make_array_from_process_local_data(sharding, words), shared, *form)

    @classmethod
    def put_group(cls, batches: Sequence[Batch], size: int, mesh: Mesh) -> Self:
        """Copies up to `size` batches to a mesh of one device, as `int32[size, batch, words]`."""
        num_words = sum(math.prod(leaf.shape[1:]) for leaf in jax.tree.leaves(_rows(batches[0])))
        words = np.zeros((size, len(batches[0].mask), num_words), np.int32)
        for batch, out in zip(batches, words, strict=False):
            _, *form = _pack(batch, out)
        shared = [batches[index % len(batches)].shared for index in range(size)]
        stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *shared)
        words_and_shared = jax.device_put((words, stacked), replicated_sharding(mesh))
        return cls(*words_and_shared, *form)

    @classmethod
    def abstract(cls, example: Batch, batch_size: int, mesh: Mesh) -> Self:
        """Describes a global batch of `batch_size` samples like those of `example`."""
        words, *form = _pack(example)
        shape = batch_size, words.shape[1]
        described: Any = jax.ShapeDtypeStruct(shape, words.dtype, sharding=batch_sharding(mesh))
        shared = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=replicated_sharding(mesh)),
            example.shared,
        )
        return cls(described, shared, *form)

    def unpack(self) -> Batch:
        """Returns the global batch; call it inside `jit`."""
        bounds = itertools.accumulate((math.prod(shape) for shape, _ in self.leaves), initial=0)
        arrays = []
        for (start, stop), (shape, dtype) in zip(
            itertools.pairwise(bounds), self.leaves, strict=True
        ):
            words = self.words[:, start:stop].reshape(len(self.words), *shape)
            is_float = dtype == np.float32
            arrays.append(words.view(jnp.float32) if is_float else words.astype(dtype))
        return dataclasses.replace(jax.tree.unflatten(self.structure, arrays), shared=self.shared)


def _rows(batch: Batch) -> Batch:
    """Returns the arrays that have a row for each sample."""
    if batch.groups is None and not batch.shared:
        return batch
    groups = batch.groups
    if groups is not None:
        groups = np.ascontiguousarray(groups, np.int64).view(np.int32).reshape(-1, 2)
    return dataclasses.replace(batch, groups=groups, shared={})


def _pack(batch: Batch, out: np.ndarray | None = None) -> tuple[Any, ...]:
    leaves, structure = jax.tree.flatten(_rows(batch))
    columns = [leaf.view(np.int32) if leaf.dtype == np.float32 else leaf for leaf in leaves]
    matrices = [each.reshape(len(each), -1) for each in columns]
    if out is None:
        out = np.empty((len(matrices[0]), sum(each.shape[1] for each in matrices)), np.int32)
    # Safe casting refuses int64 keys that no key map has turned into ids.
    words = np.concatenate(matrices, axis=1, out=out, casting="safe")
    return words, structure, tuple((leaf.shape[1:], leaf.dtype) for leaf in leaves)
