"""Makes the hosts wait for each other between the stages of a save, on any thread."""

import itertools
from collections.abc import Callable

import jax

from recjax.errors import InputError, TransientError
from recjax.sharding.hosts import coordinator_client

# JAX's heartbeats notice a host that has died. A live one may take as long as it needs.
_TIMEOUT_MS = 24 * 3600 * 1000
_numbers = itertools.count()


class Barrier:
    """A barrier that passes one host's error to all. Hosts must create theirs in the same order.

    It goes through JAX's coordinator, because a collective on the devices would race with the
    training step, and a file cannot report that the storage has failed.
    """

    def __init__(self) -> None:
        number, self._client = next(_numbers), coordinator_client()
        self._keys = (f"recjax/checkpoint/{number}/{index}" for index in itertools.count())

    def run(self, action: Callable[[], None]) -> None:
        """Calls `action`, and returns when it has ended on every host.

        Raises:
            InputError: On every host, if `action` failed on any.
            TransientError: Likewise, if all of the failures may pass.
        """
        if jax.process_count() == 1:
            return action()
        try:
            action()
        except Exception as error:
            self._exchange(error)
            raise
        for is_transient, message in sorted(self._exchange(None)):
            raise (TransientError if is_transient else InputError)(message)

    def _exchange(self, error: Exception | None) -> list[tuple[bool, str]]:
        """Returns, for each host that failed, whether its error is transient, and the message."""
        client, key = self._client, next(self._keys)
        try:
            if error:
                host, flag = jax.process_index(), int(isinstance(error, TransientError))
                client.key_value_set(f"{key}/{host}", f"{flag}On host {host}: {error}")
            client.wait_at_barrier(f"{key}-done", _TIMEOUT_MS)
            failures = [(text[0] == "1", text[1:]) for _, text in client.key_value_dir_get(key)]
            if failures:  # The coordinator's process must not end before all have read them.
                client.wait_at_barrier(f"{key}-read", _TIMEOUT_MS)
        except jax.errors.JaxRuntimeError as lost:
            raise TransientError("Another host was lost while saving a checkpoint.") from lost
        return failures
