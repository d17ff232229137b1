"""Waiting on pipes and sockets. Windows's ``select`` takes no pipe, and few sockets."""

from __future__ import annotations

import errno
import select
import sys
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from asyncio import AbstractEventLoop

if sys.platform == "win32":
    import _winapi
    import msvcrt

    def _is_readable(descriptor: int) -> bool:
        try:
            return bool(_winapi.PeekNamedPipe(msvcrt.get_osfhandle(descriptor))[0])
        except OSError:  # it has ended, or is a file
            return True


def readable(descriptors: Sequence[int], seconds: float = 0) -> list[int]:
    """Those that can be read at once, waiting at most so long for the first."""
    if sys.platform == "win32":
        deadline = time.monotonic() + seconds
        while not (ready := [*filter(_is_readable, descriptors)]) and time.monotonic() < deadline:
            time.sleep(0.001)
        return ready
    else:
        return select.select(descriptors, [], [], seconds)[0]


def reader_has_gone(error: OSError) -> bool:
    """Whether a write failed because its pipe or terminal was closed."""
    closed = errno.EINVAL if sys.platform == "win32" else errno.EIO
    return error.filename is None and error.errno in (errno.EPIPE, errno.ECONNRESET, closed)


def sleep_while_open(descriptor: int, seconds: float) -> None:
    """Data does not end the sleep. Nor, on Windows, does the pipe's end."""
    if sys.platform == "win32":
        time.sleep(seconds)
    else:
        closing = select.poll()
        closing.register(descriptor, select.POLLHUP)
        closing.poll(int(1000 * seconds))


def event_loop() -> tuple[Callable[[], AbstractEventLoop] | None, int]:
    """How to make a server's loop, and how many connections it can hold.

    Windows's usual loop stops accepting for good if one client leaves at the wrong moment.
    """
    import asyncio

    return (asyncio.SelectorEventLoop, 480) if sys.platform == "win32" else (None, 900)
