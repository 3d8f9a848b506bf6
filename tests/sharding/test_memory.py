"""The planner's estimates of memory, against measured figures."""

import json

import jax
import numpy as np
import optax
import pytest
from flax import nnx

import recjax
from recjax.cli.main import run
from recjax.config.loading import config_from_dict
from recjax.sharding import hardware
from recjax.sharding.estimate import estimate
from recjax.training.sizing import fit
from recjax.training.sizing.dense_memory import dense_bytes
from recjax.training.state import Blueprint

MIB = 2**20
FOUR_CPUS = hardware.Hardware("four", "cpu", 4, None)
TABLES = [recjax.TableSpec(name, 1_000_000, 64, optimizer=recjax.SGD(0.1)) for name in "ab"]
BAGS = [recjax.FeatureSpec(table.name, table, bag_size=100) for table in TABLES]


# What the compiler reports in benchmarks/memory.py, and how far above that the estimate may be.
@pytest.mark.parametrize(
    ("strategy", "exchange", "options", "compiled_mib", "margin"),
    [
        ("replicated", "auto", {"clip_norm": 1.0}, 2242, 0.05),
        ("replicated", "auto", {"microbatches": 4}, 1507, 0.2),
        ("round_robin", "pooled", {"clip_norm": 1.0}, 1007, 0.05),
        ("round_robin", "pooled", {"microbatches": 4}, 1060, 0.05),
        ("uniform", "rows", {"clip_norm": 1.0}, 848, 0.05),
        ("uniform", "rows", {"microbatches": 4}, 498, 0.05),
    ],
)
def test_row_gradients_count(strategy, exchange, options, compiled_mib, margin):
    sharding = recjax.ShardingConfig(strategy=strategy, exchange=exchange)
    plan = recjax.plan_tables(
        BAGS, batch_size=16384, sharding=sharding, target=FOUR_CPUS, **options
    )
    assert 0.95 < estimate(plan).hbm_bytes / (compiled_mib * MIB) < 1 + margin
    assert recjax.Plan.from_json(plan.to_json()) == plan


def test_row_gradients_do_not_change_a_cpu_plan_that_fits():
    plain, clipped = (
        recjax.plan_tables(BAGS, batch_size=16384, target=FOUR_CPUS, clip_norm=norm)
        for norm in (None, 1.0)
    )
    assert plain.placements == clipped.placements


def test_a_run_plans_for_its_clipping_and_for_the_products_of_its_features():
    settings = {
        "data": {
            "dense": [{"count": 2}],
            "categorical": [{"count": 200, "vocabulary_size": 1000}],
        },
        "model": {"bottom": [16], "top": [256, 1]},
        "embeddings": {"dim": 16},
        "sharding": {"strategy": "replicated"},
        "train": {"batch_size": 16384},
    }
    plan = Blueprint.stated(config_from_dict(settings)).plan(FOUR_CPUS)
    assert 1 < estimate(plan).hbm_bytes / (1121 * MIB) < 1.15
    changes = "train.microbatches=4", "train.clip_norm=1.0"
    parts = Blueprint.stated(config_from_dict(settings, changes)).plan(FOUR_CPUS)
    assert (parts.batch_size, parts.microbatches, parts.clips) == (4096, 4, True)
    assert parts.reserved_bytes < plan.reserved_bytes / 3


class Attention(nnx.Module):
    """Has state beside its parameters, and scores that are far larger than any weight."""

    def __init__(self, rngs):
        self.attention = nnx.MultiHeadAttention(2, 16, decode=False, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)

    def __call__(self, history):
        return self.dropout(self.norm(self.attention(history))).sum()


@jax.numpy_dtype_promotion("standard")
@jax.numpy_rank_promotion("allow")
def test_any_module_is_estimated_from_what_it_computes():
    model = nnx.eval_shape(lambda: Attention(nnx.Rngs(0)))
    optimizer = nnx.eval_shape(lambda m: nnx.Optimizer(m, optax.adam(0.1), wrt=nnx.Param), model)
    history = jax.ShapeDtypeStruct((64, 256, 16), np.float32)
    # The compilers of JAX 0.12.1 and 0.10.2 take two and four arrays of scores, each of 32 MiB.
    assert 70 * MIB < dense_bytes(Attention.__call__, model, optimizer, history) < 133 * MIB


def test_key_maps_count_on_the_hosts(tmp_path, capsys, caplog, monkeypatch):
    (tmp_path / "hash.toml").write_text("""
        data.dense = [{ count = 2 }]
        data.categorical = [{ count = 1, vocabulary_size = 100000000 }]
        embeddings = { kind = "hash", dim = 1 }
        model = { bottom = [1], top = [1] }
    """)
    monkeypatch.setattr(fit, "host_memory_bytes", lambda: 2**31)
    assert run(["plan", f"--config={tmp_path}/hash.toml", "--json"]) == 0
    captured = capsys.readouterr()
    # 100 million random keys took 4.25 GiB at their peak.
    assert json.loads(captured.out)["key_map_bytes"] == 48 * 10**8
    assert "a host needs up to 4.8" in captured.err + caplog.text


@pytest.mark.parametrize(("eval_batch_size", "warns"), [(256, False), (2**24, True)])
def test_an_evaluation_batch_that_may_not_fit_is_a_warning(eval_batch_size, warns, capsys, caplog):
    flags = "--config=dlrm_kaggle", "--target=v5e-1", f"--set=eval.batch_size={eval_batch_size}"
    assert run(["plan", *flags]) == 0
    assert ("Set eval.batch_size=128" in capsys.readouterr().err + caplog.text) == warns
