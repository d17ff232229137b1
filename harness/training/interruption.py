"""Turning a signal into a request to stop."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from harness.system.terminal import KILL_SIGNALS


@contextmanager
def interruption() -> Iterator[threading.Event]:
    """Ctrl-C, a kill or a hang-up lets the step finish and be saved. A second one does not."""
    asked = threading.Event()

    def handle(*_: object) -> None:
        if asked.is_set():
            raise KeyboardInterrupt
        asked.set()

    if threading.current_thread() is not threading.main_thread():  # which alone gets signals
        yield asked
        return
    # One may be ignored, as a hang-up is under nohup.
    numbers = [signal.SIGINT, *(n for n in KILL_SIGNALS if signal.getsignal(n) != signal.SIG_IGN)]
    previous = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield asked
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)
