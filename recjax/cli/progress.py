"""A run on the terminal: the model's summary, a progress bar, and evaluations."""

import collections
import datetime
import itertools
import time
from collections.abc import Iterator, Mapping, Sequence

from flax import nnx
from rich import box, progress
from rich.table import Table

from recjax.cli.tables import plain_console, print_slices
from recjax.config.run import RunConfig
from recjax.data import PreparedData
from recjax.display import format_bytes
from recjax.embeddings.collection import EmbeddingCollection
from recjax.embeddings.specs import tables_of
from recjax.tasks.metrics import Metrics
from recjax.training.observers import Observer
from recjax.training.resume.chain import Link
from recjax.training.resume.warm_start import WarmStart
from recjax.training.state import TrainState

_SECONDS_BETWEEN_LINES = 10


def _table_rows(embed: EmbeddingCollection) -> Iterator[tuple[str, ...]]:
    """Yields a row for each set of tables that are alike, however they are cut up or pooled."""
    specs = tables_of(embed.features)
    kernels = {
        piece.table.name: stacked.kernel.name
        for stacked in embed.stacks
        for piece in stacked.storage.stack.pieces
    }
    alike = collections.defaultdict(list)
    for placement in embed.plan.placements:
        shape = placement.table
        placed = "sharded" if placement.positions else "replicated"
        if shape.cache_fraction < 1:
            placed = f"offloaded, {100 * shape.cache_fraction:.3g}% cached"
        for spec in (specs[name] for name in shape.members or [shape.name]):
            notes = f"{type(spec.optimizer).__name__}, {placed}, {kernels[shape.name]} kernel"
            alike[spec.kind, shape.width, shape.bytes_per_row, notes].append(spec.vocabulary_size)
    for (kind, width, bytes_per_row, notes), sizes in alike.items():
        rows = sum(sizes)
        yield (
            f"{len(sizes)} {'hash ' * (kind == 'hash')}table(s)",
            f"{rows:,} x {width}",
            f"{rows * width:,}",
            format_bytes(rows * bytes_per_row),
            f"room to start with; {notes}" if kind == "hash" else notes,
        )


def summary(state: TrainState) -> Table:
    """Returns the parts of a model, with their shapes and sizes."""
    table = Table("Part", "Shape", "Parameters", "Memory", "Notes", box=box.SIMPLE_HEAD)
    table.columns[2].justify = table.columns[3].justify = "right"
    for cells in _table_rows(state.embed):
        table.add_row(*cells)
    parts = collections.defaultdict(list)
    for path, param in nnx.to_flat_state(nnx.state(state.model, nnx.Param)):
        parts[str(path[0])].append(param.get_value())
    for name, arrays in parts.items():
        shapes = [array.shape for array in arrays if array.ndim == 2]
        widths = [*shapes[0], *(shape[1] for shape in shapes[1:])] if shapes else []
        is_chain = all(a[1] == b[0] for a, b in itertools.pairwise(shapes))
        table.add_row(
            name,
            "-".join(map(str, widths)) if is_chain else "",
            f"{sum(array.size for array in arrays):,}",
            format_bytes(sum(array.size * array.dtype.itemsize for array in arrays)),
        )
    return table


class TerminalProgress(Observer):
    """Shows a bar on a terminal, and otherwise a line every few seconds."""

    def __init__(self, config: RunConfig) -> None:
        self._batch_size = config.train.batch_size
        self._console = plain_console()
        self._latest: tuple[str, Metrics] | None = None
        self._bar = progress.Progress(
            progress.BarColumn(),
            progress.TextColumn("{task.description}"),
            console=self._console,
            refresh_per_second=2,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._last_line = time.monotonic()
        self._last_update = 0.0
        self._speed: float | None = None
        self._first_step = 0

    def on_continue(self, chain: Sequence[Link]) -> None:
        link, self._first_step = chain[-1], chain[-1].step
        self._say(f"Continuing {link.parent} from step {link.step:,}")
        self._say(f"Its model on the new rows: {Metrics.of_line(link.next_day)}")
        if total := link.total:
            self._say(f"Vocabularies: {total.gained:,} value(s) gained, {total.expired:,} expired")

    def on_warm_start(self, warm_start: WarmStart) -> None:
        self._say(f"Warm start: {len(warm_start.taken)} part(s) from {warm_start.checkpoint}")
        if warm_start.new:
            self._say(f"Starting anew: {', '.join(warm_start.new)}")

    def on_start(self, state: TrainState, data: PreparedData, step: int, last_step: int) -> None:
        self._last_step, first = last_step, self._first_step
        kind = "synthetic rows" if data.transform is None else "rows"
        held_out = f"{data.eval.num_rows:,}" if data.eval else "none"
        tested = f", {data.test.num_rows:,} to test on" if data.test else ""
        self._say(f"Data: {data.train.num_rows:,} {kind} to train on, {held_out} held out{tested}")
        if data.num_skipped:
            self._say(f"Skipped {data.num_skipped:,} bad row(s)")
        self._say(f"Model: {type(state.model).__name__} on {state.embed.plan.hardware.name}")
        self._console.print(summary(state))
        if step and step >= last_step:
            self._say(f"The run has already reached step {step:,}; raise train.steps to go on")
        elif step > self._first_step:
            self._say(f"Resuming from step {step:,}")
        self._task = self._bar.add_task(
            "compiling", total=last_step - first, completed=step - first
        )
        self._bar.start()

    def on_step(self, step: int, loss: float, samples_per_second: float | None) -> None:
        self._speed = samples_per_second
        if (now := time.monotonic()) - self._last_update > 0.25:
            self._last_update = now
            done, text = step - self._first_step, self._describe(step, loss)
            self._bar.update(self._task, completed=done, description=text)

    def on_log(self, step: int, values: Mapping[str, float]) -> None:
        is_due = time.monotonic() - self._last_line > _SECONDS_BETWEEN_LINES
        if step == self._last_step or (is_due and self._bar.disable):
            self._last_line = time.monotonic()
            self._say(self._describe(step, values["loss"]))

    def on_eval(self, step: int, metrics: Metrics) -> None:
        self._say(f"step {step:,}: {metrics}")
        self._latest = f"Held-out rows at step {step:,}", metrics

    def on_rate_cut(self, step: int, rate_scale: float) -> None:
        self._say(f"Validation has stalled, so the rate is cut to {rate_scale:.3g} of the config's")

    def on_test(self, step: int, metrics: Metrics) -> None:
        self._say(f"Test rows, with the weights of step {step:,}: {metrics}")
        self._latest = "Test rows", metrics

    def on_interrupt(self, step: int) -> None:
        self._say(f"Interrupted, and saved at step {step:,}. The same command resumes.")

    def close(self) -> None:
        if not self._bar.disable:
            self._bar.stop()
        if self._latest:
            print_slices(*self._latest)

    def _say(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def _describe(self, step: int, loss: float) -> str:
        """The speed is the whole run's, as in `result.json`: that of a few steps is erratic."""
        speed, text = self._speed, f"step {step:,} of {self._last_step:,}: loss {loss:.4f}"
        if not speed:
            return text
        seconds = round((self._last_step - step) * self._batch_size / speed)
        return f"{text}, {speed:,.0f} samples/s, {datetime.timedelta(seconds=seconds)} left"
