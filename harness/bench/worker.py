"""A process of its own for each contender, so that a crash or a hang harms nobody else."""

from __future__ import annotations

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any, TypeVar

import psutil

from harness.bench.contracts import Unsupported
from harness.closing import Closable
from harness.errors import HarnessError

T = TypeVar("T")

# The parent's import path goes along, so that whatever it can pickle can be unpickled.
BOOT = "import sys; sys.path[:] = sys.argv[2:]; from harness.bench.worker import serve; serve()"


class Failure(Exception):
    """A contender raised, died, hung or answered wrongly."""


class Worker(Closable):
    """Runs functions in a fresh interpreter. Between calls it is stopped, so it cannot spin."""

    def __init__(self, scratch: Path) -> None:
        self._connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-c", BOOT, str(theirs.fileno()), *sys.path],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env=os.environ | {"TMPDIR": str(scratch)},
                process_group=0,  # Ctrl-C reaches only the parent, which ends the whole group
            )

    @property
    def alive(self) -> bool:
        return not self._connection.closed

    def call(self, timeout: float, function: Callable[..., T], *arguments: Any) -> T:
        try:
            self._signal(signal.SIGCONT)
            self._connection.send((function, arguments))
            if not self._connection.poll(timeout):
                self.close()
                raise Failure(f"no answer in {timeout:.0f} s")
            result: T
            result, error = self._connection.recv()
        except (EOFError, ConnectionError):
            self.close()
            status = self._process.returncode
            how = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise Failure(f"the process died ({how})") from None
        self._signal(signal.SIGSTOP)
        if error:
            raise error
        return result

    def close(self) -> None:
        if self.alive:
            _kill_descendants(self._process.pid)
            self._signal(signal.SIGKILL)
            self._process.communicate()
            self._connection.close()

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError, PermissionError):  # it has already ended
            os.killpg(self._process.pid, number)


def _kill_descendants(pid: int) -> None:
    """A program may have left its parent's process group."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def serve() -> None:
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    threading.Thread(target=_end_with_parent, args=(os.dup(0),), daemon=True).start()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    while True:
        try:
            function, arguments = connection.recv()
            connection.send((function(*arguments), None))
        except (Unsupported, Failure) as error:
            connection.send((None, error))
        except HarnessError as error:
            connection.send((None, Failure(str(error))))
        except Exception as error:
            connection.send((None, Failure(f"{type(error).__name__}: {error}")))


def _end_with_parent(lifeline: int) -> None:
    os.read(lifeline, 1)  # returns when the parent is gone, however it went
    _kill_descendants(os.getpid())
    os.killpg(0, signal.SIGKILL)
