"""The checks on every HTTP request (host, origin, key and body), and error responses."""

from __future__ import annotations

import asyncio
import hmac
import ipaddress
from collections.abc import AsyncIterator, Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from harness.errors import HarnessError, PromptTooLong, UsageError

MAX_BODY_BYTES = 4 << 20
BODY_SECONDS = 30
_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error"}
_ANTHROPIC_TYPES = _TYPES | {
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    500: "api_error",
}

# On this code Anthropic's client stops using a thread, and sends the whole conversation each time.
NO_THREADS = "thread_unsupported_request"


class Refusal(Exception):
    """An error to send to the client, in the shape of OpenAI's errors or of Anthropic's."""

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

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()

    def body(self, scope: Scope) -> dict[str, Any]:
        types = _ANTHROPIC_TYPES if is_anthropic(scope) else _TYPES
        error = {"message": self.message, "type": types.get(self.status, "invalid_request_error")}
        if is_anthropic(scope):
            details = {"details": {"error_code": self.code}} if self.code == NO_THREADS else {}
            return {"type": "error", "error": error | details}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> Response:
        headers = {
            401: {"WWW-Authenticate": "Bearer"},
            429: {"Retry-After": "1"},
            500: {"x-should-retry": "false"},  # The same request would fail the same way.
        }
        return json_response(self.body(scope), self.status, headers.get(self.status))


def unsupported(what: str, param: str, remedy: str = "Leave it out.") -> Refusal:
    return Refusal(400, f"{what:.120} is not supported. {remedy}", param, "unsupported_parameter")


def is_anthropic(scope: Scope) -> bool:
    """True if the client expects the shapes of Anthropic's API."""
    return scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)


def json_response(
    body: object, status: int = 200, headers: dict[str, str] | None = None
) -> Response:
    return Response(msgspec.json.encode(body), status, headers, "application/json")


@dataclass(frozen=True)
class Access:
    api_key: str | None = None
    hosts: Collection[str] = ()  # names besides localhost; "*" is any
    origins: Collection[str] = ()  # besides the server's own; "*" is any

    def require(self, headers: Headers, needs_key: bool) -> None:
        host, origin = headers.get("host", ""), headers.get("origin")
        if not self._allows_host(host):
            raise Refusal(403, f"The host {host!r:.80} is not allowed. Add it with --allow-host.")
        is_own = origin is None or origin.lower().partition("://")[2] == host.lower()
        if not (is_own or {origin, "*"} & {*self.origins}):
            raise Refusal(403, f"The origin {origin!r:.80} is not allowed. See --allow-origin.")
        if self.api_key and needs_key:
            scheme, _, token = headers.get("authorization", "").partition(" ")
            given = token if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")
            key = self.api_key.encode()
            if not any(hmac.compare_digest(it.strip().encode("latin-1"), key) for it in given):
                message = (
                    "The key is missing or wrong. "
                    "Send it as `Authorization: Bearer KEY` or as `x-api-key: KEY`."
                )
                raise Refusal(401, message, code="invalid_api_key")

    def _allows_host(self, host: str) -> bool:
        """This stops DNS rebinding, which needs a name. So any IP address is allowed."""
        try:
            name = urlsplit(f"//{host}").hostname or ""
            if {name, "*"} & {"localhost", *map(str.lower, self.hosts)}:
                return True
            ipaddress.ip_address(name)
        except ValueError:
            return False
        return True


class Guard:
    """Checks every request. Only the ``open_paths`` need no key, so a new route is protected."""

    def __init__(self, app: ASGIApp, access: Access, open_paths: Collection[str]) -> None:
        self._app, self._access, self._open_paths = app, access, open_paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        try:
            if scope["type"] == "http":
                self._access.require(Headers(scope=scope), scope["path"] not in self._open_paths)
        except Refusal as refusal:
            app = refusal.response(scope)
        await app(scope, receive, send)


async def body_chunks(request: Request) -> AsyncIterator[bytes]:
    """The body of a JSON request. Any web page may post plain text without a CORS check."""
    kind = request.headers.get("content-type", "").partition(";")[0].strip().lower()
    if kind != "application/json":
        raise Refusal(415, "Send the request with `Content-Type: application/json`.")
    too_large = f"The request is over {MAX_BODY_BYTES >> 20} MiB. Shorten it."
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise Refusal(413, too_large)
    chunks, size = request.stream(), 0
    deadline = asyncio.get_running_loop().time() + BODY_SECONDS
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                chunk = await anext(chunks, None)
        except TimeoutError:
            raise Refusal(408, f"The request took over {BODY_SECONDS} seconds to arrive.") from None
        if chunk is None:
            return
        size += len(chunk)
        if size > MAX_BODY_BYTES:
            raise Refusal(413, too_large)
        yield chunk
