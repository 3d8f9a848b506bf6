"""Runs `recjax` in real processes, alone or as the hosts of one run on loopback."""

import contextlib
import importlib.util
import shutil
import socket
import subprocess
import sys

import jax
import pytest


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def start(*arguments, program=("-m", "recjax"), **options):
    command = [sys.executable, *program, *map(str, arguments)]
    return subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, **options
    )


@contextlib.contextmanager
def hosts(*arguments, count=2, devices=2, **options):
    """Starts `count` processes of `devices` CPU devices each, and kills those left at the end."""
    common = f"--coordinator=127.0.0.1:{free_port()}", f"--num_processes={count}"
    processes = [
        start(*arguments, *common, f"--cpu_devices={devices}", f"--process_id={index}", **options)
        for index in range(count)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            process.kill()
            process.wait()
            process.stdout.close()


def dask_cluster(**options):
    """Starts a Dask scheduler and two workers, all on loopback."""
    import distributed

    options |= {"host": "127.0.0.1", "dashboard_address": None}
    options |= {"scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    return distributed.LocalCluster(n_workers=2, **options)


def finish(process, status=0, timeout=600):
    """Waits for a process, checks its exit status, and returns what it printed."""
    output, _ = process.communicate(timeout=timeout)
    assert process.returncode == status, output
    return output


def without_network(*command):
    """Runs a command that loads the TPU compiler, cut off from any network; returns its stdout."""
    if importlib.util.find_spec("libtpu") is None or jax.__version_info__ < (0, 12):
        pytest.skip("needs libtpu and the newest JAX")
    if not shutil.which("unshare") or subprocess.run(["unshare", "-n", "true"]).returncode:
        pytest.skip("needs unshare -n, to keep libtpu off the network")
    result = subprocess.run(["unshare", "-n", *map(str, command)], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr[-3000:]
    return result.stdout
