"""How a step, peak memory and start-up grow with the rows, the batch and the number of tables.

    python benchmarks/scaling.py [steps] [memory] [saves] [tables] [start]

All runs are `dlrm_kaggle` on synthetic ids, on the CPU. It takes about 3 GB. Use an idle machine.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax

from recjax import load_config
from recjax.data import Loader, prepare
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

SIZES = [feature.vocabulary_size for feature in load_config("dlrm_kaggle").data.features()]
TURNS = 9
GIB = 2**30


def with_tables(sizes, *settings):
    tables = f"data.categorical=[{{count={len(sizes)}, vocabulary_size={sizes}}}]"
    return load_config(
        "dlrm_kaggle", [tables, "data.preset=none", "data.dense=[{count=13}]", *settings]
    )


def stepper(divisor, batch_size):
    """Returns a function that takes a turn of steps, input included, and gives seconds per step."""
    config = with_tables([-(-size // divisor) for size in SIZES], f"train.batch_size={batch_size}")
    pipeline = CompiledSteps(Blueprint.stated(config).create_state(), config).pipeline()
    loader = Loader(prepare(config.data, "synthetic", "", seed=0).train, batch_size)
    batches, count = loader.batches(0, loader.steps_per_epoch), 12_800 // batch_size

    def take_turn():
        start = time.perf_counter()
        jax.block_until_ready([pipeline.progress(batches) for _ in range(count)])
        return (time.perf_counter() - start) / count

    take_turn()
    return take_turn


def steps():
    sides = {
        "as stated": stepper(1, 128),
        "a tenth of the rows": stepper(10, 128),
        "a hundredth of the rows": stepper(100, 128),
        "a tenth of the rows, ten times the batch": stepper(10, 1280),
    }
    turns = [[take_turn() for take_turn in sides.values()] for _ in range(TURNS)]
    full, tenth, hundredth, large = medians = list(map(statistics.median, zip(*turns, strict=True)))
    for name, seconds in zip(sides, medians, strict=True):
        print(f"{name}: {1e3 * seconds:.2f} ms a step")
    print(f"10x the rows: {full / tenth:.2f}x; 100x: {full / hundredth:.2f}x")
    print(f"10x the batch: {large / tenth:.2f}x")


def train(folder, *settings):
    """Runs `recjax train`, and returns the seconds until its first step and its peak bytes."""
    flags = "--config=dlrm_kaggle", "--data=synthetic", f"--workdir={tempfile.mkdtemp(dir=folder)}"
    command = [sys.executable, "-m", "recjax", "train", *flags, *(f"--set={s}" for s in settings)]
    variables = os.environ | {"XDG_CACHE_HOME": folder, "PYTHONUNBUFFERED": "1"}
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        times = [time.perf_counter() for line in process.stdout if line.startswith("step ")]
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0
    return times[0] - start, 1024 * usage.ru_maxrss


def memory():
    for optimizer in ("sgd", "adagrad"):
        settings = [f"optimizer.kind={optimizer}", "train.steps=300"]
        blueprint = Blueprint.stated(load_config("dlrm_kaggle", settings))
        tables = estimate(blueprint.plan(Hardware.of(create_mesh()))).table_bytes
        with tempfile.TemporaryDirectory() as folder:
            _, peak = train(folder, *settings)
        print(
            f"{optimizer}: training, evaluating and saving peak at {peak / GIB:.2f} GiB; tables "
            f"and state are {tables / GIB:.2f} GiB; the peak is {peak / (tables + GIB):.2f}x those "
            "and 1 GiB"
        )


def saves():
    peaks = {}
    for name, settings in {
        "none": (),
        "in the background": ("checkpoint.every=200",),
        "with background = false": ("checkpoint.every=200", "checkpoint.background=false"),
    }.items():
        with tempfile.TemporaryDirectory() as folder:
            _, peaks[name] = train(folder, "train.steps=300", "eval.max_batches=1", *settings)
        ratio = peaks[name] / peaks["none"]
        print(f"Checkpoint in mid-run, {name}: peak {peaks[name] / GIB:.2f} GiB, {ratio:.2f}x")


def tables():
    seconds = {26: [], 200: []}
    for turn in range(3):
        for count, times in seconds.items():
            blueprint = Blueprint.stated(with_tables([10_000 + turn + i for i in range(count)]))
            start = time.perf_counter()
            plan = blueprint.plan(Hardware.of(create_mesh()))
            offline_compile.compile_step(blueprint, plan, jax.devices())
            times.append(time.perf_counter() - start)
    few, many = map(statistics.median, seconds.values())
    print(f"Planning and compiling 26 tables: {few:.2f} s; 200: {many:.2f} s; {many / few:.2f}x")


def start():
    with tempfile.TemporaryDirectory() as folder:
        for cache in ("empty", "filled"):
            seconds, _ = train(folder, "train.steps=1", "data.synthetic.eval_rows=0")
            print(f"The first step ends after {seconds:.1f} s with the compilation cache {cache}")
    before = time.perf_counter()
    subprocess.run([sys.executable, "-m", "recjax", "--help"], check=True, capture_output=True)
    print(f"recjax --help takes {time.perf_counter() - before:.2f} s")


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    parts = {part.__name__: part for part in (memory, saves, start, steps, tables)}
    for name in sys.argv[1:] or parts:
        parts[name]()
