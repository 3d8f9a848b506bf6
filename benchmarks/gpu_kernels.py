"""Times the lookup and the update on one GPU: `pallas_gpu`, `xla` and PyTorch's EmbeddingBag.

    python benchmarks/gpu_kernels.py [--case NAME...] [--chunk_size 8 16 32] [--in_flight 8 16]

It needs the `cuda` extra, a CUDA build of PyTorch, and 60 GiB on the GPU. All sides get the same
synthetic ids and weights, already on the device, and one table that all features share. A time is
the median of five rounds of calls that do not wait for each other, and go through four batches in
turn. PyTorch has sparse gradients and its own optimizers, which lack row-wise Adagrad.
"""

import argparse
import functools
import itertools
import os
import statistics
import time

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import jax.numpy as jnp
import numpy as np

from recjax.embeddings import rules
from recjax.embeddings.kernels import pallas_gpu, xla
from recjax.embeddings.kernels.gpu_mosaic import MosaicTile
from recjax.embeddings.kernels.interface import Workload
from recjax.embeddings.layout import RowLayout

RATE = 0.01
SGD = rules.SGD(RATE)
ADAGRAD = rules.Adagrad(RATE, initial_accumulator=0.1)
ROWWISE = rules.RowwiseAdagrad(RATE, initial_accumulator=0.1)
MLPERF = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1
CASES = {
    "random": Workload(SGD, RowLayout(64), 8_000_000, 2048, (100,) * 8),
    "random_rowwise": Workload(ROWWISE, RowLayout(64), 8_000_000, 2048, (100,) * 8),
    "multi_hot": Workload(ADAGRAD, RowLayout(128), 8_000_000, 8192, MLPERF),
    "one_hot": Workload(SGD, RowLayout(128), 8_000_000, 65536, (1,) * 26),
    "small": Workload(ADAGRAD, RowLayout(16), 32_000_000, 2048, (1,) * 26),
    "wide": Workload(ADAGRAD, RowLayout(1), 32_000_000, 16384, (1,) * 26),
}


def draw_ids(case, distribution, count=4):
    rng, shape = np.random.default_rng(0), (count, case.batch_size, sum(case.bag_sizes))
    if distribution == "uniform":
        return rng.integers(case.num_rows, size=shape, dtype=np.int32)
    # The multiplier is prime to the number of rows, and spreads the common ids over the table.
    return (rng.zipf(1.1, shape) % case.num_rows * 1_000_003 % case.num_rows).astype(np.int32)


def median_ms(call, batches, wait):
    def one_round(count):
        start = time.perf_counter()
        for batch in itertools.islice(itertools.cycle(batches), count):
            result = call(batch)
        wait(result)
        return (time.perf_counter() - start) / count

    one_round(len(batches))
    count = int(np.clip(0.02 / one_round(len(batches)), len(batches), 100))
    return 1e3 * statistics.median(one_round(count) for _ in range(5))


@functools.partial(jax.jit, static_argnums=0)
def initial_values(case):
    """Returns the table, its state, weights and gradients. Their sums are exact in any order."""

    def draw(shape, unit):
        return jax.random.randint(jax.random.key(0), shape, -3, 5) * unit

    shape = case.num_rows, case.layout.dim
    state = tuple(
        jnp.full((case.num_rows, 1) if spec.per_row else shape, spec.initial_value, jnp.float32)
        for spec in case.rule.state_specs
    )
    weights = draw((case.batch_size, sum(case.bag_sizes)), 0.25)
    grads = draw((case.batch_size, len(case.bag_sizes), case.layout.dim), 2**-6)
    return draw(shape, 0.125), state, weights, grads


