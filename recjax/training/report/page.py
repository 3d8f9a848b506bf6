"""Lays the page out. Every text goes through `html.escape`, here or in what this calls."""

import dataclasses
import html
from collections.abc import Sequence
from typing import Any

import numpy as np

from recjax.data.fitted.profile import Profile
from recjax.display import format_bytes, html_table
from recjax.embeddings.specs import FeatureSpec
from recjax.sharding.estimate import estimate
from recjax.sharding.plan import Plan
from recjax.tasks.metrics import Metrics
from recjax.training.report.chain import chain_section
from recjax.training.report.charts import Axis, Line, chart, empty_chart, thin
from recjax.training.report.curves import Curves
from recjax.training.report.document import document, flatten, note, section
from recjax.training.report.history import History
from recjax.training.report.memory import memory_bars
from recjax.training.report.tables import metrics_table, profile_tables, slice_tables, title_of
from recjax.training.resume.chain import Link

_DIAGONAL = np.array([[0.0, 0.0], [1.0, 1.0]])
_FORMATS = {"accuracy": ".2%", "calibration": ".3f"}
_MEANINGS = {
    "auc": "The chance that a positive row outscores a negative one.",
    "pr_auc": "The average precision; chance gives the share of positives.",
    "ne": "The logloss over that of always predicting the mean label.",
    "gauc": "The AUC within each group, weighted by its rows.",
}


@dataclasses.dataclass(kw_only=True)
class RunSummary:
    """All that the page shows.

    Attributes:
        metrics: The names of the task's.
        curves: By a label's prefix, of the latest evaluation since the run was started or resumed.
        latest: A step and its evaluation; likewise `best`, and `test` for the test rows.
        best_possible_auc: That of the true probabilities behind planted clicks.
        peak_bytes: The most that one of this host's devices has held, if they can tell.
        chain: That of a continued run.
    """

    name: str
    model: str
    settings: dict[str, Any]
    features: Sequence[FeatureSpec]
    plan: Plan
    is_synthetic: bool
    train_rows: int
    eval_rows: int
    step: int
    last_step: int
    history: History
    metrics: Sequence[str] = ("auc", "logloss", "accuracy", "calibration")
    has_ended: bool = False
    curves: dict[str, Curves] = dataclasses.field(default_factory=dict)
    latest: tuple[int, Metrics] | None = None
    best: tuple[int, Metrics] | None = None
    test: tuple[int, Metrics] | None = None
    test_rows: int = 0
    profile: Profile | None = None
    warnings: Sequence[str] = ()
    best_possible_auc: float | None = None
    peak_bytes: int | None = None
    chain: Sequence[Link] = ()

    @property
    def step_axis(self) -> Axis:
        return Axis.steps(self.step, self.chain[-1].step if self.chain else 0)


def render(run: RunSummary) -> str:
    """Returns a whole HTML document that has no script and loads nothing."""
    kinds = {"Held out": run.latest, "Held out, best": run.best, "Test": run.test}
    evaluations = {f"{kind}, step {each[0]:,}": each[1] for kind, each in kinds.items() if each}
    if run.latest and run.best and run.latest[0] == run.best[0]:
        del evaluations[f"Held out, step {run.latest[0]:,}"]
    parts = [
        f"<header>{_header(run)}</header>",
        f'<dl class="tiles">{_tiles(run)}</dl>',
        _charts(run),
        section("Metrics", metrics_table(run.metrics, evaluations)),
        chain_section(run.chain, run.metrics),
        section("Slices", slice_tables(evaluations)),
        section("Data", profile_tables(run.profile)),
        section("Memory per device", _memory(run), "text"),
        section("Placement", run.plan._repr_html_(), "text"),
        section("Details", _details(run), "text"),
    ]
    return document(run.name, "\n".join(parts))


