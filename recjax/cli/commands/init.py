"""Write a first config for a table, from a sample of its rows.

Usage: recjax init --data=PATH --label=COLUMN [--label=COLUMN]... --output=FILE.toml

Example:
  recjax init --data=clicks.csv --label=clicked --output=clicks.toml
"""

import shlex
import sys

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
flags.DEFINE_string("data", None, "A file, a folder or a glob.", FLAGS)
flags.DEFINE_multi_string("label", [], "A column to predict.", FLAGS)
flags.DEFINE_string("output", None, "The config to write, such as clicks.toml.", FLAGS)
flags.DEFINE_multi_string(
    "set", [], "KEY=VALUE, saying how to read text, such as data.encoding=cp1252.", FLAGS
)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "data", "label", "output")
    from recjax.drafting.draft import draft
    from recjax.storage import Path

    if (output := Path(FLAGS.output)).suffix != ".toml":
        raise InputError(f"The config is written as TOML; end {FLAGS.output} in .toml.")
    if output.exists():
        raise InputError(f"{FLAGS.output} exists. Remove it, or name another --output.")
    if len({name.casefold() for name in FLAGS.label}) < len(FLAGS.label):
        raise InputError("--label names a column twice.")
    command = f"recjax train --config={shlex.quote(FLAGS.output)} --data={shlex.quote(FLAGS.data)}"
    found = draft(FLAGS.data, FLAGS.label, FLAGS.set, command)
    output.write_text(found.text)
    print(*found.notes, sep="\n")
    for warning in found.warnings:
        print(warning, file=sys.stderr)
    print(f"Wrote {FLAGS.output}. Read it, and then run:\n  {command}")
