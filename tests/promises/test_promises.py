"""Holds every task and model to the same equalities. Preprocessing has its own tests."""

import collections
import dataclasses
import functools
import shutil
import sys
from unittest import mock

import jax
import numpy as np
import polars as pl
import pytest
from flax import nnx

import recjax
from recjax.tasks.catalogue import Catalogue
from recjax.tasks.objective import inputs_of
from recjax.tasks.rehearsal import signatures_of
from recjax.training.resume.trained_run import load_run
from recjax.training.state import Blueprint
from tests.promises.cases import CASES, EXAMPLES, write_rows
from tests.training.checkpoints.runs import assert_same_model, contents, figures

pytestmark = pytest.mark.slow


@dataclasses.dataclass
class Reference:
    """A case's uninterrupted run on one device."""

    case: object
    rows: object
    workdir: object

    def train(self, workdir, num_devices, *overrides):
        with on_devices(num_devices):
            return recjax.train(self.case.config(*overrides), self.rows / "train.csv", workdir)


def on_devices(count):
    create = functools.partialmethod(Blueprint.create_state, devices=jax.devices()[:count])
    return mock.patch.object(Blueprint, "create_state", create)


@pytest.fixture(scope="module")
def rows(tmp_path_factory):
    write_rows(folder := tmp_path_factory.mktemp("rows"))
    sys.path.append(str(EXAMPLES))
    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):  # For Flax.
        yield folder
    sys.path.remove(str(EXAMPLES))


@pytest.fixture(scope="module", params=CASES)
def reference(request, rows, tmp_path_factory):
    run = Reference(CASES[request.param], rows, tmp_path_factory.mktemp(request.param))
    run.train(run.workdir, 1)
    return run


def test_sharded_then_resumed_and_cached_on_another_mesh_equals_one_device(reference, tmp_path):
    reference.train(tmp_path, 4, "sharding.strategy=uniform", "train.steps=10")
    reference.train(tmp_path, 3, "embeddings.cache_fraction=0.3")
    assert_same_model(weights(tmp_path), weights(reference.workdir), atol=1e-5)
    assert figures(tmp_path)[-1] == pytest.approx(figures(reference.workdir)[-1], abs=1e-5)


def weights(workdir):
    """Returns the dense state and the rows, however the tables were stored."""
    with on_devices(1):
        embed = load_run(workdir).state.embed
    arrays = {name: x for name, x in contents(workdir, 20).items() if isinstance(name, str)}
    return arrays | {f.table.name: embed.read_rows(f.table.name) for f in embed.features}


def test_resumed_on_the_same_mesh_gives_the_same_bits(reference, tmp_path):
    if not reference.case.thorough:
        pytest.skip("another case has all of this one's kinds of state")
    shutil.copytree(reference.workdir, workdir := tmp_path / "run")
    shutil.rmtree(workdir / "checkpoints" / "20")
    reference.train(workdir, 1)
    assert_same_model(contents(workdir, 20), contents(reference.workdir, 20))
    assert figures(workdir)[-1] == figures(reference.workdir)[-1]


def test_served_equals_trained(reference, tmp_path):
    raw = pl.read_csv(reference.rows / "eval.csv")
    with on_devices(1):
        recjax.export(reference.workdir, tmp_path / "export")
        expected = trained_outputs(load_run(reference.workdir), raw)
    with recjax.Predictor(tmp_path / "export", cache_fraction=0.2) as predictor:
        assert predictor.signatures == {name: tuple(each) for name, each in expected.items()}
        for name, outputs in expected.items():
            served = predictor.predict(raw, signature=name)
            for key, values in outputs.items():
                assert np.ptp(values) > 1e-3
                actual = served[key] if len(outputs) > 1 else served
                np.testing.assert_allclose(actual, values, 0, 1e-5, err_msg=f"{name}/{key}")


def trained_outputs(run, raw):
    """Returns each signature's outputs from the trainer's own tables and model."""
    blueprint, embed, model = run.blueprint, run.state.embed, run.state.model
    features = {each.name: each for each in embed.features}
    draw = recjax.Draw(0, None, range(len(raw)), features, Catalogue.of(run.transform))
    with recjax.Pipeline(embed) as pipeline:
        batch = pipeline.put(blueprint.task.sample(run.transform.encode(raw), draw))
    model.eval()

    @nnx.jit
    def compute(embed, model, batch):
        inputs = inputs_of(embed.features, batch, embed(batch.ids)[0])
        signatures = signatures_of(blueprint.task, blueprint.data, embed.features)
        outputs = {}
        for name, each in signatures.items():
            dense = inputs.dense[:, np.array(blueprint.data.dense_places(each.dense), int)]
            own = dataclasses.replace(inputs, dense=dense)
            outputs[name] = collections.OrderedDict(each.outputs(model, own))
        return outputs

    return jax.device_get(compute(embed, model, batch))
