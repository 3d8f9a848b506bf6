"""The report's account of a chain of continued runs: next-day quality and drift."""

import itertools
from collections.abc import Sequence

import numpy as np

from recjax.display import html_table
from recjax.tasks.metrics import show_metric
from recjax.training.report.charts import Axis, Line, chart
from recjax.training.report.document import note, section
from recjax.training.report.tables import title_of
from recjax.training.resume.chain import Change, Figures, Link

_CHANGES = "Unseen", "Gained", "Expired"


def chain_section(chain: Sequence[Link], metrics: Sequence[str]) -> str:
    """Returns nothing for a run that continues no other."""
    if not chain:
        return ""
    last, shown = chain[-1], _leading(metrics)
    quality = [
        [
            name,
            show_metric(name, last.held_out.get(name)),
            show_metric(name, last.next_day.get(name)),
        ]
        for name in metrics
    ]
    quality.append(["rows", _rows(last.held_out), _rows(last.next_day)])
    body = note(f"This run continues {last.parent} from step {last.step:,}.") + html_table(
        "The parent's model", ["Metric", "Its own held-out rows", "The new rows"], quality
    )
    runs = [
        [
            link.parent,
            f"{link.step:,}",
            f"{link.train_rows:,}",
            *(show_metric(name, link.next_day.get(name)) for name in shown),
            *(_cells(link.total) if last.total else ()),
        ]
        for link in reversed(chain)
    ]
    header = ["Model", "Step", "New training rows", *map(title_of, shown)]
    body += html_table(
        "Each model on the next run's rows", header + list(_CHANGES) * bool(last.total), runs
    )
    if features := [[name, *_cells(change)] for name, change in last.features.items()]:
        body += note(
            "Unseen is the share of the new rows' values that the model had no id for. Gained and "
            "expired count a vocabulary's values."
        )
        table = html_table("", ["Feature", *_CHANGES], features)
        body += f"<details><summary>This run's vocabularies</summary>{table}</details>"
    drift = f'<h2>Drift</h2><div class="charts">{_charts(chain, shown)}</div>'
    return section("Next-day quality", body) + drift


def _leading(metrics: Sequence[str]) -> list[str]:
    """Returns the first four metrics, or with several labels the first two of each."""
    labels = [[*own] for _, own in itertools.groupby(metrics, lambda x: x.rpartition("/")[0])]
    return [name for own in labels for name in own[: 4 if len(labels) == 1 else 2]]


def _charts(chain: Sequence[Link], metrics: Sequence[str]) -> str:
    x = Axis.steps(chain[-1].step, chain[0].step)

    def line(name: str, style: str, values: Sequence[float | None]) -> Line:
        points = [(link.step, y) for link, y in zip(chain, values, strict=True) if y is not None]
        return Line(name, style, np.array(points, float).reshape(-1, 2), dots=True)

    def drawn(title: str, meaning: str, *lines: Line) -> str:
        return chart(title, meaning, x, Axis.around(title, lines), lines, if_empty="Undefined.")

    charts = [
        drawn(
            title_of(name),
            "A point for each run's model, at the step that the next run took over.",
            line("the next run's rows", "eval", [link.next_day.get(name) for link in chain]),
            line("its own held-out rows", "train", [link.held_out.get(name) for link in chain]),
        )
        for name in metrics
    ]
    if chain[-1].total:
        shares = line("all features", "eval", [x.total.unseen if x.total else None for x in chain])
        charts.append(drawn("Unseen values", "Their share of the next run's values.", shares))
    return "".join(charts)


def _cells(change: Change | None) -> list[str]:
    if change is None:
        return [""] * len(_CHANGES)
    unseen = "" if change.unseen is None else f"{change.unseen:.1%}"
    return [unseen, f"{change.gained:,}", f"{change.expired:,}"]


def _rows(figures: Figures) -> str:
    return f"{figures.get('eval_rows') or 0:,.0f}"
