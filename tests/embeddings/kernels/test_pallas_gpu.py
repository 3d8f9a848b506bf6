import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recjax.embeddings import rules
from recjax.embeddings.kernels import pallas_gpu, trial
from recjax.embeddings.kernels.interface import Workload
from recjax.embeddings.layout import RowLayout
from tests.embeddings.kernels import gpu_interpreter, suite

on_gpu = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs JAX_PLATFORMS=cuda")
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="interprets on a CPU")
needs_triton = pytest.mark.skipif(not pallas_gpu.TRITON_KERNEL, reason="needs JAX before 0.12.2")
pytestmark = pytest.mark.filterwarnings("ignore:The Pallas Triton backend is deprecated")


@on_cpu
@gpu_interpreter.needs_mosaic
class TestMosaicInterpreted(suite.KernelSuite):
    @pytest.fixture(autouse=True)
    def no_races(self):
        watch = gpu_interpreter.Watch()
        self.kernel = watch.kernel(gpu_interpreter.mosaic_tile)
        yield
        assert not watch.races()


@on_cpu
@pytest.mark.parametrize(("dim", "rule"), [(1, suite.RULES[3]), (13, suite.RULES[2])])
def test_triton_interpreted(dim, rule):
    watch, case = gpu_interpreter.Watch(), suite.make_case(RowLayout(dim), rule)
    kernel = watch.kernel(gpu_interpreter.triton_tile, in_flight=2 if dim == 1 else 8)
    suite.check_lookup(kernel, case)
    suite.check_update(kernel, case)
    assert not watch.races()


@on_cpu
def test_the_watch_notices_two_chunks_that_update_one_row(monkeypatch):
    watch = gpu_interpreter.Watch()
    monkeypatch.setattr(pallas_gpu, "sort_entries", lambda ids, order: (ids.ravel(), order))
    case = suite.make_case(RowLayout(4), bag_sizes=(1,), batch=22)
    case.ids.flat = np.arange(22) % 11
    suite.run_update(watch.kernel(gpu_interpreter.triton_tile), case)
    assert watch.races()


@dataclasses.dataclass(frozen=True)
class CountingRule(rules.RowRule):
    state_specs = (rules.StateSpec("updates", per_row=True),)

    def update(self, rows, state, grads, coefficients):
        return rows + grads, (state[0] + 1,)


def check_each_row_is_written_once(kernel, counts):
    """`counts` says how often each id occurs, from -1 on."""
    ids = np.repeat(np.arange(-1, len(counts) - 1), counts)
    shuffled = np.random.default_rng(0).permutation(ids).astype(np.int32).reshape(-1, 3)
    table, (updates,) = jax.jit(kernel.update, static_argnames=("bag_sizes", "layout", "rule"))(
        jnp.zeros((len(counts) - 1, 64)),
        (jnp.zeros((len(counts) - 1, 1)),),
        shuffled,
        jnp.ones(shuffled.shape),
        jnp.ones((len(shuffled), 2, 64)),
        jnp.zeros(1),
        bag_sizes=(1, 2),
        layout=RowLayout(64),
        rule=CountingRule(0),
    )
    expected = np.array(counts[1:])[:, None]
    np.testing.assert_array_equal(table, np.tile(expected, 64))
    np.testing.assert_array_equal(updates, expected > 0)


@on_cpu
def test_each_row_is_written_once_however_many_chunks_and_passes_its_id_spans():
    watch = gpu_interpreter.Watch()
    kernel = watch.kernel(gpu_interpreter.triton_tile, chunk_size=8)
    check_each_row_is_written_once(kernel, [20, 7, 8, 1, 1, 150, 0, 2, 16, 1, 33, 3, 58])
    assert not watch.races()


class OnGpu(suite.KernelSuite):
    def test_each_row_is_written_once_in_a_large_batch(self):
        counts = np.minimum(np.random.default_rng(0).zipf(1.5, 5000) - 1, 50_000)
        check_each_row_is_written_once(self.kernel, 3 * counts)

    @pytest.mark.parametrize(("dim", "rule"), [(2, 1), (10, 2), (96, 3), (256, 2), (1000, 5)])
    def test_the_trial_passes(self, dim, rule):
        workload = Workload(suite.RULES[rule], RowLayout(dim), 20_000, 1001, (1, 7, 30))
        measurements = trial.run_trial([self.kernel], workload, jax.devices()[0], repeats=1)
        assert [each.failure for each in measurements] == [None, None]

    def test_equal_inputs_give_equal_bits(self):
        case = suite.make_case(RowLayout(32), suite.RULES[2], batch=5000, num_rows=300)
        first, second = (suite.run_update(self.kernel, case) for _ in range(2))
        np.testing.assert_equal(first, second)


@on_gpu
@gpu_interpreter.needs_mosaic
class TestMosaicOnGpu(OnGpu):
    kernel = pallas_gpu.KERNEL

    @pytest.mark.slow
    def test_a_table_of_more_than_four_billion_elements_changes_in_place(self):
        num_rows, options = 2**25 + 9, {"bag_sizes": (1,), "layout": RowLayout(128)}
        if jax.devices()[0].memory_stats()["bytes_limit"] < 20 << 30:
            pytest.skip("needs 20 GiB on the GPU")
        ids = jnp.array([[8], [num_rows - 1], [2**24 + 8]])

        def step(table, grads):
            arguments = table, (), ids, jnp.ones((3, 1)), grads, jnp.full(1, -1.0)
            table, _ = self.kernel.update(*arguments, rule=rules.SGD(1), **options)
            return table, self.kernel.lookup(table, ids, jnp.ones((3, 1)), **options)

        table, grads = jnp.zeros((num_rows, 128)), jnp.arange(384.0).reshape(3, 1, 128)
        compiled = jax.jit(step, donate_argnums=0).lower(table, grads).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < 1 << 20
        table, pooled = compiled(table, grads)
        np.testing.assert_array_equal(pooled, grads)
        np.testing.assert_array_equal(table[ids], grads)


@on_gpu
@needs_triton
class TestTritonOnGpu(OnGpu):
    kernel = pallas_gpu.TRITON_KERNEL


@pytest.mark.lowering
@pytest.mark.parametrize(
    ("kernel", "dim", "rule"),
    [
        *(
            pytest.param(pallas_gpu.KERNEL, dim, rule, marks=gpu_interpreter.needs_mosaic)
            for dim, rule in zip((64, 1, 10, 128, 131, 256), suite.RULES, strict=True)
        ),
        pytest.param(
            pallas_gpu.KERNEL, 8, suite.REGULARISED[2], marks=gpu_interpreter.needs_mosaic
        ),
        pytest.param(pallas_gpu.TRITON_KERNEL, 10, suite.RULES[2], marks=needs_triton),
    ],
)
def test_lowers_for_cuda_in_place(kernel, dim, rule):
    case = suite.make_case(RowLayout(dim), rule, batch=1)
    options = {"bag_sizes": case.bag_sizes, "layout": case.layout}

    def step(table, state, ids, weights):
        pooled = kernel.lookup(table, ids, weights, **options)
        arguments = table, state, ids, weights, pooled, rule.coefficients(jnp.int32(0))
        return kernel.update(*arguments, rule=rule, **options)

    device = {"device_kind": "NVIDIA H100 80GB HBM3", "num_cores": None, "platform": "cuda"}
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(**device))
    with jax.sharding.use_abstract_mesh(mesh):
        traced = jax.jit(step).trace(case.table, case.state, case.ids, case.weights)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
    assert text.count("stablehlo.custom_call") == 2
    assert text.count("#stablehlo.output_operand_alias") == 1 + len(case.state)
