"""Compiles steps for four CPU devices, and checks the planner's estimates of memory against them.

    python benchmarks/memory.py [CASE ...]

Nothing is run or allocated. It prints a Markdown table in MiB per device, a row at a time.
"""

import sys

import jax

from recjax.config.loading import config_from_dict
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.sharding.mesh import create_mesh
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint

BAGS = {
    "data": {
        "dense": [{"count": 2}],
        "categorical": [{"count": 2, "vocabulary_size": 1_000_000, "bag_size": 100}],
    },
    "embeddings": {"dim": 64},
    "model": {"bottom": [64], "top": [1]},
    "train": {"batch_size": 16384},
}
ONE_HOT = "data.categorical=[{count=%d,vocabulary_size=1000}]"
CASES = {
    f"{exchange}{name}": [f"sharding.strategy={strategy}", *settings, *more]
    for exchange, strategy, settings in (
        ("replicated", "replicated", []),
        ("pooled", "round_robin", ["sharding.exchange=pooled"]),
        ("rows", "uniform", ["sharding.exchange=rows"]),
    )
    for name, more in (
        ("", []),
        ("+clip", ["train.clip_norm=1.0"]),
        ("+microbatches", ["train.microbatches=4"]),
    )
} | {
    "dot": [ONE_HOT % 200, "embeddings.dim=16", "model.bottom=[16]", "model.top=[256,1]"],
    "deep": [ONE_HOT % 4, "model.top=[1024,1024,1024,1]", "optimizer.kind=adam"],
    "dcn_v2": [ONE_HOT % 26, "model.kind=dcn_v2"],
}


def main():
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    print("| Case | Estimate | Compiler | Error | Tables |\n|---|---|---|---|---|")
    for name in sys.argv[1:] or CASES:
        blueprint = Blueprint.stated(config_from_dict(BAGS, CASES[name]))
        plan = blueprint.plan(Hardware.of(create_mesh()))
        figures = estimate(plan)
        found = offline_compile.report(offline_compile.compile_step(blueprint, plan, jax.devices()))
        sizes = figures.hbm_bytes, found.hbm_bytes, figures.table_bytes
        ours, theirs, tables = (f"{size / 2**20:,.0f}" for size in sizes)
        error = figures.hbm_bytes / found.hbm_bytes - 1
        print(f"| {name} | {ours} | {theirs} | {error:+.0%} | {tables} |", flush=True)


if __name__ == "__main__":
    main()
