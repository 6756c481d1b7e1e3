"""The routes, and the life of one HTTP request."""

import asyncio
import contextlib
import hmac
import time
from collections.abc import Awaitable, Sequence
from typing import Any, TypeVar

import fastapi
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from specdec.decoding.notices import LOGGER
from specdec.serving.choices import joined
from specdec.serving.errors import ApiError, encoded, json_response, shutting_down
from specdec.serving.formats import ChatFormat, CompletionFormat, Format
from specdec.serving.generation import Generation
from specdec.serving.parameters import ChatParameters, CompletionParameters, Parameters
from specdec.serving.service import Service

LARGEST_BODY, BODY_SECONDS = 4 << 20, 60
_STREAM_HEADERS = [(b"content-type", b"text/event-stream"), (b"cache-control", b"no-cache")]
_T = TypeVar("_T")


def make_app(service: Service, api_keys: Sequence[str] = ()) -> fastapi.FastAPI:
    """With `api_keys`, every route but the health check asks for one of them."""
    app, created = fastapi.FastAPI(openapi_url=None, redirect_slashes=False), int(time.time())
    model = {"id": service.name, "object": "model", "created": created, "owned_by": "specdec"}

    async def check_key(request: fastapi.Request) -> None:
        scheme, _, key = request.headers.get("authorization", "").partition(" ")
        given = key.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
        request.state.key = [hmac.compare_digest(given, each.encode()) for each in api_keys]
        if api_keys and not any(request.state.key):
            message = "The API key is missing or wrong. Send it as 'Authorization: Bearer KEY'."
            raise ApiError(401, message, code="invalid_api_key")

    guarded = [fastapi.Depends(check_key)]

    @app.post("/v1/chat/completions", dependencies=guarded)
    async def chat_completions() -> fastapi.Response:
        return _Reply(service, ChatParameters, ChatFormat)

    @app.post("/v1/completions", dependencies=guarded)
    async def completions() -> fastapi.Response:
        return _Reply(service, CompletionParameters, CompletionFormat)

    @app.get("/v1/models", dependencies=guarded)
    async def models() -> fastapi.Response:
        return json_response({"object": "list", "data": [model]})

    @app.get("/v1/models/{name:path}", dependencies=guarded)
    async def one_model(name: str) -> fastapi.Response:
        service.check_model(name)
        return json_response(model)

    @app.get("/metrics", dependencies=guarded)
    async def metrics() -> fastapi.Response:
        return service.metrics.response()

    @app.get("/health")
    async def health() -> fastapi.Response:
        engine = service.engine
        if engine.closed:
            raise shutting_down()
        counts = {"running": engine.running, "waiting": engine.waiting, "queued": service.queued}
        return json_response({"status": "ok"} | counts)

    @app.exception_handler(ApiError)
    async def refuse(request: fastapi.Request, error: ApiError) -> fastapi.Response:
        service.metrics.refused(request.scope["route"].path, error)
        return error.response()

    @app.exception_handler(HTTPException)
    async def no_route(request: fastapi.Request, error: HTTPException) -> fastapi.Response:
        routes = "POST /v1/chat/completions and /v1/completions, and GET /v1/models"
        message = f"{error.detail}. This server has {routes}, /metrics and /health."
        return json_response(
            ApiError(error.status_code, message).body(), error.status_code, error.headers
        )

    return app


class _Reply(fastapi.Response):
    """Answers a request, unless the client leaves or the server stops first.

    A route's function is not told when its client leaves, so the work is done here.
    """

    def __init__(self, service: Service, reader: type[Parameters], writer: type[Format]) -> None:
        super().__init__()
        self._service, self._reader, self._writer = service, reader, writer
        self._has_begun = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request, service = fastapi.Request(scope, receive, send), self._service
        route, is_stream = scope["route"].path, False
        try:
            parameters = self._reader.parse(await self._unless_interrupted(_body(request)))
            generation = Generation(service, parameters, tuple(request.state.key))
            with service.admitted(parameters, generation), contextlib.closing(generation):
                is_stream = parameters.stream
                answering = self._answer(request, send, parameters, generation)
                # After the body, the only message that can arrive is that the client has left.
                await self._unless_interrupted(answering, receive())
            service.metrics.answered(route, generation.tally)
        except ClientDisconnect:
            LOGGER.info(f"{route}: the client left")
        except Exception as cause:
            service.metrics.refused(route, error := service.public_error(cause))
            if not self._has_begun:
                await error.response()(scope, receive, send)
            elif is_stream:
                await _send_event(send, encoded(error.body()), is_last=True)

    async def _unless_interrupted(self, work: Awaitable[_T], *leaving: Awaitable[Any]) -> _T:
        """The result of `work`, unless the server stops or `leaving` ends first."""
        working = asyncio.ensure_future(work)
        stopping = asyncio.ensure_future(self._service.stopping.wait())
        tasks: list[asyncio.Future[Any]] = [working, stopping, *map(asyncio.ensure_future, leaving)]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()
        if working in done:
            return working.result()
        raise shutting_down() if stopping in done else ClientDisconnect

    async def _answer(
        self, request: fastapi.Request, send: Send, parameters: Parameters, generation: Generation
    ) -> None:
        """Sends the whole response."""
        writer = self._writer(parameters, self._service)
        await generation.start()
        if not parameters.stream:
            deltas = [delta async for delta in generation.deltas()]
            ending = writer.ending(generation.tally)
            # With log-probabilities, a response can run to many megabytes.
            response = await asyncio.to_thread(
                lambda: json_response(writer.whole(joined(deltas)) | ending)
            )
            self._has_begun = True
            return await response(request.scope, request.receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        self._has_begun = True
        async for delta in generation.deltas():
            for chunk in writer.chunks(delta, generation.tally):
                await _send_event(send, encoded(chunk))
        await _send_event(send, b"[DONE]", is_last=True)


async def _body(request: fastapi.Request) -> bytes:
    # A web page can post other types to a loopback address without the server's consent.
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError(415, "Send the body as JSON, with 'Content-Type: application/json'.")
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for part in request.stream():
                body += part
                if len(body) > LARGEST_BODY:
                    raise ApiError(413, f"The body is over the limit of {LARGEST_BODY:,} bytes.")
    except TimeoutError:
        raise ApiError(408, f"The body did not arrive within {BODY_SECONDS} seconds.") from None
    return bytes(body)


async def _send_event(send: Send, data: bytes, is_last: bool = False) -> None:
    event = b"data: " + data + b"\n\n"
    await send({"type": "http.response.body", "body": event, "more_body": not is_last})
