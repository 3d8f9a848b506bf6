"""Times the loader with and without its check of each block, on synthetic Criteo-shaped rows.

    python benchmarks/checksums.py [--rows=1000000] [--repeats=15]

Epochs with and without the check alternate. Files are read from the page cache.
"""

import argparse
import dataclasses
import tempfile
import time

import numpy as np
from preprocess import PART_ROWS, generate_part

from recjax.data import DataConfig, Loader, folders, preprocess, store
from recjax.storage import Path


def time_epoch(dataset, batch_size):
    """Returns the seconds on the clock and on the processors."""
    with Loader(dataset, batch_size, seed=0) as loader:
        started = np.array([time.perf_counter(), time.process_time()])
        for _ in loader.batches():
            pass
        return [time.perf_counter(), time.process_time()] - started


def run(folder, num_rows, repeats):
    random = np.random.default_rng(0)
    with open(source := folder / "raw.tsv", "wb") as file:
        for _ in range(max(num_rows // PART_ROWS, 1)):
            generate_part(random).write_csv(file, separator="\t", include_header=False)
    checked = preprocess(DataConfig(preset="criteo"), source, output := folder / "out").train
    file_rows = folders.Contents.read(output).file_rows
    read = store.block_reader(output / "train", checked.layout, checked.num_rows, file_rows, None)
    unchecked = dataclasses.replace(checked, read_block=read)
    for batch_size in (2048, 65536):
        ratios = []
        for repeat in range(repeats):
            order = 1 if repeat % 2 else -1
            times = [time_epoch(each, batch_size) for each in (unchecked, checked)[::order]][
                ::order
            ]
            ratios.append(times[0] / times[1])
        clock, processor = np.median(ratios, axis=0)
        print(
            f"batch {batch_size:>5}: the checked loader has {clock:.1%} of the speed "
            f"({processor:.1%} by processor time)"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=15)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch), options.rows, options.repeats)
