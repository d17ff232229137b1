"""An HTTP client for a server that may be dead, slow, or no OpenAI-compatible server at all."""

from __future__ import annotations

import math
import re
import time
from contextlib import suppress
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError, URLError
from urllib.request import HTTPRedirectHandler, Request, build_opener

import msgspec

from harness.errors import UsageError

MAX_BODY_BYTES = 16 << 20

_URL = re.compile(r"(https?://[^/@?#]+(?:/[^?#]*?)??)(/(chat/)?completions|/models)?/*")
_VISIBLE_ASCII = re.compile(r"[!-~]+")


class Refused(Exception):
    """The server answered with an HTTP error. The message has its status and its own words."""

    def __init__(self, status: int, words: str) -> None:
        super().__init__(f"{status}: {words}" if words else str(status))
        self.status = status


class _Entry(msgspec.Struct):
    id: str


class _Listing(msgspec.Struct):
    data: list[_Entry]


class _NoRedirects(HTTPRedirectHandler):
    """urllib would send the key on to the new address, and turn a POST into a GET."""

    def redirect_request(self, *arguments: Any) -> None:
        return None


class Client:
    """Threads may share it. No message of its errors holds the key."""

    def __init__(self, url: str, api_key: str | None, timeout: float) -> None:
        # Neither is quoted in its error, since a URL too may hold a secret.
        if not (_VISIBLE_ASCII.fullmatch(url) and (match := _URL.fullmatch(url))):
            raise UsageError(
                "The URL must look like http://localhost:8080/v1, with no password or query. "
                "Give a key with --api-key."
            )
        if api_key is not None and not _VISIBLE_ASCII.fullmatch(api_key):
            raise UsageError("The API key is empty, or has a space or a character beyond ASCII.")
        if not 0 < timeout < math.inf:
            raise UsageError(f"The timeout is {timeout}, but must be a positive number of seconds.")
        self._key, self._timeout, self._opener = api_key, timeout, build_opener(_NoRedirects)
        self.root = match[1].removesuffix("/v1")  # llama-server has routes of its own here.
        self.base = f"{self.root}/v1"
        self.models: list[str] = []  # the names that the server lists, if it lists any
        for base in dict.fromkeys([self.base, match[1]]):  # Some have no /v1 in their routes.
            with suppress(Refused, msgspec.ValidationError):
                listing = msgspec.convert(self.ask(f"{base}/models"), _Listing)
                self.base, self.models = base, [entry.id for entry in listing.data]
                break

    def choose_model(self, wanted: str | None, default: str) -> str:
        """Return the name to send: the one that is wanted, the only one, or else the default."""
        if wanted is None and len(self.models) == 1:
            return self.models[0]
        name = default if wanted is None else wanted
        if self.models and name not in self.models:
            raise UsageError(
                f"The server has no model named {name}. Choose one of its models with "
                f"--served-model: {self.quoted(', '.join(self.models), 1000)}."
            )
        return name

    def ask(self, url: str, body: object = None) -> Any:
        """POST the body, or GET if there is none, and return the response's JSON."""
        status, location, data = self._exchange(url, body)
        if 300 <= status < 400:
            raise UsageError(
                f"{url} redirects to {self.quoted(location)}. Redirects are not followed, so that "
                "no key goes elsewhere. If you trust that address, give it as the URL."
            )
        if status in (401, 403):
            remedy = (
                "Check the key" if self._key else "Give a key with --api-key or HARNESS_API_KEY"
            )
            raise UsageError(f"{url} denies access ({status}: {self._words(data)}). {remedy}.")
        if status >= 400:
            raise Refused(status, self._words(data))
        try:
            return msgspec.json.decode(data.decode(errors="replace"))
        except (msgspec.DecodeError, RecursionError):
            raise UsageError(
                f"{url} answers with something other than JSON ({self._words(data) or 'nothing'}). "
                "Check that the URL is that of an OpenAI-compatible API."
            ) from None

    def quoted(self, text: str, limit: int = 200) -> str:
        """Return the server's text on one short line, without the key."""
        text = " ".join((text.replace(self._key, "[key]") if self._key else text).split())
        return text if len(text) <= limit else f"{text[:limit]}..."

    def _words(self, data: bytes) -> str:
        text = data.decode(errors="replace")
        with suppress(msgspec.DecodeError, RecursionError, LookupError, TypeError):
            text = str(msgspec.json.decode(text)["error"]["message"])
        return self.quoted(text).rstrip(".")

    def _exchange(self, url: str, body: object) -> tuple[int, str, bytes]:
        """Return the status, the Location header and the body."""
        headers = {"Content-Type": "application/json"}
        if self._key:
            headers["Authorization"] = f"Bearer {self._key}"
        sent = None if body is None else msgspec.json.encode(body)
        deadline, data = time.monotonic() + self._timeout, bytearray()
        try:
            try:
                response = self._opener.open(Request(url, sent, headers), timeout=self._timeout)
            except HTTPError as error:
                response = error
            with response:
                while piece := response.read1(1 << 16):
                    data += piece
                    if time.monotonic() > deadline:
                        raise TimeoutError
                    if len(data) > MAX_BODY_BYTES:
                        raise HTTPException(f"it sent over {MAX_BODY_BYTES >> 20} MiB")
                return response.status, response.headers.get("Location", ""), bytes(data)
        except (OSError, HTTPException, ValueError) as error:
            reason = error.reason if isinstance(error, URLError) else error
            if isinstance(reason, TimeoutError):
                raise UsageError(
                    f"{url} did not answer within {self._timeout:g} seconds. "
                    "If the server is only slow, raise --timeout."
                ) from None
            raise UsageError(
                f"There is no HTTP answer from {url} ({self.quoted(str(reason))}). "
                "Check that the server is running, and its scheme, host and port."
            ) from None
