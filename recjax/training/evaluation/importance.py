"""What each input is worth: how much worse the metrics get when it is shuffled among the rows."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping

from recjax.data import Dataset
from recjax.data.block import Block, Layout, concatenate
from recjax.data.columns.schema import Schema
from recjax.data.conversion import hashing
from recjax.tasks.metrics import Goal
from recjax.tasks.task import Metric, Rows
from recjax.training.evaluation.overlap import spread_blocks
from recjax.training.evaluation.scoring import figure_of

MAX_ROWS = 2**18


def importances(
    collect: Callable[[Dataset], Rows],
    metrics: Mapping[str, Metric],
    dataset: Dataset,
    schema: Schema,
) -> dict[str, dict[str, float | None]]:
    """Returns for each input what each metric loses. A loss is positive, whichever way is up."""
    block = concatenate([*map(dataset.read_block, spread_blocks(dataset, MAX_ROWS))])
    order, size = hashing.seed_words(block.num_rows, 0).argsort(), dataset.layout.block_rows

    def scores(rows: Block) -> list[float | None]:
        def read(number: int) -> Block:
            return rows.slice(number * size, (number + 1) * size)

        collected = collect(dataclasses.replace(dataset, num_rows=rows.num_rows, read_block=read))
        return [Goal.of(each).score(figure_of(each, collected)) for each in metrics.values()]

    shuffled: dict[str, list[tuple[str, slice]]] = {}
    for name, matrix, lines in _lines(dataset.layout, schema):
        shuffled.setdefault(name, []).append((matrix, lines))
    whole, result = scores(block), {}
    for name, places in shuffled.items():
        changed = concatenate([block])
        for matrix, lines in places:
            getattr(changed, matrix)[lines] = getattr(block, matrix)[lines][:, order]
        result[name] = {
            metric: None if before is None or after is None else before - after
            for metric, before, after in zip(metrics, whole, scores(changed), strict=True)
        }
    return result


def _lines(layout: Layout, schema: Schema) -> Iterator[tuple[str, str, slice]]:
    """Yields an input's name, a matrix of a block, and its lines there."""
    for line, column in enumerate(schema.dense, 1):
        yield column.column, "floats", slice(line, line + 1)
    for feature, values, lengths, weights in layout.slots:
        yield feature.name, "keys" if feature.vocabulary_size is None else "ints", values
        if lengths is not None:
            yield feature.name, "ints", slice(lengths, lengths + 1)
        if weights is not None:
            yield feature.name, "floats", weights
