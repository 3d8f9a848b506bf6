import dataclasses
import importlib.metadata
import os
import threading
from unittest import mock

import jax
import pytest

import recjax
from recjax.cli.main import run
from recjax.doctor import devices, installation, workdir
from recjax.embeddings.kernels import cpu, xla
from recjax.errors import InputError, TransientError
from tests import processes


@pytest.fixture
def doctor(monkeypatch, capsys):
    """Runs the command with only the named ones of the checks that compile."""

    def call(*flags, status, compiling=()):
        for name in {"check_kernels", "check_step"} - set(compiling):
            monkeypatch.setattr(devices, name, lambda _: "left out")
        assert run(["doctor", *flags]) == status
        return capsys.readouterr()

    return call


def test_a_sound_machine_passes_and_the_work_folder_is_left_empty(doctor, tmp_path):
    printed = doctor(f"--workdir={tmp_path}/new", status=0, compiling=["check_kernels"]).out
    assert "xla and cpu: equal to NumPy at width 16" in printed
    assert "over 4 device(s)" in printed and f"jax {jax.__version__}" in printed
    assert not list((tmp_path / "new").iterdir())


def test_a_wrong_kernel_is_found_at_the_configs_width_without_its_data(doctor, monkeypatch):
    def lookup(*arguments, **options):
        return xla.KERNEL.lookup(*arguments, **options) + 1

    monkeypatch.setattr(cpu, "KERNEL", dataclasses.replace(cpu.KERNEL, lookup=lookup))
    settings = "data.categorical=[{count=1}]", "embeddings.kernel=cpu", "sharding.strategy=uniform"
    flags = "--config=demo", *(f"--set={setting}" for setting in settings)
    message = doctor(*flags, status=2, compiling=["check_kernels"]).err
    assert "cpu kernel fails at width 8: it differs" in message and "kernel=xla" in message


@pytest.mark.parametrize(
    ("failures", "used", "error", "message"),
    [
        ({"xla": "wrong", "pallas_tpu": "wrong"}, "pallas_tpu", InputError, "another version"),
        ({"xla": "RESOURCE_EXHAUSTED: HBM"}, "xla", TransientError, "other processes"),
        ({"pallas_tpu": "RESOURCE_EXHAUSTED: vmem"}, "pallas_tpu", InputError, "kernel=xla"),
    ],
)
def test_a_failed_kernel_has_its_cure(failures, used, error, message):
    with pytest.raises(error, match=message):
        devices._judge(failures, [used], "here")


def test_a_failed_kernel_that_training_avoids_is_a_warning(monkeypatch):
    monkeypatch.setattr(devices, "_log", log := mock.Mock())
    devices._judge({"xla": None, "pallas_tpu": "wrong"}, ["xla"], "here")
    assert log.warning.call_args.args[1:] == ("The pallas_tpu kernel fails here: wrong.", "xla")


def test_all_failures_are_reported_and_a_lasting_one_decides(doctor, monkeypatch, tmp_path):
    monkeypatch.setattr(workdir, "commit_file", mock.Mock(side_effect=TransientError("An outage.")))
    assert "An outage." in doctor(f"--workdir={tmp_path}", status=75).err
    needs = ["jax<0.1", "no-such-package", "torch>99; extra == 'torch'"]
    monkeypatch.setattr(importlib.metadata, "requires", lambda name: needs)
    message = doctor(f"--workdir={tmp_path}", status=2).err
    assert f"jax<0.1 but found {jax.__version__}; no-such-package but found none." in message
    assert "An outage." in message


def test_a_work_folder_that_cannot_be_written(doctor, tmp_path):
    (tmp_path / "file").write_text("mine")
    assert "Give a --workdir that" in doctor(f"--workdir={tmp_path}/file", status=2).err
    assert (tmp_path / "file").read_text() == "mine"


def test_a_package_that_does_not_import(doctor, monkeypatch):
    failing = mock.Mock(**{"import_module.side_effect": AttributeError("no attribute 'core'")})
    monkeypatch.setattr(installation, "importlib", failing)
    assert "no attribute 'core'. Install recjax again" in doctor(status=2).err


def test_a_cpu_in_place_of_an_accelerator(monkeypatch):
    found = {"/dev/nvidia[0-9]*": ["/dev/nvidia0"]}
    monkeypatch.setattr(devices, "glob", mock.Mock(glob=found.get))
    monkeypatch.setattr(devices, "jax", mock.Mock(config=mock.Mock(jax_platforms="cpu")))
    assert "4 x cpu" in devices.check_devices()
    devices.jax.config.jax_platforms = None
    with pytest.raises(InputError, match="cuda extra"):
        devices.check_devices()


def test_a_wrong_collective(monkeypatch):
    monkeypatch.setattr(jax.lax, "all_to_all", lambda row, *_, **__: row)
    with pytest.raises(InputError, match="all_to_all gave"):
        devices.check_collectives()


def test_a_collective_that_hangs(doctor, monkeypatch):
    released = threading.Event()
    monkeypatch.setattr(devices, "check_collectives", lambda: str(released.wait()))
    assert "Waited 1 s for the collectives check" in doctor("--stall_timeout=1", status=75).err
    released.set()


@pytest.mark.slow
def test_two_hosts_train_a_step_and_notice_that_their_work_folders_differ(tmp_path):
    program = f"""
import os, sys
os.makedirs(own := f"{tmp_path}/{{sys.argv[-1]}}"); os.chdir(own)
os.symlink({os.path.dirname(recjax.__file__)!r}, "recjax")  # Each has the code at its own path.
sys.path.insert(0, own)
import recjax.cli.main
recjax.cli.main.main()
"""
    with processes.hosts("doctor", "--workdir=run", program=("-c", program)) as both:
        for process in both:
            printed = processes.finish(process, 2)
            assert "a small DLRM trains with" in printed and printed.count("FAILED") == 1
            assert "does not find what host" in printed
    assert not list(tmp_path.glob("*/run/*"))
