"""Runs `pallas_gpu` in JAX's interpreters, and looks for races.

No interpreter runs PTX, so the three operations of `gpu_mosaic` that are written in it have
stand-ins here, which look at the same indices. Only the tests on a GPU run the real ones.

The programs of one launch never wait for each other. So it is a race when a row that one sample or
chunk writes is read or written by another in the same launch.
"""

import collections
import dataclasses
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import mosaic_gpu as plgpu

from recjax.embeddings.kernels import gpu_mosaic, pallas_gpu

needs_mosaic = pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="needs JAX 0.11.2")


def _by_runs(array, rows, columns, wanted, run):
    """Returns the indices of the elements that the instructions touch, past the end if masked."""
    elements = jnp.arange(rows.shape[1] if array.shape[1] > 1 else 1)
    first = elements // run * run
    rows = jnp.where(wanted, rows, array.shape[0])
    return rows[:, first], columns[:, first] + (elements % run)[None]


def _gather(array, rows, columns, wanted, *, run):
    values = array[...].at[_by_runs(array, rows, columns, wanted, run)].get(mode="clip")
    return jnp.where(wanted, values, 0)


def _scatter(array, rows, columns, wanted, values, *, run):
    rows, columns = _by_runs(array, rows, columns, wanted, run)
    array[...] = array[...].at[rows, columns].set(values[:, : rows.shape[1]], mode="drop")


def _sum_threads(values, *, count):
    groups = values.reshape(len(values) // count, -1)
    return jnp.broadcast_to(groups.sum(1, keepdims=True), groups.shape).reshape(values.shape)


def mosaic_tile(dim):
    return gpu_mosaic.MosaicTile(dim, interpret=plgpu.InterpretGPUParams())


def triton_tile(dim):
    if not pallas_gpu.TRITON_KERNEL:
        pytest.skip("this JAX has no Triton back end")
    return pallas_gpu.TritonTile(dim, interpret=True)


class Watch:
    """Notes who touches each row that a launch may write.

    Args:
        axes: The mesh axes of the `shard_map` that the kernels run in, if any.
    """

    def __init__(self, axes=()):
        self.writers, self.users = collections.defaultdict(set), collections.defaultdict(set)
        self.axes = axes

    def kernel(self, make_tile, **options):
        """Returns the back end, watched and ready for any device."""
        options = {"chunk_size": 16, "in_flight": 1} | options
        kernel = pallas_gpu.make_kernel(lambda dim: _WatchedTile(make_tile(dim), self), **options)
        return dataclasses.replace(kernel, objection=lambda *_: None)

    def races(self):
        jax.effects_barrier()
        assert self.writers, "no kernel was watched"
        return [place for place in self.writers if len(self.users[place]) > 1]


class _WatchedTile:
    def __init__(self, tile, watch):
        self._tile, self._watch = tile, watch

    def __getattr__(self, name):
        return getattr(self._tile, name)

    def launch(self, body, **arguments):
        def watched(program, inputs, arrays, outputs):
            self._workers = program * self.num_rows + self.row_numbers()
            self._device = jax.lax.axis_index(self._watch.axes) if self._watch.axes else 0
            self._written = {id(array): object() for array in (*arrays, *outputs)}
            body(program, inputs, arrays, outputs)

        stand_ins = {"gather": _gather, "scatter": _scatter, "sum_threads": _sum_threads}
        with mock.patch.multiple(gpu_mosaic, **stand_ins):
            return self._tile.launch(watched, **arguments)

    def load(self, array, rows, wanted):
        self._note(array, rows, wanted, self._watch.users)
        return self._tile.load(array, rows, wanted)

    def store(self, array, rows, wanted, values):
        self._note(array, rows, wanted, self._watch.users, self._watch.writers)
        self._tile.store(array, rows, wanted, values)

    def _note(self, array, rows, wanted, *logs):
        where = self._written.get(id(array))

        def note(device, workers, rows, wanted):
            for worker, row in np.stack([workers, rows], axis=-1)[np.asarray(wanted)].tolist():
                assert 0 <= row < array.shape[0]
                for log in logs:
                    log[where, int(device), row].add(worker)

        if where:
            jax.debug.callback(note, self._device, self._workers, rows, wanted)
