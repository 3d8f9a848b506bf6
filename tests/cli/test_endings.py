"""Each way in which a command ends early gives one message and its own status."""

import signal
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from recjax.cli import main
from recjax.cli.commands import predict
from tests import processes


def fail_with(text):
    def fail():
        raise jax.errors.JaxRuntimeError(text)

    return fail


@pytest.mark.parametrize(
    ("action", "status", "message"),
    [
        (lambda: np.empty(2**60, np.uint8), 2, "This machine is out of memory (Unable to"),
        (lambda: jnp.ones(2**50).block_until_ready(), 2, "A device is out of memory"),
        (fail_with("UNKNOWN: Gloo AllReduce failed: Connection closed"), 75, "Another host"),
        (fail_with("UNAVAILABLE: Socket closed\nAdditional GRPC error"), 75, "Another host"),
    ],
)
def test_a_lack_of_memory_and_a_lost_host(action, status, message, monkeypatch, capsys):
    monkeypatch.setattr(predict, "main", lambda _: action())
    assert main.run(["predict"]) == status
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith(f"recjax: {message}")


def test_a_fault_in_the_code_keeps_its_traceback(monkeypatch):
    monkeypatch.setattr(predict, "main", lambda _: fail_with("INTERNAL: RET_CHECK failure")())
    with pytest.raises(jax.errors.JaxRuntimeError):
        main.run(["predict"])


WRITER = """
import ctypes, sys, time
from recjax.cli import endings, main
from recjax.storage import Path, commit_file

def write(argv):
    with commit_file(Path(argv[0])):
        print("writing", flush=True)
        %s

main.run = write
%s
main.main()
"""


@pytest.mark.slow
def test_sigterm_runs_the_clean_up(tmp_path):
    program = WRITER % ("time.sleep(900)", "endings._TO_NOTICE_S = 900")
    with processes.start(tmp_path / "scores.csv", program=("-c", program)) as process:
        assert process.stdout.readline() == "writing\n" and any(tmp_path.iterdir())
        process.send_signal(signal.SIGTERM)
        assert processes.finish(process, 143) == "" and not any(tmp_path.iterdir())


@pytest.mark.slow
def test_sigterm_ends_a_process_that_waits_outside_python(tmp_path):
    # As XLA's waits do, `system` goes on waiting after a signal.
    wait = "ctypes.CDLL(None).system(b'echo waiting; read line')"
    program = WRITER % (wait, "endings._TO_NOTICE_S = 0.1")
    with processes.start(tmp_path / "a", program=("-c", program), stdin=subprocess.PIPE) as process:
        assert [process.stdout.readline() for _ in range(2)] == ["writing\n", "waiting\n"]
        process.send_signal(signal.SIGTERM)
        assert process.wait(600) == 143
