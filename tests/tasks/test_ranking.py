"""Several labels' losses and weights, against their formulas on probabilities."""

import jax
import numpy as np
import pytest
from flax import nnx

import recjax
from recjax.config.loading import config_from_dict
from recjax.data.columns.schema import LabelColumn
from recjax.tasks.loss import LabelLoss, LossConfig, joint_logits
from recjax.tasks.objective import mean_losses
from recjax.tasks.ranking import Ranking
from recjax.training.state import Blueprint

OUTPUTS = np.random.default_rng(0).normal(size=(5, 3)).astype(np.float32)
CLICK, BUY, PRICE = np.array([[1, 1, 0, 0, 1], [1, 0, 0, 1, 0], [3, 0, 1, -2, 0]], np.float32)
TARGETS = {"click": CLICK, "buy": BUY, "price": PRICE}
INPUTS = recjax.Inputs(OUTPUTS, {})


class Echo(nnx.Module):
    def __call__(self, dense, activations):
        return jax.numpy.asarray(dense)


def task(offset=0.0, **settings):
    labels = (
        LabelColumn("click", "click", logit_offset=offset),
        LabelColumn("buy", "buy"),
        LabelColumn("price", "price", "numeric"),
    )
    return Ranking(labels=labels, loss=LossConfig(labels=settings))


def losses(task, **weights):
    weights = {name: np.array(each, np.float32) for name, each in weights.items()}
    batch = recjax.Batch(OUTPUTS, {}, CLICK, np.ones(5, bool), targets=TARGETS, weights=weights)
    return jax.jit(lambda batch: mean_losses(task, Echo(), INPUTS, batch, batch))(batch)


def sigmoid(x):
    return 1 / (1 + np.exp(-x.astype(float)))


def bce(p, y):
    return -y * np.log(p) - (1 - y) * np.log(1 - p)


def test_the_loss_is_the_weighted_sum_of_each_labels_weighted_mean():
    rows, errors = [1, 0, 2, 1, 3], np.abs(OUTPUTS[:, 2] - PRICE)
    found = losses(task(buy=LabelLoss(weight=3), price=LabelLoss(huber_delta=1)), buy=rows)
    expected = {
        "click/loss": bce(sigmoid(OUTPUTS[:, 0]), CLICK).mean(),
        "buy/loss": 3 * np.average(bce(sigmoid(OUTPUTS[:, 1]), BUY), weights=rows),
        "price/loss": np.where(errors < 1, errors**2, 2 * errors - 1).mean(),
    }
    assert errors.min() < 1 < errors.max()
    assert found == pytest.approx(expected | {"loss": sum(expected.values())}, rel=1e-5)


@pytest.mark.parametrize("kept", [1, 0.25])
def test_a_label_that_follows_another_learns_the_product_on_every_row_where_it_is_known(kept):
    esmm = task(float(np.log(kept)), buy=LabelLoss(follows="click"))
    click, given = sigmoid(OUTPUTS[:, 0] + np.log(kept)), sigmoid(OUTPUTS[:, 1])
    # It is missing in a row without a click, where it must be 0, and in one with a click.
    found = losses(esmm, buy=[1, 1, 0, 1 / kept, 0])
    weights = [1, 1, 1 / kept, 1 / kept, 0]
    expected = np.average(bce(click * given, CLICK * BUY), weights=weights)
    assert found["buy/loss"] == pytest.approx(expected, rel=1e-5)
    served = jax.jit(lambda: esmm.signatures()["score"].outputs(Echo(), INPUTS))()
    for name, values in ("click", click), ("buy", click * given), ("buy_given_click", given):
        np.testing.assert_allclose(served[name], values, rtol=1e-5)


def test_the_chance_given_a_label_is_measured_only_where_that_is_1():
    esmm = task(buy=LabelLoss(follows="click"))
    batch = recjax.Batch(OUTPUTS, {}, CLICK, np.ones(5, bool), targets=TARGETS)
    rows = jax.device_get(jax.jit(lambda batch: esmm.collect(Echo(), INPUTS, batch))(batch))
    expected = bce(sigmoid(OUTPUTS[:, 1]), BUY)[CLICK == 1].mean()
    assert esmm.metrics()["buy_given_click/logloss"].compute(rows) == pytest.approx(expected)


def test_the_joint_logit_of_extreme_ones_is_exact():
    first, second = np.array([[200, -200, 200], [200, -200, -200]], np.float32)
    np.testing.assert_allclose(joint_logits(first, second), [200 - np.log(2), -400, -200], 1e-6)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"by": LabelLoss()}, "'by', which is no label"),
        ({"buy": LabelLoss(follows="clik")}, "'clik', which is no label"),
        ({"click": LabelLoss(follows="buy")}, "come after it"),
        ({"price": LabelLoss(follows="buy")}, "both must be binary"),
        ({"buy": LabelLoss(huber_delta=1)}, "for a numeric label"),
        (dict.fromkeys(["click", "buy", "price"], LabelLoss(weight=0)), "nothing would be learned"),
    ],
)
def test_settings_that_do_not_suit_the_labels_are_named(settings, message):
    with pytest.raises(recjax.InputError, match=message):
        task(**settings)


def test_settings_for_probabilities_are_not_ignored_beside_a_numeric_label():
    with pytest.raises(recjax.InputError, match="are for probabilities"):
        Ranking(labels=(LabelColumn("x", "x", "numeric"),), loss=LossConfig(class_weights=(1, 2)))


def test_each_label_has_its_own_wide_weights():
    data = {"labels": [{"column": "a"}, {"column": "b"}]}
    data["categorical"] = [{"columns": ["c"], "vocabulary_size": 3}]
    specs = Blueprint.stated(config_from_dict({"data": data, "model": {"kind": "deepfm"}})).specs
    assert {each.name: each.table.embedding_dim for each in specs} == {"c": 16, "c:wide": 2}
