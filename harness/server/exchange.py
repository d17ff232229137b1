"""What every model route shares: admitting a request, cancelling it, and sending its error."""

from __future__ import annotations

import asyncio
import logging
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import msgspec
from starlette.requests import ClientDisconnect
from starlette.requests import Request as HttpRequest
from starlette.types import Receive, Scope, Send

from harness.errors import HarnessError
from harness.model import Model
from harness.server.guards import Refusal, body_chunks, json_response
from harness.server.metrics import Metrics
from harness.server.pool import ModelPool, ServedModel
from harness.server.store import ResponseStore
from harness.tasks import Task

# Preparing a request means rendering its template, tokenising it and compiling its constraint.
# Small, medium and large requests each have a thread for that, so none waits behind a larger one.
SMALL_BYTES, MEDIUM_BYTES = 1 << 15, 1 << 19
CONSTRAINT_WEIGHT = 8  # A schema or grammar costs about this many times as much as text.
MAX_HELD_BYTES = 32 << 20  # of the bodies of all requests in progress. A small one always fits.

EVENT_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # for nginx
]

Json = dict[str, Any]
Body = TypeVar("Body")
Result = TypeVar("Result")


class Service:
    """The models, and the limits that requests share. Only the event loop changes the counts."""

    def __init__(self, models: ModelPool, max_choices: int, defaults: Mapping[str, Any]) -> None:
        """``max_choices`` may run or wait at once. ``defaults`` are keywords of ``Model.chat``."""
        self.models, self.max_choices, self.defaults = models, max_choices, defaults
        self.created, self.responses = int(time.time()), ResponseStore()
        self.active_choices = self.held_bytes = 0
        self.metrics = Metrics(models)
        self.metrics.active_choices.set_function(lambda: self.active_choices)
        self._preparers = [ThreadPoolExecutor(1, "harness-prepare") for _ in range(3)]
        self.worker = ThreadPoolExecutor(1, "harness-worker")  # for the passes of encoders

    def preparer(self, body_bytes: int, is_constrained: bool) -> ThreadPoolExecutor:
        small, medium, large = self._preparers
        if is_constrained:
            return medium if body_bytes * CONSTRAINT_WEIGHT <= MEDIUM_BYTES else large
        if body_bytes <= SMALL_BYTES:
            return small
        return medium if body_bytes <= MEDIUM_BYTES else large


