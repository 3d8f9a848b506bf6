"""A stand-in for the Cloud TPU and Compute Engine APIs, as far as the launcher's commands use them.

Its answers follow the message classes that come with gcloud; they were not recorded.
"""

import http.server
import itertools
import json
import threading
import typing
import urllib.parse

PROJECT, ZONE = "my-project", "us-east5-a"
PUBLIC_KEY = "ssh-rsa AAAA user@laptop"
COMPUTE = "http://127.0.0.1/compute/v1/"
_KINDS = (
    *("nodes", "queuedResources"),
    *("instances", "instanceGroupManagers", "instanceTemplates", "resourcePolicies"),
)
_ZONE_URL = f"{COMPUTE}projects/{PROJECT}/zones/{ZONE}"
_LOCATION = f"projects/{PROJECT}/locations/{ZONE}"


class Refusal(Exception):
    """An HTTP status and its message."""


class Request(typing.NamedTuple):
    """An HTTP request, with the gcloud process that sent it and a digest of its command line."""

    process: str
    command: str
    method: str
    path: str


class Api:
    """One project with one zone.

    Attributes:
        items: The resources, by kind and name.
        changes: The creations and deletions that were carried out, as (method, kind, name).
        before: Is called with each `Request`, and may raise a `Refusal`.
        queue_outcome: What becomes of a queued request once it has been listed twice.
    """

    def __init__(self, machines):
        self.machines, self.lock = machines, threading.RLock()
        self.items = {kind: {} for kind in _KINDS}
        self.changes, self.unknown = [], []
        self.before = lambda request: None
        self.queue_outcome = {"state": "ACTIVE"}
        self._operations, self._ids, self._looks = {}, itertools.count(1), 0

    def resources(self):
        return [f"{kind}/{name}" for kind, items in self.items.items() for name in items]

    def preempt(self):
        with self.lock:
            self.machines.power_off()
            for request in self.items["queuedResources"].values():
                request["state"] = {"state": "SUSPENDED", "stateInitiator": "SERVICE"}
                self.items["nodes"].clear()
            for node in self.items["nodes"].values():
                node["state"] = "PREEMPTED"
            for instance in self.items["instances"].values():
                instance["status"] = "TERMINATED"

    def answer(self, method, path, query, body):
        words = path.replace(":", "/").partition("projects/")[2].split("/")[1:]
        is_aggregated = words[:1] == ["aggregated"]
        scope = "/".join(words[: 1 if words[:1] in (["global"], ["aggregated"]) else 2])
        match method, words[len(scope.split("/")) :]:
            case "GET", [] if scope:
                return {"name": words[1], "status": "UP"}
            case "GET", []:
                keys = {"key": "ssh-keys", "value": f"user:{PUBLIC_KEY}"}
                return {"name": PROJECT, "commonInstanceMetadata": {"items": [keys]}}
            case _, ["operations", name, *_]:
                return self._operations[name]
            case "GET", ["images" | "imageFamilyViews", *_]:
                image = {"name": "image", "selfLink": f"{COMPUTE}projects/a/global/images/image"}
                return image if "images" in words else {"image": image}
            case "GET", ["autoscalers" | "instanceGroups"]:
                return {}
            case "POST", ["nodes", name, "getGuestAttributes"]:
                workers = body.get("workerIds") or self._get("nodes", name)["networkEndpoints"]
                host_keys = {"items": [{"key": "ssh-ed25519", "value": "AAAAhostkey"}]}
                return {"guestAttributes": [{"queryValue": host_keys} for _ in workers]}
            case "POST", ["instanceGroupManagers", _, "listManagedInstances"]:
                members = [
                    {"instance": i["selfLink"], "instanceStatus": i["status"]}
                    | {"name": i["name"], "id": i["id"]}
                    for i in self.items["instances"].values()
                ]
                return {"managedInstances": members[::-1]}
            case "GET", [kind] if kind in _KINDS:
                return self._list(kind, scope, is_aggregated)
            case "GET", [kind, name] if kind in _KINDS:
                return self._get(kind, name)
            case "POST", [kind] if kind in _KINDS:
                name = query.get("nodeId") or query.get("queuedResourceId") or body["name"]
                return self._operation(scope, "insert", kind, name, self.create(kind, name, body))
            case "DELETE", [kind, name] if kind in _KINDS:
                self.delete(kind, name, force=query.get("force") == "True")
                return self._operation(scope, "delete", kind, name, {})
        self.unknown.append((method, path))
        raise Refusal(404, f"The stand-in has no {method} {path}")

    def create(self, kind, name, body):
        if name in self.items[kind]:
            raise Refusal(409, f"{name} already exists")
        self.changes.append(("create", kind, name))
        if kind == "nodes":
            return self._add_node(name, body)
        if kind == "instances":
            return self._add_instance(name, body, 0)
        item = body | {"name": name}
        if kind == "queuedResources":
            self._looks = 0
            item["name"] = f"{_LOCATION}/queuedResources/{name}"
            item["state"] = {"state": "WAITING_FOR_RESOURCES"}
        elif kind == "instanceGroupManagers":
            assert body["targetSizePolicy"] == {"mode": "BULK"}
            self._get("resourcePolicies", _short(body["resourcePolicies"]["workloadPolicy"]))
            template = self._get("instanceTemplates", _short(body["instanceTemplate"]))
            item |= {"zone": _ZONE_URL, "selfLink": f"{_ZONE_URL}/{kind}/{name}"}
            for worker in range(body["targetSize"]):
                self._add_instance(f"{name}-w{worker}", template["properties"], worker)
        self.items[kind][name] = item
        return item

    def delete(self, kind, name, *, force=False):
        item = self._get(kind, name)
        if "queuedResource" in item or (kind == "queuedResources" and not force):
            raise Refusal(400, "A node that was queued goes with its request, by force")
        if kind in ("instanceTemplates", "resourcePolicies"):
            if self.items["instanceGroupManagers"]:
                raise Refusal(400, f"{name} is in use")
        else:
            self.machines.power_off()
            self.items["nodes"], self.items["instances"] = {}, {}
        self.items[kind].pop(name, None)
        self.changes.append(("delete", kind, name))

    def _get(self, kind, name):
        if name not in self.items[kind]:
            raise Refusal(404, f"{name} was not found")
        return self.items[kind][name]

    def _list(self, kind, scope, is_aggregated):
        self._looks += kind == "queuedResources"
        for name, request in self.items["queuedResources"].items():
            if self._looks == 2 and request["state"]["state"] == "WAITING_FOR_RESOURCES":
                request["state"] = self.queue_outcome
                if request["state"]["state"] == "ACTIVE":
                    node = request["tpu"]["nodeSpec"][0]["node"]
                    self._add_node(name, node | {"queuedResource": request["name"]})
        items = list(self.items[kind].values())
        if scope.startswith("locations"):
            return {kind: items}
        return {"items": {"global": {kind: items}} if is_aggregated else items}

    def _add_node(self, name, body):
        endpoints = []
        for worker in range(1 if int(body["acceleratorType"].partition("-")[2]) <= 8 else 2):
            internal, external = self.machines.boot(worker)
            endpoints.append({"ipAddress": internal, "accessConfig": {"externalIp": external}})
        self.items["nodes"][name] = body | {
            "name": f"{_LOCATION}/nodes/{name}",
            "id": str(next(self._ids)),
            "apiVersion": "V2",
            "state": "READY",
            "networkEndpoints": endpoints,
        }
        return self.items["nodes"][name]

    def _add_instance(self, name, body, worker):
        internal, external = self.machines.boot(worker)
        self.items["instances"][name] = body | {
            "name": name,
            "id": str(next(self._ids)),
            "zone": _ZONE_URL,
            "selfLink": f"{_ZONE_URL}/instances/{name}",
            "status": "RUNNING",
            "networkInterfaces": [{"networkIP": internal, "accessConfigs": [{"natIP": external}]}],
        }
        return self.items["instances"][name]

    def _operation(self, scope, verb, kind, target, result):
        """Returns an operation in progress, which is done when gcloud asks after it."""
        name, parent = f"operation-{next(self._ids)}", f"projects/{PROJECT}/{scope}"
        if scope.startswith("locations"):
            started = {"name": f"{parent}/operations/{name}"}
            self._operations[name] = started | {"done": True, "response": result}
            return started
        started = {
            "name": name,
            "operationType": verb,
            "status": "RUNNING",
            "selfLink": f"{COMPUTE}{parent}/operations/{name}",
            "targetLink": f"{COMPUTE}{parent}/{kind}/{target}",
        }
        if scope != "global":
            started[scope.partition("s/")[0]] = COMPUTE + parent
        self._operations[name] = started | {"status": "DONE"}
        return started


class Handler(http.server.BaseHTTPRequestHandler):
    """Passes requests to `server.api`."""

    def do_GET(self):
        url = urllib.parse.urlparse(self.path)
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"] or 0)) or "{}")
        request = Request(*self.headers["X-Goog-Request-Reason"].split(), self.command, url.path)
        with (api := self.server.api).lock:
            try:
                api.before(request)
                query = dict(urllib.parse.parse_qsl(url.query))
                status, answer = 200, api.answer(self.command, url.path, query, body)
            except Refusal as refusal:
                status, message = refusal.args
                answer = {"error": {"code": status, "message": message}}
            text = json.dumps(answer).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(text)))
        self.end_headers()
        self.wfile.write(text)

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


def _short(url):
    return url.rpartition("/")[2]
