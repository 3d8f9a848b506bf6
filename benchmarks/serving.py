"""Times a predictor on each store, from raw rows, beside the dense model alone.

    python -m benchmarks.serving EXPORT CRITEO_TSV

Run it from the repository's root. It fills a temporary RocksDB, and a redis-server that it starts
on loopback. Requests are the file's first rows in order: a dict for batch 1, else an Arrow table of
numbers and texts. A warm cache holds every row that they need; the other holds 1% of the tables.
The cases take turns, a few requests each, so that drift touches them alike.
"""

import argparse
import itertools
import pathlib
import tempfile
import time

import jax
import numpy as np
import polars as pl

from recjax import Predictor, fill_store
from recjax.serving import dense
from recjax.serving.folder import Export
from tests.serving.redis_server import RedisServer

NUM_REQUESTS = {1: 1000, 64: 300, 4096: 100}
NUM_ROWS = 2**16
NUM_TURNS = 10
CACHES = {"warm": 1.0, "1%": 0.01}


def read_rows(export, path):
    """Returns the file's rows, with dense values as numbers and all else as text."""
    schema = export.load_transform().schema
    types = {
        name: pl.Int64 if name in export.contents.dense else pl.String for name in schema.columns
    }
    frame = pl.read_csv(path, separator="\t", has_header=False, schema=types)
    return frame.head(NUM_ROWS).select(schema.inputs).to_arrow().combine_chunks()


def requests_of(table, size):
    count = min(NUM_REQUESTS[size], table.num_rows // size)
    parts = [table.slice(i * size, size) for i in range(count)]
    return [part.to_pylist()[0] for part in parts] if size == 1 else parts


def dense_alone(export, size):
    """Returns a function that runs the dense model on inputs that are on the device already."""
    named = dense.load_weights(export)
    program = dense.load(export, export.contents.signature(None), list(named.values()))
    rng = np.random.default_rng(0)
    (_, *shapes), _ = jax.tree.unflatten(program.in_tree, program.in_avals)
    inputs = jax.tree.map(lambda x: rng.random((size, *x.shape[1:]), np.float32), shapes)
    arguments = jax.device_put((list(named.values()), *inputs))
    compiled = jax.jit(lambda *all: program.call(*all)[0]).lower(*arguments).compile()
    return lambda _: np.asarray(compiled(*arguments))


def measure(cases, requests, count):
    """Returns each case's p50 and p99 in milliseconds."""
    times = {name: [] for name in cases}
    streams = {name: itertools.cycle(requests) for name in cases}
    for _ in range(NUM_TURNS):
        for name, call in cases.items():
            for request in itertools.islice(streams[name], count // NUM_TURNS):
                start = time.perf_counter()
                call(request)
                times[name].append(1e3 * (time.perf_counter() - start))
    return {name: np.percentile(each, [50, 99]) for name, each in times.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export")
    parser.add_argument("raw_file")
    parser.add_argument("--sizes", type=int, nargs="+", default=[*NUM_REQUESTS])
    parser.add_argument("--caches", choices=CACHES, nargs="+", default=[*CACHES])
    arguments = parser.parse_args()
    export = Export.open(arguments.export)
    table = read_rows(export, arguments.raw_file)
    print(f"{len(export.contents.tables)} tables, {export.first_rows[-1]:,} rows;", end=" ")
    print(f"{table.num_rows:,} raw rows; {jax.devices()[0].device_kind}")

    with tempfile.TemporaryDirectory() as scratch, RedisServer() as server:
        rocksdb = f"rocksdb:{pathlib.Path(scratch, 'rows')}"
        stores = {"memory": "memory", "rocksdb": rocksdb, "redis": server.url}
        for url in stores.values():
            fill_store(export.path, url)
        predictors = {}
        for (kind, fraction), (name, url) in itertools.product(
            {kind: CACHES[kind] for kind in arguments.caches}.items(), stores.items()
        ):
            predictors[kind, name] = Predictor(export.path, store=url, cache_fraction=fraction)
            predictors[kind, name].warm_up(arguments.sizes)
            predictors[kind, name].predict(table)

        print("batch  cache     store    p50 ms   p99 ms  hit rate  / memory  / dense alone")
        for size in arguments.sizes:
            cases = {key: predictor.predict for key, predictor in predictors.items()}
            cases["", "dense"] = dense_alone(export, size)
            before = {key: predictor.stats for key, predictor in predictors.items()}
            results = measure(cases, requests_of(table, size), NUM_REQUESTS[size])
            for (kind, name), (p50, p99) in results.items():
                line = f"{size:>5}  {kind:<9} {name:<7}{p50:>8.2f} {p99:>8.2f}"
                if kind:
                    old, new = before[kind, name], predictors[kind, name].stats
                    hits, misses = new.hits - old.hits, new.misses - old.misses
                    line += f"{hits / (hits + misses):>10.1%}"
                    line += f"{p50 / results[kind, 'memory'][0]:>10.2f}"
                    line += f"{p50 / results['', 'dense'][0]:>10.2f}"
                print(line, flush=True)


if __name__ == "__main__":
    main()
