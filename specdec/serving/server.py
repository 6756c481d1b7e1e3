"""Runs the routes under uvicorn, and ends them cleanly."""

import asyncio
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from specdec.errors import SpecdecError, check_integer
from specdec.serving.access import LOCAL, Access
from specdec.serving.app import make_app
from specdec.serving.service import Service

_CLOSING_SECONDS = 2
STALL_SECONDS = 30.0


def listen(host: str, port: int) -> socket.socket:
    """Port 0 takes a free one. Clients that connect wait until a server runs on the socket."""
    check_integer("port", port, 0, 65535)
    if not host:  # It would mean every address.
        raise SpecdecError("host is empty. Give an address, such as 127.0.0.1.")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, TypeError) as error:
        raise SpecdecError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None
    # asyncio sets this only on sockets of its own making. Without it, tokens wait for an ACK.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


class _Connection(H11Protocol):
    """Drops a client that neither completes a request's headers nor reads what it is sent.

    uvicorn itself times only the silence between two requests.
    """

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._unsent = 0
        self._watch(was_idle=False, cycle=None)

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def resume_writing(self) -> None:
        self._unsent = 0
        super().resume_writing()

    def _watch(self, was_idle: bool, cycle: Any) -> None:
        unsent = self.transport.get_write_buffer_size()
        is_idle = not unsent and (self.cycle is None or self.cycle.response_complete)
        if 0 < self._unsent <= unsent or (was_idle and is_idle and cycle is self.cycle):
            return self.transport.abort()
        self._unsent = unsent
        self._timer: asyncio.TimerHandle = self.loop.call_later(
            STALL_SECONDS, self._watch, is_idle, self.cycle
        )


class Server(uvicorn.Server):
    """`run([listener])` serves until a signal comes or `should_exit` is set.

    Unfinished requests then have `grace` seconds, after which their clients get an error.
    """

    def __init__(
        self, service: Service, api_keys: Sequence[str], grace: float, access: Access = LOCAL
    ) -> None:
        config = uvicorn.Config(
            access.around(make_app(service, api_keys), service.metrics),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="error",
            access_log=False,
            timeout_graceful_shutdown=int(grace) + _CLOSING_SECONDS,
        )
        super().__init__(config)
        self._service, self._grace = service, grace

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        asyncio.get_running_loop().call_later(self._grace, self._service.stopping.set)
        try:
            await super().shutdown(sockets)
        finally:
            self._service.close()
