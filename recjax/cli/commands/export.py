"""Write a trained model to a folder that serves by itself, and fill a store with its rows.

Usage: recjax export --workdir=DIR --output=DIR [--dtype=float32|float16|int8] [--store=URL]
       recjax export --workdir=DIR --output=DIR --since=EXPORT [--store=URL]
       recjax export --model=DIR [--output=DIR] [--store=URL]

With --since it writes a delta: the dense model, and only the rows that differ from that export's.
With --model and --output it folds a delta and the exports that it stands on into a full export.

Example:
  recjax export --workdir=runs/clicks --output=exports/clicks
"""

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
shared.define_device_flags(FLAGS)
shared.define_host_flags(FLAGS)
flags.DEFINE_string("workdir", None, "The folder of a trained run.", FLAGS)
flags.DEFINE_string("output", None, "A new folder for the export.", FLAGS)
shared.define_step_flag(FLAGS)
flags.DEFINE_enum("dtype", "float32", ["float32", "float16", "int8"], "Of the tables.", FLAGS)
flags.DEFINE_string("store", None, "A store to fill: rocksdb:PATH or redis://HOST:PORT.", FLAGS)
flags.DEFINE_string("model", None, "An export that exists, to fold or to fill --store from.", FLAGS)
flags.DEFINE_string("since", None, "The export that the new one is a delta on.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    if FLAGS.model:
        for name in ("workdir", "step", "dtype", "since"):
            if FLAGS[name].present:
                raise InputError(f"--model takes a finished export, and does not go with --{name}.")
        if not FLAGS.output:
            shared.require(FLAGS, "store")
            _fill(FLAGS.model, FLAGS.store)
            return
    else:
        shared.require(FLAGS, "workdir", "output")
        shared.start_devices(FLAGS)

    from recjax.exporting.runs import export
    from recjax.exporting.writer import fold_export
    from recjax.serving.errors import StoreError
    from recjax.serving.folder import Export
    from recjax.serving.stores.selection import find_store

    if FLAGS.store is not None:
        find_store(FLAGS.store)  # A bad URL is refused before the work is done.
    options = {"step": shared.step(FLAGS), "since": FLAGS.since}
    inherits = FLAGS.since and not FLAGS["dtype"].present
    options["dtype"] = Export.open(FLAGS.since).contents.dtype if inherits else FLAGS.dtype
    written = (
        fold_export(FLAGS.model, FLAGS.output)
        if FLAGS.model
        else export(FLAGS.workdir, FLAGS.output, **options)
    )
    if written is None:
        return
    tables = f"{len(written.tables)} table(s) with {sum(t.size for t in written.tables):,} rows"
    step = "" if written.step is None else f"step {written.step:,}: "
    print(f"Exported {step}{tables}, as {written.dtype}, to {FLAGS.output}")
    if written.parent:
        changed, went = (
            sum(getattr(t, key) for t in written.tables) for key in ("num_rows", "num_removed")
        )
        print(f"It is a delta on {FLAGS.since}: {changed:,} rows are new or changed; {went:,} went")
    if FLAGS.store is not None:
        try:
            _fill(FLAGS.output, FLAGS.store)
        except StoreError as error:
            raise type(error)(
                f"{error}\nThe export is complete; fill the store with "
                "`recjax export --model=DIR --store=URL`."
            ) from None


def _fill(model: str, store: str) -> None:
    from recjax.serving.stores.selection import fill_store

    fill_store(model, store)
    print(f"The store has the rows of {model}")
