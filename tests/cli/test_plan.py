import json
import sys

import pytest

from recjax.cli.main import run
from recjax.training.sizing.offline_compile import find_collectives
from tests import processes

MLPERF = "--config=dlrm_dcnv2_mlperf"


def facts(capsys, *flags, status=0):
    assert run(["plan", "--json", *flags]) == status
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("target", ["v4-128", "v5e-64", "v5p-32", "v6e-32", "tpu7x-16", "gpu-8"])
def test_mlperf_fits(target, capsys):
    found = facts(capsys, MLPERF, f"--target={target}")
    weights_and_state = 204_184_588 * 128 * 4 * 2
    assert found["fits"] and found["exchange_bytes_per_device"] > 0
    assert weights_and_state / found["devices"] < found["hbm_bytes_per_device"]
    assert found["hbm_bytes_per_device"] <= found["hbm_limit_bytes"]


def test_a_slice_that_is_too_small_is_refused_with_the_smallest_that_fits(capsys):
    assert run(["plan", MLPERF, "--target=v5e-4"]) == 2
    message = capsys.readouterr().err
    assert "GiB more than it has. The smallest slice that fits is v5e-16" in message
    found = facts(capsys, MLPERF, "--target=v5e-8", status=2)
    assert (found["fits"], found["smallest_fit"]) == (False, "v5e-16")
    assert facts(capsys, MLPERF, "--target=v5e-16")["fits"]


@pytest.mark.parametrize(
    ("target", "setting", "cure"),
    [
        ("v5e-16", "sharding.model_parallel=4", "only 4 device(s): unset sharding.model_parallel"),
        ("v5e-16", "sharding.strategy=hybrid", "Try sharding.strategy=auto"),
        ("v5e-1", "embeddings.cache_fraction=auto", "A smaller train.batch_size"),
    ],
)
def test_a_refusal_names_the_setting_that_is_in_the_way(capsys, target, setting, cure):
    flags = MLPERF, f"--target={target}", f"--set={setting}"
    assert run(["plan", *flags]) == 2
    assert cure in capsys.readouterr().err
    change = "train.batch_size=8192" if "cache" in setting else f"{setting.partition('=')[0]}=none"
    assert facts(capsys, *flags, f"--set={change}")["fits"]


def test_traffic_under_auto_hardly_grows_with_the_pod(capsys):
    small, large = (
        facts(capsys, MLPERF, f"--target=v6e-{chips}", f"--set=train.batch_size={1024 * chips}")
        for chips in (16, 256)
    )
    assert large["exchange_bytes_per_device"] < 2 * small["exchange_bytes_per_device"]


def test_the_table_shows_each_placement_on_the_local_devices(capsys):
    assert run(["plan", "--config=demo", "--set=sharding.strategy=round_robin"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert "data 1 x model 4" in lines[0]
    assert lines[8].split()[:8] == ["C6", "5,000", "x", "8", "468.75", "KiB", "table-wise", "1"]


@pytest.mark.slow
@pytest.mark.tpu_compile
@pytest.mark.parametrize("target", ["v3-8", "v4-8", "v5e-4", "v5p-8", "v6e-4", "tpu7x-8"])
def test_a_reduced_step_compiles_in_place_for_every_generation(target, tmp_path):
    (tmp_path / "reduced.toml").write_text("""
        data.dense = [{ count = 2 }]
        data.categorical = [{ count = 2, vocabulary_size = 20000000, bag_size = [1, 3] }]
        model = { bottom = [16], top = [1] }
        optimizer.kind = "adagrad"
        train.batch_size = 64
        sharding = { placements = { C1 = "row_wise", C2 = "row_wise" }, exchange = "rows" }
    """)
    flags = f"--config={tmp_path}/reduced.toml", f"--target={target}", "--compile", "--json"
    output = processes.without_network(sys.executable, "-m", "recjax", "plan", *flags)
    found = json.loads(output)
    compiled, tables = found["compiled"], found["table_bytes_per_device"]
    for key in ("hbm_bytes_per_device", "exchange_bytes_per_device"):
        assert found[key] == pytest.approx(compiled[key], rel=0.15)
    assert compiled["temporary_bytes_per_device"] < tables / 100
    assert max(each["largest_bytes"] for each in compiled["collectives"].values()) < tables / 100


def test_narrow_column_pieces_count_with_their_lanes(capsys):
    # The compiler refuses this step, for a gather of 18.75 GiB.
    settings = "--set=train.batch_size=262144", "--set=sharding.strategy=column"
    assert not facts(capsys, MLPERF, "--target=v6e-256", *settings, status=2)["fits"]


def test_the_rows_that_a_replica_updates_count(capsys, tmp_path):
    (tmp_path / "bags.toml").write_text("""
        data.dense = [{ count = 2 }]
        data.categorical = [{ count = 2, vocabulary_size = 2000000, bag_size = [1, 30] }]
        embeddings.dim = 128
        model = { bottom = [128], top = [1] }
        optimizer.kind = "adagrad"
        train.batch_size = 16384
        sharding.strategy = "replicated"
    """)
    found = facts(capsys, f"--config={tmp_path}/bags.toml", "--target=v5e-4")
    # What --compile reports for this step.
    assert found["hbm_bytes_per_device"] == pytest.approx(5_415_642_624, rel=0.05)


def test_a_collective_that_runs_through_several_fusions_counts_once():
    def line(size, attributes=""):
        scope = 'metadata={op_name="jit(train_step)/exchange/all_gather"}'
        return f"%a = s32[{size},2]{{0,1}} all-gather(%b), channel_id=1, {attributes}{scope}\n"

    chains = (f'frontend_attributes={{chain_id="{chain}"}}, ' for chain in (1, 0, 0, 1, 0))
    found = find_collectives("".join(line(8, chain) for chain in chains) + 2 * line(4))
    assert [(each.num_bytes, each.is_exchange) for each in found] == [
        (num_bytes, True) for num_bytes in (64, 64, 32, 32)
    ]
