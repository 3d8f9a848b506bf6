"""The routes."""

import asyncio
import hmac
import importlib.metadata
import logging
import time
import urllib.parse
from collections.abc import Awaitable, Callable, Mapping

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, JSONResponse, Response
from starlette.routing import Route, Router
from starlette.types import Receive, Scope, Send

from recjax.errors import InputError
from recjax.server import instances, openapi, tensors
from recjax.server.batching import Batcher
from recjax.server.limits import Limits, Refusal
from recjax.server.metrics import Metrics
from recjax.server.versions import Versions
from recjax.serving.errors import StoreError
from recjax.serving.version import Version

VERSION_HEADER = "recjax-version"

_LOG = logging.getLogger(__name__)
_ADVICE = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_MODEL, _MODEL_VERSION = "/v2/models/{name}", "/v2/models/{name}/versions/{version}"
_SECONDS_BETWEEN_COMPLAINTS = 10

Handler = Callable[[Request], Awaitable[Response]]


class App:
    """An ASGI application that answers from `versions`.

    Args:
        name: The model's, in the Open Inference Protocol's routes.
        batch_rows: Requests share a batch up to this many rows; with 0 they do not.
        token: If there is one, all routes but those of health need it.
        aliases: A further path for `/predict` or `/health`, by that name.
    """

    def __init__(
        self,
        versions: Versions,
        *,
        name: str,
        limits: Limits,
        batch_rows: int,
        token: str | None = None,
        aliases: Mapping[str, str] = {},
    ) -> None:
        self._versions, self._name, self._limits = versions, name, limits
        self._token = token.encode() if token else None
        self._num_queued, self._next_complaint = 0, 0.0
        self._metrics = Metrics(versions, lambda: self._num_queued)
        self._batcher = Batcher(batch_rows, self._metrics.batch_rows.observe)
        self._operations: list[openapi.Operation] = []
        routes: list[Route] = []

        def add(
            path: str,
            handler: Handler,
            summary: str,
            body: str | None = None,
            is_open: bool = False,
        ) -> None:
            for each in dict.fromkeys([path, aliases.get(path, path)]):
                self._operations.append(openapi.Operation(each, summary, body))
                endpoint = _Endpoint(self._guarded(path, handler, bool(body), is_open))
                routes.append(Route(each, endpoint, methods=["POST" if body else "GET"]))

        add("/predict", self._predict, "Scores rows.", "Instances")
        add("/health", self._health, "200 once the model is warm.", is_open=True)
        for model in (_MODEL, _MODEL_VERSION):
            add(f"{model}/infer", self._infer, "Scores rows that come as tensors.", "Tensors")
            add(f"{model}/ready", self._health, "200 if this model is served.", is_open=True)
            add(model, self._model, "The model's input and output tensors.")
        add("/v2", self._server, "The server's name, version and extensions.")
        add("/v2/health/live", self._live, "200 while the server runs.", is_open=True)
        add("/v2/health/ready", self._health, "200 once the model is warm.", is_open=True)
        add("/metrics", self._prometheus, "Metrics for Prometheus.")
        add("/openapi.json", self._openapi, "The OpenAPI document.")
        add("/docs", self._docs, "The same as a page.")
        self._router = Router(routes, redirect_slashes=False)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["app"] = self  # With it, the router raises its refusals instead of sending them.
        try:
            await self._router(scope, receive, send)
        except HTTPException as error:
            message = f"{error.detail}. GET /docs lists the routes."
            await JSONResponse({"error": message}, error.status_code, error.headers)(
                scope, receive, send
            )

    def _guarded(self, route: str, handler: Handler, is_queued: bool, is_open: bool) -> Handler:
        """Returns `handler` behind the token and the queue's limit, with errors as answers."""

        async def guarded(request: Request) -> Response:
            start = time.perf_counter()
            self._num_queued += is_queued
            try:
                if self._token and not is_open:
                    _check_token(request, self._token)
                if is_queued and self._num_queued > self._limits.max_queue:
                    limit = self._limits.max_queue
                    raise Refusal(429, f"The queue of {limit:,} requests is full. Try again.")
                response = await handler(request)
            except Exception as error:
                response = self._explain(error)
            finally:
                self._num_queued -= is_queued
            if is_queued:
                self._metrics.observe(route, response.status_code, time.perf_counter() - start)
            return response

        return guarded

    def _explain(self, error: Exception) -> Response:
        if isinstance(error, Refusal | InputError):
            status, message = getattr(error, "status", 400), str(error)
        elif isinstance(error, StoreError):
            # Its own message holds the store's address, which is not the caller's business.
            status, message = 503, f"{type(error).__name__}: the model's rows cannot be read now."
            if time.monotonic() > self._next_complaint:
                self._next_complaint = time.monotonic() + _SECONDS_BETWEEN_COMPLAINTS
                _LOG.error("Requests fail: %s", error)
        else:
            status, message = 500, "The server failed. Its log says why."
            _LOG.error("A request failed.", exc_info=error)
        return JSONResponse({"error": message}, status, _ADVICE.get(status))

    def _version(self, request: Request) -> Version:
        """Returns the version that is served, if it is the one that the path asks for."""
        wanted = request.path_params
        if wanted.get("name", self._name) != self._name:
            raise Refusal(404, f"There is no such model. This one is {self._name!r}.")
        if (version := self._versions.current) is None:
            raise Refusal(503, "The model is still loading.")
        if "version" in wanted and wanted["version"] != (name := version.export.path.name):
            raise Refusal(404, f"That version is not served; {name!r} is.")
        return version

    async def _body(self, request: Request) -> bytes:
        limits, parts, size = self._limits, [], 0
        if request.headers.get("content-encoding", "identity") != "identity":
            raise Refusal(415, "The body must not be compressed.")
        stated = int(request.headers.get("content-length", 0))
        try:
            async with asyncio.timeout(limits.body_timeout_s):
                more = True
                while more and max(stated, size) <= limits.max_body_bytes:
                    if (message := await request.receive())["type"] != "http.request":
                        raise ClientDisconnect
                    parts.append(message.get("body", b""))
                    size, more = size + len(parts[-1]), message.get("more_body", False)
        except (TimeoutError, ClientDisconnect):
            raise Refusal(
                408, f"The body did not come within {limits.body_timeout_s:g} s."
            ) from None
        if max(stated, size) > limits.max_body_bytes:
            raise Refusal(
                413,
                f"The body has more than {limits.max_body_bytes:,} bytes. Split the request, or "
                "raise the server's --max_body_bytes.",
            )
        return b"".join(parts)

    async def _predict(self, request: Request) -> Response:
        body = await self._body(request)
        version = self._version(request)
        job = instances.read_request(body, version, self._limits)
        outputs = await self._batcher.score(job)
        headers = _headers(version) | {"content-type": "application/json"}
        return Response(instances.write_response(outputs, job), headers=headers)

    async def _infer(self, request: Request) -> Response:
        body = await self._body(request)
        version, length = self._version(request), request.headers.get(tensors.HEADER_LENGTH)
        job, wanted = tensors.read_request(body, length, version, self._limits)
        head = {"model_name": self._name, "model_version": version.export.path.name}
        body, headers = tensors.write_response(head, wanted, await self._batcher.score(job))
        return Response(body, headers=headers | _headers(version))

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"ready": True}, headers=_headers(self._version(request)))

    async def _live(self, _: Request) -> Response:
        return JSONResponse({"live": True})

    async def _server(self, _: Request) -> Response:
        version, extensions = importlib.metadata.version("recjax"), ["binary_tensor_data"]
        return JSONResponse({"name": "recjax", "version": version, "extensions": extensions})

    async def _model(self, request: Request) -> Response:
        version = self._version(request)
        head = {"name": self._name, "versions": [version.export.path.name], "platform": "recjax"}
        return JSONResponse(head | tensors.describe(version))

    async def _prometheus(self, _: Request) -> Response:
        return Response(self._metrics.text(), media_type="text/plain; version=0.0.4")

    async def _openapi(self, request: Request) -> Response:
        return JSONResponse(self._document(self._version(request)))

    async def _docs(self, request: Request) -> Response:
        version = self._version(request)
        return HTMLResponse(openapi.page(self._document(version), version))

    def _document(self, version: Version) -> dict:
        has_token = self._token is not None
        return openapi.document(self._name, self._operations, version, self._limits, has_token)


class _Endpoint:
    """A handler as an ASGI application. Its errors are answers already, so it needs no wrapping."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = await self._handler(Request(scope, receive))
        await response(scope, receive, send)


def _check_token(request: Request, token: bytes) -> None:
    scheme, _, given = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() != "bearer" or not hmac.compare_digest(given.encode("latin-1"), token):
        raise Refusal(401, "This server needs the header `Authorization: Bearer TOKEN`.")


def _headers(version: Version) -> dict[str, str]:
    return {VERSION_HEADER: urllib.parse.quote(version.export.path.name)}