class JaxSide:
    def __init__(self, kernel, case):
        options = {"bag_sizes": case.bag_sizes, "layout": case.layout}

        def update(table, state, *arguments):
            numbers = case.rule.coefficients(jnp.int32(0))
            return kernel.update(table, state, *arguments, numbers, rule=case.rule, **options)

        self.lookup = jax.jit(functools.partial(kernel.lookup, **options))
        self.update, self.case = jax.jit(update, donate_argnums=(0, 1)), case

    def measure(self, ids):
        """Returns the vectors after one update, and the times of a lookup and of an update."""
        *arrays, weights, grads = initial_values(self.case)
        batches = [jnp.asarray(batch) for batch in ids]

        def lookup(batch):
            return self.lookup(arrays[0], batch, weights)

        def update(batch):
            arrays[:] = self.update(*arrays, batch, weights, grads)
            return arrays

        update(batches[0])
        vectors = np.asarray(lookup(batches[0])[:256])
        return vectors, *(median_ms(f, batches, jax.block_until_ready) for f in (lookup, update))


class TorchSide:
    def __init__(self, case):
        self.case = case

    def measure(self, ids):
        """As in `JaxSide`. The update is a whole step's time less the lookup's."""
        import torch

        case = self.case
        table, _, weights, grads = initial_values(case)
        table, weights, grads = (torch.from_dlpack(x).clone() for x in (table, weights, grads))
        weights, grads = weights.ravel(), grads.reshape(-1, case.layout.dim)
        bag = torch.nn.EmbeddingBag.from_pretrained(table, freeze=False, mode="sum", sparse=True)
        if case.rule is SGD:
            optimizer = torch.optim.SGD(bag.parameters(), RATE)
        else:
            options = {"eps": case.rule.eps, "initial_accumulator_value": 0.1}
            optimizer = torch.optim.Adagrad(bag.parameters(), RATE, **options)
        sizes = np.tile(case.bag_sizes, case.batch_size)
        offsets = torch.tensor(np.cumsum(sizes) - sizes, dtype=torch.int32, device=table.device)
        batches = [torch.tensor(batch.ravel(), device=table.device) for batch in ids]

        @torch.no_grad()
        def lookup(batch):
            return bag(batch, offsets, weights)

        def step(batch):
            optimizer.zero_grad()
            bag(batch, offsets, weights).backward(grads)
            optimizer.step()

        def wait(_):
            torch.cuda.synchronize()

        step(batches[0])
        vectors = lookup(batches[0]).reshape(case.batch_size, -1, case.layout.dim)[:256].cpu()
        lookup_ms, step_ms = (median_ms(f, batches, wait) for f in (lookup, step))
        return vectors.numpy(), lookup_ms, step_ms - lookup_ms


def sides(case, options):
    found = {"xla": JaxSide(xla.KERNEL, case), "pallas_gpu": JaxSide(pallas_gpu.KERNEL, case)}
    for size, count in itertools.product(options.chunk_size, options.in_flight):
        kernel = pallas_gpu.make_kernel(MosaicTile, chunk_size=size, in_flight=count)
        found[f"pallas_gpu, chunk_size={size}, in_flight={count}"] = JaxSide(kernel, case)
    if pallas_gpu.TRITON_KERNEL:
        found["pallas_gpu on Triton"] = JaxSide(pallas_gpu.TRITON_KERNEL, case)
    if case.rule is not ROWWISE:
        found["PyTorch"] = TorchSide(case)
    return found


def compare(name, contenders):
    """Prints a row for each side, with how far its vectors are from those of the first."""
    for distribution in "uniform", "skewed":
        ids, expected = draw_ids(CASES[name], distribution), None
        for label, side in contenders.items():
            vectors, lookup_ms, update_ms = side.measure(ids)
            expected = vectors if expected is None else expected
            error = np.max(np.abs(vectors - expected) / (1 + np.abs(expected)))
            times = f"{lookup_ms:.3f} | {update_ms:.3f} | {lookup_ms + update_ms:.3f}"
            print(f"| {name} | {distribution} | {label} | {times} | {error:.0e} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--case", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--chunk_size", nargs="+", type=int, default=[], help="also try these")
    parser.add_argument("--in_flight", nargs="+", type=int, default=[16], help="with each of these")
    options = parser.parse_args()
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}")
    print(f"| Case | Ids | Side | Lookup ms | Update ms | Both ms | Difference |\n{'|---' * 7}|")
    for name in options.case:
        compare(name, sides(CASES[name], options))


if __name__ == "__main__":
    main()
