"""Joins the launcher to the installed gcloud, the stand-in API and the stand-in machines."""

import contextlib
import http.server
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import threading
import time

import pytest

from recjax.cli import main
from tests.launch.api import COMPUTE, PROJECT, PUBLIC_KEY, ZONE, Handler

ROUTES = {
    "tpu_vm": ["--target=v4-16"],
    "queued": ["--target=v5p-16", "--queued"],
    "instance": ["--target=tpu7x-8"],
    "group": ["--target=tpu7x-16"],
}
JOB = ("--config=demo", "--workdir=gs://bucket/run")

_GCLOUD, _UNSHARE, _PATH = shutil.which("gcloud"), shutil.which("unshare"), os.environ["PATH"]
_HERE = pathlib.Path(__file__).parent


@contextlib.contextmanager
def real_gcloud(folder):
    """Starts gcloud without a network. Yields the API's server, and a `gcloud` script for PATH."""
    if not _GCLOUD:
        pytest.skip("the Google Cloud CLI is not installed")
    offline = [_UNSHARE, "--net", "--map-root-user"]
    if not _UNSHARE or subprocess.run([*offline, sys.executable, "-ISc", ""]).returncode:
        pytest.skip("unshare cannot take the network away")
    (keys := folder / ".ssh").mkdir()
    (keys / "google_compute_engine").write_text("private")
    (keys / "google_compute_engine.pub").write_text(PUBLIC_KEY)
    shutil.copy(_HERE / "gcloud_server.py", folder)
    settings = {
        "HOME": str(folder),
        "USER": "user",
        "LOGNAME": "user",
        "NO_GCE_CHECK": "true",
        "no_proxy": "*",
        "CLOUDSDK_CONFIG": str(folder / "config"),
        "CLOUDSDK_CORE_PROJECT": PROJECT,
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CORE_DISABLE_FILE_LOGGING": "true",
        "CLOUDSDK_CORE_DISABLE_USAGE_REPORTING": "true",
        "CLOUDSDK_SURVEY_DISABLE_PROMPTS": "true",
        "CLOUDSDK_COMPONENT_MANAGER_DISABLE_UPDATE_CHECK": "true",
        "CLOUDSDK_AUTH_DISABLE_CREDENTIALS": "true",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_TPU": "http://127.0.0.1/",
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_COMPUTE": COMPUTE,
    }
    # The start script puts these arguments before gcloud's main file.
    env = settings | {"PATH": _PATH, "CLOUDSDK_PYTHON_ARGS": "-B gcloud_server.py"}
    ours, theirs = socket.socketpair()
    with subprocess.Popen([*offline, _GCLOUD], stdin=theirs, cwd=folder, env=env), ours:
        theirs.close()
        server = http.server.HTTPServer(None, Handler, bind_and_activate=False)
        server.socket.close()
        server.socket = socket.socket(fileno=socket.recv_fds(ours, 1, 1)[1][0])
        threading.Thread(target=server.serve_forever).start()
        client = f'"{sys.executable}" -IS "{_HERE / "gcloud_client.py"}" "{folder}"'
        with server:
            try:
                yield server, f'HOME="{folder}" USER=user LOGNAME=user exec {client} "$@"'
            finally:
                server.shutdown()


def launch(step, *flags):
    """Returns the exit status of `recjax launch` for the slice `ads`; for status 1, the message."""
    try:
        common = "--name=ads", f"--zone={ZONE}", "--poll_interval=0.02"
        return main.run(["launch", step, *common, *flags])
    except SystemExit as exit:
        return exit.code


def wait_for(condition, timeout_s=300):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
