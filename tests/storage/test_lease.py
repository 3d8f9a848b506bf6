import json
import os
import socket
import threading

import pytest

from recjax.errors import InputError
from recjax.storage import Path, lease
from recjax.storage.lease import Lease


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.01)
    return Path(tmp_path)


def leave_owner(folder, **fields):
    owner = {"machine": "elsewhere", "pid": os.getpid(), "started": -1, "token": "other"}
    (folder / "running.json").write_text(json.dumps(owner | fields))


def test_a_live_owner_on_another_machine_keeps_the_folder(folder, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 600)
    with Lease(folder / "running.json") as first:
        main = threading.current_thread()
        monkeypatch.setattr(
            socket, "gethostname", lambda: "new" if threading.current_thread() is main else "old"
        )
        with (
            pytest.raises(InputError, match=f"in use by process {os.getpid()}"),
            Lease(folder / "running.json"),
        ):
            pass
        first.check()
    assert list(folder.iterdir()) == []


def test_a_silent_owner_on_another_machine_loses_it(folder, monkeypatch):
    monkeypatch.setattr(lease, "SILENCE_S", 0.05)
    leave_owner(folder)
    with Lease(folder / "running.json"):
        assert json.loads((folder / "running.json").read_text())["machine"] == socket.gethostname()


def test_a_process_id_that_was_used_again_owns_nothing(folder):
    leave_owner(folder, machine=socket.gethostname(), pid=os.getppid())
    with Lease(folder / "running.json"):
        assert json.loads((folder / "running.json").read_text())["token"] != "other"


def test_an_owner_that_was_replaced_notices_and_leaves_the_file(folder, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 600)
    with Lease(folder / "running.json") as first:
        leave_owner(folder)
        with pytest.raises(InputError, match="on elsewhere"):
            first.check()
    assert (folder / "running.json").exists()
