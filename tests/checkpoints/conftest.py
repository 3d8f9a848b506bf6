import types

import jax
import pytest

import recjax
from tests.checkpoints.loops import Loop


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """A loop on four devices that is saved after 8 steps, and then takes 4 more."""
    path, loop = tmp_path_factory.mktemp("saved"), Loop(4)
    assert loop.embed.dynamic_tables == {"large", "hash"}
    loop.train(range(8))
    assert loop.save(path) == 8
    values, losses = loop.values(), loop.train(range(8, 12))
    return types.SimpleNamespace(**locals(), later_values=loop.values())


@pytest.fixture(scope="session")
def tables():
    """One static table, and its optimizer."""
    table = recjax.TableSpec("t", 5, 2, optimizer=recjax.Adagrad(0.1))
    features = [recjax.FeatureSpec("t", table)]
    embed = recjax.EmbeddingCollection(features, devices=jax.devices()[:2], kernel="xla")
    return embed, recjax.RowOptimizer(embed)
