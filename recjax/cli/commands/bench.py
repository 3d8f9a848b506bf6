"""Check and time the embedding kernels and the train step on these devices.

Usage: recjax bench --config=NAME|FILE [--set KEY=VALUE]... [--json] [--profile=DIR]

The ids are synthetic. The exit status is 1 if a kernel fails or gives a wrong answer.

Example:
  recjax bench --config=dlrm_kaggle --set train.batch_size=4096
"""

import json
import sys
from typing import Any

from absl import flags

from recjax.cli import flags as shared

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
shared.define_host_flags(FLAGS)
flags.DEFINE_integer("repeats", 10, "Timed calls of each kernel and step.", 1, flag_values=FLAGS)
flags.DEFINE_bool("json", False, "Print JSON instead of tables.", FLAGS)
flags.DEFINE_string("profile", None, "A folder for an XProf trace of each kernel's step.", FLAGS)

# Each column's key, heading and number format.
_KERNEL_COLUMNS = (
    ("kernel", "kernel", ""),
    ("ids", "ids", ""),
    ("error", "error", ".1e"),
    ("lookup_ms", "lookup ms", ".3f"),
    ("lookup_gb_per_s", "GB/s", ".1f"),
    ("update_ms", "update ms", ".3f"),
    ("update_gb_per_s", "GB/s", ".1f"),
)
_STEP_COLUMNS = (
    ("kernel", "kernel", ""),
    ("step_ms", "step ms", ".3f"),
    ("samples_per_second", "samples/s", ",.0f"),
)


def _print_table(title: str, columns: tuple[tuple[str, str, str], ...], rows: list[dict]) -> None:
    import rich.box
    import rich.table

    table = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for _, heading, form in columns:
        table.add_column(heading, justify="right" if form else "left")
    for row in rows:
        table.add_row(*("-" if row[k] is None else format(row[k], form) for k, _, form in columns))
    print(title)
    rich.print(table)


def _print_report(report: dict[str, Any]) -> None:
    print(f"{report['devices']} x {report['device_kind']}, JAX {report['jax']}, synthetic ids\n")
    for stack in report["stacks"]:
        title = (
            "One device, width {embedding_dim}, {optimizer}, {num_ids:,} ids, "
            "{measured_rows:,} of {rows:,} rows"
        )
        _print_table(title.format_map(stack), _KERNEL_COLUMNS, stack["kernels"])
    _print_table(f"Whole step, batch {report['batch_size']:,}", _STEP_COLUMNS, report["steps"])
    if report["dynamic_tables"]:
        print(
            "The steps repeat a few batches, so hash and offloaded tables meet no new keys.\n"
            "To time those too, use recjax train --data=synthetic."
        )


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    config = shared.load_config(FLAGS)
    shared.start_devices(FLAGS)

    from recjax.sharding.hosts import is_first_host
    from recjax.training.sizing.bench import bench

    report = bench(config, repeats=FLAGS.repeats, profile=FLAGS.profile)
    if is_first_host() and FLAGS.json:
        print(json.dumps(report, indent=2))
    elif is_first_host():
        _print_report(report)
    rows = [*(row for stack in report["stacks"] for row in stack["kernels"]), *report["steps"]]
    failures = [
        f"The {row['kernel']} kernel failed: {row['failure']}" for row in rows if row["failure"]
    ]
    if failures:
        print(*dict.fromkeys(failures), sep="\n", file=sys.stderr)
        raise SystemExit(1)
