"""Calling a function in a process that uses only idle cores, and may outlive this one."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable

CHILD = "import pickle, sys; function, given = pickle.load(sys.stdin.buffer); function(*given)"


def start_when_idle(function: Callable[..., object], *arguments: object) -> None:
    """Start a picklable call at the lowest priority. Its result, output and errors are lost."""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    if sys.platform == "win32":
        flags, group = subprocess.IDLE_PRIORITY_CLASS | subprocess.CREATE_NO_WINDOW, None
    else:  # A group escapes Ctrl-C. In a session of its own, Linux would ignore its priority.
        flags, group = 0, 0
    with tempfile.TemporaryFile() as file:  # Writing to a pipe would wait for the child.
        pickle.dump((function, arguments), file)
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", CHILD],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env=environment,
            creationflags=flags,
            process_group=group,
        )
    threading.Thread(target=child.wait, name="harness-reaper", daemon=True).start()
    if sys.platform == "linux":
        os.sched_setscheduler(child.pid, os.SCHED_IDLE, os.sched_param(0))
    elif sys.platform != "win32":
        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
