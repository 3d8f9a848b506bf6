"""Puts a time limit on a call that waits inside JAX, where nothing can interrupt it."""

import concurrent.futures
import logging
import threading
import time
from collections.abc import Callable
from typing import TypeVar

from recjax.errors import TransientError

Result = TypeVar("Result")

_FIRST_NOTICE_S, _NEXT_NOTICE_S = 15, 60
_log = logging.getLogger(__name__)


def wait_for(
    call: Callable[[], Result],
    timeout_s: float,
    awaited: str,
    advice: Callable[[], str] = lambda: "",
) -> Result:
    """Returns what `call` returns, and logs what it waits for if that takes long.

    Args:
        awaited: Completes "Waiting for".
        advice: Returns the likely cause and its cure, as they are at that moment.

    Raises:
        TransientError: `timeout_s` has passed. The call goes on in its thread, so end the process.
    """
    future: concurrent.futures.Future[Result] = concurrent.futures.Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    # An executor would wait for its thread when the process ends.
    threading.Thread(target=run, daemon=True).start()
    deadline, pause_s = time.monotonic() + timeout_s, _FIRST_NOTICE_S
    while not concurrent.futures.wait([future], min(pause_s, deadline - time.monotonic())).done:
        left_s, pause_s = deadline - time.monotonic(), _NEXT_NOTICE_S
        if left_s <= 0:
            raise TransientError(f"Waited {timeout_s:g} s for {awaited}. {advice()}".strip())
        _log.warning("%s", f"Waiting {left_s:.0f} s more for {awaited}. {advice()}".strip())
    return future.result()
