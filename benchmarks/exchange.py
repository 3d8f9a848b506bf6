"""The bytes that each strategy's exchange delivers to a device, for MLPerf at 1024 samples a chip.

    unshare -n python benchmarks/exchange.py [CHIPS ...]

It needs the `tpu` extra and no TPU; nothing is run. Each step that fits is compiled for the v6e
slice, and its collectives' results are added up. Those inside an exchange's loop count once for
each round, and the rounds are simulated on synthetic ids.
"""

import sys

import jax
import numpy as np

from recjax import load_config
from recjax.embeddings.storage import addresses
from recjax.sharding.estimate import create_exchange, estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.strategies import FIXED_STRATEGIES
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint

SAMPLES_PER_CHIP = 1024
STEPS = 8
COLUMNS = "Chips | Strategy | Buffers MiB | Zipf rounds | Uniform rounds | Most MiB | Owner's ids"


def draw(rng, table, distribution):
    """Returns the distinct ids that one device looks up in `table`."""
    count, size = SAMPLES_PER_CHIP * table.ids_per_sample, table.num_rows
    if distribution == "uniform":
        ids = rng.integers(size, size=count)
    else:  # Exponent 1.1, scattered over the table by a prime.
        low, high = 0.5**-0.1, (size + 0.5) ** -0.1
        ids = (rng.uniform(high, low, count) ** -10 + 0.5).astype(np.int64) * 2654435761 % size
    ids = np.sort(ids.astype(np.int32))
    return ids[np.r_[True, ids[1:] != ids[:-1]]]


def update_rounds(queues, capacity):
    """An owner takes, in each round, the rows below the first that some source has no room for."""
    rounds = 1
    while limits := [queue[capacity] for queue in queues if len(queue) > capacity]:
        queues, rounds = [queue[queue >= min(limits)] for queue in queues], rounds + 1
    return rounds


def simulate(plan, stack, rng, distribution):
    """Returns the mean of the rounds that one step's lookup and its update take."""
    capacity, sources = create_exchange(plan, stack).capacity, []
    for _ in range(plan.model_size):
        ids = {piece.table: None for piece in stack.pieces}
        ids = {table: draw(rng, table, distribution) for table in ids}
        owners, rows = np.hstack([addresses(piece, ids[piece.table]) for piece in stack.pieces])
        sources.append((owners.astype(np.int16), rows.astype(np.int32)))
    longest = np.max([np.bincount(owners, minlength=plan.model_size) for owners, _ in sources], 0)
    updates = [
        update_rounds([np.sort(rows[owners == owner]) for owners, rows in sources], capacity)
        for owner in np.flatnonzero(longest > capacity)
    ]
    return (-(-longest.max() // capacity) + max(updates, default=1)) / 2


def mean_rounds(plan, distribution):
    rng, looping = np.random.default_rng(0), [s for s in plan.stacks if s.exchange == "rows"]
    steps = [[simulate(plan, stack, rng, distribution) for stack in looping] for _ in range(STEPS)]
    return np.mean([max(step, default=1) for step in steps])


def describe(chips, strategy):
    settings = [f"train.batch_size={SAMPLES_PER_CHIP * chips}", f"sharding.strategy={strategy}"]
    blueprint = Blueprint.stated(load_config("dlrm_dcnv2_mlperf", settings))
    plan = blueprint.plan(Hardware.named(f"v6e-{chips}"))
    if not estimate(plan).fits:
        return "does not fit | | | |"
    # Under the same plan the dense layers change no exchange, and only take time to compile.
    settings.append("model={kind='wide_deep', top=[1]}")
    blueprint = Blueprint.stated(load_config("dlrm_dcnv2_mlperf", settings))
    report = offline_compile.report(offline_compile.compile_step(blueprint, plan))
    repeated = sum(c.num_bytes for c in report.collectives if c.is_exchange and c.is_repeated)
    zipf, uniform = (mean_rounds(plan, distribution) for distribution in ("zipf", "uniform"))
    most = report.exchange_bytes + (max(zipf, uniform) - 1) * repeated
    shapes = [create_exchange(plan, stack).owner_shape for stack in plan.stacks]
    num_ids = sum(batch_size * sum(bag_sizes) for batch_size, bag_sizes in shapes)
    return (
        f"{report.exchange_bytes / 2**20:.0f} | {zipf:.2f} | {uniform:.2f} | {most / 2**20:.0f} | "
        f"{num_ids:,}"
    )


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    for chips in map(int, sys.argv[1:] or (16, 256)):
        for strategy in ("auto", *FIXED_STRATEGIES):
            print(f"| {chips} | {strategy} | {describe(chips, strategy)} |", flush=True)


if __name__ == "__main__":
    main()
