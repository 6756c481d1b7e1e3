"""Errors as OpenAI's API reports them, and the JSON of every response."""

import json
import re
from typing import Any

import fastapi

_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_OWN_WORDS = re.compile(r"(?:[\w ,.;/-]|(?<=\w)'(?=s\b)){,200}", re.ASCII)


class ApiError(Exception):
    """What a client is told in place of an answer.

    Args:
        status: The HTTP status.
        message: Names the cause and the remedy.
        param: The parameter at fault.
        code: A name for programs to test.
    """

    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    def body(self) -> dict[str, Any]:
        kind = "invalid_request_error" if self.status < 500 else "server_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        return {
            "error": {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        }

    def response(self) -> fastapi.Response:
        return json_response(self.body(), self.status, _HEADERS.get(self.status))

    def for_log(self) -> str:
        """The reason, up to where it may quote what the client wrote."""
        parts = self.code, self.param, str(self)
        found = (_OWN_WORDS.findall(part)[0].strip(" ,.") for part in parts if part)
        return f"{self.status} ({'; '.join(dict.fromkeys(filter(None, found)))})"


def encoded(value: Any) -> bytes:
    """In ASCII, so that no text can end a line of a stream."""
    return json.dumps(value, separators=(",", ":"), allow_nan=False).encode("ascii")


def json_response(value: Any, status: int = 200, headers: Any = None) -> fastapi.Response:
    return fastapi.Response(encoded(value), status, headers, "application/json")


def unsupported(param: str, what: str) -> ApiError:
    return ApiError(400, f"specdec does not implement {what}.", param, "unsupported_parameter")


def shutting_down() -> ApiError:
    return ApiError(503, "The server is shutting down.", code="shutting_down")
