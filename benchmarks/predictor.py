"""Times what a predictor costs beside its model: small requests, its start, and many features.

    python -m benchmarks.predictor requests EXPORT CRITEO_TSV
    python -m benchmarks.predictor start EXPORT CRITEO_TSV CHECKOUT [CHECKOUT...]
    python -m benchmarks.predictor features

Run it from the repository's root. `requests` has a warm cache. Its context is the dense columns and
the first half of the categorical ones; its 500 candidates are dicts or an Arrow table.
 `start` needs an export that
every checkout can open, and runs each in turn without a cache of compiled programs.
"""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

import recjax
from benchmarks.serving import dense_alone, measure, read_rows
from recjax.serving.folder import Export

NUM_CANDIDATES = 500
FIRST_SCORE = """
import ast, sys, recjax
recjax.Predictor(sys.argv[1]).predict(ast.literal_eval(sys.argv[2]))
print(next(line for line in open("/proc/self/status") if "VmHWM" in line).split()[1])
"""


def requests(arguments):
    export = Export.open(arguments.export)
    table = read_rows(export, arguments.raw_file).slice(0, 20 * NUM_CANDIDATES)
    predictor = recjax.Predictor(export.path, cache_fraction=1.0)
    predictor.predict(table)
    rows, names = table.to_pylist(), table.column_names
    num_shared = (len(names) + len(export.contents.dense)) // 2
    candidates = table.select(names[num_shared:]).to_pylist()
    pairs = [
        (candidates[i : i + NUM_CANDIDATES], {name: rows[i][name] for name in names[:num_shared]})
        for i in range(0, len(rows), NUM_CANDIDATES)
    ]
    tables = [
        table.select(names[num_shared:]).slice(i, NUM_CANDIDATES)
        for i in range(0, len(rows), NUM_CANDIDATES)
    ]
    repeated = [[context | row for row in own] for own, context in pairs]
    single = {"one raw row": lambda i: predictor.predict(rows[i])}
    many = {
        "context and dicts": lambda i: predictor.predict(pairs[i][0], context=pairs[i][1]),
        "context and a table": lambda i: predictor.predict(tables[i], context=pairs[i][1]),
        "whole dicts": lambda i: predictor.predict(repeated[i]),
    }
    print("request               p50 ms   p99 ms  / dense alone")
    for cases, size, count, repeats in [(single, 1, 3000, 3000), (many, NUM_CANDIDATES, 20, 200)]:
        cases[f"dense alone, {size}"] = dense_alone(export, size)
        for call in cases.values():
            call(0)
        results = measure(cases, range(count), repeats)
        for name, (p50, p99) in results.items():
            print(f"{name:<20}{p50:>8.3f} {p99:>8.3f}{p50 / [*results.values()][-1][0]:>10.2f}")


def start(arguments):
    row = read_rows(Export.open(arguments.export), arguments.raw_file).slice(0, 1).to_pylist()
    command = [sys.executable, "-c", FIRST_SCORE, os.path.abspath(arguments.export), repr(row)]
    results = {checkout: [] for checkout in arguments.checkouts}
    for _ in range(arguments.repeats):
        for checkout, found in results.items():
            env = os.environ | {"PYTHONPATH": os.path.abspath(checkout)}
            began, used = time.perf_counter(), sum(os.times()[2:4])
            peak_kib = int(subprocess.check_output(command, cwd=checkout, env=env))
            found.append(
                (time.perf_counter() - began, sum(os.times()[2:4]) - used, peak_kib / 1024)
            )
    medians = {checkout: np.median(found, axis=0) for checkout, found in results.items()}
    for checkout, figures in medians.items():
        ratios = figures / medians[arguments.checkouts[0]]
        parts = zip(figures, ("s", "s of CPU", "MiB"), ratios, strict=True)
        print(checkout, *(f"{x:.1f} {unit} ({ratio:.2f}x)" for x, unit, ratio in parts), sep="  ")


class Wide(nnx.Module):
    def __init__(self, names):
        self.names, self.out = names, nnx.Linear(1 + 8 * len(names), 1, rngs=nnx.Rngs(0))

    def __call__(self, dense, activations):
        return self.out(jnp.concatenate([dense, *(activations[name] for name in self.names)], 1))


def export_and_load(num_features):
    """Returns the CPU seconds of an export, and of loading it and scoring one row."""
    names, sgd = tuple(f"f{i}" for i in range(num_features)), recjax.SGD(0.1)
    features = [recjax.FeatureSpec(n, recjax.TableSpec(n, 100, 8, optimizer=sgd)) for n in names]
    embed, model = recjax.EmbeddingCollection(features), Wide(names)
    jax.clear_caches()
    with tempfile.TemporaryDirectory() as folder:
        began = time.process_time()
        recjax.export_model(folder, embed, model, dense_columns=["x"])
        exported = time.process_time()
        recjax.Predictor(folder).predict(dict.fromkeys(("x", *names), 1))
        return exported - began, time.process_time() - exported


def features(arguments):
    export_and_load(2)
    seconds = {count: [] for count in (300, 1000)}
    for _ in range(arguments.repeats):
        for count, found in seconds.items():
            found.append(export_and_load(count))
    for i, what in enumerate(("export", "loading and the first score")):
        few, many = (statistics.median(each[i] for each in found) for found in seconds.values())
        print(
            f"{what}: {few:.2f} s of CPU for 300 features, {many:.2f} for 1,000: {many / few:.2f}x"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    commands = parser.add_subparsers(required=True)
    for function in (requests, start, features):
        (command := commands.add_parser(function.__name__)).set_defaults(function=function)
        if function is not features:
            command.add_argument("export")
            command.add_argument("raw_file")
        if function is start:
            command.add_argument("checkouts", nargs="+")
    arguments = parser.parse_args()
    arguments.function(arguments)


if __name__ == "__main__":
    main()
