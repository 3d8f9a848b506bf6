"""What each of the two hosts in test_hosts.py runs."""

import errno
import os
import pathlib
import sys

import jax
import numpy as np
import pytest
from absl import flags
from flax import nnx
from jax.experimental import multihost_utils

import recjax
from recjax.cli import flags as common
from recjax.embeddings.dynamic import saving
from recjax.embeddings.dynamic.all_to_all import HostAllToAll
from recjax.storage import Path
from tests.checkpoints.loops import intercepted
from tests.embeddings.dynamic import harness


def fail_on_the_second_host(run, path):
    """Both hosts hear of each failure, nothing is committed, and then a save works."""

    def fail(index, operation, arguments):
        if jax.process_index() == 1 and operation.__name__ == "writer":
            raise OSError(number, os.strerror(number))

    objects = run.embed, run.row_optimizer, nnx.Linear(2, 2, rngs=nnx.Rngs(0))
    for number, kind in (errno.EIO, recjax.TransientError), (errno.ENOSPC, recjax.InputError):
        message = f"Cannot save step 0 in {path}.*{os.strerror(number)}"
        with intercepted(fail), pytest.raises(kind, match=message):
            recjax.save_checkpoint(path, *objects)
        assert not (path / "0").exists()
    recjax.save_checkpoint(path, *objects)
    run.embed.write_rows("items", np.zeros((3, harness.DIM)), [0, 1, 2])
    recjax.restore_checkpoint(path, *objects)


def main(folder):
    host = jax.process_index()

    def keep(name, arrays):
        np.savez(folder / f"{name}-{host}.npz", **arrays)

    offloaded = harness.Run(4, cache_fraction=0.1)
    keep("offloaded", offloaded.train_both_ways())
    records = offloaded.embed.dynamic.pool_of["items"].vocabularies["items"].records()
    keep("owned", {"keys": records["key"]})
    saving.snapshot(offloaded.embed).write(Path(folder) / "from-two")

    replicas = harness.Run(4, kind="hash", vocabulary_size=100, model_parallel=2)
    keep("replicas", replicas.train_both_ways())
    saving.snapshot(replicas.embed).write(Path(folder) / "from-one")
    multihost_utils.sync_global_devices("saved")

    for name, settings in ("from-one", {"kind": "hash"}), ("from-two", {"cache_fraction": 0.1}):
        run = harness.Run(4, **settings)
        run.restore(folder / name)
        keep(name, run.values(["items", "users"]))

    fail_on_the_second_host(run, folder / "checkpoints")
    keep("checkpoint", run.values(["items", "users"]))

    # Only one of the four messages overflows the buffers.
    sizes = np.array([[0, 5000], [3, 1]])
    messages = [[np.full(size, host, np.int32)] for size in sizes[host]]
    received = HostAllToAll(run.embed.mesh).send(messages)()
    assert [words.tolist() for (words,) in received] == [[h] * sizes[h, host] for h in (0, 1)]


if __name__ == "__main__":
    # With a warm compilation cache, CPU hosts can hang in their first collective.
    jax.config.update("jax_enable_compilation_cache", False)
    values = flags.FlagValues()
    common.define_device_flags(values)
    common.define_host_flags(values)
    common.parse(values, sys.argv[2:], __doc__)
    common.start_devices(values)
    main(pathlib.Path(sys.argv[1]))
