"""Checks back ends against sparse matrix products on the host, and times them on one device."""

import dataclasses
import functools
import statistics
import time
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from recjax.deferred import sparse
from recjax.embeddings.kernels.entries import bag_of_column
from recjax.embeddings.kernels.interface import Kernel, Workload
from recjax.embeddings.kernels.sparsecore import compiler_options
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rounding import Rounding
from recjax.embeddings.rules import state_layouts

TOLERANCE = 1e-4
"""The largest `|result - expected| / (1 + |expected|)` that counts as agreement.

Rows of `bfloat16` may first differ by their one step of rounding.
"""

MAX_TABLE_BYTES = 256 << 20
"""The room for the trial's table and state: more than any cache, little beside a large table."""


@dataclasses.dataclass(frozen=True)
class Measurement:
    """One back end on one distribution of ids.

    Attributes:
        ids: `uniform` or `skewed`.
        failure: What it raised, or by how much it was wrong; `None` if it passed.
        error: See `TOLERANCE`. Like the other numbers, it is `None` if it raised.
        lookup_gb_per_s: Counts each id, weight, row read and pooled vector, without padding.
        update_gb_per_s: Counts each id, weight and gradient, and each distinct row with its state
            twice.
    """

    kernel: str
    ids: str
    failure: str | None
    error: float | None = None
    lookup_ms: float | None = None
    update_ms: float | None = None
    lookup_gb_per_s: float | None = None
    update_gb_per_s: float | None = None


@dataclasses.dataclass(frozen=True)
class _Problem:
    """Arguments and right answers. `arrays` is the table and its state, in stored form."""

    arrays: list[np.ndarray]
    batch: tuple[np.ndarray, np.ndarray]
    grads: np.ndarray
    expected: list[np.ndarray]
    lookup_bytes: int
    update_bytes: int


def _layouts(workload: Workload) -> tuple[RowLayout, ...]:
    return workload.layout, *state_layouts(workload.rule, workload.layout)


