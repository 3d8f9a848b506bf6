"""Times the trainer's step with static, hash and offloaded tables, on synthetic data.

python benchmarks/hash_and_offload.py [--config=dlrm_day0] [--batch_size=8192] [--rounds=8]

The sides take turns, a few steps each, and every turn starts with an empty pipeline. Hash tables
admit a key at once, so they create the most rows. Before the clock runs, each side's tables see
`--warm_batches` batches with no step, so that the cache is full and must evict and re-fetch.
"""

import argparse
import functools
import statistics
import time

import jax

import recjax
from recjax.data import Loader, prepare
from recjax.training.state import Blueprint
from recjax.training.step import CompiledSteps

SIDES = {
    "static": [],
    "hash": ["embeddings.kind=hash", "embeddings.admit_after=1"],
    "10% cache": ["embeddings.cache_fraction=0.1"],
}


class Side:
    def __init__(self, args, settings):
        config = recjax.load_config(args.config, [f"train.batch_size={args.batch_size}", *settings])
        data = prepare(config.data, "synthetic", "", seed=0, raw_keys=config.embeddings.raw_keys)
        state = Blueprint(config, data.features, data.num_dense).create_state()
        self.loader, self.step = Loader(data.train, args.batch_size, seed=0), 0
        with recjax.Pipeline(state.embed, lambda batch: None) as no_step:
            self.time(no_step, args.warm_batches)
        self.pipeline = CompiledSteps(state, config).pipeline()
        self.time(self.pipeline, 2)
        self.before = self.pipeline.stats()

    def time(self, pipeline, count):
        """Returns the seconds per step of the next `count` batches."""
        batches = self.loader.batches(self.step, self.step + count)
        self.step += count
        start = time.perf_counter()
        jax.block_until_ready([pipeline.progress(batches) for _ in range(count)])
        return (time.perf_counter() - start) / count

    def per_step(self, num_steps, name):
        return (self.pipeline.stats().get(name, 0) - self.before.get(name, 0)) / num_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--config", default="dlrm_day0")
    parser.add_argument("--batch_size", type=int, default=8192)
    parser.add_argument("--rounds", type=int, default=8)
    parser.add_argument("--steps", type=int, default=5, help="in each turn")
    parser.add_argument("--warm_batches", type=int, default=30)
    args = parser.parse_args()
    sides = {name: Side(args, settings) for name, settings in SIDES.items()}
    times = {name: [] for name in sides}
    for index in range(args.rounds):
        for name in sorted(sides, reverse=index % 2 == 1):
            times[name].append(sides[name].time(sides[name].pipeline, args.steps))

    devices = f"{jax.device_count()} x {jax.devices()[0].device_kind}"
    print(f"{args.config}, synthetic, batch {args.batch_size}, {devices}; medians of the rounds")
    for name, side in sides.items():
        ratios = [own / static for own, static in zip(times[name], times["static"], strict=True)]
        per_step = functools.partial(side.per_step, args.rounds * args.steps)
        print(
            f"{name:<10}{1000 * statistics.median(times[name]):7.1f} ms a step, "
            f"{statistics.median(ratios):.3f} x static ({min(ratios):.3f} to {max(ratios):.3f})"
        )
        if name != "static":
            print(
                f"{'':<10}a step: {1000 * per_step('seconds_mapping'):.1f} ms mapping, "
                f"{1000 * per_step('seconds_transferring'):.1f} ms transferring, "
                f"{per_step('table_rows'):,.0f} new rows, {per_step('evictions'):,.0f} evictions, "
                f"{per_step('refetches'):,.0f} re-fetches; "
                f"{side.pipeline.stats()['device_rows']:,} slots"
            )


if __name__ == "__main__":
    main()
