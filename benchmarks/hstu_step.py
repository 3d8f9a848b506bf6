"""Times HSTU's step on MovieLens 1M against a padded, gathering PyTorch step of the same formulas.

    python benchmarks/hstu_step.py DIR --torch_python=VENV/bin/python

DIR holds ratings.parquet. PyTorch takes Meta's batch, the latest windows of 128 users, and recjax
as many packed rows as hold the same number of targets. Both draw 128 negatives. They take turns,
and times are per target.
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

USERS, LENGTH = 128, 200


def padded_batches(ratings: Path, count: int) -> np.ndarray:
    """Returns `[count, USERS, LENGTH + 1]` ids from 1, without each user's last event."""
    log = pl.read_parquet(ratings).sort("position").with_columns(pl.col("movie_id").rank("dense"))
    users = log.group_by("user_id").agg("movie_id").sort("user_id").sample(count * USERS, seed=0)
    ids = np.zeros((len(users), LENGTH + 1), np.int64)
    for row, events in zip(ids, users["movie_id"].to_list(), strict=True):
        window = events[:-1][-LENGTH - 1 :]
        row[: len(window)] = window
    return ids.reshape(count, USERS, -1)


def recjax_side(folder: str, cache: str, softmax: str, num_rows: int):
    """Returns a function that takes four steps, input included, and gives seconds a target."""
    settings = f"task.settings.softmax={softmax}", f"train.batch_size={num_rows}"
    config = recjax.load_config("movielens_hstu", [*settings, "task.settings.negatives=128"])
    data = prepare(config.data, folder, cache, seed=0)
    state = Blueprint(config, data.features, data.num_dense).create_state()
    steps, counts = CompiledSteps(state, config, data.transform), []

    def batches():
        with Loader(data.train, num_rows, seed=0) as loader:
            for step, batch in enumerate(loader.batches(0, 1000, *steps.rows)):
                batch = steps.sampled(batch, step)
                counts.append(np.count_nonzero(batch.targets["next"] >= 0))
                yield batch

    stream = steps.pipeline().batches(batches())

    def turn() -> float:
        start = time.perf_counter()
        jax.block_until_ready([steps.train(next(stream)) for _ in range(4)])
        return (time.perf_counter() - start) / sum(counts.pop(0) for _ in range(4))

    return turn


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--torch_python", default=sys.executable)
    parser.add_argument("--turns", type=int, default=4)
    parser.add_argument("--cpu_devices", type=int, default=1)
    flags = parser.parse_args()
    jax.config.update("jax_num_cpu_devices", flags.cpu_devices)
    batches = padded_batches(Path(flags.data, "ratings.parquet"), flags.turns + 1)
    targets = np.count_nonzero(batches[:, :, 1:], axis=(1, 2))
    with tempfile.TemporaryDirectory() as folder:
        np.save(file := f"{folder}/batches.npy", batches)
        num_rows = round(targets.mean() / LENGTH)
        sides = {
            name: recjax_side(flags.data, folder, name, num_rows)
            for name in ("row", "position", "full")
        }
        command = flags.torch_python, Path(__file__).with_name("hstu_torch.py"), file
        with subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        ) as peer:
            times: dict[str, list[float]] = {name: [] for name in ("PyTorch", *sides)}
            for count in targets:
                print(file=peer.stdin, flush=True)
                times["PyTorch"].append(float(peer.stdout.readline().split()[0]) / count)
                for name, turn in sides.items():
                    times[name].append(turn())
    medians = {name: statistics.median(each[1:]) * targets.mean() for name, each in times.items()}
    print(f"Seconds for {targets.mean():,.0f} targets, which recjax packs into {num_rows} rows:")
    for name, seconds in medians.items():
        print(f"{name}: {seconds:.3f}, {medians['PyTorch'] / seconds:.1f}x")


if __name__ == "__main__":
    main()
