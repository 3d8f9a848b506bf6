"""From raw Criteo rows to the trainer's scores: in another process, on every store, over HTTP."""

import gzip
import shutil

import numpy as np
import polars as pl
import pytest
import tritonclient.http as triton
from sklearn.metrics import roc_auc_score

import recjax
from tests import processes
from tests.server.servers import serving
from tests.serving.make_stored_export import Scores
from tests.serving.samples import assert_close

SERVE = """
import sys, numpy, recjax
model, rows, output, *stores = sys.argv[1:]
scores = []
for store in stores:
    recjax.fill_store(model, store)
    with recjax.Predictor(model, store=store, cache_fraction=0.01, timeout_s=600) as predictor:
        scores += [predictor.predict(rows), predictor.predict(rows)]
        assert predictor.stats.hits and predictor.stats.misses
numpy.save(output, scores)
"""


def through_tritons_client(model, path, count):
    frame = pl.read_csv(path, separator="\t", has_header=False, infer_schema=False, n_rows=count)
    with (
        serving(model) as client,
        triton.InferenceServerClient(client.address, network_timeout=600) as server,
    ):
        inputs = []
        for each, column in zip(
            server.get_model_metadata("shop")["inputs"], frame[:, 1:], strict=True
        ):
            values = column.cast(float) if each["datatype"] == "FP64" else column.fill_null("")
            inputs.append(triton.InferInput(each["name"], [count], each["datatype"]))
            inputs[-1].set_data_from_numpy(values.to_numpy())
        return server.infer("shop", inputs).as_numpy("probability")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["static", "hash"])
@pytest.mark.parametrize("model", ["dlrm", "wide_deep"])
def test_served_equals_trained(data_dir, tmp_path, redis_server, model, kind):
    source, run, rows = (
        data_dir / "criteo_kaggle_sample.tsv.gz",
        tmp_path / "run",
        tmp_path / "rows.tsv",
    )
    config = recjax.load_config(f"criteo_small_{model}", [f"embeddings.kind={kind}"])
    result = recjax.train(config, source, run, observers=[trainer := Scores()])
    with gzip.open(source) as file:
        rows.write_bytes(b"".join(file.readlines()[-result["eval_rows"] :]))
    for dtype in ("float32", "int8"):
        recjax.export(run, tmp_path / dtype, dtype=dtype)
    shutil.rmtree(run)
    moved = (tmp_path / "float32").rename(tmp_path / "moved")

    stores = "memory", f"rocksdb:{tmp_path / 'rocksdb'}", redis_server.url
    output = tmp_path / "scores.npy"
    processes.finish(processes.start(moved, rows, output, *stores, program=("-c", SERVE)))
    assert_close(np.load(output), np.tile(trainer.probabilities, (6, 1)))

    assert_close(through_tritons_client(moved, rows, 500), trainer.probabilities[:500])

    loss = result["auc"] - roc_auc_score(
        trainer.labels, recjax.Predictor(tmp_path / "int8").predict(rows)
    )
    difference = abs(np.load(output) - trainer.probabilities).max()
    print(f"AUC {result['auc']:.4f}, int8 loses {loss:.6f}; largest difference {difference:.1e}")
    assert result["auc"] > 0.72
    assert loss < 0.001
