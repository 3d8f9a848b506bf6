"""Servers on loopback, in a thread or as the real command, and a plain client."""

import contextlib
import http.client
import json
import re
import subprocess
import sys
import threading
import time
from typing import Any, NamedTuple

from recjax import Predictor
from recjax.server.app import App
from recjax.server.limits import Limits
from recjax.server.running import Server
from recjax.server.versions import Versions
from recjax.storage import Path


class Answer(NamedTuple):
    status: int
    content: Any
    version: str | None


class Client:
    """Any thread may call it, since each call has a connection of its own."""

    def __init__(self, url):
        self.url, self.address = url, url.removeprefix("http://")

    def connect(self):
        return contextlib.closing(http.client.HTTPConnection(self.address, timeout=600))

    def ask(self, path, body=None, headers=None):
        data = json.dumps(body) if isinstance(body, dict | list) else body
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, data, headers or {})
            return read(connection)

    def predict(self, rows, **more):
        return self.ask("/predict", {"instances": rows} | more)

    def wait_for(self, version):
        wait_until(lambda: self.ask("/health").version == version)


def read(connection):
    response = connection.getresponse()
    text, is_json = response.read().decode(), "json" in response.getheader("content-type")
    content = json.loads(text) if is_json else text
    return Answer(response.status, content, response.getheader("recjax-version"))


def wait_until(condition, timeout_s=600):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)


@contextlib.contextmanager
def serving(folder, load=Predictor, *, wait=True, **options):
    versions = Versions(Path(folder), load, poll_s=0.02)
    options = {"name": "shop", "limits": Limits(), "batch_rows": 64} | options
    server = Server(App(versions, **options), versions, "127.0.0.1", 0)
    (thread := threading.Thread(target=server.run)).start()
    try:
        wait_until(lambda: not wait or versions.current or not thread.is_alive())
        yield Client(server.url)
    finally:
        server.stop()
        thread.join()


@contextlib.contextmanager
def command(log, *flags, env=None):
    """Yields the process of `recjax serve`, which writes to the file `log`, and its client."""
    with log.open("w") as output:
        arguments = [sys.executable, "-m", "recjax", "serve", *flags]
        process = subprocess.Popen(arguments, stdout=output, stderr=output, env=env)
    try:

        def url():
            assert process.poll() is None, log.read_text()
            return re.search(r"Listening on (http://127.0.0.1:\d+)\.", log.read_text())

        wait_until(url)
        client = Client(url()[1])
        wait_until(lambda: client.ask("/health").status == 200)
        yield process, client
    finally:
        process.kill()
        process.wait()
