import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recjax.errors import InputError
from recjax.tasks.loss import LossConfig, sample_losses

LOGITS = np.array([-6, -1, 0, 0.5, 2, 7], np.float32)
LABELS = np.array([1, 0, 1, 0.75, 1, 0], np.float32)


@pytest.mark.parametrize("kind", ["bce", "mse"])
@pytest.mark.parametrize(("weights", "margin"), [((1, 1), 0), ((0.5, 3), 0), ((1, 1), 0.01)])
def test_losses_equal_the_formula_on_probabilities(kind, weights, margin):
    p = np.clip(1 / (1 + np.exp(-LOGITS.astype(float))), margin, 1 - margin)
    bce = -LABELS * np.log(p) - (1 - LABELS) * np.log(1 - p)
    expected = (bce if kind == "bce" else (p - LABELS) ** 2) * np.take(weights, LABELS.astype(int))
    config = LossConfig(kind=kind, class_weights=weights, clip_probability=margin)
    np.testing.assert_allclose(sample_losses(config, LOGITS, LABELS), expected, rtol=1e-5)


def test_a_clipped_sample_has_no_gradient():
    config = LossConfig(clip_probability=0.01)
    grads = jax.grad(lambda logits: sample_losses(config, logits, LABELS).sum())(LOGITS)
    assert (np.asarray(grads) == 0).tolist() == [True, False, False, False, False, True]


def test_extreme_logits_give_finite_losses():
    losses = sample_losses(LossConfig(), jnp.array([-200.0, 200.0]), jnp.array([1.0, 0.0]))
    np.testing.assert_allclose(losses, [200, 200])


@pytest.mark.parametrize("margin", [-0.1, 0.5])
def test_a_margin_that_leaves_no_probability_is_refused(margin):
    with pytest.raises(InputError, match="clip_probability"):
        LossConfig(clip_probability=margin)
