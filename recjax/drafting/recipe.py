"""Chooses a model and how to train it, by the number of rows."""

import math
from typing import NamedTuple

from recjax.drafting.document import Entry


class _Recipe(NamedTuple):
    """Few rows need a small, slow MLP, which leaves most of the work to the linear part."""

    frequency_threshold: int
    dim: int
    hidden: tuple[int, ...]
    learning_rate: float
    batch_size: int
    epochs: int


_FEW = _Recipe(1, 8, (32,), 0.0003, 64, 5)
_SOME = _Recipe(1, 8, (32,), 0.001, 128, 4)
_MANY = _Recipe(5, 16, (128, 64), 0.0005, 256, 2)
_UNCOUNTED = _Recipe(10, 16, (256, 128), 0.001, 1024, 1)
_REPEATED_IDS = 0.01


def tables(
    num_train: int | None, rare_share: float, num_features: int, num_labels: int, has_bags: bool
) -> dict[str, list[Entry]]:
    """Returns the config's tables; of `[data]`, the keys that limit vocabularies.

    Args:
        num_train: The training rows, or `None` if there are more than a sample holds.
        rare_share: The largest share of rows in which a feature has a value that no other row has.
    """
    recipe, schedule = _UNCOUNTED, []
    if num_train is not None:
        recipe = _FEW if num_train < 10_000 else _SOME if num_train < 50_000 else _MANY
        if recipe is _MANY and rare_share < _REPEATED_IDS:  # Else it would memorize rare ids.
            recipe = recipe._replace(learning_rate=0.003, epochs=3)
        size = min(recipe.batch_size, 2 ** max(int(math.log2(max(num_train, 1) / 50)), 0))
        recipe = recipe._replace(batch_size=size)
        steps = recipe.epochs * math.ceil(num_train / size)
        schedule = [
            Entry("decay_steps", steps, "All steps of the run. Raise it with the rows or epochs."),
            Entry("decay_power", 1),
            Entry("end_rate", 0.0003),
        ]
    wide_rate = round(min(max(1 / num_features, 0.03), 0.3), 2)  # The features' steps add up.
    return {
        "data": [
            Entry(
                "frequency_threshold", recipe.frequency_threshold, "Rarer values count as unseen."
            ),
            Entry("unseen_rate", 0.01, "Trains the row that unseen values share."),
            *[Entry("max_vocabulary_size", 1_000_000)] * (num_train is None),
        ],
        "embeddings": [
            Entry("dim", recipe.dim),
            Entry("init_scale", 0.01),
            *[Entry("combiner", "sqrtn", "Long lists do not outweigh short ones.")] * has_bags,
            *[Entry("wide.dim", num_labels, "A weight for each label.")] * (num_labels > 1),
            Entry("wide.optimizer", {"kind": "adagrad", "learning_rate": wide_rate}),
        ],
        "model": [
            Entry("kind", "wide_deep", "A linear model, and an MLP for what that misses."),
            Entry("wide", "all"),
            Entry("top", [*recipe.hidden, 1]),
        ],
        "optimizer": [Entry("kind", "adam"), Entry("learning_rate", recipe.learning_rate)],
        "schedule": schedule,
        "train": [Entry("batch_size", recipe.batch_size), Entry("epochs", recipe.epochs)],
        "eval": [Entry("batch_size", 4096)],
    }
