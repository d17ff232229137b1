"""The listening socket, uvicorn on it, and the time limits of each connection."""

from __future__ import annotations

import asyncio
import logging
import signal
import socket
import time
from typing import Any

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.h11_impl import H11Protocol

from harness.errors import UsageError
from harness.system.processes import event_loop

NEW_LOOP, MAX_CONNECTIONS = event_loop()
HEADER_SECONDS = 10  # for a new connection to send a request's headers
KEEP_ALIVE_SECONDS = 75  # between requests. Clients and proxies wait less, so they close first.
UNREAD_SECONDS = 60  # for which a client may leave a full connection unread
SHUTDOWN_SECONDS = 20  # for replies to finish after SIGTERM. Kubernetes kills at 30.
CHECK_SECONDS = 0.5
MAX_PIPELINED_BYTES = 1 << 16  # that may arrive behind a request which is being answered


def listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=MAX_CONNECTIONS)
    except (OSError, TypeError, UnicodeError) as error:
        raise UsageError(
            f"Cannot listen on {host:.80}, port {port} ({error}). Change --port or --host."
        ) from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # Send each token at once.
    return listener


def address_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def run(app: ASGIApp, listener: socket.socket) -> None:
    """Serve until SIGTERM or Ctrl-C. Replies then get time to finish, unless Ctrl-C comes again."""
    config = uvicorn.Config(
        app,
        log_level="warning",
        lifespan="off",
        http=_Connection,
        ws="none",
        limit_concurrency=MAX_CONNECTIONS,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        server_header=False,
    )
    server = uvicorn.Server(config)
    # asyncio warns of each write after a client has gone, and every choice of a request makes one.
    logging.getLogger("asyncio").setLevel(logging.ERROR)
    # uvicorn raises the signal again when it is done, but this is a normal end.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    with asyncio.Runner(loop_factory=NEW_LOOP) as runner:
        runner.run(server.serve([listener]))


class _Connection(H11Protocol):
    """Adds the limits that uvicorn lacks. Dropping a connection also cancels its request."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._active_at, self._unsent, self._last_cycle = time.monotonic(), 0, self.cycle
        self._shutdown_at: float | None = None
        self._timer = self.loop.call_later(CHECK_SECONDS, self._check)
        if len(self.connections) >= MAX_CONNECTIONS:
            self._drop_idlest()

    def connection_lost(self, exc: Exception | None) -> None:
        self._timer.cancel()
        super().connection_lost(exc)

    def shutdown(self) -> None:
        self._shutdown_at = time.monotonic()
        super().shutdown()

    @property
    def _is_answering(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def _check(self) -> None:
        now, unsent = time.monotonic(), self.transport.get_write_buffer_size()
        if unsent:
            is_active, limit = unsent != self._unsent, UNREAD_SECONDS
        else:
            is_active = self._is_answering or self.cycle is not self._last_cycle
            limit = HEADER_SECONDS + (0 if self.cycle is None else KEEP_ALIVE_SECONDS)
        self._unsent, self._last_cycle = unsent, self.cycle
        if is_active:
            self._active_at = now
        is_late = self._shutdown_at is not None and now - self._shutdown_at >= SHUTDOWN_SECONDS
        is_flooding = False
        if self._is_answering and not self.cycle.more_body:
            # uvicorn stops reading if bytes follow a request, and would then miss a disconnect.
            self.flow.resume_reading()
            is_flooding = len(self.conn.trailing_data[0]) > MAX_PIPELINED_BYTES
        if is_late or is_flooding or now - self._active_at >= limit:
            self.transport.abort()
        else:
            self._timer = self.loop.call_later(CHECK_SECONDS, self._check)

    def _drop_idlest(self) -> None:
        """Make room for this connection, so that silent ones cannot lock new clients out."""
        idle = [
            other
            for other in self.connections
            if isinstance(other, _Connection) and other is not self
            if not (other._is_answering or other._unsent or other.transport.is_closing())
        ]
        if idle:
            min(idle, key=lambda other: other._active_at).transport.abort()
