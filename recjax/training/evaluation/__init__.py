"""Scoring held-out rows: during a run, afterwards, by slices, and feature by feature."""

from recjax.training.evaluation.saved_run import evaluate, feature_importance

__all__ = ["evaluate", "feature_importance"]
