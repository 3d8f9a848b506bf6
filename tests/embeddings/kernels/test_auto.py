import dataclasses
import json
import logging
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from recjax.embeddings import rules
from recjax.embeddings.kernels import auto, trial, xla
from recjax.embeddings.kernels.interface import Workload
from recjax.embeddings.layout import RowLayout
from recjax.errors import InputError

WORKLOAD = Workload(rules.SGD(optax.linear_schedule(0, 1, 9)), RowLayout(4), 50, 16, (1,))
FAST = dataclasses.replace(xla.KERNEL, name="fast")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return tmp_path / "recjax/kernels"


@pytest.fixture
def mesh():
    return jax.sharding.Mesh(np.array(jax.devices()), ("model",))


@pytest.fixture
def trials(monkeypatch):
    """Replaces the trial by one in which the second kernel is faster, and lists its calls."""
    calls = []

    def run_trial(kernels, workload, device):
        calls.append(workload)
        return [
            trial.Measurement(kernel.name, "uniform", None, 0, ms, ms)
            for kernel, ms in zip(kernels, (2, 1), strict=True)
        ]

    monkeypatch.setattr(auto, "run_trial", run_trial)
    return calls


def loses_repeats(table, state, ids, weights, grads, coefficients, **options):
    rows = jnp.where(ids[:, 0] < 0, len(table), ids[:, 0])
    return table.at[rows].set(table[rows] - coefficients[0] * weights * grads[:, 0]), state


def rounds_to_bfloat16(table, *arguments, **options):
    return xla.lookup(jax.lax.reduce_precision(table, 8, 7), *arguments, **options)


def wraps_absent_ids(table, ids, weights, **options):
    return xla.lookup(table, ids % len(table), weights, **options)


def does_not_compile(*arguments, **options):
    raise NotImplementedError("no such instruction")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"update": loses_repeats}, "differs from the reference"),
        ({"update": lambda table, state, *_, **__: (table, state)}, "differs from the reference"),
        ({"update": lambda table, state, *_, **__: (table * jnp.nan, state)}, "not finite"),
        ({"lookup": rounds_to_bfloat16}, "differs from the reference"),
        ({"lookup": wraps_absent_ids}, "differs from the reference"),
        ({"lookup": does_not_compile}, "NotImplementedError: no such instruction"),
    ],
)
def test_a_wrong_kernel_is_rejected(fault, reason, mesh, caplog):
    wrong = dataclasses.replace(xla.KERNEL, name="wrong", **fault)
    with caplog.at_level(logging.WARNING, "recjax"):
        assert auto.choose_by_trial([wrong, xla.KERNEL], WORKLOAD, mesh) is xla.KERNEL
    (message,) = caplog.messages
    assert "wrong kernel is rejected" in message and reason in message


def test_the_run_stops_when_every_kernel_is_wrong(mesh, cache):
    kernels = [
        dataclasses.replace(xla.KERNEL, lookup=rounds_to_bfloat16),
        dataclasses.replace(FAST, lookup=does_not_compile),
    ]
    with pytest.raises(InputError) as error:
        auto.choose_by_trial(kernels, WORKLOAD, mesh)
    error.match(r"xla kernel is rejected: on uniform ids it differs .* by \d.\de-03; on skewed")
    error.match("fast kernel is rejected: on uniform ids NotImplementedError")
    error.match("name a kernel.*skips the trial")
    assert not cache.exists()


@pytest.mark.parametrize("rule", [rules.RowwiseAdagrad(0.1), rules.Adam(0.1), rules.FTRL(0.1)])
def test_a_right_kernel_passes_on_packed_rows_and_very_common_ids(rule):
    workload = Workload(rule, RowLayout(10, packed=True), 300, 2048, (1, 7))
    measurements = trial.run_trial([xla.KERNEL], workload, jax.devices()[-1], repeats=1)
    assert [(each.ids, each.failure) for each in measurements] == [
        ("uniform", None),
        ("skewed", None),
    ]


def test_the_trial_runs_inside_a_trace_and_a_mesh_context(mesh, cache):
    with jax.set_mesh(mesh):
        jax.eval_shape(lambda: auto.choose_by_trial([xla.KERNEL], WORKLOAD, mesh) and None)
    (record,) = cache.iterdir()
    assert [each["failure"] for each in json.loads(record.read_text())["measurements"]] == [
        None
    ] * 2


def test_the_trial_does_not_double_a_large_table():
    workload = Workload(rules.Adam(0.1), RowLayout(128), 40_000_000, 65536, (3, 100))
    small = trial.trial_workload(workload)
    assert small.num_rows * 128 * 4 * 3 <= 256 << 20
    assert (small.layout, small.batch_size, small.bag_sizes) == (RowLayout(128), 65536, (3, 100))


def test_the_fastest_wins_and_is_remembered_for_its_shapes(trials, mesh, caplog):
    caplog.set_level(logging.INFO, "recjax")
    other = dataclasses.replace(WORKLOAD, batch_size=32)
    for workload in (WORKLOAD, WORKLOAD, other):
        assert auto.choose_by_trial([xla.KERNEL, FAST], workload, mesh) is FAST
    assert trials == [WORKLOAD, other]
    assert "Using the fast kernel" in caplog.text and "xla 4 ms, fast 2 ms" in caplog.text


@pytest.mark.parametrize(
    "damage",
    [
        lambda text: text[:40],
        lambda text: "[]",
        lambda text: text.replace('"version": 1', '"version": 2'),
        lambda text: text.replace('"lookup_ms": 1', '"lookup_ms": "soon"'),
        lambda text: text.replace('"fast"', '"xla"'),
    ],
    ids=["cut", "not a record", "newer", "not a number", "a kernel is missing"],
)
def test_a_damaged_or_newer_record_means_a_new_trial(damage, trials, mesh, cache):
    auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, mesh)
    (record,) = cache.iterdir()
    record.write_text(damage(record.read_text()))
    assert auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, mesh) is FAST
    assert len(trials) == 2


def test_a_cache_that_cannot_be_written_does_not_stop_the_run(trials, mesh, cache):
    cache.parent.write_text("a file where the folder should be")
    assert auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, mesh) is FAST


@pytest.mark.parametrize("other_host", [[4, np.inf], [4, 9]], ids=["failed", "slower"])
def test_another_hosts_outcome_counts_even_with_a_record(other_host, trials, mesh, monkeypatch):
    assert auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, mesh) is FAST
    monkeypatch.setattr(auto.multihost_utils, "process_allgather", lambda own: [own, other_host])
    hosts = types.SimpleNamespace(local_devices=mesh.local_devices, is_multi_process=True)
    assert auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, hosts) is xla.KERNEL


def test_every_host_stops_when_all_kernels_fail_on_one(trials, mesh, monkeypatch):
    monkeypatch.setattr(auto.multihost_utils, "process_allgather", lambda own: [own, [np.inf] * 2])
    hosts = types.SimpleNamespace(local_devices=mesh.local_devices, is_multi_process=True)
    with pytest.raises(InputError, match=r"No kernel passes .* it failed on another host"):
        auto.choose_by_trial([xla.KERNEL, FAST], WORKLOAD, hosts)
