"""Fit a config's transform on raw data, and write the rows as shuffled Parquet.

Usage: recjax preprocess --config=NAME|FILE --data=PATH --output=DIR [--memory=2GiB]
           [--scheduler=ADDRESS] [--scratch=DIR] [--continue_from=WORKDIR] [--set KEY=VALUE]...

Example:
  recjax preprocess --config=clicks.toml --data='logs/*.parquet' --output=rows
"""

from absl import flags

from recjax.cli import flags as shared

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
flags.DEFINE_string("data", None, "A raw file, a folder, a glob or tfds://NAME.", FLAGS)
flags.DEFINE_string("output", None, "The folder to make; train takes it as --data.", FLAGS)
flags.DEFINE_string("memory", "2GiB", "The budget of this process, or of each Dask worker.", FLAGS)
flags.DEFINE_string("scheduler", None, "The address of a Dask scheduler to work on.", FLAGS)
flags.DEFINE_string("scratch", None, "A folder for scratch files, in place of the output.", FLAGS)
flags.DEFINE_string("continue_from", None, "A run whose ids and dense statistics to keep.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    shared.require(FLAGS, "config", "data", "output")
    config = shared.load_config(FLAGS)

    from recjax.data import preprocess

    data = preprocess(
        config.data,
        FLAGS.data,
        FLAGS.output,
        seed=config.seed,
        raw_keys=config.embeddings.raw_keys,
        memory=FLAGS.memory,
        scheduler=FLAGS.scheduler,
        scratch=FLAGS.scratch,
        show_progress=True,
        continue_from=FLAGS.continue_from,
    )
    if data.num_skipped:
        print(f"Bad rows left out: {data.num_skipped:,}")
    train, held_out = f"{data.train.num_rows:,} training", data.eval.num_rows if data.eval else 0
    rows = f"{train} and {held_out:,} evaluation"
    if data.test:
        rows = f"{train}, {held_out:,} evaluation and {data.test.num_rows:,} test"
    print(f"Wrote {rows} rows to {FLAGS.output}")
    sizes = [feature.vocabulary_size or 0 for feature in data.features]
    print(f"Features: {len(sizes)}, with {sum(sizes):,} table rows; {sizes.count(0)} keep raw keys")
