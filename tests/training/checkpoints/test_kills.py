"""A run that is killed and started again ends as one that never was."""

import functools
import re
import signal

import pytest

from tests.training.checkpoints import victims
from tests.training.checkpoints.runs import (
    HASH,
    OFFLOADED,
    assert_same_model,
    contents,
    figures,
    names_in,
)

pytestmark = pytest.mark.slow

# One hash table, and two static ones that each strategy places in its own way.
MIXED = (
    "data.categorical=[{columns=['A', 'B'], vocabulary_size=[97, 3], bag_size=[2, 1]},"
    "{columns=['H'], vocabulary_size=211, encoding='raw'}]",
    *HASH[1:],
)
KINDS = {
    "static": ("sharding.strategy=uniform",),
    "hash": HASH,
    "offloaded": OFFLOADED,
    "mixed": MIXED,
}


def in_step(step):
    return "on_step", step


def in_evaluation(step):
    return "on_scores", step


def in_save(step, file):
    folder, name = file.split("/")
    return "os.rename", f"*/{step}.orbax-checkpoint-tmp/{folder}/.{name}.*"


def before_commit(step):
    return "os.rename", f"*/{step}.orbax-checkpoint-tmp"


IN_REMOVAL = "os.rmdir", "*tables"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("kills")


@pytest.fixture(scope="module")
def uninterrupted(folder):
    @functools.cache
    def run(kind):
        finish(folder / kind, KINDS[kind], devices=2)
        return folder / kind

    return run


def kill(workdir, settings, moment, **options):
    statuses, outputs = victims.run(workdir, settings, moment=moment, **options)
    assert statuses[-1] == -signal.SIGKILL, outputs
    assert not (workdir / "result.json").exists()
    return resumed_step(outputs[0])


def finish(workdir, settings, **options):
    statuses, outputs = victims.run(workdir, settings, **options)
    assert set(statuses) == {0}, outputs
    return resumed_step(outputs[0])


def resumed_step(output):
    found = re.search(r"(Resuming from|already reached) step (\d+)", output)
    return int(found[2]) if found else 0


def assert_close_runs(workdir, expected):
    assert_same_model(contents(workdir, 20), contents(expected, 20), atol=1e-5)
    for line, wanted in zip(figures(workdir), figures(expected), strict=True):
        for key in wanted.keys() & {"step", "split", "loss", "train_loss", "logloss"}:
            assert line[key] == pytest.approx(wanted[key], abs=1e-5)


# Each kill comes with the steps that the next start may resume from: a save runs in the background.
@pytest.mark.parametrize(
    ("kind", "kills"),
    [
        (
            "static",
            [
                (in_step(2), {0}),
                (IN_REMOVAL, {12}),
                (in_save(16, "tables/0-1-1.bin"), {12}),
                (in_step(18), {12, 16}),
                (in_evaluation(20), {16, 20}),
            ],
        ),
        (
            "hash",
            [(in_step(9), {4, 8}), (in_save(12, "dynamic/*.json"), {8}), (before_commit(20), {16})],
        ),
        (
            "offloaded",
            [
                (in_save(8, "dynamic/*.bin"), {4}),
                (in_evaluation(15), {8, 12}),
                (in_step(19), {12, 16}),
            ],
        ),
    ],
    ids=["static", "hash", "offloaded"],
)
def test_on_the_same_mesh_it_is_equal_bit_for_bit(folder, uninterrupted, kind, kills):
    workdir, expected = folder / f"killed-{kind}", uninterrupted(kind)
    resumed = [kill(workdir, KINDS[kind], moment, devices=2) for moment, _ in kills]
    resumed.append(finish(workdir, KINDS[kind], devices=2))

    assert all(step in steps for step, (_, steps) in zip(resumed[1:], kills, strict=True)), resumed
    assert_same_model(contents(workdir, 20), contents(expected, 20))
    assert figures(workdir) == figures(expected)
    assert names_in(workdir) == ["16", "20"]
    last_log = figures(workdir)[-3]
    if kind == "hash":
        assert last_log["expired_rows"] > 0 and len(contents(workdir, 20)["C1", "waiting", "key"])
    if kind == "offloaded":
        assert last_log["evictions"] > 0 and last_log["refetches"] > 0


def test_from_four_devices_to_three_to_one(folder, uninterrupted):
    workdir = folder / "shrinking"
    kill(workdir, (*MIXED, "sharding.strategy=column"), in_step(9), devices=4)
    on_three = *MIXED, "sharding.strategy=uniform", "embeddings.cache_fraction=0.5"
    assert kill(workdir, on_three, before_commit(16), devices=3) in (4, 8)
    assert finish(workdir, (*MIXED, "sharding.strategy=replicated"), devices=1) == 12
    assert_close_runs(workdir, uninterrupted("mixed"))


def test_from_two_processes_to_one(folder, uninterrupted):
    workdir, settings = folder / "hosts", (*MIXED, "sharding.strategy=uniform")
    kill(workdir, settings, in_save(8, "tables/host-1.json"), hosts=2, devices=2)

    # Only the second host gets this signal, and both stop at the same step.
    moment = in_save(8, "tables/host-1.json")
    statuses, outputs = victims.run(
        workdir, settings, hosts=2, devices=2, moment=moment, number=signal.SIGTERM
    )
    assert statuses == [143, 143], outputs
    assert resumed_step(outputs[0]) == 4
    saved = int(re.search(r"saved at step (\d+)", outputs[0])[1])

    assert finish(workdir, MIXED, devices=2) == saved
    assert_close_runs(workdir, uninterrupted("mixed"))
