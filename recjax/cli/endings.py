"""How a command ends early: the message and status of each failure, and SIGTERM."""

import os
import re
import signal
import sys
import threading
import time
from typing import NoReturn

from recjax.errors import InputError, TransientError

TERMINATED = 128 + signal.SIGTERM
_TO_NOTICE_S, _TO_CLEAN_UP_S = 5, 30
# XLA has one type for all of its errors, and raises some of them as a ValueError.
_FROM_XLA = re.compile(r"[A-Z_]{7,}: ")
_NO_MEMORY = re.compile(r"RESOURCE_EXHAUSTED|out of memory", re.IGNORECASE)
_NO_PEER = re.compile(
    r"Gloo|NCCL.*(remote process|network error)|[Cc]oordination ?[Ss]ervice"
    r"|^(UNAVAILABLE|DEADLINE_EXCEEDED|ABORTED)"
)


def explain(error: Exception) -> tuple[str, int] | None:
    """Returns the message and the exit status, or `None` for what must be a fault in the code."""
    if isinstance(error, TransientError):
        return str(error), os.EX_TEMPFAIL
    if isinstance(error, InputError | OSError):
        return str(error), 2
    cause = str(error).strip().partition("\n")[0].rstrip(".")
    is_xla = isinstance(error, RuntimeError | ValueError) and _FROM_XLA.match(cause)
    if isinstance(error, MemoryError):
        return (
            f"This machine is out of memory{f' ({cause})' if cause else ''}. Lower the batch size "
            "or preprocess's --memory, or keep offloaded tables in embeddings.offload_dir."
        ), 2
    if is_xla and _NO_MEMORY.search(cause):
        return (
            f"A device is out of memory ({cause}). Lower the batch size, raise train.microbatches, "
            "or offload tables with embeddings.cache_fraction. `recjax plan` shows what fits."
        ), 2
    if is_xla and _NO_PEER.search(cause):
        cause = re.sub(r".*\.cc:[0-9]+\] ", "", cause)
        return (
            f"Another host or a device was lost ({cause}). That host's output says why. Run the "
            "same command again on every host; training resumes from its last checkpoint."
        ), os.EX_TEMPFAIL
    return None


class Terminated(BaseException):
    """SIGTERM has come. As an exception it runs the clean-up of all that it passes."""


def raise_on_sigterm() -> None:
    """Makes SIGTERM raise `Terminated`, wherever no other handler has been set since.

    Python runs a handler only between its own instructions, and never while it waits for a
    compiler or for other hosts. So a thread ends the process if the handler is too late.
    """
    is_noticed = threading.Event()
    signals, wakeup = os.pipe()

    def stop(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)  # A second one does not wait.
        is_noticed.set()
        raise Terminated

    def enforce() -> None:
        while True:
            is_sigterm = os.read(signals, 1)[0] == signal.SIGTERM
            if is_sigterm and signal.getsignal(signal.SIGTERM) in (stop, signal.SIG_DFL):
                break
        if is_noticed.wait(_TO_NOTICE_S):
            time.sleep(_TO_CLEAN_UP_S)
        os._exit(TERMINATED)

    def forget() -> None:
        signal.set_wakeup_fd(-1)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)

    os.register_at_fork(after_in_child=forget)
    os.set_blocking(wakeup, False)
    signal.set_wakeup_fd(wakeup, warn_on_full_buffer=False)
    signal.signal(signal.SIGTERM, stop)
    threading.Thread(target=enforce, name="recjax-sigterm", daemon=True).start()


def leave(status: int) -> NoReturn:
    """Ends the process."""
    if status and "jax" in sys.modules and sys.modules["jax"].distributed.is_initialized():
        # An orderly exit would wait for the other hosts, which are waiting for this one.
        sys.stdout.flush()
        os._exit(status)
    sys.exit(status)
