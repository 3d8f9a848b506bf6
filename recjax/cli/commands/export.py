"""Write a trained model to a folder that serves by itself, and fill a store with its rows.

Usage: recjax export --workdir=DIR --output=DIR [--dtype=float32|float16|int8] [--store=URL]
       recjax export --model=DIR --store=URL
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
flags.DEFINE_string("model", None, "An export that exists, to fill --store from.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    if FLAGS.model:
        shared.require(FLAGS, "store")
        for name in ("workdir", "output", "step", "dtype"):
            if FLAGS[name].present:
                raise InputError(f"--model only fills a store, so it does not go with --{name}.")
        _fill(FLAGS.model, FLAGS.store)
        return
    shared.require(FLAGS, "workdir", "output")
    shared.start_devices(FLAGS)

    from recjax.exporting.writer import export
    from recjax.serving.errors import StoreError
    from recjax.serving.stores.selection import find_store

    if FLAGS.store is not None:
        find_store(FLAGS.store)  # A bad URL is refused before the work is done.
    written = export(FLAGS.workdir, FLAGS.output, dtype=FLAGS.dtype, step=shared.step(FLAGS))
    if written is None:
        return
    num_rows = sum(table.num_rows for table in written.tables)
    tables = f"{len(written.tables)} tables with {num_rows:,} rows"
    print(f"Exported {tables}, as {FLAGS.dtype}, to {FLAGS.output}")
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
