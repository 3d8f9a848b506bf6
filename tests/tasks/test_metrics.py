import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import metrics

import recjax
from recjax.tasks.label_metrics import troubles
from recjax.tasks.metrics import LABEL_METRICS, Scores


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


@settings(max_examples=25)
@given(st.integers(0, 2**32), st.integers(2, 200), st.sampled_from([0, 6]), st.booleans())
def test_weighted_metrics_equal_scikit_learns(seed, size, decimals, is_weighted):
    rng = np.random.default_rng(seed)
    logits, labels = rng.normal(size=size).round(decimals), np.r_[0, 1, rng.random(size - 2) < 0.3]
    weights = np.r_[1, 2, rng.choice([0, 0.3, 7], size - 2)] if is_weighted else np.ones(size)
    groups = np.r_[0, 0, rng.integers(5, size=size - 2)] * 2**60 - 1
    chances, by = 1 / (1 + np.exp(-logits)), {"sample_weight": weights}
    rate = np.average(labels, weights=weights)
    within = [(groups == group) & (weights > 0) for group in set(groups)]
    within = [each for each in within if len(set(labels[each])) == 2]
    areas = [metrics.roc_auc_score(labels[x], logits[x], sample_weight=weights[x]) for x in within]
    expected = {
        "auc": metrics.roc_auc_score(labels, logits, **by),
        "logloss": (loss := metrics.log_loss(labels, chances, **by)),
        "accuracy": metrics.accuracy_score(labels, chances >= 0.5, **by),
        "calibration": np.average(chances, weights=weights) / rate,
        "pr_auc": metrics.average_precision_score(labels, logits, **by),
        "ne": loss / metrics.log_loss(labels, np.full(size, rate), **by),
        "gauc": np.average(areas, weights=[weights[each].sum() for each in within]),
        "rmse": metrics.root_mean_squared_error(labels, logits, **by),
    }
    rows = Scores.of(logits, labels, weights if is_weighted else None, groups)
    formulas = LABEL_METRICS["binary"] | LABEL_METRICS["numeric"]
    found = {name: each.compute(rows) for name, each in formulas.items()}
    assert found == pytest.approx(expected, abs=1e-11)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ({"logits": [0.3, 0.3], "labels": [0, 1]}, "Every row gets the same score"),
        ({"logits": [23962, 23962], "labels": [0, 1]}, "logloss has blown up to 11,981"),
        ({"a/predictions": [1e3, 2e3], "a/labels": [4, 5]}, "rmse of 'a' has blown up"),
        ({"logits": [2, -1], "labels": [0, 1]}, ""),
        ({"logits": [1e4, 1, -1], "labels": [0, 1, 0], "weights": [0, 1, 1]}, ""),
        ({"logits": [[1, 1], [1, 1]], "labels": [0, 1]}, ""),
    ],
)
def test_useless_scores_are_noticed(rows, message):
    found = troubles({name: np.array(each, np.float32) for name, each in rows.items()})
    assert len(found) == bool(message) and message in "".join(found.values())


def test_tied_scores_give_one_half():
    assert recjax.compute_metrics([3] * 5, [0, 1, 0, 0, 1]).auc == 0.5


def test_one_class_is_undefined():
    result = recjax.compute_metrics([1, 2], [0, 0])
    assert (result.auc, result.calibration, result.pr_auc, result.ne) == (None,) * 4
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
