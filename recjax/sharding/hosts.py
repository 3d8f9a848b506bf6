"""Several hosts: joining them, and checking that they agree."""

import functools
import hashlib
import os
import socket
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from recjax.errors import InputError, TransientError
from recjax.sharding.waiting import wait_for

HEARTBEAT_TIMEOUT_S = 60
"""After this long without a sign of life from one host, JAX ends the others."""

_BY_HAND = "give --coordinator, --num_processes and --process_id on every host"
_SAME_COMMAND = "Check that the command runs on every host"
_OTHER_PORT = "Some v6e slices close port 8482 and leave 8476 open."


def join_hosts(
    coordinator: str | None = None,
    num_processes: int | None = None,
    process_id: int | None = None,
    *,
    timeout_s: float = 300,
) -> None:
    """Connects to the other hosts of a run, if there are any. Call it before any use of a device.

    With no arguments it recognises TPU VMs and Slurm jobs of several tasks.

    Raises:
        TransientError: Not all hosts have joined after `timeout_s`. End the process then.
    """
    # That service would swallow a SIGTERM that comes before training has its own handler.
    jax.config.update("jax_enable_preemption_service", False)
    given = [value is not None for value in (coordinator, num_processes, process_id)]
    if not any(given):
        if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1 or _is_tpu_host():
            _join_detected(timeout_s)
        return
    if coordinator is None or num_processes is None or process_id is None:
        raise InputError("Give --coordinator, --num_processes and --process_id together.")
    host, _, port = coordinator.rpartition(":")
    if not host or not port.isdecimal() or not 0 < int(port) < 2**16:
        raise InputError(f"--coordinator must be HOST:PORT of process 0; got {coordinator!r}.")
    if not 0 <= process_id < num_processes:
        raise InputError(f"--process_id must be from 0 to {num_processes - 1}; got {process_id}.")
    is_local = host in ("localhost", "[::1]") or host.startswith("127.")
    host = host.strip("[]")
    if process_id == 0:
        _check_port_is_free(host if is_local else "", int(port))
    _join(
        timeout_s,
        f"{num_processes} hosts to join at {coordinator}",
        functools.partial(_diagnose, host, int(port), process_id),
        coordinator_address=coordinator,
        num_processes=num_processes,
        process_id=process_id,
        cluster_detection_method="deactivate",
        # By default the coordinator listens on every interface.
        coordinator_bind_address=coordinator if is_local else None,
    )


def _join(timeout_s: float, awaited: str, advice: Callable[[], str], **arguments: Any) -> None:
    initialize = functools.partial(
        jax.distributed.initialize,
        heartbeat_timeout_seconds=HEARTBEAT_TIMEOUT_S,
        # At its own limit JAX aborts the process, so that must come after ours.
        initialization_timeout=2 * int(timeout_s) + 60,
        **arguments,
    )
    wait_for(initialize, timeout_s, awaited, advice)


def _join_detected(timeout_s: float) -> None:
    advice = (
        f"{_SAME_COMMAND}, and that they can reach the first. {_OTHER_PORT} To choose the port, "
        f"set JAX_COORDINATOR_PORT, or {_BY_HAND}."
    )
    try:
        _join(timeout_s, "the other hosts to join", lambda: advice)
    except (OSError, RuntimeError, ValueError) as error:
        # On a TPU VM JAX asks a metadata server, which may be busy. A ValueError means no answer.
        kind = InputError if isinstance(error, ValueError) else TransientError
        raise kind(
            f"JAX cannot find the other hosts: {error}\nTo name them, {_BY_HAND}."
        ) from error


def _check_port_is_free(host: str, port: int) -> None:
    """JAX crashes if it cannot listen, and shares a port with an earlier run's coordinator."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        kind = InputError if isinstance(error, PermissionError) else TransientError
        raise kind(
            f"Process 0 cannot listen on port {port}: {error.strerror}. End the program that has "
            "the port, perhaps an earlier run, or give another port in --coordinator."
        ) from error


def _diagnose(host: str, port: int, process_id: int) -> str:
    """Says whether it is the coordinator or another host that is missing, and what to do."""
    closed = f"open port {port} between the hosts, or give another in --coordinator. {_OTHER_PORT}"
    if process_id == 0:
        return f"{_SAME_COMMAND}, each with its own --process_id. If it does, {closed}"
    try:
        socket.create_connection((host, port), timeout=3).close()
    except OSError as error:
        return (
            f"Process 0 cannot be reached there ({error.strerror or error}). Check that it runs "
            f"at that address. If it does, {closed}"
        )
    return f"The port is open, so another host is missing. {_SAME_COMMAND}."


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


def gather_texts(text: str) -> list[str]:
    """Returns the `text` of each host. Call it on every host."""
    if jax.process_count() == 1:
        return [text]
    data = np.frombuffer(text.encode(), np.uint8)
    sizes = multihost_utils.process_allgather(np.int32(len(data)))
    rows = multihost_utils.process_allgather(np.pad(data, (0, max(sizes) + 1 - len(data))))
    return [row[:size].tobytes().decode() for row, size in zip(rows, sizes, strict=True)]


def coordinator_client() -> Any:
    """Returns the client of JAX's key-value store, or `None` on one host."""
    if jax.process_count() == 1:
        return None
    from orbax.checkpoint import multihost  # JAX has no public way to it.

    return multihost.get_jax_distributed_client()
