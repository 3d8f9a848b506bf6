import dataclasses
import json
import re

import pytest

from recjax.cli.main import run
from recjax.embeddings.kernels import xla
from recjax.training.sizing import bench

CONFIG = """
[data]
dense = [{ count = 2 }]
categorical = [{ count = 2, vocabulary_size = 500, bag_size = 2 }]
[embeddings]
dim = 4
[model]
bottom = [4]
top = [1]
[sharding]
strategy = "uniform"
exchange = "pooled"
[train]
batch_size = 32
"""


@pytest.fixture
def command(tmp_path):
    (tmp_path / "tiny.toml").write_text(CONFIG)
    return ["bench", f"--config={tmp_path / 'tiny.toml'}", "--repeats=1"]


def test_json_and_profile_of_the_kernel_that_the_config_names(command, tmp_path, capsys):
    flags = ["--set", "embeddings.kernel=xla", "--json", f"--profile={tmp_path / 'trace'}"]
    assert run([*command, *flags]) == 0
    report = json.loads(capsys.readouterr().out)
    (stack,), (step,) = report["stacks"], report["steps"]
    assert (report["devices"], stack["num_ids"], stack["measured_rows"]) == (4, 128, 250)
    assert [(row["kernel"], row["ids"]) for row in stack["kernels"]] == [
        ("xla", "uniform"),
        ("xla", "skewed"),
    ]
    for row in stack["kernels"]:
        assert row["failure"] is None and row["error"] < 1e-6
        # 128 ids and weights, 64 pooled vectors, and the rows of the 125 ids that are present.
        assert row["lookup_gb_per_s"] * row["lookup_ms"] * 1e6 == pytest.approx(1024 + 1024 + 2000)
    assert step["samples_per_second"] * step["step_ms"] == pytest.approx(32_000)

    (trace,) = (tmp_path / "trace/xla").rglob("*.xplane.pb")
    for scope in ("lookup", "exchange", "dense", "update"):
        assert f"/{scope}/".encode() in trace.read_bytes()


def test_a_broken_kernel_is_reported_beside_the_good_one(command, monkeypatch, capsys):
    def lookup(*arguments, **options):
        raise NotImplementedError("no such instruction")

    broken = dataclasses.replace(xla.KERNEL, name="broken", lookup=lookup)
    monkeypatch.setattr(bench, "candidates", lambda workload, device: [xla.KERNEL, broken])
    with pytest.raises(SystemExit, match="1"):
        run(command)
    out, err = capsys.readouterr()
    assert re.search(r"xla +skewed +\d\.\de[-+]\d+( +[\d.]+){4}", out)
    assert re.search(r"broken +skewed( +-){5}", out)
    assert re.search(r"Whole step.*xla +[\d.]+ +[\d,]+ +\n +broken +- +-", out, re.DOTALL)
    assert err.count("The broken kernel failed: NotImplementedError: no such instruction") == 1


@pytest.mark.parametrize(
    "settings",
    [("kind=hash", "initial_rows=4"), ("cache_fraction=0.5",)],
    ids=["hash", "offloaded"],
)
def test_hash_and_offloaded_tables_are_timed(settings, command, capsys):
    flags = [f"--set=embeddings.{setting}" for setting in ("kernel=xla", *settings)]
    sizes = "--set=data.categorical=[{ count = 1, vocabulary_size = 100000 }]"
    assert run([*command, *flags, sizes, "--set=sharding.strategy=auto"]) == 0
    out = capsys.readouterr().out
    assert re.search(r"Whole step.*xla +[\d.]+ +[\d,]+", out, re.DOTALL)
    assert "meet no new keys" in out


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--set=embeddings.kernel=pallas_tpu", "needs a TPU"),
        ("--set=data.categorical=[{ count = 1 }]", "vocabulary_size"),
        ("--set=train.batch_size=1000000000000", "fit"),
        ("--repeats=0", "repeats"),
        (f"--profile={__file__}", "test_bench.py"),
    ],
)
def test_mistakes_are_refused_before_anything_is_measured(
    flag, message, command, monkeypatch, capsys
):
    monkeypatch.setattr(bench, "run_trial", None)
    assert run([*command, flag]) == 2
    assert message in capsys.readouterr().err
