"""Times preprocessing of Criteo-shaped text, beside a bare Polars script.

    python benchmarks/preprocess.py generate DIR [--files=10]
    python benchmarks/preprocess.py run DIR [--files=10] [--repeats=2]
    python benchmarks/preprocess.py scaling DIR [--memory_mib=4] [--histories]

`generate` writes synthetic files of 2.7M rows, 0.7 GB each, whose vocabularies grow as those of
the Kaggle data do. `run` preprocesses the first file, alternating with the script, and then all
files. Each run is a process of its own; times leave out imports, and peak memory includes them.

`scaling` preprocesses a narrower log of 10 and of 100 times a small budget, and compares the CPU
time and what was read, from the page cache too. It needs Linux, and removes its files.
"""

import argparse
import concurrent.futures
import multiprocessing
import pathlib
import resource
import sys
import tempfile
import time

import numpy as np
import polars as pl
import psutil

FILE_ROWS, PART_ROWS = 2_700_000, 100_000
DENSE = [f"I{i}" for i in range(1, 14)]
CATEGORICAL = [f"C{i}" for i in range(1, 27)]
KAGGLE_SIZES = [
    *(1460, 583, 10131227, 2202608, 305, 24, 12517, 633, 3, 93145, 5683, 8351593, 3194, 27),
    *(14992, 5461306, 10, 5652, 2173, 4, 7046547, 18, 15, 286181, 105, 142572),
]
NARROW = ["label", "I1", "I2", "I3", "C1", "C3", "C10", "C12"]


def generate_part(random, names=(*DENSE, *CATEGORICAL)):
    columns = {"label": pl.Series(random.random(PART_ROWS) < 0.25).cast(pl.Int8)}
    for name in (name for name in DENSE if name in names):
        values = pl.Series(np.exp(random.normal(2, 2, PART_ROWS)).astype(np.int64) - 1)
        columns[name] = values.scatter(np.flatnonzero(random.random(PART_ROWS) < 0.24), None)
    for name, size in zip(CATEGORICAL, KAGGLE_SIZES, strict=True):
        if name not in names:
            continue
        # Ranks are uniform in their logarithm, and a wide uniform tail keeps new values coming.
        u, kind = random.random((2, PART_ROWS))
        ranks = np.where(kind < 0.15, u * size, np.exp(u * np.log(size))).astype(np.uint32)
        digits = (ranks * np.uint32(2654435761)).tobytes().hex().encode()
        values = pl.Series(np.frombuffer(digits, "S8")).cast(pl.String)
        columns[name] = values.scatter(np.flatnonzero(kind > 0.9), None)
    return pl.DataFrame(columns)


