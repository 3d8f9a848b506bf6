"""Times the loader alone, training from files beside training from memory, and `Transform.encode`.

    python benchmarks/preprocess.py generate DIR --files=1
    python benchmarks/loader.py DIR/day_0 CACHE_DIR

The first run preprocesses the raw Criteo file into CACHE_DIR. Files are read from the page cache.
"""

import argparse
import time
import timeit

import jax
import numpy as np
import polars as pl

from recjax.config.loading import load_config
from recjax.data import Loader, prepare
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps


def time_loader(data):
    for batch_size in (128, 2048, 65536):
        rates = []
        with Loader(data.train, batch_size, seed=0) as loader:
            for epoch in range(3):
                started = time.perf_counter()
                for _ in loader.batches(epoch * loader.steps_per_epoch):
                    pass
                rates.append(data.train.num_rows / (time.perf_counter() - started) / 1e6)
        print(f"loader, batch {batch_size:>5}: M rows/s in three epochs {np.round(rates, 2)}")


def time_training(data, batch_size, num_steps, repeats):
    config = load_config("dlrm_kaggle", [f"train.batch_size={batch_size}"])
    pipeline = CompiledSteps(
        Blueprint(config, data.features, data.num_dense).create_state(), config
    ).pipeline()

    def seconds_for(batches):
        started = time.perf_counter()
        for _ in range(num_steps):
            loss = pipeline.progress(batches)
        jax.block_until_ready(loss)
        return time.perf_counter() - started

    times = []
    with Loader(data.train, batch_size, seed=0) as loader:
        for first in range(0, (1 + repeats) * num_steps, num_steps):
            with Loader(data.train, batch_size, seed=0) as other:
                held = list(other.batches(first, first + num_steps))
            sources = [loader.batches(first, first + num_steps), iter(held)]
            order = 1 if len(times) % 2 else -1
            times.append([seconds_for(source) for source in sources[::order]][::order])
    pipeline.close()
    files, memory = np.array(times[1:]).T / num_steps * 1e3  # The first round compiles.
    print(
        f"dlrm_kaggle, batch {batch_size:>4}: {np.median(files):.2f} ms a step from files, "
        f"{np.median(memory):.2f} from memory; median ratio {np.median(files / memory):.3f}"
    )


def time_transform(transform, source):
    types = dict.fromkeys(transform.schema.columns, pl.Int64)
    types |= {feature.name: pl.String for feature in transform.features}
    frame = pl.scan_csv(source, separator="\t", has_header=False, schema=types).head(4096).collect()
    frame = frame.drop(transform.schema.label).rechunk()
    for name, rows in (("one row's dict", frame.row(0, named=True)), ("4096 rows' frame", frame)):
        times = timeit.repeat(lambda rows=rows: transform.encode(rows), number=1, repeat=100)
        print(f"Transform.encode, {name}: median {np.median(times) * 1e3:.2f} ms")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source")
    parser.add_argument("cache_dir")
    parser.add_argument("--repeats", type=int, default=4)
    options = parser.parse_args()
    data = prepare(load_config("dlrm_kaggle", []).data, options.source, options.cache_dir, seed=0)
    time_loader(data)
    time_transform(data.transform, options.source)
    time_training(data, 128, 256, options.repeats)
    time_training(data, 2048, 16, options.repeats)
