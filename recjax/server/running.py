"""Listens, loads and watches versions meanwhile, and drains when it is told to stop."""

import logging
import socket
import threading

import uvicorn

from recjax.errors import InputError
from recjax.server.app import App
from recjax.server.versions import Versions

DRAIN_S = 25
"""Kubernetes kills a container 30 seconds after SIGTERM."""

_KEEP_ALIVE_S = 650  # Longer than a load balancer's, which would else reuse a closed connection.


class Server:
    """Takes its port at once, so that a busy one is an error before any model is loaded.

    Attributes:
        url: With the port that the system chose, if `port` was 0.
    """

    def __init__(self, app: App, versions: Versions, host: str, port: int) -> None:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        try:
            self._socket = socket.create_server((host, port), family=family, backlog=2048)
        except OSError as error:
            raise InputError(
                f"Cannot listen on port {port} of {host}: {error.strerror}. See --host and --port."
            ) from error
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        shown = f"[{host}]" if ":" in host else host
        self.url = f"http://{shown}:{self._socket.getsockname()[1]}"
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            proxy_headers=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_S,
            timeout_graceful_shutdown=DRAIN_S,
        )
        self._server, self._versions = uvicorn.Server(config), versions
        self._error: Exception | None = None

    def run(self) -> None:
        """Answers until `stop`, SIGTERM or Ctrl-C, and then the requests that are under way.

        Raises:
            InputError: If no version can be served at the start; or whatever its store raises.
        """
        logging.getLogger(__name__).info("Listening on %s.", self.url)
        stopped = threading.Event()
        watcher = threading.Thread(target=self._watch, args=[stopped], name="recjax-versions")
        watcher.start()
        try:
            self._server.run([self._socket])
        finally:
            stopped.set()
            self._socket.close()
            watcher.join()
        if self._error:
            raise self._error

    def stop(self) -> None:
        self._server.should_exit = True

    def _watch(self, stopped: threading.Event) -> None:
        try:
            self._versions.start()
            while not stopped.wait(self._versions.poll_s):
                self._versions.refresh()
        except Exception as error:
            self._error = error
            self.stop()
