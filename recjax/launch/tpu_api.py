"""Slices from v3 to v6e, through the Cloud TPU API."""

import math
from collections.abc import Sequence
from typing import Any

from recjax.launch.gcloud import Gcloud
from recjax.launch.slices import MARK, Completed, Found, Phase, Slice, SliceSpec

RUNTIMES = {
    "v3": "tpu-ubuntu2204-base",
    "v4": "tpu-ubuntu2204-base",
    "v5e": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_NODES = ("compute", "tpus", "tpu-vm")
_QUEUE = ("compute", "tpus", "queued-resources")
_PHASES: dict[str, Phase] = dict.fromkeys(
    ("PREEMPTED", "TERMINATED", "STOPPED", "UNKNOWN", "SUSPENDED", "FAILED"), "lost"
)
_PHASES["READY"] = "ready"


class TpuVmSlice(Slice):
    """A TPU VM node and, if it was queued, the request of the same name that owns it."""

    def __init__(self, spec: SliceSpec, gcloud: Gcloud) -> None:
        generation, _, topology = str(spec.hardware.topology).partition(":")
        num_chips = math.prod(map(int, topology.split("x")))
        super().__init__(spec, gcloud, num_chips // 4 if topology not in ("1x1", "2x4") else 1)
        self._runtime = RUNTIMES[generation]

    def find(self) -> Found | None:
        node, request = self._look_up()
        if request and (request["state"]["state"] != "ACTIVE" or not node):
            state = request["state"]["state"]
            error = request["state"].get("failedData", {}).get("error", {}).get("message")
            return Found(
                _PHASES.get(state, "changing"),
                f"{state} ({error})" if error else state,
                request["tpu"]["nodeSpec"][0]["node"].get("description"),
                is_deliberate=request["state"].get("stateInitiator") == "USER",
            )
        if not node:
            return None
        state = node.get("state", "CREATING")
        if state == "READY":
            # A worker on several networks has an endpoint on each. gcloud takes the first.
            endpoints = node["networkEndpoints"][:: len(node.get("networkConfigs", ())) or 1]
            self.addresses = [endpoint["ipAddress"] for endpoint in endpoints]
        phase = _PHASES.get(state, "changing")
        return Found(phase, state, node.get("description"), is_deliberate=state == "STOPPED")

    def request(self) -> None:
        spec = self.spec
        if spec.queued:
            command = [*_QUEUE, "create", spec.name, f"--node-id={spec.name}"]
            command.append(f"--runtime-version={self._runtime}")
        else:
            command = [*_NODES, "create", spec.name, f"--version={self._runtime}"]
        self.gcloud.run_once(
            *command,
            self.zone_flag,
            f"--accelerator-type={self._type}",
            f"--description={MARK}",
            "--scopes=https://www.googleapis.com/auth/cloud-platform",
            *(["--spot"] if spec.spot else []),
            *spec.create_flags,
        )

    def delete(self) -> None:
        node, request = self._look_up()
        if request or (self.gcloud.dry_run and self.spec.queued):
            command = [*_QUEUE, "delete", self.spec.name, self.zone_flag, "--force"]
        elif node or self.gcloud.dry_run:
            command = [*_NODES, "delete", self.spec.name, self.zone_flag]
        else:
            return
        self.gcloud.change(*command, is_done=lambda: not self.find())

    def upload(self, files: Sequence[str]) -> None:
        flags = [self.zone_flag, "--worker=all", *self.spec.connect_flags]
        self.gcloud.run(*_NODES, "scp", *files, f"{self.spec.name}:", *flags)

    @property
    def _type(self) -> str:
        return self.spec.hardware.name.replace("v5e", "v5litepod")

    def _ssh_to(self, worker: int | str) -> list[str]:
        return [*_NODES, "ssh", self.spec.name, f"--worker={worker}"]

    def _ssh(self, workers: list[int], command: str) -> dict[int, Completed]:
        # One call serves all, so a worker finds its number by the address that ssh reached it at.
        cases = "".join(f"{self.addresses[worker]}) worker={worker};; " for worker in workers)
        unknown = '*) echo "$3 is not the address of a worker" >&2; exit 1;;'
        command = f"set -- $SSH_CONNECTION; case $3 in {cases}{unknown} esac; {command}"
        chosen = "all" if len(workers) == len(self.addresses) else ",".join(map(str, workers))
        return dict.fromkeys(
            workers, self.gcloud.call(*self._ssh_to(chosen), *self._ssh_flags(command))
        )

    def _look_up(self) -> tuple[Any, Any]:
        """Returns the node and the queued request; either may be `None`."""
        name, request = self.spec.name, None
        node = self.gcloud.resources(*_NODES, "list", self.zone_flag).get(name)
        if not node or "queuedResource" in node:
            request = self.gcloud.resources(*_QUEUE, "list", self.zone_flag).get(name)
        if described := node or (request and request["tpu"]["nodeSpec"][0]["node"]):
            # A node that was asked for by its topology may have no type.
            self.check_type(described.get("acceleratorType", self._type), self._type)
        return node, request