def trial_workload(workload: Workload) -> Workload:
    """Returns what a trial runs in place of `workload`: no more rows than fit, at a fixed rate."""
    row_bytes = sum(layout.bytes_per_row for layout in _layouts(workload))
    return dataclasses.replace(
        workload,
        # A warm-up starts at rate 0, which would hide a wrong update.
        rule=dataclasses.replace(workload.rule, learning_rate=0.125),
        num_rows=max(1, min(workload.num_rows, MAX_TABLE_BYTES // row_bytes)),
    )


def _make_problem(workload: Workload, distribution: str) -> _Problem:
    rng = np.random.default_rng(0)

    def draw(shape: tuple[int, ...], low: int, high: int, unit: float) -> np.ndarray:
        # Multiples of a power of two add up exactly in any order, even for a very common id.
        return rng.integers(low, high + 1, shape, np.int16) * np.float32(unit)

    num_rows, dim, layouts = workload.num_rows, workload.layout.dim, _layouts(workload)
    shape = workload.batch_size, sum(workload.bag_sizes)
    if distribution == "uniform":
        ids = rng.integers(num_rows, size=shape, dtype=np.int32)
    else:
        ids = rng.permutation(num_rows).astype(np.int32)[rng.zipf(1.1, shape) % num_rows]
    ids.flat[1::61] = -1
    weights = draw(shape, 1, 3, 0.5)
    grads = draw((len(ids), len(workload.bag_sizes), dim), -512, 512, 2**-9)
    arrays = [draw(layout.stored_shape(num_rows), 1024, 4096, 2**-12) for layout in layouts]
    arrays[0] = arrays[0].astype(jnp.dtype(workload.layout.dtype))

    samples, columns = np.nonzero(ids >= 0)
    bags = samples * len(workload.bag_sizes) + bag_of_column(workload.bag_sizes)[columns]
    pooling = sparse.csr_array(
        (weights[samples, columns], (bags, ids[samples, columns])), (grads.size // dim, num_rows)
    )
    old = [
        array.reshape(-1, layout.padded_dim)[:num_rows, : layout.dim].astype(np.float32)
        for array, layout in zip(arrays, layouts, strict=True)
    ]
    rows, state = jax.jit(workload.rule.update)(
        old[0],
        tuple(old[1:]),
        pooling.T @ grads.reshape(-1, dim),
        workload.rule.coefficients(jnp.int32(0)),
    )
    touched = np.bincount(pooling.indices, minlength=num_rows)[:, None] > 0
    new = [np.where(touched, *pair) for pair in zip((rows, *state), old, strict=True)]
    batch_bytes = ids.nbytes + weights.nbytes + grads.nbytes
    row_bytes = sum(array.itemsize * form.dim for array, form in zip(arrays, layouts, strict=True))
    return _Problem(
        arrays,
        (ids, weights),
        grads,
        expected=[(pooling @ old[0]).reshape(grads.shape), *new],
        lookup_bytes=batch_bytes + arrays[0].itemsize * dim * len(samples),
        update_bytes=batch_bytes + 2 * int(touched.sum()) * row_bytes,
    )


def _median_ms(call: Callable[[], object], repeats: int) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        jax.block_until_ready(call())
        seconds.append(time.perf_counter() - start)
    return 1e3 * statistics.median(seconds)


def describe_failure(error: Exception) -> str:
    """Returns one line, for an error that may quote a whole program."""
    return f"{type(error).__name__}: {str(error).strip()}".splitlines()[0][:300]


class _Runner:
    """One back end, compiled once for all distributions."""

    def __init__(self, kernel: Kernel, workload: Workload, device: jax.Device) -> None:
        self._name, self._workload, self._device = kernel.name, workload, device
        jit = functools.partial(jax.jit, compiler_options=compiler_options(device))
        sizes, layout, rule = workload.bag_sizes, workload.layout, workload.rule
        self._lookup = jit(functools.partial(kernel.lookup, bag_sizes=sizes, layout=layout))
        update = functools.partial(kernel.update, bag_sizes=sizes, layout=layout, rule=rule)
        if layout.dtype == "bfloat16":
            update = functools.partial(update, rounding=Rounding.of_one_table(0, layout.dim))
        self._update = jit(update, donate_argnums=(0, 1))

    def measure(self, problem: _Problem, distribution: str, repeats: int) -> Measurement:
        try:
            return self._measure(problem, distribution, repeats)
        except Exception as error:  # Compilers and drivers raise all kinds.
            return Measurement(self._name, distribution, describe_failure(error))

    def _measure(self, problem: _Problem, distribution: str, repeats: int) -> Measurement:
        batch, grads = jax.device_put((problem.batch, problem.grads), self._device)
        table, *rest = (jnp.array(array, device=self._device) for array in problem.arrays)
        state, coefficients = tuple(rest), self._workload.rule.coefficients(jnp.int32(0))

        def update() -> object:
            nonlocal table, state
            table, state = self._update(table, state, *batch, grads, coefficients)
            return table, state

        results = [np.asarray(self._lookup(table, *batch))]
        update()
        for array, layout in zip((table, *state), _layouts(self._workload), strict=True):
            rows = np.array(array, np.float32).reshape(-1, layout.padded_dim)
            results.append(rows[: self._workload.num_rows, : layout.dim])
        if table.dtype == jnp.bfloat16:
            step = 2**-7 * np.abs(problem.expected[1])
            results[1] -= np.clip(results[1] - problem.expected[1], -step, step)
        error = np.max(
            [
                np.max(np.abs(result - expected) / (1 + np.abs(expected)))
                for result, expected in zip(results, problem.expected, strict=True)
            ]
        )
        if not np.isfinite(error):
            return Measurement(self._name, distribution, "its results are not finite")
        lookup_ms = _median_ms(lambda: self._lookup(table, *batch), repeats)
        update_ms = _median_ms(update, repeats)
        return Measurement(
            self._name,
            distribution,
            None if error <= TOLERANCE else f"it differs from the reference by {error:.1e}",
            float(error),
            lookup_ms,
            update_ms,
            problem.lookup_bytes / lookup_ms / 1e6,
            problem.update_bytes / update_ms / 1e6,
        )


def run_trial(
    kernels: Sequence[Kernel], workload: Workload, device: jax.Device, *, repeats: int = 5
) -> list[Measurement]:
    """Runs each back end on `trial_workload(workload)`, with uniform and with Zipf(1.1) ids.

    A back end that raises or is wrong gets a measurement that says so. Times are medians of
    `repeats` calls, after compilation.
    """
    workload = trial_workload(workload)
    runners = [_Runner(kernel, workload, device) for kernel in kernels]
    measurements = []
    with jax.default_device(device):
        for distribution in ("uniform", "skewed"):
            problem = _make_problem(workload, distribution)
            measurements += [runner.measure(problem, distribution, repeats) for runner in runners]
    return measurements
