"""Train a model and evaluate it.

Usage: recjax train --config=NAME|FILE [--data=PATH|synthetic] [--workdir=DIR] [--set KEY=VALUE]...
           [--continue_from=WORKDIR]

If the work folder holds a checkpoint, the run resumes from it. With --continue_from, a new run
takes over the whole state of that one, and trains on all of the new data.

Example:
  recjax train --config=clicks.toml --data=clicks.csv --set train.epochs=3
"""

import pathlib

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
shared.define_host_flags(FLAGS)
flags.DEFINE_string("data", None, shared.DATA_HELP, FLAGS)
flags.DEFINE_string("workdir", None, "The run's folder; by default runs/<config name>.", FLAGS)
flags.DEFINE_string("continue_from", None, "An earlier run to go on from, on new data.", FLAGS)
flags.DEFINE_float(
    "stall_timeout",
    900,
    "Seconds without progress that end a run on several hosts.",
    1,
    None,
    FLAGS,
)


def _default_workdir(config: pathlib.PurePath) -> str:
    if config.name == "config.json":
        raise InputError(
            "With a run's config.json, --workdir is required: that run's folder to go on with it, "
            "or a new one."
        )
    return f"runs/{config.stem}"


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    config = shared.load_config(FLAGS)
    if FLAGS.data is None and not config.data.synthetic.planted:
        raise InputError("Name the data with --data=PATH, or ask for --data=synthetic.")
    workdir = FLAGS.workdir or _default_workdir(pathlib.PurePath(FLAGS.config))
    if pathlib.Path(workdir).is_file():
        raise InputError(f"--workdir takes a folder, and {workdir} is a file.")
    shared.start_devices(FLAGS)

    from recjax.cli.progress import TerminalProgress
    from recjax.sharding.hosts import is_first_host
    from recjax.training.loop import train

    result = train(
        config,
        "synthetic" if FLAGS.data is None else FLAGS.data,
        workdir,
        observers=[TerminalProgress(config)],
        stall_timeout_s=FLAGS.stall_timeout,
        show_progress=True,
        continue_from=FLAGS.continue_from,
    )
    if is_first_host():
        if best := result.get("best_possible_auc"):
            print(f"The best possible AUC on these synthetic clicks is {best:.4f}")
        if result["stopped_early"]:
            print(f"Stopped early, at step {result['steps']:,}")
        if result.get("best_step") is not None:
            metric, step = config.checkpoint.best_metric, result["best_step"]
            print(f"The best {metric} is {result[f'best_{metric}']:.4f}, at step {step:,}")
        print(f"The results are in {workdir}")
