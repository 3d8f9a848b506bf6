"""How long a save holds training up, and how much memory a restore takes, on synthetic data.

    python benchmarks/checkpoint.py [--config=dlrm_kaggle] [--set KEY=VALUE]... [--folder=DIR]

The pause is the call of `Saver.save` together with the step after it, less an ordinary step, so a
copy that was only put off still counts. It is compared with NumPy copying the same arrays to new
memory, the faster of two tries.

The restore runs in a process of its own, whose peak resident memory Linux reports.
"""

import argparse
import multiprocessing
import pathlib
import statistics
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor

import jax
import numpy as np

from recjax.config.loading import load_config
from recjax.config.run import RunConfig
from recjax.data import Loader, prepare
from recjax.training.resume.description import Progress
from recjax.training.resume.saver import Saver
from recjax.training.resume.trained_run import load_run
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps
from recjax.training.workdir import Workdir


def seconds(function: Callable[[], object]) -> float:
    start = time.perf_counter()
    result = function()  # Freeing it is not timed.
    elapsed = time.perf_counter() - start
    del result
    return elapsed


def measure_saves(config: RunConfig, folder: str, repeats: int) -> int:
    """Prints the pauses, and returns the bytes of the state."""
    data = prepare(config.data, "synthetic", "", seed=config.seed)
    blueprint = Blueprint(config, data.features, data.num_dense)
    state, figures = blueprint.create_state(), []
    with (
        Loader(data.train, config.train.batch_size, seed=config.seed) as loader,
        CompiledSteps(state, config).pipeline() as pipeline,
        Saver(Workdir(folder).checkpoints, blueprint, None) as saver,
    ):
        batches = loader.batches(0, 2**31)

        def step() -> float:
            return seconds(lambda: jax.block_until_ready(pipeline.progress(batches)))

        def copy_state() -> list[np.ndarray]:
            return [np.array(leaf) for leaf in jax.tree.leaves(state)]

        for _ in range(repeats):
            usual = statistics.median(step() for _ in range(50))
            # The first copy readies the pages that the second, and then the save, are given.
            copy = min(seconds(copy_state), seconds(copy_state))
            start = time.perf_counter()
            pause = seconds(lambda: saver.save(state, Progress())) + step() - usual
            during, saved = [], Workdir(folder).checkpoints / str(state.step - 1)
            while not saved.exists():
                saver.check()
                during.append(step())
            writing = time.perf_counter() - start - pause
            saver.wait()
            figures.append((copy, pause))
            print(
                f"copy {copy:.2f} s, pause {pause:.2f} s ({pause / copy:.2f}x); then written in "
                f"{writing:.1f} s, at {1e3 * statistics.mean(during or [usual]):.1f} ms a step "
                f"instead of {1e3 * usual:.1f}"
            )
    copy, pause = map(statistics.median, zip(*figures, strict=True))
    print(f"Median pause over median copy: {pause / copy:.2f}x")
    return sum(leaf.nbytes for leaf in jax.tree.leaves(state))


def measure_restore(folder: str, cpu_devices: int) -> tuple[float, int, int]:
    """Returns the seconds, the resident bytes before, and their peak."""
    jax.config.update("jax_num_cpu_devices", cpu_devices)
    jax.devices()
    before = resident_bytes("VmRSS")
    elapsed = seconds(lambda: jax.block_until_ready(load_run(folder).state))
    return elapsed, before, resident_bytes("VmHWM")


def resident_bytes(field: str) -> int:
    words = pathlib.Path("/proc/self/status").read_text().split()
    return 1024 * int(words[words.index(f"{field}:") + 1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="dlrm_kaggle")
    parser.add_argument("--set", action="append", default=[])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--folder", help="Where to write; by default the temporary folder.")
    arguments = parser.parse_args()
    config = load_config(arguments.config, ["checkpoint.keep=1", *arguments.set])
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        state_bytes = measure_saves(config, folder, arguments.repeats)
        print(f"The state has {state_bytes / 2**30:.2f} GiB")
        for cpu_devices in 1, 3:
            with ProcessPoolExecutor(1, spawn) as pool:
                elapsed, before, peak = pool.submit(measure_restore, folder, cpu_devices).result()
            print(
                f"Restore on {cpu_devices} device(s): {elapsed:.1f} s; resident memory rose by "
                f"{(peak - before) / state_bytes:.2f}x the state, and with Python and its "
                f"libraries was {peak / state_bytes:.2f}x"
            )


if __name__ == "__main__":
    main()
