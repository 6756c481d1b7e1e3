"""Which web pages may use the server. A browser would let any of them reach loopback."""

import dataclasses
import ipaddress
import re

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from specdec.errors import SpecdecError
from specdec.serving.errors import ApiError
from specdec.serving.metrics import Metrics

_FOREIGN = "The Host header is not a local name. Use localhost, or start with --allow_host=NAME."


@dataclasses.dataclass(frozen=True)
class Access:
    """The names and origins that are served.

    Attributes:
        hosts: Those besides the local ones. None serves every name.
        origins: The pages that pass a browser's preflight.
    """

    hosts: tuple[str, ...] | None = ()
    origins: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for origin in self.origins:
            if not re.fullmatch(r"\*|[\w+.-]+://[^/\s*]+/?", origin):
                raise SpecdecError(
                    "--allow_origin takes a scheme, a host and maybe a port, such as "
                    f"http://localhost:5173, or * for every page. Got {origin!r:.80}."
                )

    def around(self, app: ASGIApp, metrics: Metrics) -> ASGIApp:
        if self.origins:
            origins = [origin.removesuffix("/").lower() for origin in self.origins]
            app = CORSMiddleware(app, origins, ("GET", "POST"), allow_headers=["*"])

        async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
            if self._serves(Headers(scope=scope).get("host", "localhost")):
                return await app(scope, receive, send)
            error = ApiError(403, _FOREIGN, code="foreign_host")
            metrics.refused("A request", error)
            await error.response()(scope, receive, send)

        return guarded

    def _serves(self, host: str) -> bool:
        """A page whose name was rebound to this machine still sends that name."""
        name = _name_of(host)
        if self.hosts is None or name in ("localhost", *map(_name_of, self.hosts)):
            return True
        try:
            return ipaddress.ip_address(name).is_loopback
        except ValueError:
            return False


def _name_of(host: str) -> str:
    return re.sub(r"(?<!:):\d*$", "", host).strip("[]").removesuffix(".").lower()


LOCAL = Access()
