"""Times lookup + update in float32, in bfloat16, and with the native library of an earlier release.

    git worktree add ../release-1 10fbdda
    cmake -S ../release-1 -B ../release-1/build -DCMAKE_BUILD_TYPE=Release
    cmake --build ../release-1/build
    python benchmarks/lookup_and_update.py --earlier=../release-1/build/librecjax.native.so

It takes about 6 GB. The sides take turns on the same batches, and each figure is the median over
the turns. First the two libraries must give the same bits.
"""

import argparse
import ctypes
import gc
import itertools
import statistics
import time
from unittest import mock

import jax
import numpy as np
from recjax_side import BATCH_SIZES, RecjaxSide, make_batches, make_gradients, time_turn

from recjax import load_config

TURN_SECONDS = 0.4


def calling(library):
    """Returns a context in which the `cpu` kernel is traced as calls of `library`."""
    loaded, ffi_call = ctypes.CDLL(library), jax.ffi.ffi_call
    for name in "recjax_fill", "recjax_lookup", "recjax_update":
        handler = jax.ffi.pycapsule(getattr(loaded, name))
        jax.ffi.register_ffi_target(f"earlier_{name}", handler, platform="cpu")
    return mock.patch.object(
        jax.ffi, "ffi_call", lambda name, *args, **kw: ffi_call(f"earlier_{name}", *args, **kw)
    )


def compare(flags, optimizer):
    def config_of(dtype):
        settings = [f"train.batch_size={BATCH_SIZES[flags.config]}", f"embeddings.dtype={dtype}"]
        settings += [f"optimizer.kind={optimizer}", "schedule.warmup_steps=0"]
        return load_config(flags.config, [*settings, "embeddings.kernel=cpu"])

    config = config_of("float32")
    batches, grads = make_batches(config), make_gradients(config)

    def start(dtype):
        side = RecjaxSide(config_of(dtype), batches, grads)
        return side, np.stack([side.lookup_and_update(index) for index in (0, 1, 0)])

    sides = {}
    sides["float32"], activations = start("float32")
    sides["bfloat16"], _ = start("bfloat16")
    if flags.earlier:
        with calling(flags.earlier):
            sides["earlier"], expected = start("float32")
        if activations.tobytes() != expected.tobytes():
            raise SystemExit("The libraries give different bits.")

    indices = itertools.cycle(range(len(batches)))
    count = max(
        1, round(TURN_SECONDS / time_turn(sides["float32"], "lookup_and_update", indices, 2))
    )
    turns = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(flags.turns), sides.items()):
        began = time.process_time()
        seconds = time_turn(side, "lookup_and_update", indices, count)
        turns[name].append((time.process_time() - began) / count if flags.cpu_time else seconds)
    ms = {name: 1e3 * statistics.median(seconds) for name, seconds in turns.items()}
    print(f"{flags.config}, {optimizer}")
    for name, other in ("float32", "earlier"), ("bfloat16", "float32"):
        ratio = f", {ms[other] / ms[name]:.2f}x {other}'s speed" if other in ms else ""
        print(f"  {name:<10}{ms[name]:8.2f} ms{ratio}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--earlier", help="The path of its librecjax.native.so.")
    parser.add_argument("--config", choices=BATCH_SIZES, default="dlrm_random")
    parser.add_argument("--optimizer", action="append", help="By default rowwise_adagrad and sgd.")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--cpu_time", action="store_true", help="For a machine that is not idle.")
    flags = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    for optimizer in flags.optimizer or ("rowwise_adagrad", "sgd"):
        compare(flags, optimizer)
        jax.clear_caches()
        gc.collect()  # Frees the tables, which reference cycles hold.


if __name__ == "__main__":
    main()
