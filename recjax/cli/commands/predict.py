"""Score rows with an exported model.

Usage: recjax predict --model=DIR --input=FILE --output=FILE.csv [--store=URL]
"""

from absl import flags

from recjax.cli import flags as shared

FLAGS = flags.FlagValues()
shared.define_device_flags(FLAGS)
flags.DEFINE_string("model", None, "The folder that `recjax export` wrote.", FLAGS)
flags.DEFINE_string(
    "input",
    None,
    "A file, a folder, a glob or the output of preprocess. No label is needed.",
    FLAGS,
)
flags.DEFINE_string("output", None, "The CSV file, with a column for each output.", FLAGS)
flags.DEFINE_string("signature", None, "What to compute; by default the model's first.", FLAGS)
flags.DEFINE_bool("encoded", False, "The input's columns are dense values and ids already.", FLAGS)
flags.DEFINE_string("store", "memory", "memory, rocksdb:PATH or redis://HOST:PORT.", FLAGS)
flags.DEFINE_float("cache_fraction", 0.1, "The share of rows kept on the device.", 0, 1, FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "model", "input", "output")
    shared.start_devices(FLAGS)

    from recjax.serving.csv_output import check_apart, write_outputs
    from recjax.serving.predictor import Predictor

    check_apart(FLAGS.input, FLAGS.output)
    predictor = Predictor(FLAGS.model, store=FLAGS.store, cache_fraction=FLAGS.cache_fraction)
    with predictor:
        chunks = predictor.predict_chunks(
            FLAGS.input, encoded=FLAGS.encoded, signature=FLAGS.signature
        )
        names = predictor.signatures[FLAGS.signature or next(iter(predictor.signatures))]
        num_rows = write_outputs(FLAGS.output, names, chunks)
        what = "probabilities" if names == ("probability",) else "rows"
        print(f"Wrote {num_rows:,} {what} to {FLAGS.output}; {predictor.stats}")
