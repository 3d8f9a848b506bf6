"""Serve an exported model, or the newest in a folder of them, over HTTP.

Usage: recjax serve --model=DIR [--host=127.0.0.1] [--port=8080] [--store=URL]

If RECJAX_SERVE_TOKEN is set, requests need it as a bearer token. Vertex AI's AIP_STORAGE_URI,
AIP_HTTP_PORT, AIP_PREDICT_ROUTE and AIP_HEALTH_ROUTE are honoured.

Example:
  recjax serve --model=exports/clicks --port=8080
"""

import gc
import os
import re
import signal

from absl import flags

from recjax.cli import flags as shared
from recjax.errors import InputError

FLAGS = flags.FlagValues()
shared.define_device_flags(FLAGS)
flags.DEFINE_string("model", None, "An export, or a folder that holds one for each version.", FLAGS)
flags.DEFINE_string("host", "127.0.0.1", "The address to listen on; 0.0.0.0 for all.", FLAGS)
flags.DEFINE_integer("port", 8080, "The port to listen on; 0 for a free one.", 0, 65535, FLAGS)
flags.DEFINE_string("store", "memory", "memory, rocksdb:PATH or redis://HOST:PORT.", FLAGS)
flags.DEFINE_float("cache_fraction", 0.1, "The share of rows kept on the device.", 0, 1, FLAGS)
flags.DEFINE_string("name", "model", "The model's name in the routes under /v2/models.", FLAGS)
flags.DEFINE_float("poll_s", 2, "Seconds between looks for a new version.", 0.01, 86400, FLAGS)
flags.DEFINE_bool("batching", True, "Whether concurrent requests share a batch.", FLAGS)
flags.DEFINE_integer("max_batch_size", 512, "The most rows scored at once.", 1, 2**20, FLAGS)
flags.DEFINE_integer("max_body_bytes", 2**23, "Larger requests get 413.", 1, None, FLAGS)
flags.DEFINE_integer("max_rows", 10_000, "Requests with more rows get 413.", 1, None, FLAGS)
flags.DEFINE_integer("max_queue", 256, "With this many under way, more get 429.", 1, None, FLAGS)

_TOKEN = "RECJAX_SERVE_TOKEN"


def main(argv: list[str]) -> None:
    defaults = {"model": "AIP_STORAGE_URI", "port": "AIP_HTTP_PORT"}
    stated = [f"--{flag}={os.environ[key]}" for flag, key in defaults.items() if os.getenv(key)]
    shared.parse(FLAGS, [*stated, *argv], __doc__)
    shared.require(FLAGS, "model")
    if not re.fullmatch(r"\w[\w.-]*", FLAGS.name):
        raise InputError(f"--name takes letters, digits, _, . and -; got {FLAGS.name!r}.")
    if (token := os.getenv(_TOKEN)) is not None and not (token := token.strip()):
        raise InputError(f"{_TOKEN} is empty. Give it a value, or unset it to serve without one.")
    aliases = {"/predict": _route("AIP_PREDICT_ROUTE"), "/health": _route("AIP_HEALTH_ROUTE")}
    try:
        from recjax.server.app import App
        from recjax.server.running import Server
    except ModuleNotFoundError as error:
        raise InputError(
            f"The server needs the package {error.name}. Install it, or recjax[serve]."
        ) from error
    from recjax.server.limits import Limits
    from recjax.server.search import can_search
    from recjax.server.versions import Versions
    from recjax.serving.predictor import Predictor
    from recjax.storage import Path

    shared.start_devices(FLAGS)

    def load(model: Path) -> Predictor:
        predictor = Predictor(
            model,
            store=FLAGS.store,
            cache_fraction=FLAGS.cache_fraction,
            max_batch_size=FLAGS.max_batch_size,
        )
        predictor.warm_up()
        if can_search(predictor.version):
            items = predictor.version.items  # Embeds the catalogue, as each `publish` then does.
            items.top_k(items.vectors[:1], 10, None, None)
        gc.collect()
        gc.freeze()  # Later collections skip all that is loaded, and so hold up no request.
        return predictor

    versions = Versions(Path(FLAGS.model), load, FLAGS.poll_s)
    app = App(
        versions,
        name=FLAGS.name,
        limits=Limits(FLAGS.max_body_bytes, FLAGS.max_rows, FLAGS.max_queue),
        batch_rows=FLAGS.max_batch_size * FLAGS.batching,
        token=token,
        aliases={path: alias for path, alias in aliases.items() if alias},
    )
    server = Server(app, versions, FLAGS.host, FLAGS.port)
    signal.signal(signal.SIGTERM, lambda *_: server.stop())
    server.run()


def _route(variable: str) -> str | None:
    if (route := os.getenv(variable)) and not re.fullmatch("/[^{}]*", route):
        raise InputError(f"{variable} must be a path that starts with /; got {route!r}.")
    return route
