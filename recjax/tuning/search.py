"""A study in a folder: who runs which trial, and which is the best.

A process holds a lease on the trial that it runs. So an unfinished trial without a live holder was
interrupted, and whoever finds it resumes it from its checkpoint.
"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Sequence
from typing import Any

import jax
import optuna
from optuna.trial import FrozenTrial, TrialState

from recjax.config.loading import config_from_dict, config_to_dict
from recjax.config.run import RunConfig
from recjax.data import PreparedData, prepare
from recjax.data.conversion import hashing
from recjax.errors import InputError
from recjax.storage import Lease, Path
from recjax.training.report.document import flatten
from recjax.training.resume.start import check_model
from recjax.training.workdir import Workdir
from recjax.tuning import space
from recjax.tuning.api import Trial
from recjax.tuning.best_config import stated, to_toml
from recjax.tuning.journal import Journal
from recjax.tuning.trial_run import run_trial

_UNPRUNED_TRIALS = 3
_CHECKED_DRAWS = 20
# They differ between machines, and change no result.
_LOCAL = ("sharding.", "embeddings.kernel", "embeddings.offload_dir", "embeddings.cache_fraction")


class Search:
    """Opens or creates the study. Its objective is the metric's `Goal.score`."""

    def __init__(
        self,
        config: RunConfig,
        data: Any,
        workdir: str | os.PathLike[str],
        search: Sequence[str],
        metric: str | None,
        show_progress: bool,
    ) -> None:
        self._folder, self._data = Path(workdir), data
        if jax.process_count() > 1:
            raise InputError("A trial runs on one host. Start tune on each host by itself.")
        if Workdir(workdir).config.exists():
            raise InputError(f"{workdir} is the folder of a run. Give the search one of its own.")
        self._metric = metric or config.checkpoint.best_metric or next(iter(config.metrics()), "")
        config.goal(self._metric, key="The metric to tune")
        if config.checkpoint.best_metric:
            checkpoint = dataclasses.replace(config.checkpoint, best_metric=self._metric)
            config = dataclasses.replace(config, checkpoint=checkpoint)
        self._config, self._spaces = config, space.parse(search, config)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self._check_spaces()
        self._storage = optuna.storages.JournalStorage(Journal(self._folder / "study"))
        self._study = optuna.create_study(
            storage=self._storage,
            study_name="recjax",
            direction="maximize",
            pruner=optuna.pruners.MedianPruner(n_startup_trials=_UNPRUNED_TRIALS),
            load_if_exists=True,
        )
        given = {k: v for k, v in flatten(stated(config)) if not k.startswith(_LOCAL)}
        given["the metric"] = self._metric
        given["the search"] = " ".join(sorted(each.replace(" ", "") for each in search))
        self._check_same(given)
        given["the data"] = self._prepare(show_progress).fingerprint
        self._check_same(given)
        if not self._study.trials:
            self._study.set_user_attr("given", given)

    def run(self, num_trials: int, on_trial: Callable[[Trial], None]) -> list[Trial]:
        """Runs trials until there are `num_trials`, and returns the finished ones."""
        self._resume(num_trials, on_trial)
        while len(self._study.trials) < num_trials:
            if (number := self._study.ask().number) < num_trials:
                self._attempt(number, on_trial)
        self._resume(num_trials, on_trial)
        trials = self._write_best()
        is_alone = len(trials) >= num_trials
        if is_alone and all(each.state == "failed" for each in trials):
            raise InputError(f"All {len(trials)} trials failed. The last one: {trials[-1].error}")
        return trials

    def _check_spaces(self) -> None:
        """Raises the mistake that all of some random settings have, such as a misspelt key."""
        draws = optuna.create_study(sampler=optuna.samplers.RandomSampler(0))
        for left in reversed(range(_CHECKED_DRAWS)):
            with contextlib.suppress(InputError) if left else contextlib.nullcontext():
                check_model(self._config_of(_settings(draws.ask(self._spaces).params)))
                return

    def _check_same(self, given: dict[str, str]) -> None:
        """Settings at their defaults are left out, so a later release's keys change nothing."""
        stored = self._study.user_attrs.get("given", given) if self._study.trials else given
        stored = {k: v for k, v in stored.items() if k in given or k != "the data"}
        if changed := [key for key in stored | given if stored.get(key) != given.get(key)]:
            raise InputError(
                f"The trials in {self._folder} differ from this search in {', '.join(changed)}, so "
                "they would not compare. Put that back, or choose a new folder."
            )

    def _prepare(self, show_progress: bool) -> PreparedData:
        config, data = self._config, self._data
        if not isinstance(data, PreparedData):
            data = prepare(
                config.data,
                data,
                self._folder / "data",
                seed=config.seed,
                raw_keys=config.embeddings.raw_keys,
                show_progress=show_progress,
            )
        if data.eval is None:
            raise InputError("Tuning needs validation rows. Set data.eval_fraction or eval_data.")
        return data

    def _resume(self, num_trials: int, on_trial: Callable[[Trial], None]) -> None:
        for each in self._study.get_trials(states=[TrialState.RUNNING]):
            if each.number < num_trials:
                self._attempt(each.number, on_trial)

    def _attempt(self, number: int, on_trial: Callable[[Trial], None]) -> None:
        with contextlib.ExitStack() as stack:
            try:
                lease = stack.enter_context(Lease(self._folder / "study" / f"trial-{number}.lease"))
            except InputError:  # Another process has it.
                return
            if self._study.trials[number].state.is_finished():
                return
            outcome = self._try(trial := self._draw(number))
            lease.check()
            trial.set_user_attr("outcome", outcome)
            if outcome["state"] == "complete":
                self._study.tell(number, self._config.goal(self._metric).score(outcome["value"]))
            else:  # A failure is told as pruned too, so that the sampler keeps away from it.
                self._study.tell(number, state=TrialState.PRUNED)
        self._write_best()
        on_trial(self._describe(self._study.trials[number]))

    def _draw(self, number: int) -> optuna.Trial:
        """Gives a trial its values, unless it has them. They do not depend on the process."""
        seed = int(hashing.seed_words(1, self._config.seed, number)[0]) % 2**32
        self._study.sampler = optuna.samplers.TPESampler(seed=seed)
        study_id = self._storage.get_study_id_from_name("recjax")
        trial = optuna.Trial(
            self._study, self._storage.get_trial_id_from_study_id_trial_number(study_id, number)
        )
        for key, each in self._spaces.items():
            if isinstance(each, optuna.distributions.CategoricalDistribution):
                trial.suggest_categorical(key, each.choices)
            elif isinstance(each, optuna.distributions.IntDistribution):
                trial.suggest_int(key, each.low, each.high, log=each.log)
            elif isinstance(each, optuna.distributions.FloatDistribution):
                trial.suggest_float(key, each.low, each.high, log=each.log)
        return trial

    def _try(self, trial: optuna.Trial) -> dict[str, Any]:
        settings = _settings(trial.params)
        for earlier in self._study.trials:
            if earlier.state.is_finished() and _settings(earlier.params) == settings:
                return earlier.user_attrs["outcome"]
        folder, outcome = self._trial_folder(trial.number), {"run": trial.number, "value": None}
        try:
            config, cache = self._config_of(settings), self._folder / "data"
            value, is_pruned = run_trial(trial, config, self._metric, self._data, folder, cache)
        except InputError as error:
            return outcome | {"state": "failed", "error": str(error)}
        finally:
            jax.clear_caches()
        if is_pruned:
            Workdir(folder).checkpoints.remove()
        return outcome | {"state": "pruned" if is_pruned else "complete", "value": value}

    def _write_best(self) -> list[Trial]:
        """Returns the finished trials in order, once `best.toml` has the first."""
        written = None
        while True:  # Until no other process has found a better one meanwhile.
            finished = [each for each in self._study.trials if each.state.is_finished()]
            finished.sort(key=lambda x: (0, -(x.value or 0)) if _is_complete(x) else (1, 0))
            trials = [*map(self._describe, finished)]
            if not trials or (best := trials[0]).state != "complete" or best == written:
                return trials
            comment = f"The best of a search: trial {best.number}, whose validation {best.metric}"
            comment = "\n".join([f"{comment} is {best.value:.6g}.", *best.settings])
            (self._folder / "best.toml").write_text(
                to_toml(self._config_of(best.settings), comment)
            )
            written = best

    def _describe(self, trial: FrozenTrial) -> Trial:
        outcome = dict(trial.user_attrs["outcome"])
        workdir = str(self._trial_folder(outcome.pop("run")))
        settings = _settings(trial.params)
        return Trial(trial.number, settings, metric=self._metric, workdir=workdir, **outcome)

    def _config_of(self, settings: Sequence[str]) -> RunConfig:
        return config_from_dict(config_to_dict(self._config), settings, source="the search")

    def _trial_folder(self, number: int) -> Path:
        return self._folder / "trials" / str(number)


def _is_complete(trial: FrozenTrial) -> bool:
    return trial.state == TrialState.COMPLETE


def _settings(params: dict[str, Any]) -> tuple[str, ...]:
    """Returns overrides, with a table before its keys. Four digits of a number are enough."""
    return tuple(
        f"{key}={float(f'{value:.4g}') if isinstance(value, float) else value}"
        for key, value in sorted(params.items())
    )