def _header(run: RunSummary) -> str:
    if run.step >= run.last_step:
        progress = f"Finished after {run.step:,} steps"
    else:
        verb = "Stopped" if run.has_ended else "Last seen running"
        progress = f"{verb} at step {run.step:,} of {run.last_step:,}"
    rows = f"{run.train_rows:,} {'synthetic' if run.is_synthetic else 'training'} rows"
    held_out = f"{run.eval_rows:,}" if run.eval_rows else "none"
    rows += f", {held_out} held out" + (f", {run.test_rows:,} to test on" if run.test_rows else "")
    line = f"{run.model} on {run.plan.hardware.name}. {rows}. {progress}."
    header = f"<h1>{html.escape(run.name)}</h1><p>{html.escape(line)}</p>"
    if run.is_synthetic:
        header += (
            '<p class="warning"><b>Synthetic data.</b> These rows were generated, so loss and AUC '
            "say nothing about real clicks.</p>"
        )
    return header + "".join(note(warning, "warning") for warning in run.warnings)


def _by_label(run: RunSummary) -> dict[str, list[str]]:
    """Returns the metrics' names by what stands before their last part, such as `like/`."""
    names: dict[str, list[str]] = {}
    for name in run.metrics:
        names.setdefault(name[: name.rfind("/") + 1], []).append(name)
    return names or {"": []}


def _tiles(run: RunSummary) -> str:
    history, labels = run.history, _by_label(run)
    logged = max(history.steps("train", "loss"), default=None)
    speeds = history.series("train", "samples_per_second")[:, 1]
    when, figures = "not evaluated", {}
    if shown := run.test or run.latest:
        when, figures = f"{'test' if run.test else 'held out'}, step {shown[0]:,}", vars(shown[1])
    tiles = [
        (html.escape(title_of(name)), _show(figures.get(name), _format(name)), when)
        for names in labels.values()
        for name in names[: 4 if len(labels) == 1 else 1]
    ]
    loss = _show(history.at("train", "loss", logged), ".4f")
    tiles.append(("Training loss", loss, "latest logged mean"))
    tiles.append(("Samples/s", _show(np.median(speeds) if speeds.size else None, ",.0f"), "median"))
    return "".join(
        f"<div><dt>{title}</dt><dd>{value}<small>{note}</small></dd></div>"
        for title, value, note in tiles
    )


def _charts(run: RunSummary) -> str:
    """Returns the charts of training, and those of each label: together if there is one."""
    loss, speed = _of_training(run)
    labels = {
        prefix: "".join(_over_time(run, prefix, name) for name in names) + _of_scores(run, prefix)
        for prefix, names in _by_label(run).items()
    }
    groups = {"Training and evaluation": loss + labels.pop("", "") + speed}
    groups |= {f"Label: {prefix[:-1]}": charts for prefix, charts in labels.items()}
    return "".join(
        f'<h2>{html.escape(title)}</h2><div class="charts">{charts}</div>'
        for title, charts in groups.items()
    )


def _line(run: RunSummary, name: str, split: str, figure: str) -> Line:
    return Line(name, split, thin(run.history.series(split, figure)), dots=split == "eval")


def _of_training(run: RunSummary) -> tuple[str, str]:
    x, unlogged = run.step_axis, "No step has been logged."
    losses = [_line(run, "training loss", "train", "loss")]
    if "logloss" in run.metrics:
        losses.append(_line(run, "held-out logloss", "eval", "logloss"))
    speed = _line(run, "samples/s", "train", "samples_per_second")
    speed_axis = Axis.linear("samples per second", 0, speed.points[:, 1].max(initial=1))
    means = "The training loss is the mean since the point before."
    clock = "With input; without compilation, evaluation and saves."
    return (
        chart("Loss", means, x, Axis.around("loss", losses), losses, if_empty=unlogged),
        chart("Throughput", clock, x, speed_axis, [speed], if_empty="No step has been timed."),
    )


def _over_time(run: RunSummary, prefix: str, name: str) -> str:
    if name == "logloss" or (own := name.removeprefix(prefix)) in _FORMATS:
        return ""
    x, title = run.step_axis, title_of(own)
    lines = [_line(run, "held out", "eval", name)]
    if name == "auc" and (best := run.best_possible_auc):
        lines.append(Line("best possible", "guide", np.array([[x.low, best], [x.high, best]])))
    meaning, y = _MEANINGS.get(own, "On the held-out rows."), Axis.around(title, lines)
    return chart(title, meaning, x, y, lines, if_empty=_why_no_auc(run, prefix))


