"""Score rows with an exported model.

Usage: recjax predict --model=DIR --input=FILE --output=FILE.csv [--keep=COLUMN]... [--store=URL]
       recjax predict --model=DIR --input=FILE --output=FILE.csv --top_k=K [--exclude=COLUMN]

Example:
  recjax predict --model=exports/clicks --input=new.csv --output=scores.csv --keep=user_id
"""

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
shared.define_device_flags(FLAGS)
flags.DEFINE_string("model", None, "The folder that `recjax export` wrote.", FLAGS)
flags.DEFINE_string(
    "input",
    None,
    "A file, a folder, a glob or the output of preprocess. No label is needed.",
    FLAGS,
)
flags.DEFINE_string(
    "output", None, "The CSV or Parquet file, with a column for each output.", FLAGS
)
flags.DEFINE_multi_string("keep", [], "A column of the input to copy to the output.", FLAGS)
flags.DEFINE_string("signature", None, "What to compute; by default the model's first.", FLAGS)
flags.DEFINE_integer("top_k", None, "Find so many items for each row.", 1, None, FLAGS)
flags.DEFINE_string("exclude", None, "For --top_k, the column of items to leave out.", FLAGS)
flags.DEFINE_integer(
    "nprobe", None, "For --top_k, search so many clusters by FAISS.", 1, None, FLAGS
)
flags.DEFINE_bool("encoded", False, "The input's columns are dense values and ids already.", FLAGS)
flags.DEFINE_string("store", "memory", "memory, rocksdb:PATH or redis://HOST:PORT.", FLAGS)
flags.DEFINE_float("cache_fraction", 0.1, "The share of rows kept on the device.", 0, 1, FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "model", "input", "output")
    if FLAGS.exclude or FLAGS.nprobe:
        shared.require(FLAGS, "top_k")
    if FLAGS.top_k and FLAGS.signature:
        raise InputError("--top_k uses the signatures query and item. Leave --signature out.")
    shared.start_devices(FLAGS)

    import jax

    from recjax.serving.batch_scoring import Search, score_to_file
    from recjax.serving.folder import Export
    from recjax.serving.output_files import check_apart
    from recjax.serving.version import Settings, Version

    check_apart(FLAGS.input, FLAGS.output)
    settings = Settings(FLAGS.cache_fraction, None, 4096, 5.0, jax.local_devices()[0])
    version = Version(Export.open(FLAGS.model), FLAGS.store, settings)
    options = {"encoded": FLAGS.encoded, "signature": FLAGS.signature, "keep": FLAGS.keep}
    options["search"] = Search(FLAGS.top_k, FLAGS.exclude, FLAGS.nprobe) if FLAGS.top_k else None
    print(score_to_file(version, FLAGS.input, FLAGS.output, **options))
