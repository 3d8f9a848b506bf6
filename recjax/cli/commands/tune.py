"""Search for the best settings, on the validation rows.

Usage: recjax tune --config=NAME|FILE --data=PATH --workdir=DIR --trials=N --search KEY=SPACE...

A space is a range, such as 0.0..0.5, 8..64 or log:1e-4..1e-1, or choices, such as 8,16,32. The same
command resumes the search, and machines that run it on one folder share the trials.

Example:
  recjax tune --config=demo --workdir=runs/search --trials=20 \\
      --search optimizer.learning_rate=log:1e-3..1
"""

import shlex
from typing import TYPE_CHECKING

from absl import flags

from recjax.cli import flags as shared

if TYPE_CHECKING:
    from recjax.tuning.api import Trial

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
flags.DEFINE_string("data", None, shared.DATA_HELP, FLAGS)
flags.DEFINE_string("workdir", None, "The search's folder.", FLAGS)
flags.DEFINE_integer("trials", None, "How many trials the search has in all.", 1, None, FLAGS)
flags.DEFINE_multi_string("search", [], "KEY=SPACE, the values to try for a setting.", FLAGS)
flags.DEFINE_string(
    "metric", None, "What to optimise; by default checkpoint.best_metric, or the first.", FLAGS
)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, _one_flag_each(argv), __doc__)
    config = shared.load_config(FLAGS)
    shared.require(FLAGS, "workdir", "trials", "search")
    if not config.data.synthetic.planted:
        shared.require(FLAGS, "data")
    shared.start_devices(FLAGS)

    from recjax.storage import Path
    from recjax.tuning.api import tune

    trials = tune(
        config,
        FLAGS.data or "synthetic",
        FLAGS.workdir,
        trials=FLAGS.trials,
        search=FLAGS.search,
        metric=FLAGS.metric,
        on_trial=lambda trial: print(f"Trial {_describe(trial)}", flush=True),
        show_progress=True,
    )
    if (left := FLAGS.trials - len(trials)) > 0:
        print(f"Other processes are still running {left} trial(s)")
    if trials and trials[0].state == "complete":
        print(f"The best of {len(trials)} is trial {_describe(trials[0])}")
        best = Path(FLAGS.workdir) / "best.toml"
        print(f"Its config is {best}, and its run is in {trials[0].workdir}")


def _one_flag_each(argv: list[str]) -> list[str]:
    """Lets one `--search` be followed by several spaces."""
    result, is_searching = [], False
    for previous, word in zip(["", *argv], argv, strict=False):
        if word.startswith("-"):
            is_searching = word.partition("=")[0] == "--search"
        elif is_searching and previous != "--search":
            result.append("--search")
        result.append(word)
    return result


def _describe(trial: "Trial") -> str:
    text = f"{trial.number}, with {shlex.join(trial.settings)}: "
    if trial.value is None:
        return f"{text}failed. {trial.error}"
    return f"{text}{'pruned at ' * (trial.state == 'pruned')}{trial.metric} {trial.value:.4f}"
