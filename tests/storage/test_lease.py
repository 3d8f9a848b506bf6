import json
import os
import socket
import threading

import pytest
from etils import epath

from recjax.errors import InputError
from recjax.storage import lease
from recjax.storage.files import replace_text
from recjax.storage.lease import Lease


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 0.01)
    return epath.Path(tmp_path)


def leave_owner(folder, **fields):
    owner = {"machine": "elsewhere", "pid": os.getpid(), "started": -1, "token": "other"}
    replace_text(folder / "running.json", json.dumps(owner | fields))


def test_a_live_owner_on_another_machine_keeps_the_folder(folder, monkeypatch):
    monkeypatch.setattr(lease, "_SILENCE_S", 600)
    with Lease(folder) as first:
        main = threading.current_thread()
        monkeypatch.setattr(
            socket, "gethostname", lambda: "new" if threading.current_thread() is main else "old"
        )
        with pytest.raises(InputError, match=f"in use by process {os.getpid()}"), Lease(folder):
            pass
        first.check()
    assert list(folder.iterdir()) == []


def test_a_silent_owner_on_another_machine_loses_it(folder, monkeypatch):
    monkeypatch.setattr(lease, "_SILENCE_S", 0.05)
    leave_owner(folder)
    with Lease(folder):
        assert json.loads((folder / "running.json").read_text())["machine"] == socket.gethostname()


def test_a_process_id_that_was_used_again_owns_nothing(folder):
    leave_owner(folder, machine=socket.gethostname())
    with Lease(folder):
        assert json.loads((folder / "running.json").read_text())["token"] != "other"


def test_an_owner_that_was_replaced_notices_and_leaves_the_file(folder, monkeypatch):
    monkeypatch.setattr(lease, "_BEAT_S", 600)
    with Lease(folder) as first:
        leave_owner(folder)
        with pytest.raises(InputError, match="on elsewhere"):
            first.check()
    assert (folder / "running.json").exists()
