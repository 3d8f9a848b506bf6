"""A comparison as one self-contained page, with the runs' curves overlaid."""

import html

from recjax.comparing.comparison import Comparison
from recjax.display import html_table
from recjax.training.report.charts import Axis, Line, chart, thin
from recjax.training.report.document import document, note, section
from recjax.training.report.tables import title_of

_NUM_STYLES = 16


def render(comparison: Comparison) -> str:
    method, *warnings = comparison.notes()
    first, *others = (
        section(title, html_table("", header, rows)) for title, header, rows in comparison.tables()
    )
    title = f"{len(comparison.runs)} runs compared"
    figures = [
        ("eval", name, title_of(name), "On the validation rows.") for name in comparison.metrics
    ]
    figures.insert(1, ("train", "loss", "Training loss", "The mean since the point before."))
    parts = [
        f"<header><h1>{html.escape(title)}</h1>{note(method, 'method')}",
        *(note(warning, "warning") for warning in warnings),
        "</header>",
        first,
        '<h2>Curves</h2><div class="charts">',
        *(_overlaid(comparison, *figure) for figure in figures),
        "</div>",
        *others,
    ]
    return document(title, "\n".join(parts))


def _overlaid(comparison: Comparison, split: str, name: str, title: str, meaning: str) -> str:
    lines = [
        Line(run.name, _style(index), thin(run.history.series(split, name)), dots=split == "eval")
        for index, run in enumerate(comparison.runs)
    ]
    x = Axis.steps(int(max(line.points[:, 0].max(initial=1) for line in lines)))
    return chart(title, meaning, x, Axis.around(title, lines), lines, if_empty="No run has it.")


def _style(index: int) -> str:
    """Returns one of eight colours, which come again dashed."""
    is_dashed, colour = divmod(index % _NUM_STYLES, _NUM_STYLES // 2)
    return f"run-{colour}" + " dashed" * is_dashed
