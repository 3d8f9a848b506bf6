"""Hosts that do not join, and devices that do not start."""

import socket
import threading
from unittest import mock

import jax
import pytest

from recjax.cli.main import run
from recjax.errors import InputError, TransientError
from recjax.sharding import hosts, waiting
from tests import processes


@pytest.mark.slow
def test_hosts_that_wait_in_vain_say_why_and_end_with_75():
    """Of three hosts one is given a closed port, so the other two miss it."""
    port, closed = processes.free_port(), processes.free_port()
    started = [
        processes.start(
            *("bench", "--config=demo", "--num_processes=3", f"--process_id={index}"),
            *(f"--coordinator=127.0.0.1:{each}", "--join_timeout=3"),
        )
        for index, each in enumerate((port, port, closed))
    ]
    first, second, third = (processes.finish(process, 75) for process in started)
    assert f"Waited 3 s for 3 hosts to join at 127.0.0.1:{port}" in first
    assert "Waited 3 s" in second
    assert "cannot be reached there (Connection refused)" in third and "8476" in third
    assert "stack trace" not in first + second + third


def test_an_open_port_is_told_from_a_closed_one_and_refused_to_a_new_coordinator():
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        assert "another host is missing" in hosts._diagnose("127.0.0.1", port, 1)
        with pytest.raises(TransientError, match=f"cannot listen on port {port}"):
            hosts.join_hosts(f"127.0.0.1:{port}", 2, 0)
    assert "cannot be reached" in hosts._diagnose("127.0.0.1", port, 1)


def test_a_long_wait_is_announced(monkeypatch):
    announced = threading.Event()
    monkeypatch.setattr(waiting, "_FIRST_NOTICE_S", 0)
    monkeypatch.setattr(waiting, "_log", log := mock.Mock())
    log.warning.side_effect = lambda *_: announced.set()
    assert waiting.wait_for(announced.wait, 600, "a host", lambda: "Start it.")
    assert log.warning.call_args.args[1].endswith("s more for a host. Start it.")


@pytest.mark.parametrize(
    ("failure", "error"),
    [(OSError("no metadata"), TransientError), (ValueError("no coordinator"), InputError)],
)
def test_hosts_that_jax_cannot_find(failure, error, monkeypatch):
    monkeypatch.setenv("SLURM_STEP_NUM_TASKS", "2")
    monkeypatch.setattr(jax.distributed, "initialize", mock.Mock(side_effect=failure))
    with pytest.raises(error, match="give --coordinator"):
        hosts.join_hosts()


@pytest.mark.parametrize(
    ("failure", "status"),
    [
        (RuntimeError("Backend 'tpo' is not in the list of known backends: ['cpu', 'tpu']."), 2),
        (RuntimeError("INTERNAL: Failed to open libtpu.so: libtpu.so: cannot open"), 2),
        (AssertionError(), 2),
        (RuntimeError("ABORTED: The TPU is already in use by process with pid 7."), 75),
        (RuntimeError("TPU initialization failed: open(/dev/vfio/0): Device or resource busy"), 75),
    ],
)
def test_devices_that_do_not_start(failure, status, monkeypatch, capsys):
    monkeypatch.setattr(jax, "devices", mock.Mock(side_effect=failure))
    assert run(["plan", "--config=demo"]) == status
    assert f"JAX cannot start its devices: {failure}" in capsys.readouterr().err
