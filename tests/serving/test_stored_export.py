"""An export of each format version, written with JAX 0.10.2, must serve in every release."""

import dataclasses
import pathlib

import jax
import numpy as np
import polars as pl
import pydantic
import pytest
from flax import nnx

import recjax
from recjax.serving import dense, folder
from recjax.serving.folder import Export
from recjax.serving.stores.interface import model_name
from recjax.tasks.model_config import ModelConfig
from tests.serving.samples import assert_close

STORED = pathlib.Path(__file__).parent / "export_v1"


@pytest.mark.parametrize("version", range(1, folder.FORMAT.version + 1))
def test_it_gives_the_scores_that_its_trainer_gave(version):
    stored = STORED.with_name(f"export_v{version}")
    predictor, export = recjax.Predictor(stored / "model"), Export.open(stored / "model")
    assert (export.version, export.contents.program.jax_version) == (version, "0.10.2")
    expected = pl.read_csv(stored / "rows.csv")["probability"].to_numpy()
    assert_close(predictor.predict(stored / "rows.csv"), expected)
    assert predictor.stats.unknown


def test_its_rows_keep_their_name_in_stores():
    assert model_name(Export.open(STORED / "model")) == "recjax:1:8fbea6c708471a99f5a8a05226569d15"


def test_its_settings_and_weights_rebuild_the_model_without_stablehlo():
    export = Export.open(STORED / "model")
    weights = dense.load_weights(export)
    function = dense.load(export, export.contents.signature(None), list(weights.values()))
    dims = {name: dim for name, (dim,) in export.contents.activation_shapes.items()}
    config = pydantic.TypeAdapter(ModelConfig).validate_python(export.contents.program.settings)
    model = config.build(1, dims, nnx.Rngs(0))
    for path, parameter in nnx.to_flat_state(nnx.state(model)):
        parameter.set_value(weights[".".join(map(str, path))])
        nnx.update(model, nnx.from_flat_state([(path, parameter)]))
    rng = np.random.default_rng(0)
    values, *vectors = (rng.normal(size=(5, n)).astype(np.float32) for n in (1, *dims.values()))
    logits = nnx.jit(type(model).__call__)(model, values, dict(zip(dims, vectors, strict=True)))
    assert_close(jax.device_get(logits), *function.call([*weights.values()], values, vectors, []))


def test_a_later_release_with_a_new_field_serves_it_from_a_store_filled_before(
    monkeypatch, tmp_path
):
    store = f"rocksdb:{tmp_path}"
    recjax.fill_store(STORED / "model", store)
    later = dataclasses.make_dataclass(
        "Contents", [("colour", str)], bases=(folder.Contents,), frozen=True, kw_only=True
    )
    upgrades = [*folder.FORMAT.upgrades, lambda content: content | {"colour": "red"}]
    monkeypatch.setattr(folder, "Contents", later)
    monkeypatch.setattr(folder, "FORMAT", dataclasses.replace(folder.FORMAT, upgrades=upgrades))
    assert Export.open(STORED / "model").contents.colour == "red"
    with recjax.Predictor(STORED / "model", store=store) as predictor:
        expected = pl.read_csv(STORED / "rows.csv")["probability"].to_numpy()
        assert_close(predictor.predict(STORED / "rows.csv"), expected)
