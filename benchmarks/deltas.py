"""Compares a delta with a full export, after 1% of a table's rows have changed.

    python benchmarks/deltas.py --gib=1

Publishing is filling the store and then `Predictor.publish`, on a predictor that is serving the
earlier version. The rows are synthetic. Redis needs `redis-server`, which is started on loopback.
"""

import argparse
import contextlib
import pathlib
import sys
import tempfile
import time

import numpy as np
from flax import nnx

import recjax

sys.path.append(str(pathlib.Path(__file__).parents[1]))
from tests.serving.redis_server import RedisServer

DIM, BATCH = 64, 256


def size_of(folder: pathlib.Path) -> int:
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


def write_exports(folder: pathlib.Path, num_rows: int) -> np.ndarray:
    """Writes `base`, and `full` and `delta` of its successor. Returns the ids that changed."""
    table = recjax.TableSpec("item", num_rows, DIM, optimizer=recjax.SGD(0.1), init_scale=0.5)
    embed = recjax.EmbeddingCollection([recjax.FeatureSpec("item", table)])
    model = recjax.WideDeep(0, {"item": DIM}, wide=[], top=[64, 1], rngs=nnx.Rngs(0))
    recjax.export_model(folder / "base", embed, model)
    ids = np.random.default_rng(0).choice(num_rows, num_rows // 100, replace=False)
    embed.write_rows("item", embed.read_rows("item", ids) + 0.1, ids)
    model.top.layers[0].bias[...] += 0.1
    recjax.export_model(folder / "full", embed, model)
    recjax.export_model(folder / "delta", embed, model, since=folder / "base")
    return ids


def publish(folder: pathlib.Path, name: str, store: str, ids: np.ndarray) -> tuple:
    """Returns the seconds, the scores of `ids` afterwards, and their hit rate."""
    with recjax.Predictor(folder / "base", store=store, max_batch_size=BATCH) as predictor:
        request = np.zeros((len(ids), 0)), {"item": ids}
        predictor.predict_arrays(*request)
        start = time.perf_counter()
        recjax.fill_store(folder / name, store)
        predictor.publish(folder / name)
        seconds, before = time.perf_counter() - start, predictor.stats
        scores = predictor.predict_arrays(*request)
        return seconds, scores, (predictor.stats.hits - before.hits) / len(ids)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=1)
    num_rows = int(parser.parse_args().gib * 2**30) // (4 * DIM)
    with contextlib.ExitStack() as stack:
        folder = pathlib.Path(stack.enter_context(tempfile.TemporaryDirectory()))
        changed = write_exports(folder, num_rows)
        full, delta = size_of(folder / "full"), size_of(folder / "delta")
        print(f"The delta has {delta:,} bytes, {delta / full:.2%} of the full export's {full:,}")
        ids = np.concatenate([changed[: 8 * BATCH], np.arange(8 * BATCH)])
        for store in "memory", f"rocksdb:{folder}/rows", stack.enter_context(RedisServer()).url:
            recjax.fill_store(folder / "base", store)
            quick, scores, hit_rate = publish(folder, "delta", store, ids)
            slow, expected, _ = publish(folder, "full", store, ids)
            print(
                f"{store.partition(':')[0]}: {quick:.3f} s against {slow:.2f} s, {quick / slow:.3f}"
                f"x; hit rate {hit_rate:.0%}; the same bits: {np.array_equal(scores, expected)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
