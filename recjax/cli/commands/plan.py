"""Show where the tables would go and whether they fit, allocating nothing.

Usage: recjax plan --config=NAME|FILE [--target=v5e-256] [--compile] [--json]

The exit status is 2 if the model does not fit.

Example:
  recjax plan --config=dlrm_dcnv2_mlperf --target=v6e-32
"""

import json
from typing import TYPE_CHECKING, Any

from absl import flags

from recjax.cli import flags as shared
from recjax.display import format_bytes

if TYPE_CHECKING:
    from recjax.sharding.plan import Plan

FLAGS = flags.FlagValues()
shared.define_config_flags(FLAGS)
shared.define_device_flags(FLAGS)
flags.DEFINE_string("target", "local", "Such as v5e-256, gpu-8 or gpu-8x40GiB.", FLAGS)
flags.DEFINE_bool(
    "compile", False, "Compile the train step and show the compiler's figures.", FLAGS
)
flags.DEFINE_bool("json", False, "Print JSON.", FLAGS)


def main(argv: list[str]) -> None:
    shared.parse(FLAGS, argv, __doc__)
    config = shared.load_config(FLAGS)
    is_local = FLAGS.target == "local"
    if not is_local:
        FLAGS["platform"].value = "cpu"  # Planning for other hardware leaves this machine's alone.
    shared.start_devices(FLAGS, cache_programs=is_local)

    import jax

    from recjax.sharding.estimate import check_fit
    from recjax.sharding.hardware import Hardware
    from recjax.sharding.mesh import create_mesh
    from recjax.training.sizing import fit, offline_compile
    from recjax.training.state import Blueprint

    hardware = Hardware.of(create_mesh()) if is_local else Hardware.named(FLAGS.target)
    blueprint = Blueprint.stated(config)
    plan = blueprint.plan(hardware)
    facts = fit.describe_fit(blueprint, plan)
    if FLAGS.compile and facts["fits"]:
        compiled = offline_compile.compile_step(
            blueprint, plan, jax.devices() if is_local else None
        )
        facts["compiled"] = offline_compile.report(compiled).to_dict()
    if FLAGS.json:
        print(json.dumps(facts))
    else:
        _show(plan, facts)
    check_fit(plan, fit.advise(config, plan, facts["smallest_fit"]))
    fit.warn_of_memory(blueprint, plan)


def _show(plan: "Plan", facts: dict[str, Any]) -> None:
    print(plan, end="\n\n")
    compiled, limit = facts.get("compiled", {}), facts["hbm_limit_bytes"]
    print(f"{'Per device':<24}{'Estimate':>12}{'Compiler' if compiled else '':>12}".rstrip())
    for label, key in (
        ("Tables and their state", "table_bytes_per_device"),
        ("Memory in all", "hbm_bytes_per_device"),
        ("Exchanged each step", "exchange_bytes_per_device"),
    ):
        found = format_bytes(compiled[key]) if key in compiled else ""
        print(f"{label:<24}{format_bytes(facts[key]):>12}{found:>12}".rstrip())
    for kind, each in compiled.get("collectives", {}).items():
        print(f"{each['count']} x {kind}".ljust(36) + f"{format_bytes(each['bytes']):>12}")
    if facts["key_map_bytes"]:
        print("\nOn all hosts together, once all stated keys have come")
        print(f"{'Key maps':<24}{format_bytes(facts['key_map_bytes']):>12}")
    if facts["offloaded_bytes"]:
        print(f"{'Offloaded rows':<24}{format_bytes(facts['offloaded_bytes']):>12}")
    if facts["fits"] and limit:
        print(f"\nIt fits in the {format_bytes(limit)} of each device.")
