"""The report's tables of metrics, slices and columns."""

from collections.abc import Mapping, Sequence

from recjax.data.fitted.profile import Profile
from recjax.display import html_table
from recjax.tasks.metrics import Metrics, show_metric
from recjax.training.report.document import note

_TITLES = {
    "auc": "AUC",
    "logloss": "Logloss",
    "accuracy": "Accuracy",
    "calibration": "Calibration",
    "pr_auc": "PR-AUC",
    "ne": "Normalised entropy",
    "gauc": "GAUC",
    "rmse": "RMSE",
}


def title_of(metric: str) -> str:
    """Returns a heading such as `AUC`, or `like: AUC` for one of several labels."""
    label, _, name = metric.rpartition("/")
    return f"{label}: " * bool(label) + _TITLES[name] if name in _TITLES else metric


def metrics_table(names: Sequence[str], evaluations: Mapping[str, Metrics]) -> str:
    """Returns a row for each metric, and a column for each of the named evaluations."""
    if not evaluations:
        return ""
    rows = [
        [name, *(show_metric(name, vars(each).get(name)) for each in evaluations.values())]
        for name in names
    ]
    rows.append(["rows", *(f"{each.eval_rows:,}" for each in evaluations.values())])
    return html_table("", ["Metric", *evaluations], rows)


def slice_tables(evaluations: Mapping[str, Metrics]) -> str:
    return "".join(
        html_table(name, *each.slice_table()) for name, each in evaluations.items() if each.slices
    )


def profile_tables(profile: Profile | None) -> str:
    if profile is None:
        return ""
    rows = [
        [
            each.name,
            _share(each.missing),
            _count(each.distinct, each.distinct_is_exact),
            _share(each.unseen),
        ]
        for each in profile.columns
    ]
    tables = html_table("", ["Column", "Missing", "Distinct", "Unseen"], rows) + note(
        "Distinct counts the values in the training rows; with a +, only in the first of them. "
        "Unseen is the share of held-out values that training did not see, or saw too rarely to "
        "keep."
    )
    if unmatched := [[name, f"{count:,}"] for name, count in profile.unmatched.items()]:
        tables += html_table("", ["Side table", "Rows of the log whose key it lacks"], unmatched)
    return tables


def _count(value: int | None, is_exact: bool) -> str:
    return "" if value is None else f"{value:,}" + "+" * (not is_exact)


def _share(value: float | None) -> str:
    if value is None:
        return ""
    return "< 0.1%" if 0 < value < 0.001 else f"{value:.1%}"
