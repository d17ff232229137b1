"""Ending child processes, and saying how they ended."""

from __future__ import annotations

import os
import signal
from contextlib import suppress


def signal_group(leader: int, number: int) -> None:
    """Signal a process that leads a group of its own, and the rest of that group."""
    with suppress(ProcessLookupError, PermissionError):  # it has already ended
        os.killpg(leader, number)


def kill_tree(leader: int) -> None:
    """Kill such a group, and the leader's descendants, which may have left it."""
    import psutil  # here, since it is slow to import

    with suppress(psutil.Error):
        for child in psutil.Process(leader).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()
    signal_group(leader, signal.SIGKILL)


def describe_exit(status: int) -> str:
    """A ``Popen.returncode`` in words, such as "exit status 3" or "Segmentation fault"."""
    return (
        (signal.strsignal(-status) or f"signal {-status}")
        if status < 0
        else f"exit status {status}"
    )
