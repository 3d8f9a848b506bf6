"""Score a trained model on every row of labelled data.

Usage: recjax evaluate --workdir=DIR --data=PATH [--step=N|best] [--json]

Every row of a raw file counts, even one that was trained on; the run's result.json has the figures
of the held-out rows. Of the output of preprocess and of synthetic data, the held-out rows count.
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
flags.DEFINE_bool("json", False, "Print the metrics as JSON.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "workdir", "data")
    shared.start_devices(FLAGS)

    from recjax.sharding.hosts import is_first_host
    from recjax.training.evaluation import evaluate

    metrics = evaluate(FLAGS.workdir, FLAGS.data, step=shared.step(FLAGS))
    if is_first_host():
        print(json.dumps(vars(metrics)) if FLAGS.json else metrics)
