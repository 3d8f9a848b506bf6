"""Exports a checkpoint of a work folder."""

import logging
import os
from typing import Any

from recjax.config.loading import config_to_dict
from recjax.exporting import writer
from recjax.serving.folder import Contents
from recjax.serving.records import DType
from recjax.sharding.hosts import is_first_host
from recjax.tasks.metrics import Goal
from recjax.tasks.rehearsal import signatures_of
from recjax.training.resume.trained_run import TrainedRun, load_run
from recjax.training.workdir import Step, Workdir


def export(
    workdir: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    dtype: DType = "float32",
    step: Step = None,
    since: str | os.PathLike[str] | None = None,
    model: Any = None,
    task: Any = None,
) -> Contents | None:
    """Exports a checkpoint of a work folder, as `export_model` does. Call it on every host.

    Args:
        step: A number or `"best"`; by default the latest, with a warning if a better one is kept.
        model: What `train` was given in another process, if that cannot be imported; like `task`.

    Returns:
        On the first host, what the export's manifest holds.
    """
    target = writer.Target.check(output, dtype, since)
    run = load_run(workdir, step=step, model=model, task=task)
    blueprint, config, embed = run.blueprint, run.blueprint.config, run.state.embed
    schema = run.transform.schema if run.transform else config.data.schema()
    evaluations = _evaluations(Workdir(workdir), run) if is_first_host() else {}
    if step is None:
        _warn_of_a_better_step(run, evaluations)
    return writer.write(
        target,
        embed,
        run.state.model,
        signatures_of(blueprint.task, blueprint.data, embed.features),
        [column.name for column in schema.dense],
        [feature.name for feature in blueprint.features if feature.weighted],
        run.transform,
        settings=config_to_dict(config)["model"],
        step=run.state.step,
        metrics=evaluations.get(run.state.step, {}),
    )


def _evaluations(folder: Workdir, run: TrainedRun) -> dict[int, dict[str, float | None]]:
    """Returns the held-out metrics of each checkpoint that has been evaluated."""
    steps = {*folder.steps(), run.state.step}
    return {
        step: {name: value for name, value in line.items() if name not in ("step", "split")}
        for (step, split), line in folder.read_metrics(max(steps)).items()
        if split == "eval" and step in steps
    }


def _warn_of_a_better_step(run: TrainedRun, evaluations: dict[int, dict[str, Any]]) -> None:
    metrics, step = run.blueprint.task.metrics(), run.state.step
    name = run.blueprint.config.checkpoint.best_metric or next(iter(metrics), "")
    values = {s: value for s, each in evaluations.items() if (value := each.get(name)) is not None}
    if step not in values or name not in metrics:
        return
    best = max(values, key=lambda each: Goal.of(metrics[name]).score(values[each]) or 0)
    if values[best] != values[step]:
        logging.getLogger(__name__).warning(
            "Exporting the last step, %d, whose %s is %.4f. Step %d is kept too, and has %.4f; "
            "to export that one, add --step=%d.",
            *(step, name, values[step], best, values[best], best),
        )
