"""Compiles kernels alone for the TPU slices that it is given, and prints what it finds as JSON."""

import functools
import json
import math
import sys

import jax
import jax.numpy as jnp

from benchmarks.compile_pallas import count_copies, count_pallas_calls, find_offloads
from recjax.embeddings import rules
from recjax.embeddings.kernels import pallas_tpu, xla
from recjax.embeddings.kernels.sparsecore import compiler_options
from recjax.embeddings.layout import RowLayout
from recjax.sharding.hardware import Hardware
from recjax.training.sizing.offline_compile import slice_devices

NUM_ROWS = 2**24
WIDTHS_AND_RULES = (
    (1, rules.FTRL(0.1)),
    (10, rules.RowwiseAdagrad(0.1)),
    (64, rules.SGD(0.1)),
    (128, rules.Adagrad(0.1)),
    (256, rules.Adam(0.1)),
)


def compile_kernel(kernel, device, dim, rule, batch_size, donate=True):
    layout = RowLayout(dim, packed=True)
    options = {"bag_sizes": (1,), "layout": layout}
    array = functools.partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.SingleDeviceSharding(device)
    )

    def step(arrays, ids, weights):
        table, *state = arrays
        pooled = kernel.lookup(table, ids, weights, **options)
        arguments = table, tuple(state), ids, weights, pooled, rule.coefficients(jnp.int32(0))
        return kernel.update(*arguments, rule=rule, **options)

    num_rows = NUM_ROWS * 8 // layout.padded_dim  # Half a GiB, which no VMEM can hold.
    shapes = [form.stored_shape(num_rows) for form in (layout, *rules.state_layouts(rule, layout))]
    compiled = (
        jax.jit(step, donate_argnums=(0,) * donate, compiler_options=compiler_options(device))
        .lower(
            [array(shape, jnp.float32) for shape in shapes],
            array((batch_size, 1), jnp.int32),
            array((batch_size, 1), jnp.float32),
        )
        .compile()
    )
    hlo, memory = compiled.as_text(), compiled.memory_analysis()
    return {
        "copies": count_copies(hlo, set(shapes)),
        "in_place": memory.alias_size_in_bytes == 4 * sum(map(math.prod, shapes)),
        "calls": count_pallas_calls(hlo),
        "offloads": find_offloads(hlo),
    }


def compile_for(target):
    device = slice_devices(Hardware.named(target))[0]
    pallas = functools.partial(compile_kernel, pallas_tpu.KERNEL, device, batch_size=512)
    return {
        "pallas": [pallas(dim, rule) for dim, rule in WIDTHS_AND_RULES],
        "not_donated": pallas(128, rules.SGD(0.1), donate=False),
        "xla": compile_kernel(xla.KERNEL, device, 128, rules.SGD(0.1), 32768)
        if target.startswith(("v5p", "v6e", "tpu7x"))
        else None,
    }


if __name__ == "__main__":
    print(json.dumps({target: compile_for(target) for target in sys.argv[1:]}))
