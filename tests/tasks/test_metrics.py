import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import recjax


@given(st.integers(0, 2**32), st.integers(2, 200), st.sampled_from([0, 1, 6]))
def test_metrics_equal_scikit_learns(seed, size, decimals):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=size).round(decimals), np.r_[0, 1, rng.random(size - 2) < 0.3]
    chances, result = 1 / (1 + np.exp(-logits)), recjax.compute_metrics(logits, labels)
    assert result.auc == pytest.approx(metrics.roc_auc_score(labels, logits), abs=1e-12)
    assert result.logloss == pytest.approx(metrics.log_loss(labels, chances), abs=1e-12)
    assert result.accuracy == metrics.accuracy_score(labels, chances >= 0.5)
    assert result.calibration == pytest.approx(chances.mean() / labels.mean())
    assert result.eval_rows == size


def test_tied_scores_give_one_half():
    assert recjax.compute_metrics([3] * 5, [0, 1, 0, 0, 1]).auc == 0.5


def test_one_class_is_undefined():
    result = recjax.compute_metrics([1, 2], [0, 0])
    assert (result.auc, result.calibration) == (None, None)
    assert "AUC undefined" in str(result)


def test_saturated_scores_keep_their_order_and_a_finite_loss():
    result = recjax.compute_metrics(np.float32([800, 900]), [0, 1])
    assert (result.auc, result.logloss) == (1, 400)


def test_counts_are_exact_past_float32():
    labels = np.ones(2**24 + 3, np.float32)
    labels[0] = 0
    result = recjax.compute_metrics(np.ones_like(labels), labels)
    assert (result.eval_rows, result.accuracy) == (2**24 + 3, (2**24 + 2) / (2**24 + 3))


@pytest.mark.parametrize(
    ("logits", "labels", "message"),
    [([], [], "at least one"), ([1], [1, 0], "one logit per label"), ([np.nan], [1], "not finite")],
)
def test_bad_scores_are_refused(logits, labels, message):
    with pytest.raises(recjax.InputError, match=message):
        recjax.compute_metrics(logits, labels)
