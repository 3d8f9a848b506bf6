"""A stand-in for Cloud Storage on loopback: as much of its JSON API as a run's libraries use."""

import contextlib
import email
import http.server
import itertools
import json
import os
import re
import threading
import urllib.parse


@contextlib.contextmanager
def serve(empty_folder):
    """Yields one bucket's objects by name, and an environment in which all clients go to it."""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.objects, server.generations, server.uploads = {}, {}, {}
        server.numbers, server.lock = itertools.count(1), threading.Lock()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        host = f"127.0.0.1:{server.server_port}"
        environment = {k: v for k, v in os.environ.items() if not k.startswith("GOOGLE_")} | {
            "STORAGE_EMULATOR_HOST": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_URL": f"http://{host}",
            "TENSORSTORE_GCS_HTTP_VERSION": "v1",
            # No client may look for credentials, or ask a cloud's metadata server or gRPC API.
            **dict.fromkeys(("GCE_METADATA_HOST", "GCE_METADATA_ROOT", "GCE_METADATA_IP"), host),
            "NO_GCE_CHECK": "true",
            "CLOUDSDK_CONFIG": str(empty_folder),
            "FSSPEC_GCS": '{"token": "anon"}',
            "GOOGLE_AUTH_TOKEN_FOR_TESTING": "none",
            "GCSFS_EXPERIMENTAL_ZB_HNS_SUPPORT": "false",
        }
        try:
            yield server.objects, environment
        finally:
            server.shutdown()


class _Handler(http.server.BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    def handle(self):
        with contextlib.suppress(ConnectionError):  # Clients drop the slower of two requests.
            super().handle()

    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        self.query = dict(urllib.parse.parse_qsl(url.query))
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        found = re.search(r"/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        with self.server.lock:
            status, content, *headers = self._answer(found, body) if found else (404, {})
        if isinstance(content, dict):
            content = json.dumps(content or {"error": {"code": status, "message": ""}}).encode()
        self.send_response(status)
        for name, value in ("Content-Length", len(content)), *headers:
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    do_POST = do_PUT = do_DELETE = do_GET

    def _answer(self, found, body):
        self.bucket, name = found[1], urllib.parse.unquote(found[3])
        if not found[2]:
            return 200, {"kind": "storage#bucket", "name": self.bucket}
        if self.command in ("POST", "PUT"):
            return self._upload(body)
        if not name:
            return 200, self._listing()
        if name not in self.server.objects:
            return 404, {}
        if self._is_stale(name):
            return 412, {}
        if self.command == "DELETE":
            del self.server.objects[name]
            self.server.generations.pop(name, None)
            return 204, b""
        return self._download(name) if self.query.get("alt") == "media" else (200, self._info(name))

    def _info(self, name):
        size, generation = len(self.server.objects[name]), self.server.generations.get(name, 1)
        numbers = {"size": str(size), "generation": str(generation), "metageneration": "1"}
        return {"kind": "storage#object", "bucket": self.bucket, "name": name, **numbers}

    def _is_stale(self, name):
        now = self._info(name)["generation"] if name in self.server.objects else "0"
        return self.query.get("ifGenerationMatch", now) != now

    def _listing(self):
        prefix, items, folders = self.query.get("prefix", ""), [], set()
        for name in sorted(each for each in self.server.objects if each.startswith(prefix)):
            first, slash, _ = name[len(prefix) :].partition("/")
            if slash and self.query.get("delimiter"):
                folders.add(f"{prefix}{first}/")
            else:
                items.append(self._info(name))
        return {"kind": "storage#objects", "items": items, "prefixes": sorted(folders)}

    def _download(self, name):
        data, generation = self.server.objects[name], self._info(name)["generation"]
        header = "x-goog-generation", generation
        if self.query.get("ifGenerationNotMatch") == generation:
            return 304, b"", header
        if not (wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))):
            return 200, data, header
        start, stop = int(wanted[1]), min(int(wanted[2] or len(data)) + 1, len(data))
        if start >= len(data):
            return 416, {}
        extent = "Content-Range", f"bytes {start}-{stop - 1}/{len(data)}"
        return 206, data[start:stop], header, extent

    def _upload(self, body):
        kind, name, uploads = self.query["uploadType"], self.query.get("name"), self.server.uploads
        if kind == "multipart":
            head = f"Content-Type: {self.headers['Content-Type']}\n\n".encode()
            parts = email.message_from_bytes(head + body).get_payload()
            description, body = (part.get_payload(decode=True) for part in parts)
            name = json.loads(description)["name"]
        elif kind == "resumable" and "upload_id" not in self.query:
            number = str(next(self.server.numbers))
            uploads[number] = name or json.loads(body)["name"], bytearray()
            return (
                200,
                b"",
                ("Location", f"http://{self.headers['Host']}{self.path}&upload_id={number}"),
            )
        elif kind == "resumable":
            name, data = uploads[self.query["upload_id"]]
            data += body
            if self.headers["Content-Range"].endswith("/*"):
                return 308, b"", ("Range", f"bytes=0-{len(data) - 1}")
            body = bytes(data)
        if self._is_stale(name):
            return 412, {}
        self.server.objects[name] = body
        self.server.generations[name] = 1 + next(self.server.numbers)
        return 200, self._info(name)
