"""What each of the two hosts in test_hosts.py runs."""

import pathlib
import sys

import jax
import numpy as np
from absl import flags
from jax.experimental import multihost_utils

from recjax.cli import flags as common
from recjax.embeddings.dynamic import saving
from recjax.embeddings.dynamic.all_to_all import HostAllToAll
from tests.embeddings.dynamic import harness


def main(folder):
    host = jax.process_index()

    def keep(name, arrays):
        np.savez(folder / f"{name}-{host}.npz", **arrays)

    offloaded = harness.Run(4, cache_fraction=0.1)
    keep("offloaded", offloaded.train_both_ways())
    records = offloaded.embed.dynamic.pool_of["items"].vocabularies["items"].records()
    keep("owned", {"keys": records["key"]})
    saving.snapshot(offloaded.embed).write(folder / "from-two")

    replicas = harness.Run(4, kind="hash", vocabulary_size=100, model_parallel=2)
    keep("replicas", replicas.train_both_ways())
    saving.snapshot(replicas.embed).write(folder / "from-one")
    multihost_utils.sync_global_devices("saved")

    for name, settings in ("from-one", {"kind": "hash"}), ("from-two", {"cache_fraction": 0.1}):
        run = harness.Run(4, **settings)
        saving.restore(folder / name, run.embed, run.row_optimizer)
        keep(name, run.values(["items", "users"]))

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
