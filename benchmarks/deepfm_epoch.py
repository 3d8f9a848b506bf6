"""Times an epoch of `frappe_deepfm` against the same model in PyTorch.

    python benchmarks/deepfm_epoch.py DIR --torch_python=VENV/bin/python

DIR holds Frappe's train.parquet. The sides take turns, and the first turn does not count. recjax
reads its preprocessed files, and PyTorch has the rows in memory.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import jax
import numpy as np
import polars as pl

import recjax
from recjax.data import Loader, prepare
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps


def recjax_epochs(config, folder: str, cache: str):
    """Yields the seconds and the last loss of each epoch."""
    data = prepare(config.data, folder, cache, seed=0)
    state = Blueprint(config, data.features, data.num_dense).create_state()
    steps = CompiledSteps(state, config, data.transform)
    with Loader(data.train, config.train.batch_size, seed=0) as loader, steps.pipeline() as pipe:
        batches = enumerate(loader.batches(0, 2**31, *steps.rows))
        stream = pipe.batches(steps.sampled(batch, step) for step, batch in batches)
        while True:
            start = time.perf_counter()
            results = [steps.train(next(stream)) for _ in range(loader.steps_per_epoch)]
            loss = float(results[-1]["loss"])
            yield time.perf_counter() - start, loss


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--torch_python", default=sys.executable)
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--cpu_devices", type=int, default=1)
    parser.add_argument("--set", action="append", default=[])
    flags = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", flags.cpu_devices)
    config = recjax.load_config("frappe_deepfm", flags.set)
    columns = ["label", *(column.name for column in config.data.schema().sparse)]
    rows = pl.read_parquet(Path(flags.data, "train.parquet"), columns=columns).to_numpy()
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := f"{folder}/rows.npy", rows.astype(np.int64))
        command = flags.torch_python, Path(__file__).with_name("deepfm_torch.py"), file
        epochs, turns = recjax_epochs(config, flags.data, folder), []
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            for _ in range(1 + flags.turns):
                print(file=peer.stdin, flush=True)
                turns.append((*map(float, peer.stdout.readline().split()), *next(epochs)))
                print(
                    "PyTorch {:.2f} s, loss {:.3f}; recjax {:.2f} s, loss {:.3f}".format(*turns[-1])
                )
        epochs.close()
    theirs, _, ours, _ = map(statistics.median, zip(*turns[1:], strict=True))
    print(f"An epoch takes PyTorch {theirs:.2f} s and recjax {ours:.2f} s: {theirs / ours:.2f}x")


if __name__ == "__main__":
    main()
