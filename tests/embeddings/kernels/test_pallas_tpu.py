import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental.pallas import tpu as pltpu

from recjax.embeddings import rules
from recjax.embeddings.kernels import pallas_tpu, tpu_lines
from recjax.embeddings.layout import RowLayout
from tests.embeddings.kernels import suite


def interpreted(**options):
    parameters = pltpu.InterpretParams(detect_races=True, **options)
    return pallas_tpu.make_kernel(interpret=parameters, max_tile=16)


@pytest.fixture(autouse=True)
def no_races(capsys):
    yield
    assert "RACE DETECTED" not in capsys.readouterr().out  # Older JAX only prints it.


class TestPallasTpu(suite.KernelSuite):
    kernel = interpreted()
    packings = (True,)


@pytest.mark.parametrize(
    ("dim", "rule"), [(10, suite.RULES[1]), (64, suite.RULES[0]), (256, suite.RULES[3])]
)
def test_further_common_widths(dim, rule):
    case = suite.make_case(RowLayout(dim, True), rule, bag_sizes=(3,))
    suite.check_lookup(interpreted(), case)
    suite.check_update(interpreted(), case)


@pytest.mark.parametrize("dim", [1, 64])
def test_an_id_and_a_line_may_span_several_tiles(dim):
    case = suite.make_case(
        RowLayout(dim, True), rules.RowwiseAdagrad(0.3), bag_sizes=(2,), batch=32, num_rows=300
    )
    # Tiles end with a finished id, in the middle of one, and just after its first entry.
    ids = np.repeat([0, 1, 2, 3, 127, 128, 129, 299], [15, 1, 35, 1, 1, 2, 1, 8])
    case.ids.flat = np.random.default_rng(0).permutation(ids)
    case.weights[:] = 0.5
    suite.check_update(interpreted(dma_execution_mode="eager"), case)


@pytest.mark.lowering
@pytest.mark.parametrize("rule", [*suite.REGULARISED, suite.RULES[5]], ids=suite.rule_name)
def test_optimizers_that_no_config_has_lower_for_a_tpu(rule):
    case = suite.make_case(RowLayout(10, True), rule)
    options = {"bag_sizes": case.bag_sizes, "layout": case.layout, "rule": rule}
    traced = jax.jit(functools.partial(pallas_tpu.KERNEL.update, **options)).trace(
        case.table, case.state, case.ids, case.weights, case.grads, rule.coefficients(jnp.int32(0))
    )
    assert "tpu_custom_call" in traced.lower(lowering_platforms=("tpu",)).as_text()


def test_the_interpreter_notices_a_missing_wait(monkeypatch, capsys):
    start_reads = tpu_lines.start_reads
    monkeypatch.setattr(tpu_lines, "start_reads", lambda *refs: start_reads(*refs) and (lambda: 0))
    case = suite.make_case(RowLayout(128, True), bag_sizes=(1,), batch=2)
    try:
        suite.run_lookup(interpreted(dma_execution_mode="eager"), case)
        report = capsys.readouterr().out
    except Exception as error:
        report = str(error) + capsys.readouterr().out
    pltpu.reset_tpu_interpret_mode_state()
    assert "RACE DETECTED" in report