def _of_scores(run: RunSummary, prefix: str) -> str:
    reason = _why_no_auc(run, prefix)
    if not (curves := run.curves.get(prefix)):
        titles = ("ROC curve", "Calibration", "Scores") if f"{prefix}auc" in run.metrics else ()
        return "".join(empty_chart(title, reason) for title in titles)
    sample = "a random " * curves.is_sample
    source = f"On {sample}{curves.num_rows:,} held-out rows at step {curves.step:,}."

    low = curves.calibration.min() if curves.is_numeric else 0
    x = Axis.linear(
        "predicted" + " probability" * (not curves.is_numeric), low, curves.calibration.max()
    )
    y = dataclasses.replace(x, title="observed mean" if curves.is_numeric else "observed rate")
    bins = Line("bins of rows, by score", "eval", curves.calibration, dots=True)
    perfect = Line("perfect", "guide", x.low + (x.high - x.low) * _DIAGONAL)
    calibration = chart("Calibration", source, x, y, [bins, perfect])
    if curves.is_numeric:
        return calibration

    lines = [Line("model", "eval", curves.roc), Line("chance", "guide", _DIAGONAL)]
    x, y = Axis.linear("false positive rate", 0, 1), Axis.linear("true positive rate", 0, 1)
    roc = chart("ROC curve", source, x, y, lines, if_empty=reason)

    lines = [Line("positives", "eval", curves.clicks), Line("other rows", "others", curves.others)]
    top, most = np.concatenate([curves.clicks, curves.others]).max(axis=0)
    x, y = Axis.linear("predicted probability", 0, top), Axis.linear("share of the class", 0, most)
    return roc + calibration + chart("Scores", source, x, y, lines)


def _why_no_auc(run: RunSummary, prefix: str) -> str:
    if not run.eval_rows:
        return "No rows are held out."
    if (curves := run.curves.get(prefix)) and not len(curves.roc):
        return "Undefined: the rows are all clicks, or none is."
    if run.latest and run.latest[0] >= run.step and run.has_ended:
        return "Undefined on these rows."
    return "Drawn at the next evaluation."


def _memory(run: RunSummary) -> str:
    plan, figures = run.plan, estimate(run.plan)
    limit = f" of its {format_bytes(plan.hardware.hbm_bytes)}" if plan.hardware.hbm_bytes else ""
    text = (
        f"By the planner's estimate each device needs {format_bytes(figures.hbm_bytes)}{limit}. "
        f"Tables and their optimizer state take {format_bytes(figures.table_bytes)}, and their "
        f"exchanges bring it {format_bytes(figures.exchange_bytes)} a step."
    )
    if run.peak_bytes:
        text += f" The measured peak on the first host is {format_bytes(run.peak_bytes)}."
    if plan.data_size > 1:
        text += f" {plan.data_size:,} devices hold a copy of each position."
    return f"<p>{text}</p>{memory_bars(plan)}"


def _details(run: RunSummary) -> str:
    evaluations = [(f"{step:,}", *_evaluation(run, step)) for step in _evaluated_steps(run)]
    features = [(f.name, f.table.name, f.table.kind, f.bag_size, f.combiner) for f in run.features]
    tables: dict[str, tuple[tuple[str, ...], list[Any]]] = {
        "Evaluations": (("Step", *_titles(run)), evaluations),
        "Features": (("Feature", "Table", "Kind", "Ids per sample", "Combiner"), features),
        "Settings": (("Key", "Value"), list(flatten(run.settings))),
    }
    return "".join(
        f"<details><summary>{title} ({len(rows):,})</summary>{html_table('', *table)}</details>"
        for title, table in tables.items()
        if (rows := table[1])
    )


def _titles(run: RunSummary) -> list[str]:
    return [title_of(name) for name in run.metrics]


def _evaluated_steps(run: RunSummary) -> list[int]:
    return sorted({step for name in run.metrics for step in run.history.steps("eval", name)})


def _evaluation(run: RunSummary, step: int | None) -> list[str]:
    return [_show(run.history.at("eval", name, step), _format(name)) for name in run.metrics]


def _format(metric: str) -> str:
    return _FORMATS.get(metric.rpartition("/")[2], ".4f")


def _show(value: float | None, spec: str) -> str:
    return "n/a" if value is None else format(value, spec)
