"""tpu7x slices, through Compute Engine: one host is an instance, several are a managed group."""

import concurrent.futures
from collections.abc import Sequence

from recjax.errors import InputError
from recjax.launch.gcloud import Gcloud
from recjax.launch.slices import MARK, Completed, Found, Phase, Slice, SliceSpec

_MACHINE_TYPE = "tpu7x-standard-4t"
_DEVICES_PER_HOST = 8
_BULK_FLAG = "--target-size-policy-mode"
_MAX_CONNECTIONS = 16
_UPLOAD_TRIES = 10  # An instance counts as running before it accepts connections.

_INSTANCES = ("compute", "instances")
_GROUPS = ("compute", "instance-groups", "managed")
_TEMPLATES = ("compute", "instance-templates")
_POLICIES = ("compute", "resource-policies")


class ComputeEngineSlice(Slice):
    """Instances, which gcloud reaches one at a time. Workers are numbered in order of name."""

    def __init__(self, spec: SliceSpec, gcloud: Gcloud) -> None:
        if spec.queued:
            raise InputError(
                "--queued is the Cloud TPU API's queue, which has no tpu7x. Leave it out: a tpu7x "
                "slice of several hosts waits for capacity anyway."
            )
        self._num_hosts = spec.hardware.num_devices // _DEVICES_PER_HOST
        super().__init__(spec, gcloud, self._num_hosts)
        self._region = spec.zone.rpartition("-")[0]
        # Both the template and the policy. Templates are global, so it holds the zone.
        self._parts_name = f"{spec.name}-{spec.zone}"
        # What a dry run shows of a group, until `find` learns the real names.
        self._workers = [f"{spec.name}-HOST{index}" for index in range(self._num_hosts)]
        if self._num_hosts == 1:
            self._workers = [spec.name]
        self._ids: dict[str, str] = {}  # Those of the members whose addresses are known.

    def find(self) -> Found | None:
        return self._find_instance() if self._num_hosts == 1 else self._find_group()

    def request(self) -> None:
        spec = self.spec
        machine = [
            f"--machine-type={_MACHINE_TYPE}",
            "--image-project=ubuntu-os-accelerator-images",
            "--image-family=ubuntu-accel-2404-amd64-tpu-tpu7x",
            "--boot-disk-size=100GB",
            "--maintenance-policy=TERMINATE",
            "--scopes=cloud-platform",
            f"--description={MARK}",
        ]
        if spec.spot:
            machine += ["--provisioning-model=SPOT", "--instance-termination-action=STOP"]
        machine += spec.create_flags
        if self._num_hosts == 1:
            self.gcloud.run_once(*_INSTANCES, "create", spec.name, self.zone_flag, *machine)
            return
        # Those that an interrupted request left behind may have other settings.
        self._delete_parts()
        self.gcloud.change(
            *(*_TEMPLATES, "create", self._parts_name, *machine),
            is_done=lambda: self._has_part(_TEMPLATES),
        )
        self.gcloud.change(
            *(*_POLICIES, "create", "workload-policy", self._parts_name),
            f"--region={self._region}",
            "--type=high-throughput",
            f"--accelerator-topology={str(spec.hardware.topology).partition(':')[2]}",
            f"--description={MARK}",
            is_done=lambda: self._has_part(_POLICIES),
        )
        # Older releases of gcloud, such as 528, have bulk mode in the alpha track only.
        has_bulk = _BULK_FLAG.encode() in self.gcloud.run(*_GROUPS, "create", "--help")
        self.gcloud.run_once(
            *([] if has_bulk else ["alpha"]),
            *(*_GROUPS, "create", spec.name, self.zone_flag),
            f"--size={self._num_hosts}",
            f"--template={self._parts_name}",
            f"--workload-policy=regions/{self._region}/resourcePolicies/{self._parts_name}",
            f"{_BULK_FLAG}=bulk",
            "--default-action-on-vm-failure=do-nothing",
            f"--description={MARK}",
        )

    def delete(self) -> None:
        if self.find() or self.gcloud.dry_run:
            kind = _INSTANCES if self._num_hosts == 1 else _GROUPS
            command = *kind, "delete", self.spec.name, self.zone_flag
            self.gcloud.change(*command, is_done=lambda: not self.find())
        if self._num_hosts > 1:
            self._delete_parts(assume_present=self.gcloud.dry_run)

    def upload(self, files: Sequence[str]) -> None:
        def copy(name: str) -> None:
            command = ["compute", "scp", *files, f"{name}:", self.zone_flag]
            self.gcloud.run(*command, *self.spec.connect_flags, tries=_UPLOAD_TRIES)

        # A user's first connection makes and registers an ssh key, which must happen only once.
        copy(self._workers[0])
        with self._pool() as pool:
            list(pool.map(copy, self._workers[1:]))

    def _ssh_to(self, worker: int) -> list[str]:
        return ["compute", "ssh", self._workers[worker]]

    def _ssh(self, workers: list[int], command: str) -> dict[int, Completed]:
        def call(worker: int) -> Completed:
            flags = self._ssh_flags(f"worker={worker}; {command}")
            return self.gcloud.call(*self._ssh_to(worker), *flags)

        with self._pool() as pool:
            return dict(zip(workers, pool.map(call, workers), strict=True))

    def _find_instance(self) -> Found | None:
        name = self.spec.name
        if not (instance := self._in_zone(_INSTANCES, name).get(name)):
            return None
        self.check_type(instance["machineType"].rpartition("/")[2], _MACHINE_TYPE)
        return Found(_phase([instance["status"]]), instance["status"], instance.get("description"))

    def _find_group(self) -> Found | None:
        name = self.spec.name
        if not (group := self._in_zone(_GROUPS, name).get(name)):
            return None
        if not group["targetSize"]:
            return Found("lost", "resized to 0", group.get("description"), is_deliberate=True)
        self.check_type(f"tpu7x-{group['targetSize'] * _DEVICES_PER_HOST}", self.spec.hardware.name)
        members = self.gcloud.resources(*_GROUPS, "list-instances", name, self.zone_flag)
        states = [member.get("instanceStatus", "PENDING") for member in members.values()]
        states += ["PENDING"] * (self._num_hosts - len(members))
        errors = {
            error["message"]
            for member in members.values()
            for error in member.get("lastAttempt", {}).get("errors", {}).get("errors", [])
        }
        phase = _phase(states)
        ids = {name: member.get("id") for name, member in members.items()}
        if phase == "ready" and ids != self._ids:
            instances = self._in_zone(_INSTANCES, *members)
            if not members.keys() <= instances.keys():
                return Found("changing", "being replaced", group.get("description"))
            self._ids, self._workers = ids, sorted(members)
            interfaces = [instances[name]["networkInterfaces"] for name in self._workers]
            self.addresses = [first["networkIP"] for first, *_ in interfaces]
        state = " and ".join(sorted(set(states))) + "".join(f" ({e})" for e in sorted(errors))
        return Found(phase, state, group.get("description"))

    def _in_zone(self, kind: tuple[str, ...], *names: str) -> dict:
        flags = [f"--zones={self.spec.zone}", f"--filter=name=({' '.join(names)})"]
        return self.gcloud.resources(*kind, "list", *flags)

    def _has_part(self, kind: tuple[str, str]) -> bool:
        """Whether the launcher's own template, or policy, exists."""
        name = self._parts_name
        part = self.gcloud.resources(*kind, "list", f"--filter=name={name}").get(name, {})
        return part.get("description") == MARK

    def _delete_parts(self, *, assume_present: bool = False) -> None:
        def delete(kind: tuple[str, str], *flags: str) -> None:
            if self._has_part(kind) or assume_present:
                command = *kind, "delete", self._parts_name, *flags
                self.gcloud.change(*command, is_done=lambda: not self._has_part(kind))

        delete(_TEMPLATES)
        delete(_POLICIES, f"--region={self._region}")

    def _pool(self) -> concurrent.futures.Executor:
        # One thread keeps a dry run's lines in order.
        return concurrent.futures.ThreadPoolExecutor(1 if self.gcloud.dry_run else _MAX_CONNECTIONS)


def _phase(states: Sequence[str]) -> Phase:
    if {"STOPPED", "TERMINATED", "SUSPENDED"} & set(states):
        return "lost"
    return "ready" if set(states) == {"RUNNING"} else "changing"
