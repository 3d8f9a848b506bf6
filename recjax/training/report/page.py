"""Lays the page out. Every text goes through `html.escape`, here or in what this calls."""

import dataclasses
import html
import importlib.resources
import json
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from recjax.display import format_bytes, html_table
from recjax.embeddings.specs import FeatureSpec
from recjax.sharding.estimate import estimate
from recjax.sharding.plan import Plan
from recjax.training.report.charts import Axis, Line, chart, empty_chart, thin
from recjax.training.report.curves import Curves
from recjax.training.report.history import History
from recjax.training.report.memory import memory_bars

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_DIAGONAL = np.array([[0.0, 0.0], [1.0, 1.0]])
_TITLES = {"auc": "AUC", "logloss": "Logloss", "accuracy": "Accuracy", "calibration": "Calibration"}
_FORMATS = {"accuracy": ".2%", "calibration": ".3f"}


@dataclasses.dataclass(kw_only=True)
class RunSummary:
    """All that the page shows.

    Attributes:
        metrics: The names of the task's.
        curves: Of the latest evaluation since the run was started or resumed.
        best_possible_auc: That of the true probabilities behind planted clicks.
        peak_bytes: The most that one of this host's devices has held, if they can tell.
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
    metrics: Sequence[str] = tuple(_TITLES)
    has_ended: bool = False
    curves: Curves | None = None
    best_possible_auc: float | None = None
    peak_bytes: int | None = None


def render(run: RunSummary) -> str:
    """Returns a whole HTML document that has no script and loads nothing."""
    style = importlib.resources.files(__package__).joinpath("style.css").read_text("utf-8")
    return f"""<!doctype html>
