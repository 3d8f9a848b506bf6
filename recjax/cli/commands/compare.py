"""Set runs side by side, and say which differences are beyond sampling error.

Usage: recjax compare WORKDIR... [--output=FILE.html] [--metric=NAME]

Each run is set against the first, on the validation rows.

Example:
  recjax compare runs/baseline runs/wider --output=comparison.html
"""

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
flags.DEFINE_string("output", None, "An HTML file for the tables and the curves.", FLAGS)
flags.DEFINE_string(
    "metric", None, "The one to judge by; by default checkpoint.best_metric, or the first.", FLAGS
)


def main(argv: list[str]) -> None:
    options: list[str] = []
    workdirs: list[str] = []
    for previous, word in zip(["", *argv], argv, strict=False):
        is_value = previous.startswith("-") and "=" not in previous
        (options if word.startswith("-") or is_value else workdirs).append(word)
    shared.parse(FLAGS, options, __doc__)
    if FLAGS.output and not FLAGS.output.lower().endswith((".html", ".htm")):
        raise InputError(f"--output takes a file whose name ends in .html; got {FLAGS.output!r}.")

    from recjax.cli.tables import print_table
    from recjax.comparing.comparison import compare
    from recjax.comparing.page import render
    from recjax.storage import Path

    comparison = compare(workdirs, metric=FLAGS.metric)
    for table in comparison.tables():
        print_table(*table)
    print("", *comparison.notes(), sep="\n")
    if FLAGS.output:
        Path(FLAGS.output).write_text(render(comparison))
        print(f"The page is {FLAGS.output}")