def generate(folder, num_files):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(num_files):
        if not (path := folder / f"day_{number}").exists():
            random = np.random.default_rng(number)
            with open(folder / "_partial", "wb") as file:
                for _ in range(FILE_ROWS // PART_ROWS):
                    generate_part(random).write_csv(file, separator="\t", include_header=False)
            (folder / "_partial").rename(path)


def with_polars(source, output):
    """The same job in memory, with no checks, no split and no transform to keep."""
    started = time.perf_counter()
    schema = dict.fromkeys(["label", *DENSE], pl.Float32) | dict.fromkeys(CATEGORICAL, pl.String)
    frame = pl.read_csv(source, separator="\t", has_header=False, schema=schema)
    keys = pl.col(CATEGORICAL).str.to_integer(base=16, dtype=pl.UInt32).fill_null(0)
    frame = frame.with_columns(pl.col(DENSE).fill_null(0).clip(0).log1p(), keys)
    for name in CATEGORICAL:
        keys = frame.select(name)
        ids = keys.join(keys.unique().with_row_index("id"), name, "left", maintain_order="left")
        frame = frame.with_columns(ids["id"].alias(name))
    frame = frame.sample(fraction=1, shuffle=True, seed=0)
    frame.write_parquet(output, compression="uncompressed", statistics=False)
    return time.perf_counter() - started, frame.height, sum(frame[CATEGORICAL].max().row(0)) + 26


def with_recjax(source, output):
    from recjax.data import DataConfig, preprocess

    started = time.perf_counter()
    data = preprocess(DataConfig(preset="criteo"), source, output, seed=0, memory="2GiB")
    num_values = sum(feature.vocabulary_size for feature in data.features)
    return time.perf_counter() - started, data.train.num_rows + data.eval.num_rows, num_values


def measure(function, source, folder):
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        seconds, num_rows, num_values = function(source, f"{scratch}/output")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    peak_gib = peak / (2**30 if sys.platform == "darwin" else 2**20)
    print(
        f"{function.__name__:12} {num_rows:>11,} rows {num_values:>11,} values {seconds:6.1f} s "
        f"{num_rows / seconds / 1e6:5.2f}M rows/s  peak {peak_gib:.2f} GiB",
        flush=True,
    )
    return seconds


def in_new_process(function, *arguments):
    context = multiprocessing.get_context("spawn")
    with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def run(folder, num_files, repeats):
    seconds = {with_polars: [], with_recjax: []}
    for _ in range(repeats):
        for function, times in seconds.items():
            times.append(in_new_process(measure, function, folder / "day_0", folder))
    polars, recjax = (np.median(times) for times in seconds.values())
    print(f"recjax has {polars / recjax:.2f}x the script's speed (synthetic data)")
    if num_files > 1:
        large = in_new_process(measure, with_recjax, f"{folder}/day_[0-{num_files - 1}]", folder)
        print(f"{num_files}x the rows take {large / recjax:.1f}x the time")


def costs(source, memory, histories):
    """Returns the CPU seconds, the bytes read and the number of reads of one run."""
    from recjax.config.loading import config_from_dict
    from recjax.data import preprocess

    def so_far():
        counters = psutil.Process().io_counters()
        return np.array([time.process_time(), counters.read_chars, counters.read_count])

    data = {"dense": [{"columns": NARROW[1:4], "log": True, "clip_min": 0}]}
    data["categorical"] = [{"columns": NARROW[4:], "type": "hex"}]
    if histories:
        data |= {"time": "I1", "group": "C12", "history": {"features": ["C10"], "length": 2}}
    config = config_from_dict({"data": data}).data
    with tempfile.TemporaryDirectory(dir=source.parent) as scratch:
        first_rows = pl.read_csv(source, n_rows=1000, infer_schema=False)
        preprocess(config, first_rows, f"{scratch}/warm")  # Imports what the run needs.
        before = so_far()
        preprocess(config, source, f"{scratch}/output", memory=memory)
        return so_far() - before


def scaling(folder, memory, histories):
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(0)
    row_bytes = len(generate_part(random, NARROW).write_csv()) / PART_ROWS
    step = int(memory / row_bytes) + 1
    found, num_rows = [], 0
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = pathlib.Path(scratch, "log.csv")
        for multiple in 10, 100:
            with open(source, "ab") as file:
                while (room := multiple * step - num_rows) > 0:
                    part = generate_part(random, NARROW).head(room)
                    part = part.with_columns(pl.col("I1").fill_null(0))  # It serves as the time.
                    part.write_csv(file, include_header=not num_rows)
                    num_rows += part.height
            found.append(in_new_process(costs, source, memory, histories))
            seconds, num_bytes, num_reads = found[-1]
            print(
                f"{num_rows:>11,} rows, {source.stat().st_size / memory:3.0f}x the budget: "
                f"{seconds:6.1f} CPU s, {num_bytes / 1e6:7,.0f} MB in {num_reads:9,.0f} reads",
                flush=True,
            )
    cpu, num_bytes, num_reads = found[1] / found[0]
    print(
        f"10x the rows take {cpu:.1f}x the CPU time, {num_bytes:.1f}x the bytes read and "
        f"{num_reads:.1f}x the reads (synthetic data)"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("action", choices=["generate", "run", "scaling"])
    parser.add_argument("folder", type=pathlib.Path)
    parser.add_argument("--files", type=int, choices=range(1, 11), default=10)
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--memory_mib", type=int, default=4)
    parser.add_argument("--histories", action="store_true")
    options = parser.parse_args()
    if options.action == "generate":
        generate(options.folder, options.files)
    elif options.action == "scaling":
        scaling(options.folder.resolve(), options.memory_mib * 2**20, options.histories)
    else:
        run(options.folder.resolve(), options.files, options.repeats)
