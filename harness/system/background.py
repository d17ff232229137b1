"""Calling a function in a process that uses only idle cores, and may outlive this one."""

from __future__ import annotations

import os
import pickle
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

# With this path in PYTHONPATH, the child would run any sitecustomize.py in the script's folder.
CHILD = """import pickle, sys
sys.path[:] = pickle.load(sys.stdin.buffer)
function, given = pickle.load(sys.stdin.buffer)
function(*given)"""


def can_start_python() -> bool:
    """False in a frozen or embedding application, where ``sys.executable`` may be its own."""
    is_python = Path(sys.executable or "").name.lower().startswith(("python", "pypy"))
    return is_python and not getattr(sys, "frozen", False)


def start_when_idle(function: Callable[..., object], *arguments: object) -> None:
    """Start a picklable call at the lowest priority. Its result, output and errors are lost."""
    if sys.platform == "win32":
        flags, group = subprocess.IDLE_PRIORITY_CLASS | subprocess.CREATE_NO_WINDOW, None
    else:  # A group escapes Ctrl-C. In a session of its own, Linux would ignore its priority.
        flags, group = 0, 0
    with tempfile.TemporaryFile() as file:  # Writing to a pipe would wait for the child.
        # Imports skip entries that are not text. The empty one follows the working folder.
        pickle.dump([entry for entry in sys.path if entry and isinstance(entry, str)], file)
        pickle.dump((function, arguments), file)
        file.seek(0)
        child = subprocess.Popen(
            [sys.executable, "-P", "-c", CHILD],
            stdin=file,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            creationflags=flags,
            process_group=group,
        )
    threading.Thread(target=child.wait, name="harness-reaper", daemon=True).start()
    if sys.platform == "linux":
        os.sched_setscheduler(child.pid, os.SCHED_IDLE, os.sched_param(0))
    elif sys.platform != "win32":
        os.setpriority(os.PRIO_PROCESS, child.pid, 19)
