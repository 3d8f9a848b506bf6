"""Several hosts: joining them, and checking that they agree."""

import hashlib
import os

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.errors import InputError

HEARTBEAT_TIMEOUT_S = 60
"""After this long without a sign of life from one host, JAX ends the others."""


def join_hosts(
    coordinator: str | None = None, num_processes: int | None = None, process_id: int | None = None
) -> None:
    """Connects to the other hosts of a run, if there are any. Call it before any use of a device.

    With no arguments it recognises TPU VMs and Slurm jobs of several tasks.
    """
    # That service would swallow a SIGTERM that comes before training has its own handler.
    jax.config.update("jax_enable_preemption_service", False)
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if not any(given):
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or _is_tpu_host():
            jax.distributed.initialize(heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S)
        return
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError("Give --coordinator, --num_processes and --process_id together.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal():
        raise InputError(f"--coordinator must be HOST:PORT of process 0; got {coordinator!r}.")
    if not 0 <= process_id < num_processes:
        raise InputError(f"--process_id must be from 0 to {num_processes - 1}; got {process_id}.")
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    jax.distributed.initialize(
        coordinator,
        num_processes,
        process_id,
        cluster_detection_method="deactivate",
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if is_local else None,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S,
    )


def _is_tpu_host() -> bool:
    # JAX sets this on import when it finds TPU chips. Colab's single chip has no peers to ask for.
    has_chips = "TPU_ML_PLATFORM" in os.environ and "tpu" in (jax.config.jax_platforms or "tpu")
    is_alone = "TPU_SKIP_MDS_QUERY" in os.environ and "," not in os.environ.get(
        "TPU_WORKER_HOSTNAMES", ""
    )
    return has_chips and not is_alone


def is_first_host() -> bool:
    """Whether this is the host that prints, and writes the work folder's files."""
    return jax.process_index() == 0


def check_agreement(**texts: str) -> None:
    """Raises `InputError` on every host unless all of them give the same texts."""
    if jax.process_count() == 1:
        return
    digests = [hashlib.sha256(text.encode()).digest() for text in texts.values()]
    gathered = multihost_utils.process_allgather(np.frombuffer(b"".join(digests), np.uint8))
    differs = (gathered != gathered[:1]).reshape(len(gathered), len(texts), -1).any(axis=2)
    for host, index in np.argwhere(differs):
        raise InputError(
            f"Hosts 0 and {host} differ in their {list(texts)[index]}. Run the same command on the "
            "same files on every host."
        )
