"""Compiles the reference runs for TPU slices, and checks the planner's estimates of memory.

    unshare -n python benchmarks/fit.py [CONFIG:SLICE ...]

It needs the `tpu` extra and no TPU; nothing is run. It prints a Markdown table, a row at a time.
The exit status is 1 if an estimate is off by more than 15%, or a step moves or copies a table.
"""

import math
import sys

import jax
from compile_pallas import count_copies, shard_shapes

from recjax import load_config
from recjax.sharding.estimate import estimate
from recjax.sharding.hardware import Hardware
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint

CASES = [
    "dlrm_kaggle:v3-8",
    "dlrm_random:v3-8",
    *(f"dlrm_dcnv2_mlperf:{s}" for s in ("v4-128", "v5e-64", "v5p-32", "v6e-32", "tpu7x-16")),
]
COLUMNS = "Config | Slice | Estimate | Compiler | Error | Tables | Temporaries | Largest collective"


def check(name, target):
    """Prints one row, in MiB per device, and returns whether all is well."""
    blueprint = Blueprint.stated(load_config(name))
    plan = blueprint.plan(Hardware.named(target))
    figures, devices = estimate(plan), offline_compile.slice_devices(plan.hardware)
    compiled = offline_compile.compile_step(blueprint, plan, devices)
    report = offline_compile.report(compiled)
    error = figures.hbm_bytes / report.hbm_bytes - 1
    largest = max(each.num_bytes for each in report.collectives)
    sizes = (
        figures.hbm_bytes,
        report.hbm_bytes,
        figures.table_bytes,
        report.temporary_bytes,
        largest,
    )
    cells = [f"{size / 2**20:,.0f}" for size in sizes]
    print("|", " | ".join([name, target, *cells[:2], f"{error:+.0%}", *cells[2:]]), "|", flush=True)

    stacks = blueprint.create_state(devices, plan=plan, abstract=True).embed.stacks
    shards = set(shard_shapes(s for s in stacks if s.storage.stack.exchange != "replicated"))
    is_copied = count_copies(compiled.as_text(), shards) > 0
    is_moved = largest >= 4 * max(map(math.prod, shards))
    in_place = report.aliased_bytes >= figures.table_bytes
    return abs(error) <= 0.15 and in_place and not is_copied and not is_moved


def main():
    jax.config.update("jax_platforms", "cpu")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    results = [check(*case.split(":")) for case in sys.argv[1:] or CASES]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
