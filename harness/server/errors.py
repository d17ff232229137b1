"""Refusals, in OpenAI's shape."""

from __future__ import annotations

from typing import Any

import msgspec
from starlette.responses import Response

from harness.errors import HarnessError, PromptTooLong, UsageError

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}


class Refusal(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code

    @classmethod
    def of(cls, error: Exception) -> Refusal:
        if isinstance(error, Refusal):
            return error
        if isinstance(error, UsageError):
            too_long = isinstance(error, PromptTooLong)
            return cls(400, str(error), code="context_length_exceeded" if too_long else None)
        known = isinstance(error, HarnessError)
        return cls(500, str(error) if known else f"The server failed ({type(error).__name__}).")

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> Response:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            500: {"x-should-retry": "false"},  # the same request would fail the same way
        }
        return json_response(self.body(), self.status, headers.get(self.status))


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")
