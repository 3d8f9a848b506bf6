"""A bucket on loopback: gcp-storage-emulator, which keeps, lists and serves the objects.

A front adds what Cloud Storage does and the emulator lacks: conditions on an object's generation,
and deleting placeholders and uploads. It also logs the requests, and fails those that a test picks.
"""

import contextlib
import functools
import http.server
import io
import json
import os
import re
import threading
import time
import urllib.parse
from typing import NamedTuple
from unittest import mock

import fsspec
from gcp_storage_emulator import server, storage
from gcp_storage_emulator.handlers import buckets, objects

NAME = "bucket"
# Read when gcsfs is imported. Otherwise it asks Google's gRPC API for each bucket's kind.
os.environ["GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT"] = "false"


class Request(NamedTuple):
    method: str
    name: str  # Of the object, if it is about one.
    time: float


class Emulator:
    """`fail(request)` may return `("before", 503)`, or `("after", 503)` to let it land first."""

    url = f"gs://{NAME}"

    def __init__(self):
        self.storage, self.lock, self.requests = _Storage(True), threading.RLock(), []
        self.fail = lambda request: None
        buckets.create_bucket(NAME, self.storage)

    def put(self, name, data, **metadata):
        resource = objects._make_object_resource("", NAME, name, "text/plain", len(data), metadata)
        with self.lock:
            self.storage.create_file(NAME, name, data, objects._checksums(data, resource))

    def contents(self):
        with self.lock:
            return {name: self.storage.get_file(NAME, name) for name in self.resources}

    @property
    def resources(self):
        return self.storage.objects.setdefault(NAME, {})

    def clear(self):
        with self.lock:
            self.resources.clear()
            self.requests.clear()
            self.fail = lambda request: None


@contextlib.contextmanager
def serve(empty_folder):
    """Yields an `Emulator`, to which `gs://` leads in this process and in those that it starts."""
    emulator = Emulator()
    handler = functools.partial(_Front, emulator.storage)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as listener:
        listener.emulator, host = emulator, f"127.0.0.1:{listener.server_port}"
        threading.Thread(target=listener.serve_forever, args=(0.01,), daemon=True).start()
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GOOGLE_")} | {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            # No client may look for credentials, or ask a cloud's metadata server.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "FSSPEC_GCS": '{"token": "anon"}',
        }
        settings = {"gcs": {"token": "anon", "endpoint_url": f"http://{host}"}}
        with (
            mock.patch.dict(os.environ, environment, clear=True),
            mock.patch.dict(fsspec.config.conf, settings | {"gs": settings["gcs"]}),
        ):
            try:
                assert fsspec.get_filesystem_class("gs").__name__ == "GCSFileSystem"
                yield emulator
            finally:
                listener.shutdown()


def without_pauses():
    """A context in which gcsfs tries again at once."""
    import asyncio

    import gcsfs.retry

    return mock.patch.object(gcsfs.retry, "asyncio", mock.Mock(sleep=lambda _: asyncio.sleep(0)))


class _Storage(storage.Storage):
    def _write_config_to_file(self):
        """Spares a dump of all objects' metadata after each write."""

    def _object_path(self, bucket_name, file_name):
        return f"{bucket_name}/{file_name.encode().hex()}"  # So that `a` and `a/` differ.


class _Front(server.RequestHandler):
    def handle(self):
        with contextlib.suppress(ConnectionError):  # Clients drop the slower of two requests.
            super().handle()

    def do_GET(self):
        emulator, url = self.server.emulator, urllib.parse.urlparse(self.path)
        query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = query.get("name") or urllib.parse.unquote(url.path.partition("/o/")[2])
        if query.get("uploadType") == "multipart":
            name = json.loads(re.search(rb"\{.*\}", body)[0])["name"]
            # gcsfs ends the data with LF, and the emulator would take a last CR for part of that.
            body = b"\r\n--".join(body.rsplit(b"\n--", 1))
            self.headers.replace_header("Content-Length", str(len(body)))
        request = Request(self.command, name, time.monotonic())
        when, status = emulator.fail(request) or (None, None)
        client, self.rfile, self.wfile = self.wfile, io.BytesIO(body), io.BytesIO()
        with emulator.lock:
            emulator.requests.append(request)
            if when != "before":
                self._answer(emulator.resources, name, query)
        if when:
            self.wfile = io.BytesIO()
            self._reply(status)
        client.write(self.wfile.getvalue())

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, resources, name, query):
        generation = resources[name]["generation"] if name in resources else "0"
        if query.get("ifGenerationMatch", generation) != generation:
            self._reply(412)
        elif query.get("generation", generation) != generation:
            self._reply(404)
        elif self.command == "DELETE" and "upload_id" in query:
            self._reply(499)
        elif self.command == "DELETE" and name.endswith("/"):
            self._reply(204 if resources.pop(name, None) else 404)
        else:
            server.Router(self).handle(self.command)

    def _reply(self, status):
        self.send_response(status)
        self.send_header("Content-Length", "0")
        self.end_headers()