<html lang="en">
<head>
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="{_POLICY}">
<title>{html.escape(run.name)} - recjax</title>
<style>{style}</style>
</head>
<body>
<header>{_header(run)}</header>
<dl class="tiles">{_tiles(run)}</dl>
<h2>Training and evaluation</h2>
<div class="charts">{_over_time(run)}{_of_scores(run)}</div>
<h2>Memory per device</h2>
<section>{_memory(run)}</section>
<h2>Placement</h2>
<section>{run.plan._repr_html_()}</section>
<h2>Details</h2>
<section>{_details(run)}</section>
</body>
</html>
"""


def _header(run: RunSummary) -> str:
    if run.step >= run.last_step:
        progress = f"Finished after {run.step:,} steps"
    else:
        verb = "Stopped" if run.has_ended else "Last seen running"
        progress = f"{verb} at step {run.step:,} of {run.last_step:,}"
    rows = f"{run.train_rows:,} {'synthetic' if run.is_synthetic else 'training'} rows"
    held_out = f"{run.eval_rows:,}" if run.eval_rows else "none"
    line = f"{run.model} on {run.plan.hardware.name}. {rows}, {held_out} held out. {progress}."
    header = f"<h1>{html.escape(run.name)}</h1><p>{html.escape(line)}</p>"
    if run.is_synthetic:
        header += (
            '<p class="warning"><b>Synthetic data.</b> These rows were generated, so loss and AUC '
            "say nothing about real clicks.</p>"
        )
    return header


def _tiles(run: RunSummary) -> str:
    history = run.history
    evaluated = max(_evaluated_steps(run), default=None)
    logged = max(history.steps("train", "loss"), default=None)
    speeds = history.series("train", "samples_per_second")[:, 1]
    when = "not evaluated" if evaluated is None else f"held out, step {evaluated:,}"
    figures = zip(_titles(run), _evaluation(run, evaluated), strict=True)
    tiles = [(html.escape(title), value, when) for title, value in figures]
    loss = _show(history.at("train", "loss", logged), ".4f")
    tiles.append(("Training loss", loss, "latest logged mean"))
    tiles.append(("Samples/s", _show(np.median(speeds) if speeds.size else None, ",.0f"), "median"))
    return "".join(
        f"<div><dt>{title}</dt><dd>{value}<small>{note}</small></dd></div>"
        for title, value, note in tiles
    )


def _over_time(run: RunSummary) -> str:
    def line(name: str, split: Any, figure: str) -> Line:
        return Line(name, split, thin(run.history.series(split, figure)), dots=split == "eval")

    x, unlogged = Axis.steps(run.step), "No step has been logged."
    losses = [line("training loss", "train", "loss")]
    if "logloss" in run.metrics:
        losses.append(line("held-out logloss", "eval", "logloss"))
    metrics = ""
    for name, title in zip(run.metrics, _titles(run), strict=True):
        if name == "logloss" or name.rpartition("/")[2] in _FORMATS:
            continue
        lines, note = [line(f"held-out {title}", "eval", name)], "On the held-out rows."
        if name == "auc":
            note = "The chance that a click outscores a non-click."
            if best := run.best_possible_auc:
                lines.append(
                    Line("best possible", "guide", np.array([[x.low, best], [x.high, best]]))
                )
        metrics += chart(
            title, note, x, Axis.around(title, lines), lines, if_empty=_why_no_auc(run)
        )
    speed = line("samples/s", "train", "samples_per_second")
    speed_axis = Axis.linear("samples per second", 0, speed.points[:, 1].max(initial=1))
    means = "The training loss is the mean since the point before."
    clock = "With input; without compilation, evaluation and saves."
    return (
        chart("Loss", means, x, Axis.around("loss", losses), losses, if_empty=unlogged)
        + metrics
        + chart("Throughput", clock, x, speed_axis, [speed], if_empty="No step has been timed.")
    )


def _of_scores(run: RunSummary) -> str:
    reason = _why_no_auc(run)
    if not (curves := run.curves):
        if "auc" not in run.metrics:
            return ""
        return "".join(
            empty_chart(title, reason) for title in ("ROC curve", "Calibration", "Scores")
        )
    sample = "a random " * curves.is_sample
    source = f"On {sample}{curves.num_rows:,} held-out rows at step {curves.step:,}."

    roc = [Line("model", "eval", curves.roc), Line("chance", "guide", _DIAGONAL)]
    x, y = Axis.linear("false positive rate", 0, 1), Axis.linear("true positive rate", 0, 1)
    charts = chart("ROC curve", source, x, y, roc, if_empty=reason)

    x = Axis.linear("predicted probability", 0, curves.calibration.max())
    y = dataclasses.replace(x, title="observed click rate")
    bins = Line("bins of rows, by score", "eval", curves.calibration, dots=True)
    charts += chart(
        "Calibration", source, x, y, [bins, Line("perfect", "guide", x.high * _DIAGONAL)]
    )

    spreads = [Line("clicks", "eval", curves.clicks), Line("other rows", "others", curves.others)]
    top, most = np.concatenate([curves.clicks, curves.others]).max(axis=0)
    x, y = Axis.linear("predicted probability", 0, top), Axis.linear("share of the class", 0, most)
    return charts + chart("Scores", source, x, y, spreads)


def _why_no_auc(run: RunSummary) -> str:
    if not run.eval_rows:
        return "No rows are held out."
    if run.curves and not len(run.curves.roc):
        return "Undefined: the rows are all clicks, or none is."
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
        "Settings": (("Key", "Value"), list(_flatten(run.settings))),
    }
    return "".join(
        f"<details><summary>{title} ({len(rows):,})</summary>{html_table('', *table)}</details>"
        for title, table in tables.items()
        if (rows := table[1])
    )


def _titles(run: RunSummary) -> list[str]:
    return [_TITLES.get(name, name) for name in run.metrics]


def _evaluated_steps(run: RunSummary) -> list[int]:
    return sorted({step for name in run.metrics for step in run.history.steps("eval", name)})


def _evaluation(run: RunSummary, step: int | None) -> list[str]:
    return [
        _show(run.history.at("eval", name, step), _FORMATS.get(name.rpartition("/")[2], ".4f"))
        for name in run.metrics
    ]


def _show(value: float | None, spec: str) -> str:
    return "n/a" if value is None else format(value, spec)


def _flatten(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in settings.items():
        if isinstance(value, dict) and value:
            yield from _flatten(value, f"{prefix}{key}.")
        elif value is not None:
            yield prefix + key, json.dumps(value, ensure_ascii=False)
