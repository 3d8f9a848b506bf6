import dataclasses
import json
import shutil
import tracemalloc

import hypothesis
import hypothesis.extra.numpy as arrays
import hypothesis.strategies as st
import jax
import jax.numpy as jnp
import numpy as np
import pyarrow as pa
import pytest
from flax import nnx

import recjax
from recjax import InputError, Predictor
from recjax.data.conversion import hashing
from recjax.embeddings import access
from recjax.serving import dense, key_index, records
from recjax.serving.folder import FORMAT, Export, checksum
from recjax.storage import Path
from tests.serving.samples import DENSE, KEYS, OwnModel, assert_close, make_request


class Sum(nnx.Module):
    def __call__(self, dense, activations):
        return activations["id"].sum(axis=1)


def one_table(num_rows, dim, **options):
    table = recjax.TableSpec("t", num_rows, dim, optimizer=recjax.SGD(0.1), **options)
    return recjax.EmbeddingCollection([recjax.FeatureSpec("id", table)], devices=jax.devices()[:1])


def replace_file(folder, name, write):
    """Changes a file of an export, and its checksum to match."""
    write(folder / name)
    path = Path(folder / "export.json")
    content = FORMAT.read(path).content
    content["files"][name] = checksum(Path(folder / name))
    FORMAT.write(path, content)


@pytest.mark.parametrize(
    ("dtype", "step"), [("float32", 0), ("float16", 2**-10), ("int8", 1 / 127)]
)
def test_numpy_reads_the_tables_that_are_served(trained, tmp_path, dtype, step):
    trained.export(tmp_path, dtype=dtype)
    stored = {}
    for table in json.loads((tmp_path / "export.json").read_text())["tables"]:
        folder, true = tmp_path / table["folder"], trained.tables[table["name"]]
        keys, vectors = np.load(folder / "keys.npy").tolist(), np.load(folder / "vectors.npy")
        assert (keys, vectors.dtype) == (sorted(true), dtype)
        if dtype == "int8":
            vectors = vectors * np.load(folder / "scales.npy")[:, None]
        rows = np.array([true[key] for key in keys])
        assert (abs(vectors - rows) <= 0.501 * step * abs(rows).max(axis=1, keepdims=True)).all()
        stored[table["name"]] = dict(zip(keys, vectors.astype(np.float32), strict=True))
    request = make_request(64)
    expected = dataclasses.replace(trained, tables=stored).scores(*request)
    assert_close(Predictor(tmp_path).predict_arrays(*request), expected)


@hypothesis.given(
    arrays.arrays(
        np.float32, (3, 5), elements=st.floats(-(2.0**100), 2.0**100, width=32, allow_nan=False)
    )
)
def test_int8_is_within_half_a_step_at_any_scale(rows):
    decoded = records.decode(records.encode(rows, "int8", "t"))
    assert (abs(decoded - rows) <= abs(rows).max(axis=1, keepdims=True) / 253 + 1e-37).all()


def test_an_export_streams(tmp_path, monkeypatch):
    monkeypatch.setattr(access, "_VALUES_PER_TRANSFER", 2**16)
    embed = one_table(2**17, 128)
    recjax.export_model(tmp_path / "compiles", one_table(2**10, 128), Sum())
    tracemalloc.start()
    recjax.export_model(tmp_path / "export", embed, Sum())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    vectors = np.load(tmp_path / "export/tables/0/vectors.npy", mmap_mode="r")
    assert peak < vectors.nbytes / 4
    np.testing.assert_array_equal(vectors[-3:], embed.read_rows("t", np.arange(2**17)[-3:]))


def test_the_key_index_does_not_depend_on_the_memory_for_sorting(
    trained, exported, tmp_path, monkeypatch
):
    monkeypatch.setattr(key_index, "_KEYS_PER_SORT", 40)
    monkeypatch.setattr(key_index, "_KEYS_PER_READ", 64)
    export = Export.open(trained.export(tmp_path))
    assert export.contents.files == Export.open(exported).contents.files
    rows = key_index.KeyIndex(export).find(np.array([0]), np.append(KEYS, 6)[None])
    assert rows[0].tolist() == [*KEYS.argsort().argsort(), key_index.UNKNOWN]


def test_a_hash_table_serves_text_keys_and_may_be_empty(tmp_path):
    embed = one_table(16, 2, kind="hash")
    recjax.export_model(tmp_path / "empty", embed, Sum())
    assert Predictor(tmp_path / "empty").predict({"id": ["ada", "7"]}).tolist() == [0.5, 0.5]

    ada = hashing.hash_text(pa.array(["ada"], "large_string"))[0]
    embed.write_rows("t", [[1, 0], [0, 2], [3, 0]], np.array([ada, 7, recjax.NO_ID]))
    recjax.export_model(tmp_path / "full", embed, Sum())
    predictor, no_dense = Predictor(tmp_path / "full"), np.zeros((4, 0))
    texts, expected = ["ada", "7", "bob", str(recjax.NO_ID)], 1 / (1 + np.exp([-1, -2, 0, -3]))
    assert_close(predictor.predict({"id": texts}), expected)
    assert_close(predictor.predict_arrays(no_dense, {"id": texts}), expected)
    narrow = np.array([7, 7, 7, recjax.NO_ID], np.int32)
    assert_close(predictor.predict_arrays(no_dense, {"id": narrow}), expected[[1, 1, 1, 2]])