class Exchange(ABC, Generic[Body]):
    """The ASGI application of one request. A disconnect cancels it at whatever stage it is.

    A protocol subclasses it. It names the msgspec type of its ``body``, and writes ``answer``.
    """

    body_type: type[Body]
    task: Task | None = None  # of the model that it needs, or None if any will do
    needs_weights = True  # Otherwise it needs only the model's tokenizer.
    last_event: bytes | None = None  # the data that ends a stream of events

    served: ServedModel
    model: Model  # It is loaded while ``answer`` runs, if it ``needs_weights``.

    def __init__(self, service: Service) -> None:
        self.service, self.arrived = service, time.perf_counter()
        self.is_streaming = self.has_ended = False
        self._status = "disconnected"
        self._n_choices = self._body_bytes = 0  # charged to the service's limits

    @abstractmethod
    async def answer(self) -> Json | list[Json] | None:
        """The reply, or None if it was sent as events. It must not block the event loop."""

    def read(self, fields: Json) -> Body:
        """Return the body that the request's fields make, or refuse them."""
        return msgspec.convert(fields, self.body_type, str_keys=True)

    def error_event(self, refusal: Refusal) -> Json:
        return refusal.body(self._scope)

    def hold(self, n_bytes: int) -> None:
        """Count more bytes as part of this request's body."""
        self.service.held_bytes += n_bytes
        self._body_bytes += n_bytes
        if self._body_bytes > SMALL_BYTES and self.service.held_bytes > MAX_HELD_BYTES:
            message = "Too many large requests are in progress. Try again shortly."
            raise Refusal(429, message, code="queue_full")

    @property
    def n_choices(self) -> int:
        """How many places the request takes in the queue."""
        return 1

    def preparer(self, is_constrained: bool = False) -> ThreadPoolExecutor:
        """The thread on which to render and tokenise this request."""
        return self.service.preparer(self._body_bytes, is_constrained)

    async def prepare(self, call: Callable[[], Result], is_constrained: bool = False) -> Result:
        return await asyncio.wrap_future(self.preparer(is_constrained).submit(call))

    async def run_pass(self, call: Callable[[], Result]) -> Result:
        """Run a forward pass that has no scheduler, once no other model is running one."""

        def in_turn() -> Result:
            with self.service.models.turns.take(self.service.worker):
                return call()

        return await asyncio.wrap_future(self.service.worker.submit(in_turn))

    async def start_events(self) -> None:
        self.is_streaming = True
        await self._send({"type": "http.response.start", "status": 200, "headers": EVENT_HEADERS})

    async def send_events(self, events: Iterable[Json]) -> None:
        """An event that has a ``type`` is named by it."""
        if data := b"".join(_event(msgspec.json.encode(it), it.get("type")) for it in events):
            await self._send_body(data, more=True)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._scope, self._send, service = scope, send, self.service
        try:
            await self._admit(HttpRequest(scope, receive))
            answering = asyncio.create_task(self._reply(scope, receive))
            leaving = asyncio.ensure_future(receive())  # After the body, only a disconnect comes.
            leaving.add_done_callback(lambda _: answering.cancel())
            try:
                await asyncio.wait([answering])
            finally:
                leaving.cancel()
            if not answering.cancelled():
                answering.result()
        except ClientDisconnect:
            pass
        except Exception as error:
            await self._fail(error, scope, receive)
        finally:
            self.has_ended = True
            service.active_choices -= self._n_choices
            service.held_bytes -= self._body_bytes
            service.metrics.requests.labels(self._status).inc()

    async def _admit(self, incoming: HttpRequest) -> None:
        """Read and parse the request, and count it against the limits on all requests."""
        service, data = self.service, bytearray()
        async for chunk in body_chunks(incoming):
            data += chunk
            self.hold(len(chunk))
        try:
            fields = msgspec.json.decode(data, type=dict[str, Any])
            self.body = self.read(fields)
        except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
            named = re.search(r"`\$\.(\w+)|field `(\w+)", str(error))
            param = named[1] or named[2] if named else None
            raise Refusal(400, f"The request cannot be read: {error!s:.300}.", param) from None
        self.served = service.models.find(fields.get("model"), self.task)
        others = service.active_choices
        if others and others + self.n_choices > service.max_choices:
            raise Refusal(429, "The queue is full. Try again shortly.", code="queue_full")
        self._n_choices = self.n_choices
        service.active_choices += self._n_choices

    async def _reply(self, scope: Scope, receive: Receive) -> None:
        if not self.needs_weights:
            reply = await self.answer()
        else:
            async with self.service.models.using(self.served) as self.model:
                reply = await self.answer()
        self._status = "200"
        if self.is_streaming:
            await self._send_body(_event(self.last_event) if self.last_event else b"", more=False)
        else:
            await json_response(reply)(scope, receive, self._send)

    async def _fail(self, error: Exception, scope: Scope, receive: Receive) -> None:
        if not isinstance(error, HarnessError | Refusal):
            logging.getLogger("harness").error("A request failed.", exc_info=error)
        refusal = Refusal.of(error)
        self._status = str(refusal.status)
        if self.is_streaming:
            await self.send_events([self.error_event(refusal)])
            await self._send_body(b"", more=False)
        else:
            await refusal.response(scope)(scope, receive, self._send)

    async def _send_body(self, data: bytes, more: bool) -> None:
        await self._send({"type": "http.response.body", "body": data, "more_body": more})


def _event(data: bytes, name: str | None = None) -> bytes:
    return (f"event: {name}\n".encode() if name else b"") + b"data: " + data + b"\n\n"
