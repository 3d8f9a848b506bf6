"""`tune`, which loads Optuna only when it is called."""

import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any, Literal

from recjax.config.run import RunConfig
from recjax.errors import InputError


@dataclasses.dataclass(frozen=True)
class Trial:
    """One run of a search.

    Attributes:
        settings: Its values of the searched keys, as overrides for `load_config`.
        value: Its `metric` on the validation rows; for a pruned one, when it was stopped.
        workdir: Its work folder; for a repeat of earlier settings, that of the first.
        error: Why it failed.
    """

    number: int
    settings: tuple[str, ...]
    state: Literal["complete", "pruned", "failed"]
    metric: str
    value: float | None
    workdir: str
    error: str | None = None


def tune(
    config: RunConfig,
    data: Any,
    workdir: str | os.PathLike[str],
    *,
    trials: int,
    search: Sequence[str],
    metric: str | None = None,
    on_trial: Callable[[Trial], None] = lambda trial: None,
    show_progress: bool = False,
) -> list[Trial]:
    """Trains runs with different settings, and writes the best as `best.toml`.

    The same call resumes the search, and processes that make it at once share the work.

    Args:
        data: As for `train`. It must have validation rows, which alone decide.
        trials: How many the search has in all, over all calls and machines.
        search: Such as `optimizer.learning_rate=log:1e-4..1e-1` and `embeddings.dim=8,16,32`.
        metric: By default `checkpoint.best_metric`, or else the task's first.
        on_trial: Hears of each trial that this call ends.

    Returns:
        The finished trials, with the best first.
    """
    try:
        from recjax.tuning.search import Search
    except ModuleNotFoundError as error:
        if (error.name or "").partition(".")[0] != "optuna":
            raise
        raise InputError("Tuning needs the package optuna. Install recjax[tune].") from error
    if not isinstance(config, RunConfig):
        raise InputError(f"tune takes what recjax.load_config returns; got {config!r}.")
    if trials < 1:
        raise InputError(f"A search needs at least one trial; got {trials}.")
    return Search(config, data, workdir, search, metric, show_progress).run(trials, on_trial)