def test_the_program_names_no_source_and_only_lasting_operations(exported):
    export = Export.open(exported)
    weights = list(dense.load_weights(export).values())
    text = dense.load(export, export.contents.signature(None), weights).mlir_module()
    assert "stablehlo.tanh" in text
    assert ".py" not in text
    assert "sdy." not in text


def test_no_pickle_is_loaded(exported, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "copy")
    replace_file(copy, "dense/0.npy", lambda path: np.save(path, np.array([{}], object)))
    with pytest.raises(InputError, match=r"0\.npy is damaged"):
        Predictor(copy)


def test_a_program_that_this_jax_cannot_read_names_the_one_that_wrote_it(exported, tmp_path):
    copy = shutil.copytree(exported, tmp_path / "copy")
    replace_file(copy, "dense/0.stablehlo", lambda path: path.write_bytes(b"ML\xefR\x7f"))
    with pytest.raises(InputError, match=f"which JAX {jax.__version__} wrote"):
        Predictor(copy)


@pytest.mark.parametrize(
    "name", ["export.json", "dense/0.stablehlo", "tables/1/vectors.npy", "index/hashes.bin"]
)
def test_a_damaged_or_missing_file_is_named(exported, tmp_path, name):
    path = shutil.copytree(exported, tmp_path / "copy") / name
    path.write_bytes(path.read_bytes()[:-1] + b"\x07")
    for _ in range(2):
        with pytest.raises((InputError, recjax.LostRowsError), match=path.name):
            Predictor(tmp_path / "copy")
        path.unlink(missing_ok=True)


def test_a_later_format_is_refused(tmp_path):
    (tmp_path / "export.json").write_text('{"version": 99}')
    with pytest.raises(InputError, match="format version 99"):
        Predictor(tmp_path)


def test_nothing_is_written_over_or_left_half_done(trained, exported, tmp_path):
    with pytest.raises(InputError, match="not an empty folder"):
        trained.export(exported)
    embed = one_table(4, 2)
    for value, dtype, message in [
        (1e5, "float16", "too large for float16"),
        (np.nan, "int8", "NaN"),
    ]:
        embed.write_rows("t", [[0, value]], [3])
        with pytest.raises(InputError, match=f"'t' holds .*{message}"):
            recjax.export_model(tmp_path, embed, Sum(), dtype=dtype)
        assert not list(tmp_path.iterdir())


def test_mistakes_are_explained(trained, tmp_path):
    class TwoLogits(nnx.Module):
        def __call__(self, dense, activations):
            return dense

    diverged, holder = OwnModel(0), TwoLogits()
    diverged.out.bias[...], holder.embed = jnp.array([jnp.inf]), trained.embed
    for model, options, message in [
        (TwoLogits(), {}, "not one logit"),
        (diverged, {}, "NaN or infinity"),
        (holder, {}, "only its dense part"),
        (print, {}, "nnx.Module"),
        (trained.model, {"dense_columns": ["price"] * 2}, "distinct names"),
        (trained.model, {"dense_columns": [*DENSE, "third"]}, r"float32\[batch, 3\]"),
        (trained.model, {"weighted": ["histry"]}, "Did you mean 'history'"),
        (trained.model, {"dtype": "int9"}, "Did you mean 'int8'"),
    ]:
        with pytest.raises(InputError, match=message):
            recjax.export_model(
                tmp_path, trained.embed, model, **{"dense_columns": DENSE} | options
            )


def test_a_run_records_its_step_and_warns_of_a_better_one(tmp_path, caplog):
    settings = "train.steps=4", "checkpoint.every=2", "eval.every=2", "eval.max_batches=1"
    recjax.train(recjax.load_config("demo", settings), "synthetic", run := tmp_path / "run")
    lines = [*map(json.loads, (run / "metrics.jsonl").read_text().splitlines())]
    for line in lines:
        line["auc"] = {2: 0.716, 4: 0.642}[line["step"]]
    (run / "metrics.jsonl").write_text("\n".join(map(json.dumps, lines)))
    last = recjax.export(run, tmp_path / "last")
    assert (last.step, last.metrics["auc"]) == (4, 0.642)
    assert "4, whose auc is 0.6420. Step 2 is kept too, and has 0.7160" in caplog.text
    caplog.clear()
    best = recjax.export(run, tmp_path / "best", step=2, since=tmp_path / "last")
    assert (best.step, best.parent.path, caplog.text) == (2, "../last", "")
