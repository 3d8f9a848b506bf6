"""Evaluates and searches a synthetic catalogue of a million items.

    python benchmarks/catalogue.py

It gives the memory that an evaluation adds, and FAISS's recall and speed against the exact search.
The searched vectors lie around 2,000 centres, as trained ones cluster; so do the queries.
"""

import argparse
import tempfile
import threading
import time

import jax
import numpy as np
import polars as pl
import psutil

from recjax.config.loading import config_from_dict
from recjax.data import prepare
from recjax.serving.retrieval import ItemIndex
from recjax.training.evaluation.scoring import collect
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

DIM, K, QUERIES = 64, 100, 1024
MIB = 2**20


def evaluation_memory(num_items: int, folder: str) -> object:
    """Prints it, and returns the schema."""
    rng, count = np.random.default_rng(0), num_items + QUERIES
    log = pl.DataFrame(
        {"user": rng.integers(1000, size=count), "item": np.arange(count) % num_items}
    )
    data = {"label": "", "categorical": [{"columns": ["user", "item"]}], "catalogue": ["item"]}
    config = config_from_dict(
        {
            "data": data | {"eval_fraction": (QUERIES + 0.5) / count},
            "task": {"kind": "two_tower"},
            "embeddings": {"dim": DIM},
            "eval": {"batch_size": QUERIES},
        }
    )
    rows = prepare(config.data, log, folder, seed=0)
    state = Blueprint(config, rows.features, rows.num_dense).create_state()
    steps, process = (
        CompiledSteps(jax.block_until_ready(state), config, rows.transform),
        psutil.Process(),
    )
    before = peak = process.memory_info().rss
    with steps.pipeline() as pipeline:
        worker = threading.Thread(target=collect, args=(steps, pipeline, rows.eval))
        worker.start()
        while worker.is_alive():
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.005)
    print(
        f"Evaluating {rows.eval.num_rows:,} rows against {len(steps.catalogue):,} items adds "
        f"{(peak - before) / MIB:,.0f} MiB to a table of {4 * DIM * num_items / MIB:,.0f} MiB"
    )
    return rows.transform.schema


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--items", type=int, default=10**6)
    num_items, rng = parser.parse_args().items, np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as folder:
        schema = evaluation_memory(num_items, folder)
    centres = rng.standard_normal((2000, DIM), np.float32)

    def around_centres(count: int) -> np.ndarray:
        x = centres[rng.integers(len(centres), size=count)]
        x += rng.standard_normal(x.shape, np.float32)
        return x / np.linalg.norm(x, axis=1, keepdims=True)

    ids = np.arange(num_items)
    index = ItemIndex(schema, jax.devices()[0], ids.astype(object), ids, around_centres(num_items))
    queries = around_centres(QUERIES)

    def timed(nprobe: int | None) -> tuple[np.ndarray, float]:
        index.top_k(queries, K, None, nprobe)
        start = time.perf_counter()
        return index.top_k(queries, K, None, nprobe).items, time.perf_counter() - start

    exact, seconds = timed(None)
    print(f"Exact: {1e3 * seconds / QUERIES:.2f} ms a query, in a request of {QUERIES}")
    start = time.perf_counter()
    index.top_k(queries[:1], K, None, 1)
    print(f"Building FAISS's index: {time.perf_counter() - start:.0f} s")
    for nprobe in 1, 4, 16, 64, 128:
        found, own = timed(nprobe)
        recall = np.mean([len(set(a) & set(b)) for a, b in zip(found, exact, strict=True)]) / K
        print(f"nprobe {nprobe}: {recall:.3f} of the exact top {K}, {seconds / own:.1f}x as fast")


if __name__ == "__main__":
    main()
