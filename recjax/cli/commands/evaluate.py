"""Score a trained model on every row of labelled data.

Usage: recjax evaluate --workdir=DIR --data=PATH [--step=N|best] [--json] [--importance]

Every row of a raw file counts, even one that was trained on; the run's result.json has the figures
of the held-out rows. Of the output of preprocess and of synthetic data, the held-out rows count.

Example:
  recjax evaluate --workdir=runs/clicks --data=last_week.csv --importance
"""

import json

from absl import flags

from recjax.cli import flags as shared

FLAGS = flags.FlagValues()
shared.define_device_flags(FLAGS)
shared.define_host_flags(FLAGS)
flags.DEFINE_string("workdir", None, "The folder of a trained run.", FLAGS)
flags.DEFINE_string("data", None, shared.DATA_HELP, FLAGS)
shared.define_step_flag(FLAGS)
flags.DEFINE_bool("json", False, "Print the metrics as one JSON object.", FLAGS)
flags.DEFINE_bool("importance", False, "Also measure what each feature is worth.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "workdir", "data")
    shared.start_devices(FLAGS)

    from recjax.cli.tables import print_slices, print_table
    from recjax.sharding.hosts import is_first_host
    from recjax.training.evaluation.saved_run import open_scorer

    with open_scorer(FLAGS.workdir, FLAGS.data, step=shared.step(FLAGS)) as scorer:
        metrics, importance = scorer.metrics(), scorer.importance() if FLAGS.importance else {}
    if not is_first_host():
        return
    if FLAGS.json:
        print(json.dumps(vars(metrics) | ({"importance": importance} if importance else {})))
        return
    print(metrics)
    print_slices("The same rows", metrics)
    if importance:
        rows = [
            [name, *("undefined" if x is None else f"{x:.4f}" for x in losses.values())]
            for name, losses in importance.items()
        ]
        header = ["Feature", *next(iter(importance.values()))]
        print_table("How much worse each metric is with one feature shuffled", header, rows)
