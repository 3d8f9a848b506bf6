"""Tables of figures on the terminal."""

from collections.abc import Iterable, Sequence

from rich import box
from rich.console import Console
from rich.table import Table

from recjax.tasks.metrics import Metrics


def plain_console(width: int | None = None) -> Console:
    """Returns a console that prints names and paths as they are, never as markup."""
    return Console(markup=False, highlight=False, emoji=False, width=width)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Prints every cell whole, however narrow the terminal is."""
    table = Table(*header, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for row in rows:
        table.add_row(*("".join(x if x.isprintable() else " " for x in cell) for cell in row))
    print(f"\n{title}:")
    plain_console(width=10_000).print(table)


def print_slices(title: str, metrics: Metrics) -> None:
    if metrics.slices:
        print_table(f"{title}, by slice", *metrics.slice_table())
