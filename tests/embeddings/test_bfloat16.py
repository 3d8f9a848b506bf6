"""Tables of bfloat16: their rounding, their bytes, and their way through checkpoints."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import recjax
from recjax.checkpoints.restoring import Checkpoint
from recjax.embeddings import stacked
from recjax.embeddings.kernels import cpu, selection, trial, xla
from recjax.embeddings.kernels.interface import Workload
from recjax.embeddings.layout import RowLayout
from recjax.embeddings.rounding import Rounding
from recjax.sharding.estimate import estimate
from recjax.storage import Path
from tests.embeddings import harness, reference
from tests.embeddings.dynamic import harness as dynamic
from tests.embeddings.kernels import suite

KERNELS = pytest.mark.parametrize("kernel", [xla.KERNEL, cpu.KERNEL], ids=lambda each: each.name)


def nearest(values):
    return values.astype(np.float32).astype(jnp.bfloat16).astype(values.dtype)


@pytest.mark.parametrize(
    ("optimizer", "num_devices", "options"),
    [
        ("SGD", 3, {"kernel": "xla", "strategy": "uniform", "exchange": "rows", "packed": True}),
        ("RowwiseAdagrad", 4, {"kernel": "cpu", "strategy": "uniform", "model_parallel": 2}),
        ("EveryRowAdam", 2, {"kernel": "cpu", "strategy": "column"}),
    ],
)
def test_any_mesh_and_kernel_round_by_the_formula(optimizer, num_devices, options, monkeypatch):
    monkeypatch.setattr(stacked, "_VALUES_PER_CHUNK", 400)
    embed = harness.make_collection(optimizer, num_devices, dtype="bfloat16", **options)
    assert {table.dtype for table in embed.tables} == {jnp.dtype("bfloat16")}
    row_optimizer, rng = recjax.RowOptimizer(embed), np.random.default_rng(0)
    everywhere = jax.NamedSharding(embed.mesh, jax.P())
    embed.gradient_guard.set_value(jax.device_put(np.float32(0), everywhere))
    tables = {name: nearest(table) for name, table in harness.initial_tables().items()}
    rules = {name: reference.Optimizer(optimizer, table.shape) for name, table in tables.items()}
    for step in range(3):
        batch = harness.make_batch(rng, 12)
        embed, row_optimizer, _ = harness.step(embed, row_optimizer, batch)
        _, grads, touched = reference.gradients(tables, harness.REFERENCE_FEATURES, batch)
        salt = 2 * step + (2 if optimizer == "EveryRowAdam" else 1)
        for name, table in tables.items():
            rules[name].step(table, grads[name], touched[name], 0.1 - step / 400)
            table[:] = reference.rounded(table, harness.SEED, name, salt)
    for name, table in tables.items():
        np.testing.assert_array_equal(embed.read_rows(name), table, err_msg=name)


def update(kernel, case, rounding=None):
    arguments = case.table, case.state, case.ids, case.weights, case.grads
    options = {"bag_sizes": case.bag_sizes, "layout": case.layout, "rule": case.rule}
    coefficients = case.rule.coefficients(jnp.int32(0))
    return kernel.update(*arguments, coefficients, rounding=rounding, **options)


@pytest.mark.parametrize("dim", [1, 8, 16, 32, 37, 64, 128])
def test_the_cpu_kernel_rounds_what_it_gives_in_float32(dim):
    rounding = Rounding.of_one_table(5, dim)
    rounded = jax.jit(lambda table: rounding.round(table, jnp.arange(len(table))))
    for rule in suite.RULES[:3:2] if dim != 37 else (*suite.RULES, *suite.REGULARISED):
        whole = suite.make_case(RowLayout(dim), rule, bag_sizes=(2, 9), num_rows=50)
        whole.table = nearest(whole.table)
        half = dataclasses.replace(
            whole, layout=RowLayout(dim, dtype="bfloat16"), table=whole.table.astype(jnp.bfloat16)
        )
        (table, state), (exact, exact_state) = (
            update(cpu.KERNEL, half, rounding),
            update(cpu.KERNEL, whole),
        )
        np.testing.assert_array_equal(table, rounded(exact))
        np.testing.assert_array_equal(state, exact_state)
    np.testing.assert_array_equal(*(suite.run_lookup(cpu.KERNEL, each) for each in (half, whole)))


def moved(kernel, grads, num_steps):
    """Returns rows of ones after some steps of SGD at a rate of 1."""
    count, dim = grads.shape
    case = suite.Case(
        *(RowLayout(dim, dtype="bfloat16"), recjax.SGD(1.0), (1,), None, ()),
        *(jnp.arange(count)[:, None], jnp.ones((count, 1)), grads[:, None]),
    )
    step = jax.jit(lambda t, r: update(kernel, dataclasses.replace(case, table=t), r)[0])
    table = jnp.ones(grads.shape, jnp.bfloat16)
    for index in range(num_steps):
        table = step(table, Rounding.of_one_table(index, dim))
    return np.asarray(table, np.float32)


@KERNELS
def test_changes_far_below_the_last_bit_add_up(kernel):
    steps = (moved(kernel, np.full((512, 16), -(2.0**-12), np.float32), 128) - 1) * 2**7
    # Each value takes a step of 2**-7 with a chance of 1/32, whatever its neighbours do.
    assert steps.mean() == pytest.approx(4, abs=0.1)
    assert steps.var() == pytest.approx(4 * 31 / 32, abs=0.3)
    assert np.abs(np.corrcoef(steps.T) - np.eye(16)).max() < 0.2


@KERNELS
def test_nan_and_infinity_stay(kernel):
    bits = np.tile(np.uint32([0x7FFFFFFF, 0xFFFFFFFF, 0x7FC00000, 0x7F800000, 0xFF800000]), (9, 1))
    grads = bits.view(np.float32)
    np.testing.assert_array_equal(moved(kernel, grads, 1), -grads)


def test_the_cpu_kernel_refuses_to_round_without_noise():
    case = suite.make_case(RowLayout(4, dtype="bfloat16"))
    case.table = case.table.astype(jnp.bfloat16)
    with pytest.raises(Exception, match="the rounding is missing"):
        jax.block_until_ready(update(cpu.KERNEL, case))


def test_the_trial_passes_both_kernels_and_the_pallas_ones_object():
    workload = Workload(suite.RULES[2], RowLayout(8, dtype="bfloat16"), 50, 4, (3,))
    results = trial.run_trial([xla.KERNEL, cpu.KERNEL], workload, jax.devices()[0], repeats=1)
    assert [each.failure for each in results] == [None] * 4
    for platform in "gpu", "tpu":
        layout = RowLayout(8, platform == "tpu", "bfloat16")
        objection = selection.load_kernel(f"pallas_{platform}").objection
        assert objection(platform, layout, workload.rule) == "it has no bfloat16 tables"


def test_the_dtype_is_checked():
    assert (
        recjax.TableSpec("t", 2, 2, optimizer=recjax.SGD(1), dtype=jnp.bfloat16).dtype == "bfloat16"
    )
    for wrong in "float16", np.int8, 3:
        with pytest.raises(recjax.InputError, match="unknown dtype"):
            recjax.TableSpec("t", 2, 2, optimizer=recjax.SGD(1), dtype=wrong)


def large_features(rule, *dtypes):
    tables = [recjax.TableSpec(each, 2**19 + 9, 32, optimizer=rule, dtype=each) for each in dtypes]
    return [recjax.FeatureSpec(table.name, table) for table in tables]


def test_the_plan_counts_half_the_bytes_and_stacks_each_dtype_apart():
    def plan(*dtypes, **sharding):
        config = recjax.ShardingConfig(strategy="uniform", exchange="rows", **sharding)
        features = large_features(recjax.SGD(0.1), *dtypes)
        return recjax.plan_tables(features, batch_size=512, sharding=config, target="gpu-4")

    whole, half = estimate(plan("float32")), estimate(plan("bfloat16"))
    assert 2 * half.table_bytes == whole.table_bytes
    # Each slot has an id and a vector, both ways.
    assert half.exchange_bytes / whole.exchange_bytes == (68 + 132) / (132 + 132)
    narrow = estimate(plan("bfloat16", wire_dtype="bfloat16"))
    assert narrow.exchange_bytes / whole.exchange_bytes == 68 / 132
    assert [stack.dtype for stack in plan("float32", "bfloat16").stacks] == ["float32", "bfloat16"]


@pytest.mark.xfail(
    jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu",
    reason="this XLA widens a whole bfloat16 array to write into it on a CPU",
    raises=AssertionError,
    strict=True,
)
@pytest.mark.parametrize(
    ("rule", "kernel", "packed"),
    [(recjax.SGD(0.1), "xla", True), (recjax.EveryRowAdam(0.1, l2=0.1), "xla", False)],
)
def test_a_step_makes_no_copy_of_a_table(rule, kernel, packed):
    features, devices = large_features(rule, "bfloat16"), jax.devices()[:1]
    embed = recjax.EmbeddingCollection(
        features, devices=devices, kernel=kernel, packed=packed, abstract=True
    )

    def step(embed, row_optimizer, ids):
        activations, route = embed({"bfloat16": ids})
        row_optimizer.update(embed, route, activations)
        return embed, row_optimizer

    lowered = jax.jit(step, donate_argnums=(0, 1)).lower(
        embed, recjax.RowOptimizer(embed), np.arange(8, dtype=np.int32)
    )
    assert lowered.compile().memory_analysis().temp_size_in_bytes < 2**23


def test_hash_tables_resume_offloaded_on_another_mesh_from_smaller_files(tmp_path):
    def start(*arguments, **options):
        return dynamic.Run(
            *arguments, kind="hash", vocabulary_size=512, dtype="bfloat16", **options
        )

    batches, first = dynamic.make_batches(6), start()
    # The rows are there before the optimizer, which holds their tags.
    first.embed.write_rows("items", np.full((7, dynamic.DIM), 0.3), dynamic.KEYS[:7])
    first.row_optimizer = recjax.RowOptimizer(first.embed)
    first.train(batches[:3])
    recjax.save_checkpoint(tmp_path / "saved", first.embed, first.row_optimizer, {})
    saved = Checkpoint(Path(tmp_path / "saved" / "3"))
    values = saved.parts[0].tables["items"].record["values"]
    assert values.itemsize == (2 + 4) * dynamic.DIM
    first.train(batches[3:])
    for run in start(), start(2, cache_fraction=0.05):
        recjax.restore_checkpoint(tmp_path / "saved", run.embed, run.row_optimizer, {})
        run.train(batches[3:])
        dynamic.assert_same(run.values(), first.values())
    assert run.stats["refetches"] > 0


def test_a_checkpoint_has_half_the_bytes_and_opens_in_either_dtype(tmp_path):
    def create(dtype, num_devices):
        embed = harness.make_collection("SGD", num_devices, dtype=dtype, strategy="column")
        return embed, recjax.RowOptimizer(embed), {}

    runs = {"float32": create("float32", 1), "bfloat16": create("bfloat16", 2)}
    rows, sizes = runs["float32"][0].read_rows("large") * np.float32(1.7), {}
    for dtype, run in runs.items():
        run[0].write_rows("large", rows)
        recjax.save_checkpoint(tmp_path / dtype, *run)
        run[0].write_rows("large", 0 * rows)
        sizes[dtype] = sum(file.stat().st_size for file in (tmp_path / dtype).glob("tables/*.bin"))
    assert sizes["float32"] == 2 * sizes["bfloat16"]
    for run, other in zip(runs.values(), reversed(runs), strict=True):
        recjax.restore_checkpoint(tmp_path / other, *run)
        np.testing.assert_array_equal(run[0].read_rows("large"), nearest(rows))
