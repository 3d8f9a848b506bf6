"""Compiles whole train steps for absent devices, and checks what they do with the tables.

    unshare -n python benchmarks/compile_pallas.py [--config NAME...] [--target v6e-4...] [--xla]

TPU slices need the `tpu` extra, and H100 targets such as `gpu-1` the `cuda` extra. Nothing is run.
It prints a Markdown table, a row at a time. Its exit status is 1 if a step does not compile, copies
a table or does not update it in place, or lacks its Pallas kernels.
"""

import argparse
import math
import re
import time

import jax
from jax.experimental import topologies

from recjax.config.loading import load_config
from recjax.embeddings.kernels.trial import describe_failure
from recjax.sharding.hardware import Hardware
from recjax.training.sizing import offline_compile
from recjax.training.state import Blueprint

HOSTS = ["v4-8", "v5e-4", "v5p-8", "v6e-4", "tpu7x-8"]
TARGETS = {
    "dlrm_kaggle": HOSTS,
    "dlrm_random": HOSTS,
    "wide_deep_criteo": HOSTS,
    "dlrm_dcnv2_mlperf": ["v4-128", "v5e-64", "v5p-32", "v6e-32", "tpu7x-16"],
}
COLUMNS = (
    "Config | Slice | Tables MiB | Aliased MiB | Temporary MiB | Table copies | Pallas calls | "
    "SparseCore | Compile CPU s"
)
H100 = """
platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 } core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 l2_cache_size: 52428800
  device_memory_size: 85000000000 memory_bandwidth: 3350000000000
}
"""


def stand_ins(hardware):
    if hardware.platform == "tpu":
        return offline_compile.slice_devices(hardware)
    jax.devices()  # Loads the CUDA plugin.
    shape = f"1x1x{hardware.num_devices}"
    return topologies.get_topology_desc("h100", "cuda", target_config=H100, topology=shape).devices


def shard_shapes(stacks):
    """Lists the shapes in which a device stores the tables and their optimizer state."""
    return [each.shard_shape for s in stacks for each in (s.storage, *s.state_storages)]


def count_copies(hlo, shapes):
    """Counts the copies of a shard within HBM.

    The compiler may stage a shard of a few MiB through on-chip memory, which a layout marks
    with `S(n)` and which takes no more HBM.
    """
    count = 0
    for lines, lanes in shapes:
        for result in re.findall(rf"= (\(?f32\[{lines},{lanes}\].*?) copy(?:-start)?\(", hlo):
            count += ")S(" not in result
    return count


def count_pallas_calls(hlo):
    """Counts the lookups and the updates."""
    return [
        len(re.findall(rf"custom-call\(.*[/\"]recjax_{op}", hlo)) for op in ("lookup", "update")
    ]


def find_offloads(hlo):
    """Lists the kinds of operation that run on SparseCores."""
    return [op for op in ("gather", "scatter") if f"OFFLOAD_{op.upper()}" in hlo]


def check(name, target, *, xla):
    """Prints one row, and returns whether all is well."""
    hardware = Hardware.named(target)
    kernel = "xla" if xla else f"pallas_{hardware.platform}"
    blueprint = Blueprint.stated(load_config(name, [f"embeddings.kernel={kernel}"]))
    plan, devices = blueprint.plan(hardware), stand_ins(hardware)
    stacks = blueprint.create_state(devices, plan=plan, abstract=True).embed.stacks
    shapes = shard_shapes(stacks)
    table_bytes = 4 * sum(map(math.prod, shapes))

    start = time.process_time()
    try:
        compiled = offline_compile.compile_step(blueprint, plan, devices)
    except Exception as error:  # The other cases are still worth their minutes.
        print(f"| {name} | {target} | {describe_failure(error)} |", flush=True)
        return False
    seconds = time.process_time() - start
    hlo, report = compiled.as_text(), offline_compile.report(compiled)
    copies = count_copies(hlo, set(shapes))
    calls, offloads = count_pallas_calls(hlo), find_offloads(hlo)
    sizes = (
        f"{n / 2**20:,.0f}" for n in (table_bytes, report.aliased_bytes, report.temporary_bytes)
    )
    cells = name, target, *sizes, copies, sum(calls), ", ".join(offloads) or "-", round(seconds)
    print("|", " | ".join(map(str, cells)), "|", flush=True)
    has_kernel = xla or min(calls) >= len(stacks)
    return has_kernel and not copies and report.aliased_bytes >= table_bytes


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--config", nargs="+", default=list(TARGETS))
    parser.add_argument("--target", nargs="+")
    parser.add_argument("--xla", action="store_true", help="use the xla kernel instead of Pallas")
    options = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    print(f"| {COLUMNS} |\n{'|---' * (COLUMNS.count('|') + 1)}|")
    results = [
        check(name, target, xla=options.xla)
        for name in options.config
        for target in options.target or TARGETS.get(name, HOSTS)
    ]
    raise SystemExit(0 if all(results) else 1)


if __name__ == "__main__":
    main()
