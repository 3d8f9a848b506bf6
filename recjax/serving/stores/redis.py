"""A Redis server as a store: one hash per model, from a row's number to its record."""

import contextlib
import urllib.parse
from collections.abc import Iterable, Iterator

import numpy as np
import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

from recjax.errors import InputError
from recjax.serving.errors import LostRowsError, StoreOutageError, StoreUnavailableError
from recjax.serving.folder import Export
from recjax.serving.stores.interface import joined, model_name, row_keys, wrong_model

_COMPLETE = "recjax:complete"
_ROWS_PER_COMMAND = 2**15  # Redis serves no other client during a command.
_BAD_URL = (
    "The Redis URL is not valid. It looks like redis://:PASSWORD@HOST:6379/0, with any of "
    "/ ? # @ [ ] in the password percent-encoded."
)


class RedisStore:
    """See `interface.Store`.

    Args:
        url: Any that `redis.from_url` takes. Only its scheme, host, port and path are ever shown.
        timeout_s: The longest wait for a connection or a reply. Nothing is tried twice.
    """

    def __init__(self, url: str, timeout_s: float) -> None:
        try:
            parts = urllib.parse.urlsplit(url)
            # Past an unescaped "/", "?" or "#", a password would be taken for an address.
            if "@" in parts.path + parts.query + parts.fragment or parts.fragment:
                raise ValueError
            if parts.scheme != "unix" and not parts.hostname:
                raise ValueError
            if parts.scheme != "unix":
                int(parts.path.strip("/") or 0)  # The client would take database 0 for a typo.
            self._client = redis.from_url(
                url,
                socket_timeout=timeout_s,
                socket_connect_timeout=timeout_s,
                retry=Retry(NoBackoff(), 0),
                protocol=2,
            )
            self._client.connection_pool.make_connection()  # It checks the URL's options.
        except (ValueError, TypeError):
            raise InputError(_BAD_URL) from None  # The cause may quote the password.
        self.name = f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"

    def open(self, export: Export) -> "RedisReader":
        with self.connected() as client:
            if not client.sismember(_COMPLETE, model_name(export)):
                raise wrong_model(export, self.name, client.scard(_COMPLETE))
            self._check_count(export, client.hlen(model_name(export)))
        return RedisReader(self, model_name(export))

    def fill(self, export: Export, chunks: Iterable[tuple[list[bytes], list[bytes]]]) -> None:
        with self.connected() as client:
            for keys, records in chunks:
                client.hset(model_name(export), mapping=dict(zip(keys, records, strict=True)))
            self._check_count(export, client.hlen(model_name(export)))
            client.sadd(_COMPLETE, model_name(export))

    def remove(self, export: Export) -> None:
        with self.connected() as client:
            client.srem(_COMPLETE, model_name(export))
            client.unlink(model_name(export))

    def close(self) -> None:
        self._client.close()

    @contextlib.contextmanager
    def connected(self) -> Iterator[redis.Redis]:
        """Gives the client, and turns its errors into `StoreUnavailableError`."""
        try:
            yield self._client
        except redis.RedisError as error:
            is_down = isinstance(error, redis.ConnectionError | redis.TimeoutError)
            is_refused = isinstance(error, redis.AuthenticationError)  # A `ConnectionError` too.
            kind = StoreOutageError if is_down and not is_refused else StoreUnavailableError
            raise kind(f"{self.name} cannot be used: {error}") from None

    def _check_count(self, export: Export, count: int) -> None:
        if count != (expected := export.first_rows[-1]):
            raise LostRowsError(
                f"{self.name} has {count:,} of the model's {expected:,} rows. Fill it again, and "
                "set its maxmemory-policy to noeviction."
            )


class RedisReader:
    """See `interface.Reader`. Each thread that is reading has a connection to itself."""

    def __init__(self, store: RedisStore, model: str) -> None:
        self._store, self._model = store, model

    def read(self, rows: np.ndarray) -> bytes:
        keys, found = row_keys(rows), []
        with self._store.connected() as client:
            for start in range(0, len(keys), _ROWS_PER_COMMAND):
                found += client.hmget(self._model, keys[start : start + _ROWS_PER_COMMAND])
        return joined(found, self._store.name)

    def close(self) -> None:
        self._store.close()
